/* Two workers run two batches through a stage whose steps go in order. A step or a run may yield,
 * and a message may be cut into slices. Each of those splits its batch, unless too many are in
 * flight. The ring is a set here, and turns.pml has the orderings of a wait for the turn. */
#include "common.inc"

/* Settings */
#define ANY_MESSAGE 1
#define ENDLESS_MESSAGE 2 /* one goes on for as long as any before it has no completion */

/* Planted bugs, with any message */
#define REST_SENT_WITHOUT_RELEASE 3
#define REST_NOT_SAVED 4
#define REST_SAVED_AGAIN 5
#define REST_STARTS_LATE 6
#define REST_ALSO_KEPT 7
#define REST_ASKS_FOR_TURN 8
#define REST_FORGETS_TURN 9
#define TURN_PASSED_AT_SPLIT 10
#define STEPS_GO_ON_PAST_YIELD 11
#define REST_NOT_COUNTED 12
#define LIMIT_IGNORED 13
/* with an endless one */
#define YIELD_DOES_NOT_SPLIT 14
#define CUT_DOES_NOT_SPLIT 15

#define has_endless (is(ENDLESS_MESSAGE) || variant >= YIELD_DOES_NOT_SPLIT)

promise(in_order); /* each step sees the state that the one before has left */
promise(right_batch);
promise(completed_once);
promise(counted); /* the count is that of the batches in flight, and within its limit */

#define MESSAGES 4
#define FIRST_BATCH 3 /* has this many of them, and the second has the rest */
#define ENDLESS 1
#define MOST_BATCHES (has_endless -> MESSAGES : 3)

#define STATE MESSAGES /* the source's. The words before it are the messages' struct mr_saved. */
#define WORDS 5
#include "memory.inc"

/* A message's states. One that has yielded is as it was. */
#define UNTOUCHED 0
#define STEPPED 1
#define CUT 2
#define JOINING 3
#define DONE 4

/* A batch's phases */
#define FRESH 1
#define HAS_TURN 2
#define IN_TURN 3
#define RUNNING 4
#define SLICING 5
#define WRITING_BACK 6

#define GIVEN 1
#define AWAITED 2

/* By a batch's first message: */
byte ring[MESSAGES], ring_end[MESSAGES], turns[MESSAGES + 1];

byte batches = 2;
byte interruptions = 2; /* that are left: yields and cuts */
byte truth[MESSAGES];   /* each message's state, wherever it is */
byte completed;         /* a bit for each */
#define are_completed(count) ((~completed & (1 << (count)) - 1) == 0)

#define each_from(start) for (i : start .. end - 1)
#define is_to_run(i) \
    (states[i] == UNTOUCHED || phase != IN_TURN && (states[i] == STEPPED || states[i] == JOINING))
#define may_interrupt (interruptions && (!has_endless || i == ENDLESS))
#define holds_endless(at) \
    (has_endless && ring[at] >= IN_TURN && at <= ENDLESS && ENDLESS < ring_end[at])

inline advance(state)
{
    states[i] = state;
    truth[i] = state
}

inline save() /* mr_batch_save */
{
    each_from(first) { post(i, states[i]) }
    i = 0
}

inline give_up()
{
    for (i : 0 .. MESSAGES - 1) { states[i] = 0 }
    i = 0; first = 0; end = 0; phase = 0; kept = 0
}

inline receive(at)
{
    d_step {
        ring[at] && (!holds_endless(at) || are_completed(ENDLESS));
        first = at; end = ring_end[at]; phase = ring[at];
        ring[at] = 0; ring_end[at] = 0;
        each_from(first) { /* mr_batch_restore */
            states[i] = load(i);
            require(right_batch, states[i] == truth[i])
        }
        i = 0
    }
}

inline suspend(as) /* mr_batch_suspend */
{
    d_step { save() }
    d_step { fence; ring[first] = as; ring_end[first] = end; give_up() } /* [hop] */
    goto end_idle
}

inline pass_turn() /* mr_turn_pass */
{
    d_step { /* [turn] */
        fence;
        if
        :: turns[end] == AWAITED -> ring[end] = HAS_TURN
        :: else
        fi;
        turns[end] = GIVEN
    }
}

