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

/* Between two sequences. */
struct lz4_place {
    uint32_t in, out;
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
    uint32_t in = place->in, out = place->out;
    MR_ROLLED
    while (out < pause_at) {
        if (in == block.in_bytes)
            return LZ4_DAMAGED;
        uint32_t token = block.in[in++], size = lz4_length(block, &in, token >> 4);
        if (size > block.in_bytes - in || size > block.out_bytes - out)
            return LZ4_DAMAGED;
        lz4_copy(warp, block.out + out, block.in + in, size, 0);
        in += size;
        out += size;
        if (block.in_bytes - in < 2) {
            bool is_whole = out == block.out_bytes && block.in_bytes - in <= block.spare_bytes;
            return is_whole ? LZ4_DONE : LZ4_DAMAGED;
        }
        uint32_t offset = block.in[in] | (uint32_t)block.in[in + 1] << 8;
        in += 2;
        size = lz4_length(block, &in, token & 15) + LZ4_LEAST_MATCH;
        if (offset == 0 || offset > out || size > block.out_bytes - out)
            return LZ4_DAMAGED;
        lz4_match(warp, block.out + out, offset, size);
        out += size;
    }
    place->in = in;
    place->out = out;
    return LZ4_UNFINISHED;
}

#endif
