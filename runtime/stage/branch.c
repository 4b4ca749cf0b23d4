/* Branches. Each is a run of stages in the chain, and the first of them is its test. */
#include "instance.h"
#include <runtime/queue/reader.h>

int mr_branch_add(mr_pipeline *pipeline, const char *test)
{
    uint32_t first = pipeline->chain.count;
    for (uint32_t i = 0; i < first && !pipeline->instances[i]->branch; i++)
        if (mr_instance_may_emit_several(pipeline->instances[i]))
            return mr_fail(
                MR_EINVAL,
                "%s: a stage that flushes or emits several messages cannot come before "
                "a branch, since an input takes one branch whole; put it in the branches",
                pipeline->instances[i]->name);
    int rc = mr_stage_add(pipeline, test);
    if (rc < 0)
        return rc;
    pipeline->instances[first]->branch = ++pipeline->branch_count;
    pipeline->chain.tests |= 1U << first;
    return 0;
}

int mr_branches_check(const mr_pipeline *pipeline)
{
    uint32_t heard = 0;
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        if (!mr_takes_dead_letters(pipeline->readers[i]))
            heard |= pipeline->readers[i]->branch ? 1U << pipeline->readers[i]->branch : UINT32_MAX;
    for (uint32_t i = 0; i < pipeline->chain.count; i++)
        if (pipeline->instances[i]->branch && !(heard >> pipeline->instances[i]->branch & 1))
            return mr_fail(MR_EINVAL,
                           "the branch %s has no sink; give it one, or put one before the branches",
                           pipeline->instances[i]->name);
    return 0;
}