/* mr_batch_split keeps the messages below `kept`. It clears that if it cannot. */
inline split()
{
    d_step { /* mr_batch_add */
        if
        :: kept > first && kept < end && (batches < MOST_BATCHES || is(LIMIT_IGNORED)) ->
           batches = batches + !is(REST_NOT_COUNTED);
           require(counted, batches <= MOST_BATCHES);
           if
           :: !is(REST_NOT_SAVED) -> save()
           :: else
           fi
        :: else -> kept = 0
        fi
    }
    if
    :: kept ->
       d_step { /* [hop] */
           fence_unless(REST_SENT_WITHOUT_RELEASE);
           i = kept + (is(REST_STARTS_LATE) && kept + 1 < end);
           ring_end[i] = end;
           if
           :: phase == IN_TURN && is(REST_ASKS_FOR_TURN) -> ring[i] = FRESH
           :: phase == IN_TURN && is(REST_FORGETS_TURN) -> ring[i] = RUNNING
           :: else -> ring[i] = phase
           fi;
           i = 0
       }
       if
       :: is(REST_SAVED_AGAIN) -> d_step { save() }
       :: is(TURN_PASSED_AT_SPLIT) && phase == IN_TURN -> pass_turn()
       :: else
       fi;
       end = (is(REST_ALSO_KEPT) -> end : kept)
    :: else
    fi
}

/* mr_run_messages. Outside the turn, each message may be another group's. */
inline run_messages()
{
    i = first;
    do
    :: d_step { i < end && !is_to_run(i); i++ }
    :: d_step {
           i < end && is_to_run(i) && phase == IN_TURN;
           require(in_order, load(STATE) == i);
           post(STATE, i + 1);
           advance(STEPPED);
           i++
       }
    :: d_step { i < end && is_to_run(i) && phase == RUNNING; advance(DONE); i++ }
    :: d_step {
           i < end && states[i] == STEPPED && phase == RUNNING && may_interrupt;
           interruptions--;
           advance(CUT);
           i++
       }
    :: d_step { /* it yields, or the time slice ends before it */
           i < end && is_to_run(i) && may_interrupt;
           interruptions--;
           i = (phase == IN_TURN && !is(STEPS_GO_ON_PAST_YIELD) -> end : i + 1)
       }
    :: i == end -> break
    od;
    i = 0
}

inline find_first(holds)
{
    kept = first;
    do
    :: kept < end && !(holds) -> kept++
    :: else -> break
    od;
    skip
}

inline put_rest_aside() /* mr_put_rest_aside */
{
    kept = (is(YIELD_DOES_NOT_SPLIT) -> first : kept);
    split();
    if
    :: d_step { kept; kept = 0; phase = RUNNING }
    :: else -> suspend(phase)
    fi
}

inline single_out_cut() /* mr_single_out_cut */
{
    kept = (is(CUT_DOES_NOT_SPLIT) -> first : max(kept, first + 1));
    split();
    d_step { phase = (!kept || states[first] == CUT -> SLICING : WRITING_BACK); kept = 0 }
    if
    :: has_endless && phase == SLICING -> suspend(SLICING) /* a slice yields */
    :: else
    fi
}

proctype worker()
{
    byte first, end, phase, kept, i;
    byte states[MESSAGES];
end_idle:
    if
    :: receive(0) :: receive(1) :: receive(2) :: receive(3)
    fi;
    do /* mr_run_rest */
    :: d_step { phase == HAS_TURN || phase == FRESH && turns[first] == GIVEN; phase = IN_TURN }
    :: d_step { /* mr_turn_take */
           phase == FRESH && turns[first] != GIVEN;
           turns[first] = AWAITED;
           ring_end[first] = end;
           give_up()
       }
       goto end_idle
    :: d_step { /* mr_slices_run, of which pieces.pml shows the rest */
           phase == SLICING;
           each_from(first) { advance((states[i] == CUT -> JOINING : states[i])) }
           phase = RUNNING
       }
    :: phase == IN_TURN || phase == RUNNING -> /* mr_run_batch */
       run_messages();
       d_step { find_first(is_to_run(kept)) }
       if
       :: kept < end -> put_rest_aside()
       :: kept == end && phase == IN_TURN -> pass_turn(); d_step { kept = 0; phase = RUNNING }
       :: else ->
          d_step { find_first(states[kept] == CUT) }
          if
          :: kept < end -> single_out_cut()
          :: else -> phase = WRITING_BACK
          fi
       fi
    :: d_step { /* mr_batch_complete */
           phase == WRITING_BACK && fence;
           each_from(first) {
               require(completed_once, truth[i] == DONE && !(completed & 1 << i));
               completed = completed | 1 << i
           }
           batches--;
           require(counted, batches || are_completed(MESSAGES));
           give_up()
       }
       goto end_idle
    od
}

proctype reader()
{
    are_completed(MESSAGES);
    require(counted, batches == 0)
}

init
{
    atomic {
        read_variant();
        turns[0] = GIVEN;
        ring[0] = FRESH; ring_end[0] = FIRST_BATCH;
        ring[FIRST_BATCH] = FRESH; ring_end[FIRST_BATCH] = MESSAGES;
        run worker(); run worker(); run reader(); run memory()
    }
}
