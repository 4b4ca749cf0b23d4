/* A block for each slice: adds one to every byte, and yields when asked, or unasked for some tags.
 */
#define SLICE_BYTES 3000U

#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS 128
#define MR_STAGE_STEP_ABOVE 100

#include <millrace/stage.h>

MR_FN int mr_stage_step(struct mr_call *call)
{
    uint64_t size = mr_rewrite(call, mr_input(call).size).size;
    mr_cut(call, (uint32_t)mr_min(size / SLICE_BYTES + 1, 50));
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    bool has_output = mr_stepped(call) || mr_progress(call);
    struct mr_buffer out = has_output ? mr_rewritten(call, 0) : mr_rewrite(call, in.size);
    uint64_t at = out.size * mr_slice(call) / mr_slice_count(call);
    uint64_t end = out.size * (mr_slice(call) + 1) / mr_slice_count(call);
    uint64_t stride = mr_stepped(call) ? mr_max(1000, out.size / 1000) : 40;
    for (at = mr_max(at, mr_progress(call)); at < end; at += stride) {
        for (uint64_t i = at + mr_lane(call); i < mr_min(at + stride, end); i += mr_width(call))
            out.data[i] = in.data[i] + 1;
        if (at + stride < end && (mr_tag(call) % 4 == 3 || mr_should_yield(call)))
            return mr_yield(call, at + stride);
    }
    return MR_PASS;
}
