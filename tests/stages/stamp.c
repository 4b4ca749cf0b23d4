/* A warp for each message: copies it, and reports the low half of its tag as the word. */
#define MR_STAGE_GROUP MR_WARP

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_rewrite(call, in.size);
    for (uint64_t i = mr_lane(call); i < out.size; i += mr_width(call))
        out.data[i] = in.data[i];
    mr_set_word(call, (uint32_t)mr_tag(call));
    return MR_PASS;
}
