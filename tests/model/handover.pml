/* One hop over several launches: the baton, the tickets, and jobs that outlive their launch.
 * A job is one message in two halves, and may yield between them. */
#include "common.inc"

/* Settings */
#define ANY_ORDER 1
#define ONE_BLOCK 2 /* the device runs one block at a time */

/* Planted bugs */
#define BATON_NOT_AWAITED 3
#define LEDGER_NOT_SAVED 4
#define TAKE_NOT_EXCLUSIVE 5
#define PROGRESS_NOT_SAVED 6
#define RETIRED_WHEN_TAKEN 7
#define SLOT_REUSED_EARLY 8
#define TICKETS_NOT_RESET 9
#define TICKET_DROPPED_ON_YIELD 10
#define WORKERS_NOT_DISMISSED 11
#define LEADER_NEVER_HELPS 12 /* with one block at a time */

promise(one_leader);
promise(run_once);           /* each half of each message, in order */
promise(announced_in_order); /* and only when it is finished */

#define JOBS 3
#define SLOTS 2
#define LAUNCHES 3
#define BLOCKS (2 + side) /* odd launches have two workers, and even ones have one */

#define POSTED 1
#define TAKEN 2
#define DONE 3
#define job_word(n, state) (4 * (n) + state)
#define job_state(n) job_states[(n) % SLOTS]

/* struct mr_hop. A job is the number of its next half, counted over all messages. */
byte baton, ended, hop_retired;
byte job_states[SLOTS], jobs[SLOTS];
byte ledger_posted, ledger_retired;
byte arrivals[2], departures[2], tickets[2];

byte announced;    /* the head of the bell out */
byte halves[JOBS]; /* that have been run */

/* The device */
byte launch_on[2]; /* for each side, the launch that has not finished, or 0 */
byte resident;
#define number launch_on[side]
#define has_room (!resident || !is(ONE_BLOCK) && !is(LEADER_NEVER_HELPS))

#define raise(word, value) word = (word > value -> word : value) /* mr_atomic_max */

inline enter() /* mr_block_enter */
{
    resident++;
    raise(tickets[side], hop_retired);
    arrivals[side]++
}

inline leave() /* mr_block_leave */
{
    resident--;
    departures[side]++;
    if
    :: departures[side] == BLOCKS ->
       arrivals[side] = 0;
       departures[side] = 0;
       tickets[side] = (is(TICKETS_NOT_RESET) -> tickets[side] : 0);
       number = 0
    :: else
    fi
}

/* ---- Jobs ---- */

#define may_take(n) (job_state(n) == job_word(n, POSTED))

inline take(n) /* mr_job_take, once may_take */
{
    job_state(n) = job_word(n, (is(TAKE_NOT_EXCLUSIVE) -> POSTED : TAKEN));
    job = jobs[n % SLOTS];
    ticket = n
}

inline run_half()
{
    require(run_once, job / 2 == ticket && halves[ticket] == job % 2);
    halves[ticket]++;
    job++
}

inline run_job() /* mr_hop_run, then mr_job_put_down or mr_leader_put_down */
{
    run_half();
    if
    :: job % 2 -> /* it yields */
       jobs[ticket % SLOTS] = job - is(PROGRESS_NOT_SAVED);
       job_state(ticket) = job_word(ticket, POSTED)
    :: job % 2 -> run_half(); job_state(ticket) = job_word(ticket, DONE)
    :: else -> job_state(ticket) = job_word(ticket, DONE)
    fi;
    job = 0
}

/* ---- A worker: mr_block_work and mr_job_await ---- */

inline draw()
{
    ticket = tickets[side];
    tickets[side]++
}

proctype worker(bit side)
{
    byte ticket, job;
end:
    atomic { arrivals[side] && arrivals[side] < BLOCKS && has_room; enter(); draw() }
    do
    :: d_step { job_state(ticket) >= job_word(ticket, DONE); draw() }
    :: d_step { may_take(ticket); take(ticket) } /* even once ended, which it read a while ago */
       atomic {
           run_job();
           if
           :: is(TICKET_DROPPED_ON_YIELD) -> draw()
           :: else
           fi
       }
    :: atomic { ended >= number; ticket = 0; leave(); goto end }
    od
}

/* ---- A leader ---- */

#define may_retire \
    (retired < posted && (job_state(retired) == job_word(retired, DONE) || \
                          job_state(retired) == job_word(retired, TAKEN) && is(RETIRED_WHEN_TAKEN)))
#define may_cut (posted < JOBS && posted - retired < SLOTS + is(SLOT_REUSED_EARLY))
#define may_take_oldest (retired < posted && may_take(retired))

/* A lease may end at any moment, or a successor come. The last launch stays until it is recalled,
 * so it has to finish whatever the others have left. */
#define may_give_up (number < LAUNCHES)

inline cut() /* mr_hop_cut and mr_ledger_add */
{
    jobs[posted % SLOTS] = 2 * posted;
    posted++
}

inline dismiss_workers() /* mr_block_live */
{
    raise(ended, number * !is(WORKERS_NOT_DISMISSED))
}

inline lead() /* mr_leader_next, with its steps in any order */
{
    do
    :: d_step { /* mr_leader_retire and mr_leader_announce */
           may_retire;
           require(announced_in_order, announced == retired && halves[retired] == 2);
           jobs[retired % SLOTS] = 0;
           retired++;
           announced = retired;
           hop_retired = retired
       }
    :: d_step { /* mr_leader_dispatch */
           may_cut;
           cut();
           job_state(posted - 1) = job_word(posted - 1, POSTED)
       }
    :: d_step { may_cut && posted == retired; ticket = posted; job = 2 * posted; cut() } /* kept */
       atomic { run_job(); ticket = 0 }
    :: d_step { /* mr_leader_help: with no workers, or as it is about to leave */
           may_take_oldest && (arrivals[side] == 1 || may_give_up) && !is(LEADER_NEVER_HELPS);
           take(retired)
       }
       atomic { run_job(); ticket = 0 }
    :: atomic { may_give_up || announced == JOBS; dismiss_workers(); break }
    od
}

proctype leader(bit side)
{
    byte ticket, job, posted, retired;
end:
    atomic { number && !arrivals[side] && has_room; enter() }
    if /* mr_baton_await */
    :: atomic { may_give_up; dismiss_workers(); leave(); goto end }
    :: d_step {
           baton == 0 || is(BATON_NOT_AWAITED);
           require(one_leader, baton == 0);
           baton = number;
           posted = ledger_posted; /* mr_leader_settle_in */
           retired = ledger_retired
       }
    fi;
    lead();
    atomic { /* mr_leader_end */
        ledger_posted = (is(LEDGER_NOT_SAVED) -> ledger_posted : posted);
        ledger_retired = retired;
        posted = 0;
        retired = 0;
        baton = 0;
        leave();
        goto end
    }
}

init /* launch, in relay.c */
{
    byte n;
    atomic {
        read_variant();
        run leader(0); run worker(0);
        run leader(1); run worker(1); run worker(1)
    }
    do
    :: d_step { n < LAUNCHES && !launch_on[(n + 1) % 2]; n++; launch_on[n % 2] = n }
    :: n == LAUNCHES && !launch_on[0] && !launch_on[1] && announced == JOBS -> break
    od
}
