/* Demodulates FM: each output is the angle from one complex sample to the next, scaled so that a
 * carrier which is deviation= above the middle of the band gives 1.
 *
 * A message's first angle needs the last sample of the message before. The step, which runs in
 * order, hands that on, and mr_stage_run() does the rest for many messages at once. */
#define MR_STAGE_OPTIONS(X) X(double, deviation, "75000", "the peak deviation, in Hz")
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_STEP
#define MR_STAGE_SOURCE_STATE_BYTES sizeof(struct mr_complex)
#define MR_STAGE_SCRATCH_BYTES sizeof(struct mr_complex)
#define MR_STAGE_GROWTH 0.5
#define MR_STAGE_REASONS "its %1 bytes are not whole samples of %2"
#define MR_STAGE_SETUP

#include <millrace/stage.h>

MR_FN int mr_stage_step(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    if (in.size % sizeof(struct mr_complex))
        return mr_fail_with(call, 0, in.size, sizeof(struct mr_complex));
    struct mr_complex *latest = (struct mr_complex *)mr_source_state(call);
    if (mr_lane(call) == 0 && in.size) {
        *(struct mr_complex *)mr_scratch(call) = *latest;
        *latest = ((const struct mr_complex *)(in.data + in.size))[-1];
    }
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    const struct mr_complex *in = (const struct mr_complex *)mr_input(call).data;
    struct mr_buffer out = mr_rewrite(call, mr_input(call).size / 2);
    float gain = (float)(1 / mr_option(call, deviation));
    for (uint64_t i = mr_lane(call); i < out.size / sizeof(float); i += mr_width(call)) {
        struct mr_complex before = i ? in[i - 1] : *(const struct mr_complex *)mr_scratch(call);
        struct mr_complex turn = mr_complex_multiply(in[i], mr_complex_conjugate(before));
        ((float *)out.data)[i] = mr_complex_power(turn) == 0 ? 0 : gain * mr_complex_angle(turn);
    }
    return MR_PASS;
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (!(options->deviation > 0))
        return setup->fail(setup, "deviation must be above 0");
    double rate = setup->input(setup).sample_rate;
    if (rate == 0)
        return setup->fail(setup, "it needs the sample rate; give rate= to the fir before it");
    options->deviation *= 2 * M_PI / rate; /* now in radians a sample */
    setup->sample_type = MR_CF32;
    setup->output.element = MR_F32;
    setup->output.sample_rate = rate;
    return 0;
}
#endif
