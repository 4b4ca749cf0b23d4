/* Pausing. A count rises with each pause and resume, and is odd while a pipeline is paused. The
 * launcher answers with the count at which it last found the kernels gone. */
#include "launcher.h"
#include "process.h"

#include <inttypes.h>

/* A second pause needs an answer of its own: a drain may have brought the kernels back. */
static uint64_t ask_for_rest(mr_pipeline *pipeline)
{
    uint64_t count = pipeline->pauses;
    while (!atomic_compare_exchange_weak(&pipeline->pauses, &count, (count + 1) | 1))
        ;
    mr_launcher_wake(pipeline->launcher);
    return (count + 1) | 1;
}

int mr_pipeline_pause(mr_pipeline *pipeline)
{
    int rc = mr_pipeline_require_started(pipeline, "pausing it");
    rc = rc < 0 ? rc : mr_shm_client_forbid(pipeline, "a pause");
    if (rc < 0)
        return rc;
    uint64_t count = ask_for_rest(pipeline);
    /* A drain is not paused, and its kernels leave only after its own deadline. */
    uint64_t timeout_ns = pipeline->settings.stop_timeout_ns + MR_SECOND;
    uint64_t deadline_ns = mr_clock_ns() + timeout_ns;
    for (uint32_t spins = 0; pipeline->relay.rested_at < count && pipeline->pauses % 2; spins++) {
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
        mr_launcher_wake(pipeline->launcher);
}
