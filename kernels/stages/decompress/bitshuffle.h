/* Undoes bitshuffle. A shuffled block has a plane for each bit of a pixel, from the lowest. A byte
 * of a plane holds that bit of eight pixels, with the first pixel's as its lowest. */
#ifndef MILLRACE_STAGES_DECOMPRESS_BITSHUFFLE_H
#define MILLRACE_STAGES_DECOMPRESS_BITSHUFFLE_H

#include <millrace/device.h>

/* Exchanges the bits under the mask with those that lie `distance` above them. */
MR_FN uint32_t exchange_bits(uint32_t word, uint32_t mask, uint32_t distance)
{
    uint32_t change = (word ^ word >> distance) & mask;
    return word ^ change ^ change << distance;
}

/* One byte of each of eight pixels, from eight planes: a transposition of 8 × 8 bits. */
MR_FN uint64_t gather_byte(const uint8_t *planes, uint32_t plane_bytes)
{
    uint32_t halves[2] = {0, 0};
    MR_UNROLLED
    for (uint32_t bit = 0, at = 0; bit < 8; bit++, at += plane_bytes)
        halves[bit / 4] |= (uint32_t)planes[at] << bit % 4 * 8;
    uint32_t low = exchange_bits(exchange_bits(halves[0], 0x00aa00aa, 7), 0x0000cccc, 14);
    uint32_t high = exchange_bits(exchange_bits(halves[1], 0x00aa00aa, 7), 0x0000cccc, 14);
    uint32_t change = (low >> 4 ^ high) & 0x0f0f0f0f;
    return (uint64_t)(high ^ change) << 32 | (low ^ change << 4);
}

/* `pixel_bytes` must be a constant, so that the words stay in registers. */
MR_FN void unshuffle_as(struct mr_group warp, uint8_t *to, const uint8_t *planes, uint32_t size,
                        uint32_t pixel_bytes)
{
    uint32_t plane_bytes = size / 8 / pixel_bytes;
    MR_ROLLED
    for (uint32_t column = warp.lane; column < plane_bytes; column += warp.width) {
        uint64_t words[4] = {0, 0, 0, 0};
        MR_UNROLLED
        for (uint32_t byte = 0; byte < pixel_bytes; byte++) {
            uint64_t bytes = gather_byte(planes + (8 * byte * plane_bytes + column), plane_bytes);
            MR_UNROLLED
            for (uint32_t pixel = 0, at = byte; pixel < 8; pixel++, at += pixel_bytes)
                words[at / 8] |= (bytes >> 8 * pixel & 255) << at % 8 * 8;
        }
        if (pixel_bytes == 1)
            ((uint64_t *)to)[column] = words[0];
        MR_UNROLLED
        for (uint32_t at = 0; at + 1 < pixel_bytes; at += 2) {
            const struct mr_vector vector = {words[at], words[at + 1]};
            ((struct mr_vector *)to)[(column * pixel_bytes + at) / 2] = vector;
        }
    }
}

/* `size` is a whole number of eight pixels, and `to` is aligned to eight pixels or to 16 bytes. */
MR_FN void unshuffle(struct mr_group warp, uint8_t *to, const uint8_t *planes, uint32_t size,
                     uint32_t pixel_bytes)
{
    if (pixel_bytes == 1)
        unshuffle_as(warp, to, planes, size, 1);
    else if (pixel_bytes == 2)
        unshuffle_as(warp, to, planes, size, 2);
    else
        unshuffle_as(warp, to, planes, size, 4);
}

#endif
