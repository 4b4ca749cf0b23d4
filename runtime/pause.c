/* Pausing. The count of pauses and resumes is odd while a pipeline is paused, and the keeper
 * answers with the count at which it last found the kernels gone. */
#include "keeper.h"
#include "process.h"

#include <inttypes.h>

int mr_pipeline_pause(mr_pipeline *pipeline)
{
    int rc = mr_pipeline_require_started(pipeline, "pausing it");
    if (rc < 0)
        return rc;
    uint64_t count = atomic_fetch_or(&pipeline->pauses, 1) | 1;
    mr_keeper_wake(pipeline->keeper);
    /* A drain is not paused, and its kernels leave only after its own deadline. */
    uint64_t timeout_ns = pipeline->settings.stop_timeout_ns + MR_SECOND;
    uint64_t deadline_ns = mr_clock_ns() + timeout_ns;
    for (uint32_t spins = 0; pipeline->relay.rested_at < count && pipeline->pauses == count;
         spins++) {
        if (mr_clock_ns() > deadline_ns)
            return mr_fail(MR_EDEADLINE, "a stage has not left the device after %" PRIu64 " ms",
                           timeout_ns / MR_MS);
        mr_pause(spins);
    }
    return 0;
}

void mr_pipeline_resume(mr_pipeline *pipeline)
{
    uint64_t count = pipeline->pauses;
    if (!mr_is_inherited(pipeline) && count % 2 &&
        atomic_compare_exchange_strong(&pipeline->pauses, &count, count + 1))
        mr_keeper_wake(pipeline->keeper);
}
