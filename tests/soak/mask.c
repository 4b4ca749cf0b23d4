/* The soak's stage. Every word of its output shows which version made it, so that a message which
 * saw two is caught. The version comes from an option and the mask from a table. */
#include "mask.h"

#define SLICE_VECTORS 1024U
#define VECTORS_PER_LOOK 256U

#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_EXTRA_BYTES MASK_HEADER_BYTES
#define MR_STAGE_STEP_ABOVE 16384
#define MR_STAGE_SETUP
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(int, version, "0", "a number that rises with each update")                                   \
    X(table, mask, "", "")

#include <millrace/stage.h>

MR_FN uint64_t mask_of(const struct mr_call *call)
{
    return *(const uint64_t *)mr_option(call, mask).data;
}

MR_FN struct mr_buffer begin_output(struct mr_call *call)
{
    struct mr_buffer out = mr_rewrite(call, MASK_HEADER_BYTES + mr_input(call).size);
    struct mr_vector header = {(uint64_t)mr_option(call, version), mask_of(call)};
    if (out.size && mr_lane(call) == 0)
        *(struct mr_vector *)out.data = header;
    mr_set_word(call, (uint32_t)mr_option(call, version));
    return out;
}

MR_FN void mask_range(const struct mr_call *call, struct mr_buffer out, uint64_t at, uint64_t end)
{
    const struct mr_vector *from = (const struct mr_vector *)mr_input(call).data;
    uint64_t mask = mask_of(call);
    for (uint64_t i = at + mr_lane(call); out.size && i < end; i += mr_width(call)) {
        struct mr_vector plain = from[i], masked = {plain.low ^ mask, plain.high ^ mask};
        ((struct mr_vector *)out.data)[1 + i] = masked;
    }
}

MR_FN uint64_t vector_count(const struct mr_call *call)
{
    return (mr_input(call).size + 15) / 16;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    if (MASK_FILTERS(mr_input(call).size))
        return MR_FILTER;
    begin_output(call);
    mr_cut(call, (uint32_t)(vector_count(call) / SLICE_VECTORS + 1));
    return MR_PASS;
}

MR_FN int run_slice(struct mr_call *call)
{
    uint64_t at = (uint64_t)mr_slice(call) * SLICE_VECTORS;
    uint64_t end = mr_min(at + SLICE_VECTORS, vector_count(call));
    for (at = mr_max(at, mr_progress(call)); at < end; at += VECTORS_PER_LOOK) {
        mask_range(call, mr_rewritten(call, 0), at, mr_min(at + VECTORS_PER_LOOK, end));
        if (mr_should_yield(call))
            return mr_yield(call, at + VECTORS_PER_LOOK);
    }
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (mr_stepped(call))
        return run_slice(call);
    if (MASK_FILTERS(mr_input(call).size))
        return MR_FILTER;
    mask_range(call, begin_output(call), 0, vector_count(call));
    return MR_PASS;
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    uint64_t *mask = setup->allocate(setup, sizeof *mask);
    if (!mask)
        return setup->fail(setup, "no memory for the mask");
    *mask = MASK_OF(options->version);
    options->mask = (struct mr_bytes){(const uint8_t *)mask, sizeof *mask};
    return 0;
}
#endif
