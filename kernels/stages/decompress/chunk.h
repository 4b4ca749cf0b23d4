/* Compressed pixels, as HDF5's filters write a chunk. Its numbers are big-endian.
 *
 *     8 bytes: the decompressed size
 *     4 bytes: the decompressed size of a block; the last may be shorter
 *     for each block, 4 bytes of size and then that many
 *     after bitshuffle, the pixels that are left over from groups of eight, as they are
 *
 * Stream V1 sends plain LZ4 as one bare block instead. That cannot begin with a zero, which would
 * be a match with nothing before it, and a header always does. */
#ifndef MILLRACE_STAGES_DECOMPRESS_CHUNK_H
#define MILLRACE_STAGES_DECOMPRESS_CHUNK_H

#include "bitshuffle.h"
#include "lz4.h"

#include <millrace/frame.h>

#define CHUNK_HEADER_BYTES 12U
#define CHUNK_ROUND_BYTES 32768U /* that a warp decodes between two chances to yield */

struct chunk {
    const uint8_t *in;
    uint8_t *out;
    uint32_t in_bytes, out_bytes;
    uint32_t pixel_bytes; /* 0 unless they are shuffled */
    uint32_t block_bytes, block_count;
    uint32_t rest_bytes; /* that follow the blocks */
    uint32_t first_at;   /* 0 for a bare block */
};

struct chunk_cursor {
    uint32_t block, at; /* its number, and where its size is */
    struct lz4_place within;
};

MR_FN uint32_t chunk_word(const uint8_t *bytes)
{
    return (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
}

/* Both walks make one small load after another, so they go at the speed of the nearest cache. */
MR_FN void chunk_prefetch(struct mr_group group, const struct chunk *chunk, uint32_t at,
                          uint32_t size)
{
#ifdef __CUDACC__
    uint32_t end = min(at + size, chunk->in_bytes);
    MR_ROLLED
    for (at += 32 * group.lane; at < end; at += 32 * group.width)
        asm volatile("prefetch.L1 [%0];" : : "l"(chunk->in + at));
#else
    (void)group, (void)chunk, (void)at, (void)size;
#endif
}

/* Fills in all but `out`, for the tag of a frame. Returns false if the header does not agree. */
MR_FN bool chunk_open(struct chunk *chunk, uint64_t tag, const uint8_t *in, uint32_t in_bytes)
{
    uint32_t size = MR_FRAME_BYTES(tag);
    const struct chunk bare = {in, NULL, in_bytes, size, 0, size, 1, 0, 0};
    *chunk = bare;
    if (MR_FRAME_ENCODING(tag) == MR_LZ4 && in_bytes && in[0])
        return true;
    if (MR_FRAME_ENCODING(tag) == MR_UNCOMPRESSED || in_bytes < CHUNK_HEADER_BYTES ||
        chunk_word(in) || chunk_word(in + 4) != size || !chunk_word(in + 8))
        return false;
    chunk->first_at = CHUNK_HEADER_BYTES;
    chunk->block_bytes = chunk_word(in + 8);
    if (MR_FRAME_ENCODING(tag) == MR_BSLZ4) {
        chunk->pixel_bytes = MR_NUMBER_BYTES(MR_FRAME_ELEMENT(tag));
        chunk->rest_bytes = size % (8 * chunk->pixel_bytes);
        if (chunk->block_bytes % (8 * chunk->pixel_bytes))
            return false;
    }
    size -= chunk->rest_bytes;
    chunk->block_count = size ? (size - 1) / chunk->block_bytes + 1 : 0;
    chunk->block_bytes = (uint32_t)mr_min(chunk->block_bytes, chunk->out_bytes);
    return true;
}

/* The byte that frame.h has a source add, if it may have. */
MR_FN uint32_t chunk_spare_bytes(const struct chunk *chunk)
{
    return chunk->in_bytes == chunk->out_bytes + 1;
}

/* Moves *at past a block. Returns false if that runs past the end. */
MR_FN bool chunk_skip_block(const struct chunk *chunk, uint32_t *at)
{
    uint32_t left = chunk->in_bytes - *at;
    if (!chunk->first_at) {
        *at = chunk->in_bytes;
        return true;
    }
    if (left < 4 || chunk_word(chunk->in + *at) > left - 4)
        return false;
    *at += 4 + chunk_word(chunk->in + *at);
    return true;
}

/* Whether the blocks may end there. */
MR_FN bool chunk_may_end(const struct chunk *chunk, uint32_t at)
{
    uint32_t left = chunk->in_bytes - at;
    return left >= chunk->rest_bytes && left - chunk->rest_bytes <= chunk_spare_bytes(chunk);
}

/* A block that chunk_skip_block() has accepted. */
MR_FN struct lz4_block chunk_block(const struct chunk *chunk, const struct chunk_cursor *cursor)
{
    uint32_t start = cursor->block * chunk->block_bytes;
    uint32_t size =
        (uint32_t)mr_min(chunk->block_bytes, chunk->out_bytes - chunk->rest_bytes - start);
    struct lz4_block block = {chunk->in, chunk->out + start, chunk->in_bytes, size, 0};
    if (chunk->first_at) {
        block.in += cursor->at + 4;
        block.in_bytes = chunk_word(chunk->in + cursor->at);
    } else {
        block.spare_bytes = chunk_spare_bytes(chunk);
    }
    return block;
}

MR_FN enum lz4_state chunk_decode_shuffled(struct mr_group warp, struct lz4_block block,
                                           uint32_t pixel_bytes, uint8_t *tile)
{
    uint8_t *pixels = block.out;
    struct lz4_place place = {0, 0, 0, 0, 0};
    block.out = tile;
    if (lz4_decode(warp, block, &place, UINT32_MAX) != LZ4_DONE)
        return LZ4_DAMAGED;
    mr_group_sync(warp);
    unshuffle(warp, pixels, tile, block.out_bytes, pixel_bytes);
    mr_group_sync(warp);
    return LZ4_DONE;
}

/* Decodes a round's worth of the blocks before `end`. Shuffled ones go through `tile`, which holds
 * one. Plain ones may be as large as the frame, and are decoded in their place. */
MR_FN enum lz4_state chunk_decode(struct mr_group warp, const struct chunk *chunk,
                                  struct chunk_cursor *cursor, uint32_t end, uint8_t *tile)
{
    MR_ROLLED
    for (uint32_t done = 0; cursor->block < end && done < CHUNK_ROUND_BYTES;) {
        struct lz4_block block = chunk_block(chunk, cursor);
        uint32_t pause_at = cursor->within.out + CHUNK_ROUND_BYTES;
        enum lz4_state state;
        chunk_prefetch(warp, chunk, cursor->at + cursor->within.in,
                       (uint32_t)mr_min(block.in_bytes + 8, CHUNK_ROUND_BYTES / 4));
        if (chunk->pixel_bytes)
            state = chunk_decode_shuffled(warp, block, chunk->pixel_bytes, tile);
        else if (chunk->first_at && block.in_bytes == block.out_bytes)
            state = lz4_copy_stored(warp, block, &cursor->within, pause_at);
        else
            state = lz4_decode(warp, block, &cursor->within, pause_at);
        if (state != LZ4_DONE)
            return state;
        const struct chunk_cursor next = {
            cursor->block + 1, cursor->at + 4 + block.in_bytes, {0, 0, 0, 0, 0}};
        *cursor = next;
        done += block.out_bytes;
    }
    return cursor->block < end ? LZ4_UNFINISHED : LZ4_DONE;
}

#endif
