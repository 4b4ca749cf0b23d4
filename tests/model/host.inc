/* Host memory with store buffers, and the wakers of thread.c.
 *
 * A release store waits in its thread's buffer, where the thread's later loads pass it. A
 * sequentially consistent store, or a swap, empties the buffer and takes effect at once. The
 * including file defines CELLS and WAKERS. Cells 1 to WAKERS are the wakers' flags, and processes
 * 1 to 3 may have stores waiting. */

#define THREADS 5

byte cells[CELLS];
byte late_cell[THREADS], late_value[THREADS];
bool is_rung[WAKERS + 1]; /* the eventfds */

#define load(cell) (late_cell[_pid] == cell -> late_value[_pid] : cells[cell])

inline empty_buffer(thread)
{
    cells[late_cell[thread]] = late_value[thread]; /* cell 0 is for an empty one */
    late_cell[thread] = 0;
    late_value[thread] = 0
}

#define RELEASE 0
#define SEQ_CST 1
#define weak_if(bug) (!is(bug))

inline store(cell, value, order)
{
    d_step {
        empty_buffer(_pid);
        late_cell[_pid] = cell;
        late_value[_pid] = value;
        if
        :: order == SEQ_CST -> empty_buffer(_pid)
        :: else
        fi
    }
}

proctype memory()
{
end:
    do
    :: d_step { late_cell[1]; empty_buffer(1) }
    :: d_step { late_cell[2]; empty_buffer(2) }
    :: d_step { late_cell[3]; empty_buffer(3) }
    od
}

inline arm(waker, order) /* mr_waker_arm */
{
    is_rung[waker] = false;
    store(waker, true, order)
}

inline wake(waker) /* mr_waker_wake, whose load and swap are one step here */
{
    if
    :: d_step { load(waker); store(waker, false, SEQ_CST) }
       is_rung[waker] = true
    :: !load(waker)
    fi
}

/* mr_waker_sleep with no deadline. What follows its poll matters only to an application that polls
 * the same descriptor, but for the disarming. */
#define sleep(waker) d_step { is_rung[waker]; store(waker, false, SEQ_CST) }

/* The same with a deadline. That may come at once, or not before there is something to find. */
#define nap(waker, has_news) \
    if \
    :: store(waker, false, SEQ_CST) \
    :: true -> d_step { is_rung[waker] || has_news; store(waker, false, SEQ_CST) } \
    fi
