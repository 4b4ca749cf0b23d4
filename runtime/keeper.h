/* The keeper: the one thread that makes every launch on a back end, for all its pipelines and
 * devices. Mapped memory belongs to every device, so a hold has to clear them all. */
#ifndef MILLRACE_RUNTIME_KEEPER_H
#define MILLRACE_RUNTIME_KEEPER_H

#include "pipeline.h"

/* Sets pipeline->keeper, starting the back end's if need be. The last to leave ends it. */
int mr_keeper_join(mr_pipeline *pipeline);
void mr_keeper_leave(mr_pipeline *pipeline);

/* Retires every pipeline's kernels and keeps them off the devices, so that the caller can make the
 * calls that wait for kernels. Fails if one has not left within the pipeline's stop time-out. */
int mr_keeper_hold(mr_pipeline *pipeline);
void mr_keeper_resume(mr_pipeline *pipeline);

/* Both need the hold. */
void mr_keeper_attach(mr_pipeline *pipeline);
void mr_keeper_detach(mr_pipeline *pipeline);

void mr_keeper_wake(struct mr_keeper *keeper);

/* Has new launches take over, which see all that was done before the call. Returns at once. Any
 * thread; safe in a signal handler. */
void mr_keeper_renew(mr_pipeline *pipeline);

/* For the process's exit: aborts every pipeline, and waits a second at most for its kernels. */
void mr_keepers_abandon(void);

/* For a forked child, which has none of their threads. */
void mr_keepers_forget(void);

/* Called after a commit. */
static inline void mr_keeper_rouse(mr_pipeline *pipeline)
{
    if (atomic_load(&pipeline->is_parked))
        mr_keeper_wake(pipeline->keeper);
}

#endif
