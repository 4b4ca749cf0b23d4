/* A device: a pipeline's presence on one device. Seats share the queues' host memory, and nothing
 * else; one device may have several. */
#ifndef MILLRACE_RUNTIME_LAUNCH_CONTEXT_H
#define MILLRACE_RUNTIME_LAUNCH_CONTEXT_H

#include "in_flight.h"

/* The launcher's alone while the pipeline is attached to it, but for what is atomic or fixed. */
struct mr_seat {
    const struct mr_device *device;
    uint32_t index;                     /* among the pipeline's devices */
    struct mr_control *_Atomic control; /* a stop may look for it during the start */
    struct mr_plan *plan;               /* these three are on the device */
    struct mr_hop *hops;
    struct mr_bell *bells; /* for each queue, one for each hop */
    struct mr_program *programs[MR_MAX_HOPS];
    struct mr_launch launches[MR_MAX_HOPS];
    _Atomic uint64_t number; /* of the latest launch */
    uint32_t running[2];     /* for each side, a bit for each hop */
    uint64_t launched_ns;
    bool is_serial; /* the latest launch's kernels could not overlap */
    struct mr_roster roster;
};

/* Refuses what needs a single device, if the pipeline has several. */
int mr_seats_check(const mr_pipeline *pipeline);

/* On every device, loads the kernels and writes the plan. Both need the kernels quiesced. */
int mr_seats_prepare(mr_pipeline *pipeline);
void mr_seats_unload(mr_pipeline *pipeline);

/* Gives a queue to a session, or with NULL takes it back and forgets all about it. Needs the hold.
 */
int mr_plan_set_session(mr_pipeline *pipeline, uint32_t index, const struct mr_lane *lane);

static inline bool mr_seat_is_running(const struct mr_seat *seat)
{
    return seat->running[0] || seat->running[1];
}

/* Raises the control flag for launches up to `number`. Any thread; safe in a signal handler. */
static inline void mr_seat_recall(struct mr_seat *seat, uint64_t number)
{
    struct mr_control *control = seat->control;
    if (control)
        mr_atomic_max(&control->retire, number);
}

#endif
