/* Turns a frame of RGB bytes into three planes of floats from -1 to 1, as a model wants them. */
#define MR_STAGE_OPTIONS(X) X(int, pixels, "50176", "in a frame")
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_GROWTH 4
#define MR_STAGE_REASONS "the frame has the wrong size"

#include <millrace/stage.h>

enum { COLOURS = 3 };

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes frame = mr_input(call);
    uint64_t pixels = (uint64_t)mr_option(call, pixels);
    if (frame.size != pixels * COLOURS)
        return mr_fail_for(call, 0);

    struct mr_buffer out = mr_rewrite(call, frame.size * sizeof(float));
    float *planes = (float *)out.data;
    for (uint64_t i = mr_lane(call); i < out.size / sizeof *planes; i += mr_width(call))
        planes[i] = (float)frame.data[i % pixels * COLOURS + i / pixels] / 127.5F - 1;
    return MR_PASS;
}
