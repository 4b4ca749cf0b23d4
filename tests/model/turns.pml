/* The batches of one source reach a stage in any order, and must take their steps in order.
 * A batch is one message. The ring is a set here, since ring.pml shows that it loses nothing. */
#include "common.inc"

/* Settings */
#define THREE_WORKERS 1
#define ONE_WORKER 2

/* Planted bugs, with three workers */
#define WAITER_IGNORES_SWAP 3
#define PASSER_IGNORES_SWAP 4
#define PASSED_WITHOUT_RELEASE 5
#define SAVED_WITHOUT_RELEASE 6
#define SUSPENDED_WITHOUT_RELEASE 7
#define PASSED_WHEN_SUSPENDED 8
#define TURN_HAS_NO_NUMBER 9
/* with one */
#define WAITS_FOR_EVER 10

#define has_one_worker (is(ONE_WORKER) || is(WAITS_FOR_EVER))

promise(in_order); /* each step sees the state that the one before has left */
promise(right_batch);

#define BATCHES 5
#define ENTRIES 3

#define STATE 0 /* the source's: how many steps it has had */
#define SAVED(batch) (1 + (batch) % ENTRIES)
#define WORDS 4
#include "memory.inc"

#define given(batch) (is(TURN_HAS_NO_NUMBER) -> 2 * (batch > 0) : 2 * (batch))
#define awaited(batch) (given(batch) + 1)
#define turn_of(batch) turns[(batch) % ENTRIES]

byte turns[ENTRIES];

#define FRESH 1
#define HAS_TURN 2
#define IN_TURN 3
byte ring[BATCHES]; /* the phase of each batch that is there */
byte done;          /* a bit for each */
#define are_done(count) ((~done & (1 << (count)) - 1) == 0)

proctype producer()
{
    byte sent;
    do
    :: d_step {
           sent < BATCHES && (sent < ENTRIES || are_done(sent + 1 - ENTRIES));
           ring[sent] = FRESH;
           sent++
       }
    :: are_done(BATCHES) -> break
    od
}

inline receive(which)
{
    d_step {
        ring[which];
        batch = which;
        phase = ring[which];
        ring[which] = 0;
        /* mr_batch_restore */
        require(right_batch, phase == FRESH || mem[SAVED(batch)] == batch + 1)
    }
}

inline take_turn() /* mr_turn_take */
{
    if
    :: turn_of(batch) == given(batch) /* [turn] */
    :: !is(WAITS_FOR_EVER) ->
       post(SAVED(batch), batch + 1);
       atomic { /* [turn] */
           fence_unless(SAVED_WITHOUT_RELEASE);
           if
           :: turn_of(batch) == given(batch) && !is(WAITER_IGNORES_SWAP) ->
              turn_of(batch) = awaited(batch)
           :: else -> turn_of(batch) = awaited(batch); batch = 0; phase = 0; goto end
           fi
       }
    fi
}

inline pass_turn() /* mr_turn_pass */
{
    d_step { /* [turn] */
        fence_unless(PASSED_WITHOUT_RELEASE);
        if
        :: turn_of(batch + 1) == awaited(batch + 1) && !is(PASSER_IGNORES_SWAP) ->
           ring[batch + 1] = HAS_TURN
        :: else
        fi;
        turn_of(batch + 1) = given(batch + 1)
    }
}

proctype worker() /* mr_consume */
{
    byte batch, phase;
end:
    do
    :: if
       :: receive(0) :: receive(1) :: receive(2) :: receive(3) :: receive(4)
       fi;
       if
       :: phase == FRESH -> take_turn()
       :: else
       fi;
       if
       :: d_step { phase != IN_TURN; post(SAVED(batch), batch + 1) } /* mr_batch_suspend */
          if
          :: is(PASSED_WHEN_SUSPENDED) -> pass_turn()
          :: else
          fi;
          d_step { /* [hop] */
              fence_unless(SUSPENDED_WITHOUT_RELEASE);
              ring[batch] = IN_TURN;
              batch = 0;
              phase = 0
          }
       :: d_step { require(in_order, load(STATE) == batch); post(STATE, batch + 1); phase = 0 }
          pass_turn();
          d_step { fence; done = done | 1 << batch; batch = 0 } /* [complete] */
       fi
    od
}

init
{
    atomic {
        read_variant();
        run producer(); run worker();
        if
        :: !has_one_worker -> run worker(); run worker()
        :: else
        fi;
        run memory()
    }
}
