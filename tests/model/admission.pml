/* The writer of an untrusted queue may change its descriptors at any time, so every read of one
 * gives any value. Two workers admit its batches and finish them. A batch is one message, and the
 * input ring stands for the output ring too. */
#include "common.inc"

/* Settings */
#define ANY_WRITER 1

/* Planted bugs */
#define SOUNDNESS_NOT_CHECKED 2
#define DESCRIPTOR_READ_AGAIN 3
#define WINDOW_IGNORES_ORDER 4
#define WINDOW_IGNORES_LAP 5
#define WINDOW_IGNORES_ENTRIES 6
#define WINDOW_ALWAYS_FRESH 7
#define WINDOW_NEVER_FRESH 8
#define ADMITTED_OUT_OF_ORDER 9
#define ADMITTED_WITHOUT_RELEASE 10
#define WAITS_BEHIND_BARRED 11
#define BARRED_NOT_RETIRED 12
#define COUNTED_WITHOUT_LOCK 13
#define FINISHED_WITHOUT_RELEASE 14

promise(in_bounds);
promise(no_overlap);   /* of the bytes or the entries of two unfinished batches */
promise(exact_counts); /* the server is told of every batch that got in, and of its verdict */
promise(others_go_on); /* in the end, the queue has no batch in flight */

#define BATCHES 3
#define ENTRIES 2
#define RING_BYTES 2
#define POSITIONS 4 /* at which a free-running position wraps */

#define WINDOW 0 /* struct mr_admission */
#define TOLD_ADMITTED 1
#define TOLD_VERDICTS 2
#define WORDS 3
#include "memory.inc"

#define window_make(first, start, used) (16 * (first) + 4 * (start) + (used))

byte claimed, in_flight, admitted, finished, verdicts; /* struct mr_queue_state */
bool is_barred, count_lock;

/* A bit for each batch */
byte sent_back, sent_on, unfinished;
byte bytes_of[BATCHES]; /* a bit for each byte of the ring */
byte got_in;

inline read_descriptor()
{
    select(at : 0 .. POSITIONS - 1);
    select(size : 0 .. RING_BYTES)
}

#define is_sound (at % RING_BYTES + size <= RING_BYTES) /* mr_descriptor_is_sound */
#define is_next (admitted == batch || is(ADMITTED_OUT_OF_ORDER)) /* [admit] */

/* [finish] */
#define is_fresh (finished == batch && !is(WINDOW_NEVER_FRESH) || is(WINDOW_ALWAYS_FRESH))

/* mr_window_take */
#define window_first (window / 16)
#define window_start (window / 4 % 4)
#define offset ((at + POSITIONS - window_start) % POSITIONS)
#define fits \
    ((batch - window_first < ENTRIES || is(WINDOW_IGNORES_ENTRIES)) && \
     (offset >= window % 4 || is(WINDOW_IGNORES_ORDER)) && \
     (offset + size <= RING_BYTES || is(WINDOW_IGNORES_LAP)))

/* An attempt that fails changes nothing. So the first may come at any moment, and the second waits
 * until it must succeed. A batch that would go round for ever then shows as a deadlock. */
#define must_succeed(batch) \
    (admitted == batch && finished == batch || is_barred && !is(WAITS_BEHIND_BARRED))

inline forget()
{
    batch = 0; at = 0; size = 0; window = 0; is_again = false
}

inline bar() /* mr_batch_retire */
{
    in_flight = in_flight - !is(BARRED_NOT_RETIRED);
    forget()
}

inline send_back()
{
    !is_again;
    sent_back = sent_back | 1 << batch;
    forget()
}

inline occupy()
{
    require(in_bounds, is_sound);
    bytes_of[batch] = (1 << size) - 1 << at % RING_BYTES;
    require(no_overlap, !(bytes_of[0] & bytes_of[1] || bytes_of[2] & (bytes_of[0] | bytes_of[1])));
    require(no_overlap, batch < ENTRIES || !(unfinished & 1 << batch - ENTRIES));
    unfinished = unfinished | 1 << batch;
    sent_on = sent_on | 1 << batch;
    got_in++
}

inline admit() /* mr_check_batch and mr_admit */
{
    atomic {
        read_descriptor();
        if
        :: !is_sound && !is(SOUNDNESS_NOT_CHECKED) -> is_barred = true; bar(); goto end
        :: else
        fi;
        if
        :: is_next
        :: else ->
           if
           :: is_barred && !is(WAITS_BEHIND_BARRED) -> bar()
           :: else -> send_back()
           fi;
           goto end
        fi;
        window = load(WINDOW)
    }
    atomic {
        window = (is_fresh -> window_make(batch, at, 0) : window);
        if
        :: fits
        :: else -> is_again = is_again && finished == batch; send_back(); goto end
        fi;
        window = window_make(window_first, window_start, min(offset + size, 3));
        post(WINDOW, window);
        post(TOLD_ADMITTED, batch + 1);
        window = 0
    }
    d_step { fence_unless(ADMITTED_WITHOUT_RELEASE); admitted = batch + 1 } /* [admit] */
    atomic {
        if
        :: is(DESCRIPTOR_READ_AGAIN) -> read_descriptor()
        :: else
        fi;
        occupy();
        forget()
    }
}

inline finish() /* mr_batch_complete, and mr_count_for_server */
{
    d_step {
        !count_lock || is(COUNTED_WITHOUT_LOCK);
        count_lock = true;
        verdicts++;
        post(TOLD_VERDICTS, verdicts)
    }
    d_step { /* [finish] */
        fence_unless(FINISHED_WITHOUT_RELEASE);
        finished++;
        count_lock = false
    }
}

#define is_in(set, batch) (set & 1 << batch)

inline take_again(which)
{
    d_step {
        is_in(sent_back, which) && must_succeed(which);
        sent_back = sent_back - (1 << which);
        batch = which;
        is_again = true
    }
}

inline consume(which)
{
    d_step {
        is_in(sent_on, which);
        sent_on = sent_on - (1 << which);
        unfinished = unfinished - (1 << which);
        bytes_of[which] = 0;
        in_flight--
    }
}

proctype worker()
{
    byte batch, at, size, window;
    bool is_again;
end:
    do
    :: if
       :: d_step { claimed < BATCHES; batch = claimed; claimed++; in_flight++ } /* mr_claim */
       :: take_again(0)
       :: take_again(1)
       :: take_again(2)
       fi;
       admit()
    :: if
       :: consume(0)
       :: consume(1)
       :: consume(2)
       fi;
       finish()
    od
}

proctype server()
{
    timeout && !sent_back; /* when all else is over */
    require(exact_counts, mem[TOLD_ADMITTED] == got_in && mem[TOLD_VERDICTS] == got_in);
    require(others_go_on, in_flight == 0)
}

init
{
    atomic { read_variant(); run worker(); run worker(); run server(); run memory() }
}
