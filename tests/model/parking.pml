/* The keeper parks and sleeps, while a writer commits or the steward halts. All the kernels are one
 * process here, since residency.pml shows how they take turns. */
#include "common.inc"

/* Settings */
#define STREAM 1
#define HALT 2 /* the steward raises the control flag at any moment */

/* Planted bugs, in a stream */
#define PARKS_WITHOUT_FENCE 3
#define PARKS_WITHOUT_LAST_LOOK 4
#define KEEPER_ARMS_AFTER_LOOKING 5
#define ROUSE_BEFORE_ACCEPT 6

#define MESSAGES 3

#define KEEPER 1
#define WAKERS 1
#define PARKED 2
#define HEAD 3
#define CELLS 4
#include "host.inc"

byte accepted, delivered;
bool is_running, is_recalled, must_rest;

proctype writer() /* mr_writer_commit */
{
    bool was_parked;
    do
    :: d_step { accepted < MESSAGES; was_parked = is(ROUSE_BEFORE_ACCEPT) && cells[PARKED] }
       d_step { empty_buffer(_pid); accepted++ }
       store(HEAD, accepted, RELEASE);
       if /* mr_keeper_rouse */
       :: (is(ROUSE_BEFORE_ACCEPT) -> was_parked : cells[PARKED]) -> wake(KEEPER)
       :: else
       fi
    :: true -> break
    od;
    delivered == accepted || must_rest /* the last must come out with none to push it */
}

#define has_work (delivered < accepted)

inline settle_parking()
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

proctype keeper() /* keeper_main and mr_relay_serve */
{
    bool is_wanted;
    do
    :: if
       :: !is(KEEPER_ARMS_AFTER_LOOKING) -> arm(KEEPER, SEQ_CST)
       :: else
       fi;
       if
       :: must_rest -> is_wanted = false
       :: else -> settle_parking()
       fi;
       if
       :: is_wanted ->
          if
          :: !is_running -> d_step { is_running = true; is_recalled = false } /* launch */
          :: else
          fi;
          nap(KEEPER, !is_running || !has_work || must_rest)
       :: else ->
          is_recalled = true; /* mr_seat_recall */
          if
          :: is(KEEPER_ARMS_AFTER_LOOKING) -> arm(KEEPER, SEQ_CST)
          :: else
          fi;
          if
          :: is_running -> nap(KEEPER, !is_running)
          :: else ->
end:         sleep(KEEPER)
          fi
       fi
    od
}

proctype steward() /* halt */
{
end:
    atomic { is(HALT); must_rest = true }
    wake(KEEPER);
    !is_running
}

proctype kernels()
{
end:
    do
    :: d_step { is_running && delivered < cells[HEAD]; delivered++ }
    :: d_step { is_running && (is_recalled || must_rest); is_running = false }
    od
}

init
{
    atomic { read_variant(); run writer(); run keeper(); run steward(); run kernels(); run memory() }
}
