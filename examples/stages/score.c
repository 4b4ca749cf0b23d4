/* Replaces 16 float features by a score from 0 to 1, from a network with one hidden layer.
 * The weights file is a struct network. Replace it and send SIGHUP, and the stream goes on with
 * the new weights: no message sees a mix.
 *
 *     millrace run --in raw:features.f32,size=64 --stage custom:score.c,weights=weights.f32 \
 *                  --out raw:scores.f32 */
#define MR_STAGE_OPTIONS(X) X(file, weights, "", "the network, as raw floats")
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_REASONS "a message must be 16 floats"
#define MR_STAGE_SETUP

#include <millrace/stage.h>

enum { FEATURES = 16, NEURONS = 32 };

struct network {
    float hidden[FEATURES][NEURONS];
    float hidden_bias[NEURONS];
    float output[NEURONS];
    float output_bias;
};

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (mr_input(call).size != FEATURES * sizeof(float))
        return mr_fail_for(call, 0);
    const float *features = (const float *)mr_input(call).data;
    const struct network *network = (const struct network *)mr_option(call, weights).data;

    float share = 0;
    for (uint32_t neuron = mr_lane(call); neuron < NEURONS; neuron += mr_width(call)) {
        float sum = network->hidden_bias[neuron];
        for (int i = 0; i < FEATURES; i++)
            sum += features[i] * network->hidden[i][neuron];
        share += fmaxf(sum, 0) * network->output[neuron];
    }
    float logit = (float)mr_sum(call, share) + network->output_bias;

    struct mr_buffer out = mr_rewrite(call, sizeof(float));
    if (mr_lane(call) == 0 && out.size)
        *(float *)out.data = 1 / (1 + expf(-logit));
    return MR_PASS;
}

#ifndef __CUDACC__
/* Runs at each update too, so a file that is cut short leaves the old weights in force. */
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (options->weights.size != sizeof(struct network))
        return setup->fail(setup, "the weights must be %zu bytes", sizeof(struct network));
    return 0;
}
#endif
