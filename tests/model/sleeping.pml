/* A writer, a reader and the control thread, which sleep and wake one another, up to the end of a
 * drain. No sleep here has a time-out that could hide a lost wake-up. */
#include "common.inc"

/* Settings */
#define STREAM 1 /* nothing stops it, and every message must still be read */
#define DRAIN 2  /* a stop comes at any moment */
#define ABORT 3

/* Planted bugs, in a stream */
#define READER_ARMS_WITHOUT_FENCE 4
#define WRITER_ARMS_WITHOUT_FENCE 5
#define CONTROL_ARMS_WITHOUT_FENCE 6
#define RELEASE_WITHOUT_FENCE 7
#define READER_ASKS_FOR_NO_WATCH 8
#define COMMIT_IGNORES_SLEEPERS 9
/* in a drain */
#define COMMIT_IGNORES_CLOSE 10
#define DRAIN_ENDS_EARLY 11
#define CLOSE_WAKES_NO_WRITER 12
/* in an abort */
#define SEAL_WITHOUT_FENCE 13

#define is_aborted (is(ABORT) || is(SEAL_WITHOUT_FENCE))
#define is_stopped (is(DRAIN) || is(ABORT) || variant >= COMMIT_IGNORES_CLOSE)

promise(all_accounted);  /* the reader ends having passed exactly what was accepted */
promise(drain_drops_none);

#define MESSAGES (is_aborted -> 1 : 2)
#define ENTRIES 1

#define WRITER 1 /* the wakers */
#define READER 2
#define CONTROL 3
#define WAKERS 3
#define DOORBELL 4
#define RELEASED 5
#define SEALED 6
#define CELLS 7
#include "host.inc"

/* Words that only ever see swaps and sequentially consistent stores */
byte accepted, seen, final_count;
bool is_closed, has_no_open_sources, must_halt;

byte delivered; /* mr_writer_delivered */
bool has_halted;

proctype writer()
{
    do
    :: accepted == MESSAGES -> break
    :: accepted < MESSAGES && accepted - cells[RELEASED] < ENTRIES -> /* mr_claim */
       if /* mr_writer_commit */
       :: d_step { !is_closed || is(COMMIT_IGNORES_CLOSE); empty_buffer(_pid); accepted++ }
       :: is_closed && !is(COMMIT_IGNORES_CLOSE) -> break
       fi;
       store(DOORBELL, accepted, RELEASE);
       if /* mr_readers_expect_news */
       :: cells[READER] && !is(COMMIT_IGNORES_SLEEPERS) -> wake(CONTROL)
       :: else
       fi
    :: accepted < MESSAGES && accepted - cells[RELEASED] == ENTRIES -> /* mr_reserve_by */
       arm(WRITER, weak_if(WRITER_ARMS_WITHOUT_FENCE));
       if /* mr_look_at_readers */
       :: accepted - cells[RELEASED] < ENTRIES
       :: else ->
          if
          :: is_closed -> break
          :: else -> sleep(WRITER)
          fi
       fi
    od
}

#define has_ended (has_no_open_sources && passed == accepted)

proctype reader() /* mr_reader_borrow */
{
    byte passed;
    do
    :: !cells[SEALED] ->
       if /* mr_lend */
       :: d_step { passed < delivered; passed = delivered }
          store(RELEASED, passed, weak_if(RELEASE_WITHOUT_FENCE)); /* mr_reader_release */
          wake(WRITER)
       :: passed == delivered ->
          if
          :: has_ended -> break
          :: else -> /* arm, in reader.c */
             seen = passed;
             arm(READER, weak_if(READER_ARMS_WITHOUT_FENCE));
             if
             :: delivered > passed -> wake(READER)
             :: else ->
                if
                :: has_ended || cells[SEALED] -> wake(READER)
                :: else ->
                   if
                   :: accepted > passed && !is(READER_ASKS_FOR_NO_WATCH) -> wake(CONTROL)
                   :: else
                   fi
                fi
             fi;
             if
             :: sleep(READER)
             :: !is_stopped && passed == MESSAGES -> break
             fi
          fi
       fi
    :: d_step { /* mr_cursor_read gives what lies past the final count as dropped */
           cells[SEALED];
           require(drain_drops_none, is_aborted || final_count == accepted);
           passed = accepted
       }
       break
    od;
    timeout && (cells[SEALED] || !is_stopped); /* when all else is over */
    require(all_accounted, passed == accepted)
}

inline shut() /* mr_writer_shut */
{
    if
    :: d_step { !is_closed; is_closed = true }
       has_no_open_sources = true;
       wake(CONTROL);
       if
       :: !is(CLOSE_WAKES_NO_WRITER) -> wake(WRITER)
       :: else
       fi
    :: is_closed
    fi
}

proctype control()
{
    byte count, latest;
    bool was_closed, must_watch;
    do /* watch */
    :: arm(CONTROL, weak_if(CONTROL_ARMS_WITHOUT_FENCE));
       was_closed = has_no_open_sources; /* look */
       count = delivered;
       latest = accepted;
       if /* serve_readers */
       :: cells[READER] ->
          if
          :: count > seen || was_closed && count == latest -> wake(READER)
          :: else -> must_watch = latest > seen
          fi
       :: else
       fi;
       if
       :: must_halt || was_closed && (count == latest || is(DRAIN_ENDS_EARLY)) -> break
       :: else ->
          if
          :: d_step { must_watch || was_closed; must_watch = false; was_closed = false; latest = 0 }
             nap(CONTROL, delivered != count)
          :: d_step { !must_watch && !was_closed; count = 0; latest = 0 }
end:         sleep(CONTROL)
          fi
       fi
    od;
    atomic { count = 0; latest = 0; was_closed = false; must_watch = false }
    shut(); /* halt */
    has_halted = true;
    final_count = delivered; /* seal */
    store(SEALED, true, weak_if(SEAL_WITHOUT_FENCE));
    wake(READER)
}

proctype stopper() /* mr_run_ask */
{
end:
    d_step { is_stopped; must_halt = is_aborted }
    shut();
    wake(CONTROL)
}

proctype kernels()
{
end:
    do
    :: d_step { delivered < cells[DOORBELL] && !has_halted; delivered++ }
    od
}

init
{
    atomic {
        read_variant();
        run writer(); run reader(); run control(); run stopper();
        run kernels(); run memory()
    }
}
