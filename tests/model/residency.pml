/* The keeper, and the leaders of a producer and a consumer: leases, taking turns, and the control
 * flag. There is no limit to the launches. The stream must move, and then the kernels must leave.
 * That the keeper wakes when it has to is for parking.pml to show. */
#include "common.inc"

/* Settings. Each is searched with the lease on and off. */
#define ANY_ORDER 1
#define ONE_KERNEL 2 /* the device runs one kernel at a time, in any order */
#define BLOCKING 3   /* a launch returns when its kernel has ended: CUDA_LAUNCH_BLOCKING=1 */
#define HALT 4       /* as ANY_ORDER, and the steward raises the control flag at any moment */

/* Planted bugs */
#define NEVER_GIVES_WAY 5 /* with one kernel at a time */
#define LEAVES_WITH_NOTHING_DONE 6
#define RECALL_COVERS_NEXT_LAUNCH 7

#define is_one_at_a_time (is(ONE_KERNEL) || is(NEVER_GIVES_WAY))

#define MESSAGES (is(HALT) -> 1 : 2)

bool has_lease;
byte accepted;
byte fetched, delivered; /* the heads of the bells out of the two hops */

/* Launch numbers are kept small: a new launch is always 2, and takes 1 from every older number. */
#define LATEST 2
#define ALL 255
#define age(n) n = (n == ALL || n == 0 -> n : n - 1)
byte retire, retire_copy; /* the control flag, and the producer's copy */
byte newest[2];           /* for each hop */
bool has_leader[2];       /* the batons */
bit latest_side;

/* For each side and hop */
#define at(side, hop) (2 * (side) + (hop))
byte queued;   /* a bit for each kernel that was launched and has not ended */
byte present;  /* and for each that has entered and not said that it left */
#define on_side(set, side) (set >> at(side, 0) & 3)

proctype writer()
{
end:
    do
    :: d_step { accepted < MESSAGES; accepted++ }
    od
}

/* ---- The keeper: mr_relay_serve ---- */

#define has_work (delivered < accepted)
#define must_rest (retire == ALL)
#define is_whole (on_side(running, latest_side) == 3 && retire < LATEST)
#define may_launch ((has_lease || !is_whole) && !on_side(running, 1 - latest_side))

inline launch_hop(hop)
{
    queued = queued | 1 << at(latest_side, hop)
}

inline launch()
{
    atomic {
        running = 0;
        latest_side = 1 - latest_side;
        if
        :: !is(RECALL_COVERS_NEXT_LAUNCH) -> age(retire)
        :: else
        fi;
        age(retire_copy); age(newest[0]); age(newest[1]);
        launch_hop(0)
    }
    atomic { !is(BLOCKING) || !queued; launch_hop(1) }
    !is(BLOCKING) || !queued
}

proctype keeper()
{
    byte running; /* as of its latest look */
    do
    :: atomic { !must_rest; running = queued } /* reap; with no work, the idle time is not over */
       if
       :: may_launch ->
          launch();
          if
          :: has_work && !must_rest ->
accept:      skip /* for ever, this is a livelock */
          :: else
          fi
       :: else -> atomic { running != queued || !has_work || must_rest; running = 0 }
       fi
    :: must_rest || !has_work ->
       retire = (retire > LATEST -> retire : LATEST); /* mr_seat_recall */
       if
       :: has_work && !must_rest
       :: !queued ->
end:      has_work && !must_rest
       fi
    od
}

/* ---- A kernel, of one block ---- */

#define number (side == latest_side -> LATEST : LATEST - 1)
#define me (1 << at(side, hop))
#define has_input (hop -> delivered < fetched : fetched < accepted)
#define flag (hop -> retire_copy : retire)
#define is_recalled (flag >= number) /* mr_leader_is_recalled */

/* mr_leader_must_leave. Whatever time-out there is may end at any moment. */
#define is_alone (!has_leader[1 - hop] && !is(NEVER_GIVES_WAY))
#define must_leave (newest[hop] > number || has_lease || is_alone)

inline run_job() /* mr_leader_dispatch or mr_leader_help, through to mr_leader_announce */
{
    if
    :: hop -> delivered++
    :: else -> fetched++
    fi
}

inline leave() /* mr_block_leave */
{
    present = present & ~me;
    queued = queued & ~me
}

proctype kernel(bit side; bit hop)
{
end:
    atomic { /* mr_block_enter */
        queued & me && !(is_one_at_a_time && present);
        present = present | me;
        newest[hop] = (newest[hop] > number -> newest[hop] : number)
    }
    if /* mr_baton_await */
    :: atomic { has_leader[hop]; leave(); goto end }
    :: atomic { !has_leader[hop]; has_leader[hop] = true }
    fi;
    do /* a round of mr_leader_next */
    :: atomic { is_recalled; retire_copy = flag; break }
    :: atomic { has_input; run_job() } /* even once recalled, which it read a while ago */
    :: atomic {
           must_leave && !is_recalled;
           if
           :: has_input && !is(LEAVES_WITH_NOTHING_DONE) -> run_job()
           :: else
           fi;
           break
       }
    od;
    atomic { has_leader[hop] = false; leave(); goto end } /* mr_leader_end */
}

proctype steward() /* halt */
{
end:
    atomic { is(HALT); retire = ALL }
    !present /* mr_relay_is_resident */
}

init
{
    atomic {
        read_variant();
        if
        :: has_lease = true
        :: has_lease = false
        fi;
        run writer(); run keeper(); run steward();
        run kernel(0, 0); run kernel(0, 1); run kernel(1, 0); run kernel(1, 1)
    }
}
