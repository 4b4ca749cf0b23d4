/* The launcher parks and sleeps, while a writer commits or the control thread halts. All the
 * kernels are one process here, since residency.pml shows how they take turns. */
#include "common.inc"

/* Settings */
#define STREAM 1
#define HALT 2 /* the control thread raises the control flag at any moment */

/* Planted bugs, in a stream */
#define PARKS_WITHOUT_FENCE 3
#define PARKS_WITHOUT_LAST_LOOK 4
#define LAUNCHER_ARMS_AFTER_LOOKING 5
#define LOOKS_BEFORE_ACCEPTING 6

#define MESSAGES 3

#define LAUNCHER 1
#define WAKERS 1
#define PARKED 2
#define DOORBELL 3
#define CELLS 4
#include "host.inc"

byte accepted, delivered;
bool is_running, must_retire, must_rest;

proctype writer() /* mr_writer_commit */
{
    bool was_parked;
    do
    :: d_step { accepted < MESSAGES; was_parked = is(LOOKS_BEFORE_ACCEPTING) && cells[PARKED] }
       d_step { empty_buffer(_pid); accepted++ }
       store(DOORBELL, accepted, RELEASE);
       if /* [park] */
       :: (is(LOOKS_BEFORE_ACCEPTING) -> was_parked : cells[PARKED]) ->
          d_step { was_parked = cells[PARKED]; store(PARKED, false, SEQ_CST) }
          if
          :: was_parked -> wake(LAUNCHER)
          :: else
          fi
       :: else
       fi
    :: true -> break
    od;
    delivered == accepted || must_rest /* the last must come out with none to push it */
}

#define has_work (delivered < accepted)

inline settle_parking() /* [park] */
{
    if /* with no work, the idle time may or may not be over */
    :: is_wanted = true
    :: !has_work ->
       store(PARKED, true, weak_if(PARKS_WITHOUT_FENCE));
       is_wanted = has_work && !is(PARKS_WITHOUT_LAST_LOOK)
    fi;
    if
    :: is_wanted -> store(PARKED, false, SEQ_CST)
    :: else
    fi
}

proctype launcher() /* launcher_main and mr_residency_serve */
{
    bool is_wanted;
    do
    :: if
       :: !is(LAUNCHER_ARMS_AFTER_LOOKING) -> arm(LAUNCHER, SEQ_CST)
       :: else
       fi;
       if
       :: must_rest -> is_wanted = false
       :: else -> settle_parking()
       fi;
       if
       :: is_wanted ->
          if
          :: !is_running -> d_step { is_running = true; must_retire = false } /* launch */
          :: else
          fi;
          nap(LAUNCHER, !is_running || !has_work || must_rest)
       :: else ->
          must_retire = true; /* keep_away */
          if
          :: is(LAUNCHER_ARMS_AFTER_LOOKING) -> arm(LAUNCHER, SEQ_CST)
          :: else
          fi;
          if
          :: is_running -> nap(LAUNCHER, !is_running)
          :: else ->
end:         sleep(LAUNCHER)
          fi
       fi
    od
}

proctype control() /* halt */
{
end:
    atomic { is(HALT); must_rest = true }
    wake(LAUNCHER);
    !is_running
}

proctype kernels()
{
end:
    do
    :: d_step { is_running && delivered < cells[DOORBELL]; delivered++ }
    :: d_step { is_running && (must_retire || must_rest); is_running = false }
    od
}

init
{
    atomic {
        read_variant();
        run writer(); run launcher(); run control(); run kernels(); run memory()
    }
}
