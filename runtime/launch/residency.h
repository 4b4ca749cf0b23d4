/* Keeps one pipeline's kernels on its devices while they are wanted, launch after launch. */
#ifndef MILLRACE_RUNTIME_LAUNCH_RESIDENCY_H
#define MILLRACE_RUNTIME_LAUNCH_RESIDENCY_H

#include "in_flight.h"

#include <runtime/queue/path.h>

/* A pipeline's presence on one device, which may have several. The launcher's alone while the
 * pipeline is attached to it, but for what is atomic or fixed. */
struct mr_device_context {
    const struct mr_device *device;
    struct mr_control *_Atomic control; /* a stop may look for it during the start */
    struct mr_plan plan;                /* for the next launch; under the plan_mutex */
    struct mr_plan *plans;              /* in mapped memory, for each side */
    uint64_t cancelled[MR_MAX_QUEUES];  /* any thread may raise these */
    struct mr_program *programs[MR_MAX_HOPS];
    struct mr_launch launches[MR_MAX_HOPS];
    _Atomic uint64_t number; /* of the latest launch */
    uint32_t running[2];     /* for each side, a bit for each hop */
    uint32_t launched_version;
    uint64_t launched_ns;
    uint64_t lease_ns; /* as configured, or 0; launches have one anyway while the pool grows */
    bool has_new_plan; /* the latest launch has one, and the one before may be keeping it out */
    bool is_serial;    /* the latest launch's kernels could not overlap */
    struct mr_in_flight_table in_flight;
};

/* The thread that pins the pool, so that neither a writer nor a launch waits for that. */
struct mr_pinner {
    pthread_t thread;
    bool is_started;
    atomic_bool is_done;
};

struct mr_residency {
    struct mr_run *run;
    struct mr_path *path;
    struct mr_launcher *launcher;
    uint32_t hop_count, context_count;
    _Atomic uint64_t launches;  /* on all devices together */
    _Atomic uint64_t rested_at; /* the run's `pauses` when its kernels were last kept away */
    atomic_bool is_parked;
    pthread_mutex_t plan_mutex;
    struct mr_in_flight_requests in_flight;

    /* The launcher's: */
    struct mr_residency *next;
    void (*finish)(struct mr_residency *residency); /* see mr_launcher_defer() */
    uint64_t active_ns;
    uint64_t accepted; /* at the last look */
    struct mr_pinner pinner;
    struct mr_device_context contexts[MR_MAX_DEVICES];
};

/* Launches or retires the kernels as needed. Returns when it next needs a look, or MR_NEVER. */
uint64_t mr_residency_serve(struct mr_residency *residency, bool is_quiesced);

/* Whether it has a launch on any device, or is pinning. The launcher's, or a quiescer's. */
bool mr_residency_is_active(const struct mr_residency *residency);

/* ---- Any thread. These touch only host memory, and the first three are safe in a signal handler.
 */

/* Raises every control flag for good. */
void mr_residency_halt(struct mr_residency *residency);

/* Has the kernels leave, so that new ones see all that was done before the call. */
void mr_relaunch(struct mr_residency *residency);

/* From the next launch on, the queue's messages below that index are abandoned on that device.
 * Returns whether that is news. */
bool mr_residency_cancel(struct mr_residency *residency, uint32_t device, uint32_t queue,
                         uint64_t count);

/* A hop has answered once it has on every device, and is resident while it is on any. */
bool mr_hop_has_answered(const struct mr_residency *residency, uint32_t hop);
bool mr_hop_is_resident(const struct mr_residency *residency, uint32_t hop);
bool mr_any_hop_is_resident(const struct mr_residency *residency);

/* A device's clock, on the device that lags; it moves about every millisecond. */
uint64_t mr_hop_heartbeat(const struct mr_residency *residency, uint32_t hop);

/* Blocks until the kernels have left, as mr_pipeline_pause() does. */
int mr_residency_pause(struct mr_residency *residency);
void mr_residency_resume(struct mr_residency *residency);

#endif
