/* One block makes two forks, one after the other, and idle blocks help with their tasks.
 * A helper may stop for good whenever the code lets it, so the owner can count on none. */
#include "common.inc"

/* Settings */
#define NO_HELPER 1
#define ONE_HELPER 2
#define TWO_HELPERS 3 /* which draw at any moment, as if a notice could always come */

/* Planted bugs, with one helper */
#define OFFERED_WITHOUT_RELEASE 4
#define TASK_WITHOUT_RELEASE 5
#define DRAW_NOT_ATOMIC 6
#define NOTICE_BELIEVED 7
#define RECORD_READ_BEFORE_DRAW 8
#define COUNTED_BEFORE_NEXT_DRAW 9
#define COUNT_NOT_RESET 10
#define BARRIER_AWAITS_ONE_PHASE 11
#define LAP_COMES_ROUND 12
#define OWNER_AWAITS_NO_HELPER 13
#define OWNER_STOPS_DRAWING 14
#define HELPER_STOPS_AFTER_DRAW 15
#define EACH_LAUNCH_HEEDS_OLD_NOTICE 16

promise(right_record);
promise(run_once);
promise(earlier_phases_seen);
promise(all_work_seen); /* by the owner, when its fork returns */

/* Fork 1 has phases of 2, 2 and 1 tasks, and fork 2 has phases of 1 and 2. In both, the first two
 * phases are on offer. */
#define total(fork) (fork == 1 -> 5 : 3)
#define tasks(fork, phase) (fork == 2 && phase == 0 -> 1 : 2)
#define end_offered(fork) (tasks(fork, 0) + 2)
#define phase_of(fork, task) (task >= end_offered(fork) -> 2 : task >= tasks(fork, 0))
#define earlier(fork, task) \
    (task >= end_offered(fork) -> task : (task >= tasks(fork, 0) -> tasks(fork, 0) : 0))

#define RECORD 4   /* the words before it are the offered tasks', which also serve as cells */
#define FINISHED 5 /* one for each phase */
#define DRAW 7
#define NOTICE 8
#define WORDS 9
#include "memory.inc"

/* The halves of a draw have four bits here, so the lower one soon carries into the upper. */
#define next_of(draw) ((draw) & 15)
#define is_task(draw) (next_of(draw) < (draw) >> 4)

#define sees(task, count) (task >= count || load(task) == record)
#define sees_first(count) (sees(0, count) && sees(1, count) && sees(2, count) && sees(3, count))

#define has_lap(task, count) (sees(task, count) || is(LAP_COMES_ROUND) && load(task))
#define first_have_lap(count) \
    (has_lap(0, count) && has_lap(1, count) && has_lap(2, count) && has_lap(3, count))

/* mr_tasks_await */
#define is_over(phase, count) (phase >= count || load(FINISHED + phase) >= tasks(record, phase))
#define are_over(count) \
    (is_over(1, count) && (is_over(0, count) || count == 2 && is(BARRIER_AWAITS_ONE_PHASE)))

byte fork;    /* the one that is running */
byte begun;   /* a bit for each of its tasks */
byte notices; /* stands for the clock */

inline run_task(task) /* mr_task_run */
{
    d_step {
        require(right_record, record == fork && task < total(fork));
        require(run_once, !(begun & 1 << task));
        begun = begun | 1 << task;
        phase = phase_of(record, task)
    }
    if
    :: d_step { /* mr_barrier */
           are_over(phase); /* [task] */
           require(earlier_phases_seen, sees_first(earlier(record, task)))
       }
    :: d_step { /* mr_cells_read */
           first_have_lap(earlier(record, task));
           require(earlier_phases_seen, sees_first(earlier(record, task)))
       }
    :: skip /* it needs nothing of the earlier phases */
    fi;
    if
    :: phase < 2 -> post(task, record)
    :: else
    fi
}

inline take_draw()
{
    d_step {
        poster[DRAW] != _pid;
        draw = mem[DRAW];
        mem[DRAW] = draw + !is(DRAW_NOT_ATOMIC)
    }
    if
    :: is(DRAW_NOT_ATOMIC) -> mem[DRAW] = draw + 1
    :: else
    fi
}

inline count_finished()
{
    d_step { /* [task] */
        fence_unless(TASK_WITHOUT_RELEASE) && poster[FINISHED + phase] != _pid;
        mem[FINISHED + phase]++;
        phase = 0
    }
}

inline give_notice() /* mr_tasks_give_notice, which may pass the stores before it */
{
    d_step {
        if
        :: is_owner && is_task(draw + 1) && !is(TWO_HELPERS) ->
           notices++; post(NOTICE, notices)
        :: else
        fi
    }
}

inline drain() /* mr_tasks_run, as far as the end of the offer */
{
    do
    :: is_task(draw) ->
       run_task(next_of(draw));
       if
       :: !is(COUNTED_BEFORE_NEXT_DRAW) -> take_draw(); count_finished(); give_notice()
       :: is(COUNTED_BEFORE_NEXT_DRAW) -> count_finished(); take_draw(); give_notice()
       :: !is_owner || is(OWNER_STOPS_DRAWING) -> draw = 0; count_finished()
       :: !is_owner && is(HELPER_STOPS_AFTER_DRAW) -> take_draw(); draw = 0; count_finished()
       fi
    :: else -> break
    od;
    draw = 0
}

inline offer() /* mr_tasks_offer */
{
    d_step {
        draw = end_offered(fork) << 4;
        post(RECORD, fork);
        if
        :: is(COUNT_NOT_RESET) && fork == 2
        :: else -> post(FINISHED, 0); post(FINISHED + 1, 0)
        fi
    }
    d_step { fence_unless(OFFERED_WITHOUT_RELEASE); post(DRAW, draw + 1) } /* [fork] */
    give_notice()
}

proctype owner() /* mr_tasks_run_own */
{
    bool is_owner = true;
    byte record, draw, phase;
    do
    :: d_step { fork < 2; fork++; record = fork; begun = 0 }
       offer();
       drain();
       if
       :: end_offered(fork) < total(fork) -> run_task(end_offered(fork))
       :: else
       fi;
       d_step {
           are_over(2) || is(OWNER_AWAITS_NO_HELPER);
           require(all_work_seen, sees_first(end_offered(fork)));
           phase = 0
       }
    :: else -> break
    od
}

proctype helper() /* mr_tasks_help_while_idle */
{
    bool is_owner = false;
    byte record, draw, phase, seen_notice;
    do
    :: d_step { /* mr_tasks_find */
           load(NOTICE) != seen_notice || is(TWO_HELPERS) && next_of(mem[DRAW]) <= mem[DRAW] >> 4;
           seen_notice = load(NOTICE);
           record = (is(RECORD_READ_BEFORE_DRAW) -> load(RECORD) : 0)
       }
       take_draw(); /* [fork] */
       d_step {
           draw = (is(NOTICE_BELIEVED) -> draw | 240 : draw);
           record = (is_task(draw) && !is(RECORD_READ_BEFORE_DRAW) -> load(RECORD) : record)
       }
       drain();
       record = 0
    :: /* The next launch's block takes its place: mr_tasks_prepare. */
       seen_notice = (is_task(mem[DRAW]) || is(EACH_LAUNCH_HEEDS_OLD_NOTICE) -> 0 : load(NOTICE))
    :: seen_notice = 0; break
    od
}

init
{
    atomic {
        read_variant();
        run memory(); run owner();
        if
        :: is(NO_HELPER)
        :: is(TWO_HELPERS) -> run helper(); run helper()
        :: else -> run helper()
        fi
    }
}
