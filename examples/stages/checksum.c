/* Replaces each message by its Adler-32 checksum in hexadecimal. A warp shares the bytes.
 *
 *     millrace run --stage custom:checksum.c < app.log */
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_GROWTH 0
#define MR_STAGE_EXTRA_BYTES 8

#include <millrace/stage.h>

#define MODULUS 65521

MR_FN int mr_stage_run(struct mr_call *call)
{
    /* Adler-32 is a sum and a sum of sums, in which a byte counts once for each byte from it on. */
    struct mr_bytes in = mr_input(call);
    uint64_t low = 0, high = 0;
    for (uint64_t i = mr_lane(call); i < in.size; i += mr_width(call)) {
        low += in.data[i];
        high += in.data[i] * ((in.size - i) % MODULUS);
    }
    low = (mr_reduce(call, MR_SUM, low) + 1) % MODULUS;
    high = (mr_reduce(call, MR_SUM, high) + in.size) % MODULUS;
    uint64_t checksum = high << 16 | low;

    struct mr_buffer out = mr_rewrite(call, 8);
    for (uint64_t i = mr_lane(call); i < out.size; i += mr_width(call))
        out.data[i] = "0123456789abcdef"[checksum >> (28 - 4 * i) & 15];
    return MR_PASS;
}
