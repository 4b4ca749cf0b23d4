/* Keeps one pipeline's kernels on the device while they are wanted, launch after launch. */
#ifndef MILLRACE_RUNTIME_RELAY_H
#define MILLRACE_RUNTIME_RELAY_H

#include "roster.h"

/* The keeper's alone while the pipeline is attached to it, but for the atomics. */
struct mr_relay {
    mr_pipeline *next; /* in the keeper's list */
    uint32_t hop_count;
    struct mr_program *programs[MR_MAX_HOPS];
    struct mr_launch launches[MR_MAX_HOPS];
    _Atomic uint64_t number;    /* of the latest launch */
    _Atomic uint64_t rested_at; /* the pipeline's `pauses` when its kernels were last kept away */
    uint32_t running[2];        /* for each side, a bit for each hop */
    uint64_t launched_ns, active_ns;
    uint64_t accepted; /* at the last look */
    bool is_serial;    /* the latest launch's kernels could not overlap */
    struct mr_roster roster;
};

/* Loads every kernel and writes the plan. Both need the keeper's hold. */
int mr_relay_prepare(mr_pipeline *pipeline);
void mr_relay_unload(mr_pipeline *pipeline);

/* Launches or retires the kernels as needed. Returns when it next needs a look, or MR_NEVER. */
uint64_t mr_relay_serve(mr_pipeline *pipeline, bool is_held);

static inline bool mr_relay_is_running(const struct mr_relay *relay)
{
    return relay->running[0] || relay->running[1];
}

/* Raises the control flag for launches up to `number`. Any thread; safe in a signal handler. */
void mr_relay_recall(mr_pipeline *pipeline, uint64_t number);

/* These read only mapped memory. Any thread. */
bool mr_hop_has_answered(const mr_pipeline *pipeline, uint32_t hop);
bool mr_hop_is_resident(const mr_pipeline *pipeline, uint32_t hop);
bool mr_relay_is_resident(const mr_pipeline *pipeline);
/* The device's clock when the hop was last led; it moves about every millisecond. */
uint64_t mr_hop_heartbeat(const mr_pipeline *pipeline, uint32_t hop);

#endif
