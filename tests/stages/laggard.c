/* Two slices: the first takes 30 ms and never yields, and the second yields and never finishes. */
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_STEP

#include <millrace/stage.h>

MR_FN int mr_stage_step(struct mr_call *call)
{
    mr_cut(call, 2);
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    uint64_t until_ns = mr_clock_ns() + 30000000;
    for (uint32_t spins = 0; mr_slice(call) ? !mr_should_yield(call) : mr_clock_ns() < until_ns;)
        mr_pause(spins++);
    return mr_slice(call) ? mr_yield(call, 0) : MR_PASS;
}
