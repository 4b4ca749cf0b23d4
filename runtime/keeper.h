/* The keeper: the one thread that makes every launch on a device, for all its pipelines. */
#ifndef MILLRACE_RUNTIME_KEEPER_H
#define MILLRACE_RUNTIME_KEEPER_H

#include "pipeline.h"

/* Sets pipeline->keeper, starting the device's if need be. The last to leave ends it. */
int mr_keeper_join(mr_pipeline *pipeline);
void mr_keeper_leave(mr_pipeline *pipeline);

/* Retires every pipeline's kernels and keeps them off the device, so that the caller can make the
 * calls that wait for kernels. Fails if one has not left within the pipeline's stop time-out. */
int mr_keeper_hold(mr_pipeline *pipeline);
void mr_keeper_resume(mr_pipeline *pipeline);

/* Both need the hold. */
void mr_keeper_attach(mr_pipeline *pipeline);
void mr_keeper_detach(mr_pipeline *pipeline);

void mr_keeper_wake(struct mr_keeper *keeper);

enum mr_wind_down { MR_AS_USUAL, MR_SHORT_LEASES, MR_NO_LAUNCHES };

/* For the process's exit. After MR_NO_LAUNCHES it waits, a second at most, for kernels to leave. */
void mr_keepers_wind_down(enum mr_wind_down how_far);

/* For a forked child, which has none of their threads. */
void mr_keepers_forget(void);

/* Called after a commit. */
static inline void mr_keeper_rouse(mr_pipeline *pipeline)
{
    if (atomic_load(&pipeline->is_parked))
        mr_keeper_wake(pipeline->keeper);
}

#endif
