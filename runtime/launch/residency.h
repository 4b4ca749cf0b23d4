/* Keeps one pipeline's kernels on its devices while they are wanted, launch after launch. */
#ifndef MILLRACE_RUNTIME_LAUNCH_RESIDENCY_H
#define MILLRACE_RUNTIME_LAUNCH_RESIDENCY_H

#include "context.h"

/* The launcher's alone while the pipeline is attached to it, but for the atomics. */
struct mr_relay {
    mr_pipeline *next; /* in the launcher's list */
    uint32_t hop_count;
    _Atomic uint64_t number;    /* of launches, on all devices together */
    _Atomic uint64_t rested_at; /* the pipeline's `pauses` when its kernels were last kept away */
    uint64_t active_ns;
    uint64_t accepted; /* at the last look */
};

/* Launches or retires the kernels as needed. Returns when it next needs a look, or MR_NEVER. */
uint64_t mr_relay_serve(mr_pipeline *pipeline, bool is_held);

/* On any device. The launcher's, or a holder's. */
bool mr_relay_is_running(const mr_pipeline *pipeline);

/* Raises every control flag for good. Any thread; safe in a signal handler. */
void mr_relay_halt(mr_pipeline *pipeline);

/* These read only mapped memory. Any thread. A hop has answered once it has on every device, and is
 * resident while it is on any. */
bool mr_hop_has_answered(const mr_pipeline *pipeline, uint32_t hop);
bool mr_hop_is_resident(const mr_pipeline *pipeline, uint32_t hop);
bool mr_relay_is_resident(const mr_pipeline *pipeline);
/* A device's clock when the hop was last led, on the device that lags; it moves about every
 * millisecond. */
uint64_t mr_hop_heartbeat(const mr_pipeline *pipeline, uint32_t hop);

#endif
