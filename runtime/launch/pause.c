/* Pausing. A count rises with each pause and resume, and is odd while a pipeline is paused. The
 * launcher answers with the count at which it last found the kernels gone. */
#include "launcher.h"

#include <inttypes.h>

/* A second pause needs an answer of its own: a drain may have brought the kernels back. */
static uint64_t ask_for_rest(struct mr_residency *residency)
{
    uint64_t count = residency->run->pauses;
    while (!atomic_compare_exchange_weak(&residency->run->pauses, &count, (count + 1) | 1))
        ;
    mr_launcher_wake(residency->launcher);
    return (count + 1) | 1;
}

int mr_residency_pause(struct mr_residency *residency)
{
    uint64_t count = ask_for_rest(residency);
    /* A drain is not paused, and its kernels leave only after its own deadline. */
    uint64_t timeout_ns = residency->run->settings.stop_timeout_ns + MR_SECOND;
    uint64_t deadline_ns = mr_clock_ns() + timeout_ns;
    for (uint32_t spins = 0; residency->rested_at < count && residency->run->pauses % 2; spins++) {
        if (mr_clock_ns() > deadline_ns)
            return mr_fail(MR_EDEADLINE, "a stage has not left the device after %" PRIu64 " ms",
                           timeout_ns / MR_MS);
        mr_pause(spins);
    }
    return 0;
}

void mr_residency_resume(struct mr_residency *residency)
{
    uint64_t count = residency->run->pauses;
    if (count % 2 && atomic_compare_exchange_strong(&residency->run->pauses, &count, count + 1))
        mr_launcher_wake(residency->launcher);
}
