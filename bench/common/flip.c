/* The benchmark's stage: an ordinary one, which inverts every byte. */
#define MR_STAGE_HELP "inverts every byte"
#define MR_STAGE_GROUP MR_WARP

#include <millrace/stage.h>

#define DEPTH 4 /* loads in flight for each thread */

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_rewrite(call, in.size);
    const struct mr_vector *from = (const struct mr_vector *)in.data;
    struct mr_vector *to = (struct mr_vector *)out.data;
    uint32_t width = mr_width(call), count = (uint32_t)(out.size + 15) / 16, i = mr_lane(call);
    for (; i + (DEPTH - 1) * width < count; i += DEPTH * width) {
        struct mr_vector held[DEPTH];
        for (uint32_t k = 0; k < DEPTH; k++)
            held[k] = from[i + k * width];
        for (uint32_t k = 0; k < DEPTH; k++) {
            struct mr_vector flipped = {~held[k].low, ~held[k].high};
            to[i + k * width] = flipped;
        }
    }
    for (; i < count; i += width) {
        struct mr_vector flipped = {~from[i].low, ~from[i].high};
        to[i] = flipped;
    }
    return MR_PASS;
}
