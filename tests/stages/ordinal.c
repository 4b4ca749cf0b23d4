/* Numbers each source's messages in its ordered step, and appends the number as a part. */
#define MR_STAGE_STEP
#define MR_STAGE_SOURCE_STATE_BYTES 8
#define MR_STAGE_GROWTH 0
#define MR_STAGE_EXTRA_BYTES 8
#define MR_STAGE_EXTRA_PARTS 1
#define MR_STAGE_SCRATCH_BYTES 8

#include <millrace/stage.h>

MR_FN int mr_stage_step(struct mr_call *call)
{
    *(uint64_t *)mr_scratch(call) = (*(uint64_t *)mr_source_state(call))++;
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    for (uint32_t i = 0; i < mr_part_count(call); i++)
        mr_forward(call, i);
    struct mr_buffer out = mr_append(call, 8);
    if (out.size)
        *(uint64_t *)out.data = *(uint64_t *)mr_scratch(call);
    return MR_PASS;
}
