/* Holds a message that names a gate until the host opens that, and passes any other at once. */
#define MR_STAGE_OUTPUTS 0

#include <millrace/stage.h>

#include "gated.h"

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (!(mr_tag(call) & GATED_TAG))
        return MR_PASS;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    struct gate *gate = (struct gate *)(uintptr_t)(mr_tag(call) & ~GATED_TAG);
    mr_store_relaxed_sys(&gate->is_reached, true);
    for (uint32_t spins = 0; !mr_load_relaxed_sys(&gate->is_open); spins++) {
        if (mr_load_relaxed_sys(&gate->may_yield) && mr_should_yield(call))
            return mr_yield(call, 0);
        mr_pause(spins);
    }
    return MR_PASS;
}
