/* Shifts complex samples in frequency, by multiplying them with an oscillator.
 *
 *     millrace run --in raw:capture.cf32 --stage custom:oscillator.c,cycles=-0.125 \
 *                  --out raw:shifted.cf32
 *
 * The phase goes on from each message to the next, so it is the source's state. Only the step runs
 * in order and may touch that. It notes where this message starts, and leaves the samples to
 * mr_stage_run(), which runs for many messages at once. */
#define MR_STAGE_OPTIONS(X) X(double, cycles, MR_REQUIRED, "the shift, in cycles for each sample")
#define MR_STAGE_METRICS(X) X(counter, samples, "Samples that have been shifted.")
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_STEP
#define MR_STAGE_SOURCE_STATE_BYTES sizeof(double)
#define MR_STAGE_SCRATCH_BYTES sizeof(double)
#define MR_STAGE_REASONS "its %1 bytes are not whole samples of %2"
#define MR_STAGE_SETUP

#include <millrace/stage.h>

/* In cycles, from 0 to 1. A float would lose the fraction within a long message. */
MR_FN double phase_after(const struct mr_call *call, double phase, uint64_t samples)
{
    phase += mr_option(call, cycles) * (double)samples;
    return phase - floor(phase);
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    uint64_t size = mr_input(call).size;
    if (size % sizeof(struct mr_complex))
        return mr_fail_with(call, 0, size, sizeof(struct mr_complex));
    double *phase = (double *)mr_source_state(call);
    if (mr_lane(call) == 0) {
        *(double *)mr_scratch(call) = *phase;
        *phase = phase_after(call, *phase, size / sizeof(struct mr_complex));
    }
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    const struct mr_complex *in = (const struct mr_complex *)mr_input(call).data;
    struct mr_buffer out = mr_rewrite(call, mr_input(call).size);
    uint64_t count = out.size / sizeof *in;
    double first = *(const double *)mr_scratch(call);
    for (uint64_t i = mr_lane(call); i < count; i += mr_width(call)) {
        float radians = (float)(2 * M_PI * phase_after(call, first, i));
        ((struct mr_complex *)out.data)[i] =
            mr_complex_multiply(in[i], mr_complex_polar(1, radians));
    }
    mr_count(call, samples, count);
    return MR_PASS;
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    (void)options;
    setup->sample_type = setup->output.element = MR_CF32;
    setup->output.sample_rate = setup->input(setup).sample_rate;
    return 0;
}
#endif
