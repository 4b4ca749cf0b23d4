/* Decodes one LZ4 block with a warp. Every lane parses the same bytes, so the warp never diverges
 * over them, and the lanes share each copy. Nothing in the block is trusted. */
#ifndef MILLRACE_STAGES_DECOMPRESS_LZ4_H
#define MILLRACE_STAGES_DECOMPRESS_LZ4_H

#include <millrace/device.h>

#define LZ4_LEAST_MATCH 4U
#define LZ4_COPY_DEPTH 4U   /* loads that each lane has in flight */
#define LZ4_LEAST_FILL 256U /* a shorter match is not worth a look for a single byte */

enum lz4_state { LZ4_DAMAGED, LZ4_UNFINISHED, LZ4_DONE };

/* Both sizes are under 2 GiB. */
struct lz4_block {
    const uint8_t *in;
    uint8_t *out;
    uint32_t in_bytes, out_bytes;
    uint32_t spare_bytes; /* that may be left over at the end of the input */
};

/* One copy may be as long as the block, so a pause can fall inside it. */
struct lz4_place {
    uint32_t in, out;
    uint32_t token, left, offset; /* of that copy; the offset of literals is 0 */
};

/* Repeats `period` bytes, or with 0 just copies. It reads none of the bytes that it writes. */
MR_FN void lz4_copy(struct mr_group warp, uint8_t *to, const uint8_t *from, uint32_t size,
                    uint32_t period)
{
    uint32_t first = warp.lane, width = warp.width;
    MR_ROLLED
    for (; first + (LZ4_COPY_DEPTH - 1) * width < size; first += LZ4_COPY_DEPTH * width) {
        uint8_t held[LZ4_COPY_DEPTH];
        MR_UNROLLED
        for (uint32_t k = 0, i = first; k < LZ4_COPY_DEPTH; k++, i += width)
            held[k] = from[period ? i % period : i];
        MR_UNROLLED
        for (uint32_t k = 0, i = first; k < LZ4_COPY_DEPTH; k++, i += width)
            to[i] = held[k];
    }
    MR_ROLLED
    for (uint32_t i = first; i < size; i += width)
        to[i] = from[period ? i % period : i];
}

/* `size` is at least that of a vector. */
MR_FN void lz4_fill(struct mr_group warp, uint8_t *to, uint8_t byte, uint32_t size)
{
    const struct mr_vector vector = {byte * 0x0101010101010101U, byte * 0x0101010101010101U};
    uint32_t head = (0U - (uint32_t)(uintptr_t)to) % 16, count = (size - head) / 16;
    MR_ROLLED
    for (uint32_t i = warp.lane; i < size - 16 * count; i += warp.width)
        to[i < head ? i : i + 16 * count] = byte;
    for (uint32_t i = warp.lane; i < count; i += warp.width)
        ((struct mr_vector *)(to + head))[i] = vector;
}

MR_FN bool lz4_is_one_byte(struct mr_group warp, const uint8_t *bytes, uint32_t size)
{
    bool differs = false;
    MR_ROLLED
    for (uint32_t i = warp.lane; i < size && !differs; i += warp.width)
        differs = bytes[i] != bytes[0];
    return !mr_group_any(warp, differs);
}

/* The high bits of pixels are nearly all zeros, so most of a shuffled block is a fill. */
MR_FN void lz4_match(struct mr_group warp, uint8_t *to, uint32_t offset, uint32_t size)
{
    const uint8_t *from = to - offset;
    mr_group_sync(warp);
    if (offset >= size)
        lz4_copy(warp, to, from, size, 0);
    else if (size >= LZ4_LEAST_FILL && lz4_is_one_byte(warp, from, offset))
        lz4_fill(warp, to, *from, size);
    else
        lz4_copy(warp, to, from, size, offset);
}

/* Completes a length from its half of the token. One that is damaged comes out too long. */
MR_FN uint32_t lz4_length(struct lz4_block block, uint32_t *in, uint32_t length)
{
    MR_ROLLED
    for (bool goes_on = length == 15; goes_on && length <= block.out_bytes;) {
        if (*in == block.in_bytes)
            return block.out_bytes + 1;
        uint32_t byte = block.in[(*in)++];
        length += byte;
        goes_on = byte == 255;
    }
    return length;
}

/* Goes on from *place, and pauses once the output has reached `pause_at`. */
MR_FN enum lz4_state lz4_decode(struct mr_group warp, struct lz4_block block,
                                struct lz4_place *place, uint32_t pause_at)
{
    struct lz4_place at = *place;
    MR_ROLLED
    while (at.out < pause_at) {
        if (!at.left) {
            if (at.in == block.in_bytes)
                return LZ4_DAMAGED;
            at.token = block.in[at.in++];
            at.left = lz4_length(block, &at.in, at.token >> 4);
            at.offset = 0;
            if (at.left > block.in_bytes - at.in || at.left > block.out_bytes - at.out)
                return LZ4_DAMAGED;
        }
        if (!at.offset) {
            uint32_t size = (uint32_t)mr_min(at.left, pause_at - at.out);
            lz4_copy(warp, block.out + at.out, block.in + at.in, size, 0);
            at.in += size;
            at.out += size;
            if (at.left -= size)
                break;
            if (block.in_bytes - at.in < 2) {
                bool is_whole =
                    at.out == block.out_bytes && block.in_bytes - at.in <= block.spare_bytes;
                return is_whole ? LZ4_DONE : LZ4_DAMAGED;
            }
            at.offset = block.in[at.in] | (uint32_t)block.in[at.in + 1] << 8;
            at.in += 2;
            at.left = lz4_length(block, &at.in, at.token & 15) + LZ4_LEAST_MATCH;
            if (at.offset == 0 || at.offset > at.out || at.left > block.out_bytes - at.out)
                return LZ4_DAMAGED;
        }
        uint32_t size = (uint32_t)mr_min(at.left, pause_at - at.out);
        lz4_match(warp, block.out + at.out, at.offset, size);
        at.out += size;
        at.left -= size;
    }
    *place = at;
    return LZ4_UNFINISHED;
}

/* The same for a block that did not compress, and is stored as it is. */
MR_FN enum lz4_state lz4_copy_stored(struct mr_group warp, struct lz4_block block,
                                     struct lz4_place *place, uint32_t pause_at)
{
    uint32_t at = place->out;
    place->in = place->out = (uint32_t)mr_min(block.out_bytes, pause_at);
    lz4_copy(warp, block.out + at, block.in + at, place->out - at, 0);
    return place->out < block.out_bytes ? LZ4_UNFINISHED : LZ4_DONE;
}

#endif
