/* Absorbs messages. Each flush reports their count, and whether it is the last, in a big output. */
#define MR_STAGE_OPTIONS(X) X(int, bytes, "16", "the size of a report")
#define MR_STAGE_SHARED_STATE_BYTES 8
#define MR_STAGE_GROWTH 0
#define MR_STAGE_FLUSH
#define MR_STAGE_SETUP

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    mr_atomic_add((uint64_t *)mr_shared_state(call), 1);
    return MR_ABSORB;
}

MR_FN int mr_stage_flush(struct mr_call *call)
{
    struct mr_buffer out = mr_append(call, (uint64_t)mr_option(call, bytes));
    if (out.size) {
        *(uint64_t *)out.data = mr_load_relaxed((uint64_t *)mr_shared_state(call));
        out.data[out.size - 1] = mr_is_last_flush(call);
    }
    return MR_PASS;
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    setup->bound.flush_bytes = (uint32_t)options->bytes;
    setup->flush_period_ns = 2000000;
    return 0;
}
#endif
