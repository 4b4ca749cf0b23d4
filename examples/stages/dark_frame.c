/* Subtracts a dark frame from a detector's images, and zeroes what is then below a threshold.
 * An image is [header naming "dimage", shape, pixels, times]; its pixels and the dark frame are
 * raw uint16. Other messages, such as the start and the end of a series, pass unchanged.
 *
 *     millrace run --in pull:tcp://127.0.0.1:9999 --out push:tcp://127.0.0.1:5556,bind \
 *                  --stage custom:dark_frame.c,dark=dark.u16,threshold=12 */
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(file, dark, "", "the dark frame")                                                            \
    X(int, threshold, "0", "the least signal to keep")
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_REASONS "the image and the dark frame differ in size"

#include <millrace/stage.h>

enum { HEADER, SHAPE, PIXELS, TIMES, IMAGE_PARTS };

MR_FN bool holds(struct mr_bytes text, const char *word)
{
    for (uint64_t at = 0; at < text.size; at++) {
        uint64_t same = 0;
        while (word[same] && at + same < text.size && text.data[at + same] == word[same])
            same++;
        if (!word[same])
            return true;
    }
    return false;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (mr_part_count(call) != IMAGE_PARTS || !holds(mr_part(call, HEADER), "\"dimage"))
        return MR_PASS;
    struct mr_bytes image = mr_part(call, PIXELS);
    if (image.size != mr_option(call, dark).size || image.size % sizeof(uint16_t))
        return mr_fail_for(call, 0);

    mr_forward(call, HEADER);
    mr_forward(call, SHAPE);
    struct mr_buffer out = mr_append(call, image.size);
    mr_forward(call, TIMES);

    const uint16_t *raw = (const uint16_t *)image.data;
    const uint16_t *dark = (const uint16_t *)mr_option(call, dark).data;
    uint16_t *clean = (uint16_t *)out.data;
    for (uint64_t i = mr_lane(call); i < out.size / sizeof *clean; i += mr_width(call)) {
        int signal = raw[i] > dark[i] ? raw[i] - dark[i] : 0;
        clean[i] = signal < mr_option(call, threshold) ? 0 : signal;
    }
    return MR_PASS;
}
