/* The launcher, and the kernels of a producer and a consumer: leases, giving way, and the control
 * flag. There is no limit to the launches. The stream must move, and then the kernels must leave.
 * That the launcher wakes when it has to is for parking.pml to show. */
#include "common.inc"

/* Settings. Each is searched with the lease on and off. */
#define ANY_ORDER 1
#define ONE_KERNEL 2 /* the device runs one kernel at a time, in any order */
#define BLOCKING 3   /* a launch returns when its kernel has ended: CUDA_LAUNCH_BLOCKING=1 */
#define HALT 4       /* as ANY_ORDER, and the control flag comes at any moment */

/* Planted bugs */
#define NEVER_GIVES_WAY 5 /* with one kernel at a time */
#define LEAVES_WITH_NOTHING_DONE 6
#define RETIRE_COVERS_NEXT_LAUNCH 7
#define CONTROL_FLAG_READ_ONCE 8

#define is_one_at_a_time (is(ONE_KERNEL) || is(NEVER_GIVES_WAY))

#define MESSAGES (is(HALT) -> 1 : 2)

bool has_lease;
byte accepted;
byte fetched, delivered; /* the messages that each hop has finished */

/* Launch numbers are kept small: a new launch is always 2, and takes 1 from every older number. */
#define LATEST 2
#define ALL 255
#define age(n) n = (n == ALL || n == 0 -> n : n - 1)
byte retire;   /* the control flag */
byte ended[2]; /* for each hop */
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

/* ---- The launcher: mr_residency_serve ---- */

#define has_work (delivered < accepted)
#define must_rest (retire == ALL)
#define is_current (on_side(running, latest_side) == 3 && retire < LATEST)
#define may_launch ((has_lease || !is_current) && !on_side(running, 1 - latest_side))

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
        :: !is(RETIRE_COVERS_NEXT_LAUNCH) -> age(retire)
        :: else
        fi;
        age(ended[0]); age(ended[1]);
        launch_hop(0)
    }
    atomic { !is(BLOCKING) || !queued; launch_hop(1) }
    !is(BLOCKING) || !queued
}

proctype launcher()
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
       retire = (retire > LATEST -> retire : LATEST); /* keep_away */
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
#define is_alone (!(present & 5 << 1 - hop) && !is(NEVER_GIVES_WAY))
#define must_leave (ended[hop] >= number)

inline run_batch()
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

/* Whatever time-out there is may end at any moment. */
proctype kernel(bit side; bit hop)
{
end:
    atomic { /* mr_launch_open and mr_block_enter */
        queued & me && !(is_one_at_a_time && present);
        present = present | me;
        ended[hop] = max(max(ended[hop], retire), number - 1);
        if
        :: must_leave -> leave(); goto end
        :: else
        fi
    }
    if /* mr_work takes what there is before it looks at `ended` */
    :: atomic { has_input && !is(LEAVES_WITH_NOTHING_DONE); run_batch() }
    :: !has_input || is(LEAVES_WITH_NOTHING_DONE)
    fi;
    do /* mr_worker_must_leave */
    :: atomic { has_input; run_batch() }
    :: d_step { !must_leave && (has_lease || is_alone); ended[hop] = number } /* mr_launch_end */
    :: d_step { /* mr_launch_check_hops */
           !must_leave && retire >= number && !is(CONTROL_FLAG_READ_ONCE);
           ended[0] = max(ended[0], retire);
           ended[1] = max(ended[1], retire)
       }
    :: atomic { must_leave; leave(); goto end }
    od
}

proctype control() /* halt */
{
end:
    atomic { is(HALT); retire = ALL }
    !present /* mr_any_hop_is_resident */
}

init
{
    atomic {
        read_variant();
        if
        :: has_lease = true
        :: has_lease = false
        fi;
        run writer(); run launcher(); run control();
        run kernel(0, 0); run kernel(0, 1); run kernel(1, 0); run kernel(1, 1)
    }
}
