/* What pipelines do when their process forks or exits. */
#ifndef MILLRACE_RUNTIME_LAUNCH_PROCESS_H
#define MILLRACE_RUNTIME_LAUNCH_PROCESS_H

#include <runtime/pipeline/pipeline.h>

/* Forks since the first pipeline was made. It changes only in a child, before that has threads. */
extern uint32_t mr_forks;

/* Sees that a fork or an exit is noticed. The pipeline's device must be open. */
int mr_process_watch(const mr_pipeline *pipeline);

/* A child has none of a pipeline's threads, may lack its mapped memory, and shares its descriptors
 * with the parent. So every call of the API asks this before it touches any of them. */
static inline bool mr_is_inherited(const mr_pipeline *pipeline)
{
    return pipeline->forks != mr_forks;
}

static inline int mr_require_own(const mr_pipeline *pipeline)
{
    return mr_is_inherited(pipeline)
               ? mr_fail_quickly(MR_ESTATE, "this pipeline belongs to the process that made it, "
                                            "and a forked child cannot use it")
               : 0;
}

#endif
