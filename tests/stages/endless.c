/* Never finishes a message whose tag is not 0, but yields whenever it is asked to.
 * One of over 8 bytes is cut into more slices than any device has threads. */
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_STEP_ABOVE 8

#include <millrace/stage.h>

MR_FN int mr_stage_step(struct mr_call *call)
{
    mr_cut(call, 100000000);
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    for (uint32_t spins = 0; mr_tag(call); spins++) {
        if (mr_should_yield(call))
            return mr_yield(call, 0);
        mr_pause(spins);
    }
    return MR_PASS;
}
