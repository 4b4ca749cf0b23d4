/* The launcher: the one thread that makes every launch on a back end, for all its pipelines and
 * devices. Mapped memory belongs to every device, so a hold has to clear them all. */
#ifndef MILLRACE_RUNTIME_LAUNCH_LAUNCHER_H
#define MILLRACE_RUNTIME_LAUNCH_LAUNCHER_H

#include <runtime/pipeline/pipeline.h>

/* Sets pipeline->launcher, starting the back end's if need be. The last to leave ends it. */
int mr_launcher_join(mr_pipeline *pipeline);
void mr_launcher_leave(mr_pipeline *pipeline);

/* Retires every pipeline's kernels and keeps them off the devices, so that the caller can make the
 * calls that wait for kernels. Fails if one has not left within the pipeline's stop time-out. */
int mr_launcher_quiesce(mr_pipeline *pipeline);
void mr_launcher_resume(mr_pipeline *pipeline);

/* Both need the hold. */
void mr_launcher_attach(mr_pipeline *pipeline);
void mr_launcher_detach(mr_pipeline *pipeline);

void mr_launcher_wake(struct mr_launcher *launcher);

/* Has new launches take over, which see all that was done before the call. Returns at once. Any
 * thread; safe in a signal handler. */
void mr_relaunch(mr_pipeline *pipeline);

/* For the process's exit: aborts every pipeline, and waits a second at most for its kernels. */
void mr_launchers_abandon(void);

/* For a forked child, which has none of their threads. */
void mr_launchers_forget(void);

/* Called after a commit. */
static inline void mr_launcher_rouse(mr_pipeline *pipeline)
{
    if (atomic_load(&pipeline->is_parked))
        mr_launcher_wake(pipeline->launcher);
}

#endif
