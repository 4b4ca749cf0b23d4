/* flip for large messages: many warps share each one. */
#define SLICE_BYTES 8192U

#define MR_STAGE_HELP "inverts every byte, in slices"
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_STEP_ABOVE SLICE_BYTES

#include <millrace/stage.h>

#define DEPTH 4 /* loads in flight for each thread */

MR_FN int mr_stage_step(struct mr_call *call)
{
    uint64_t size = mr_input(call).size;
    mr_rewrite(call, size);
    mr_cut(call, (uint32_t)((size + SLICE_BYTES - 1) / SLICE_BYTES));
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_stepped(call) ? mr_rewritten(call, 0) : mr_rewrite(call, in.size);
    const struct mr_vector *from = (const struct mr_vector *)in.data;
    struct mr_vector *to = (struct mr_vector *)out.data;
    uint32_t width = mr_width(call), first = mr_slice(call) * (SLICE_BYTES / 16);
    uint32_t end = (uint32_t)mr_min(first + SLICE_BYTES / 16, (out.size + 15) / 16);
    for (uint32_t i = first + mr_lane(call); i < end; i += DEPTH * width) {
        struct mr_vector held[DEPTH];
        for (uint32_t k = 0; k < DEPTH; k++)
            held[k] = from[mr_min(i + k * width, end - 1)];
        for (uint32_t k = 0; k < DEPTH; k++) {
            struct mr_vector flipped = {~held[k].low, ~held[k].high};
            if (i + k * width < end)
                to[i + k * width] = flipped;
        }
    }
    return MR_PASS;
}
