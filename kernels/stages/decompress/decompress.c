/* decompress replaces a frame's compressed pixels with the pixels themselves.
 *
 * Only the size of one LZ4 block tells where the next begins. So the step walks over them all, and
 * cuts them into runs of neighbours. A slice then gives a run to each of its warps. The group is a
 * whole block, so that as many warps can work as its on-chip memory has tiles for. */
#define MR_STAGE_HELP "decompresses a detector's frames, from bitshuffle-LZ4 or LZ4"
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_GROWTH 0
#define MR_STAGE_STEP_ABOVE 1
#define MR_STAGE_SETUP
#define MR_STAGE_OPTIONS(X) X(table, tile_memory, "", "")
#define MR_STAGE_REASONS                                                                           \
    "it is not a detector's frame; take frames from dectris:, or from a recording of that|"        \
    "its %1 bytes are neither its %2 bytes of pixels nor have a header for those|"                 \
    "its compressed pixels are damaged|"                                                           \
    "its bitshuffle blocks have %1 bytes, over the limit of %2"

#include <millrace/stage.h>

#include "chunk.h"

#define MOST_RUNS 1024U
#define MOST_TILE_MEMORY_BYTES (128U << 10) /* a usual block of 8 KiB for each warp */
#define BLOCKS_BETWEEN_LOOKS 4096U          /* at whether to yield */
#define WALK_AHEAD_BYTES 16384U

enum reason { NOT_A_FRAME, WRONG_HEADER, DAMAGED, BLOCK_TOO_LARGE };

struct runs {
    uint32_t blocks; /* in each */
    uint32_t count, in_slice;
};

MR_FN uint32_t tile_memory_bytes(const struct mr_call *call)
{
    return *(const uint32_t *)mr_option(call, tile_memory).data;
}

MR_FN struct runs runs_of(const struct mr_call *call, const struct chunk *chunk)
{
    struct runs runs;
    runs.blocks = (uint32_t)mr_max(CHUNK_ROUND_BYTES / chunk->block_bytes,
                                   chunk->block_count / MOST_RUNS + 1);
    runs.count = (chunk->block_count + runs.blocks - 1) / runs.blocks;
    runs.in_slice = mr_width(call) / mr_group_within(call->group, MR_WARP).width;
    if (chunk->pixel_bytes)
        runs.in_slice =
            (uint32_t)mr_min(runs.in_slice, tile_memory_bytes(call) / chunk->block_bytes);
    return runs;
}

MR_FN bool is_finished(const struct mr_call *call)
{
    uint64_t tag = mr_tag(call);
    return MR_IS_START_OR_END(tag) ||
           (MR_IS_FRAME(tag) && MR_FRAME_IS_DECOMPRESSED(tag, mr_input(call).size));
}

/* Returns MR_PASS, or the verdict on a message that cannot be decompressed. */
MR_FN int open_input(struct mr_call *call, struct chunk *chunk)
{
    struct mr_bytes in = mr_input(call);
    if (!MR_IS_FRAME(mr_tag(call)))
        return mr_fail_for(call, NOT_A_FRAME);
    if (!chunk_open(chunk, mr_tag(call), in.data, (uint32_t)in.size))
        return mr_fail_with(call, WRONG_HEADER, in.size, chunk->out_bytes);
    if (chunk->pixel_bytes && chunk->block_bytes > tile_memory_bytes(call))
        return mr_fail_with(call, BLOCK_TOO_LARGE, chunk->block_bytes, tile_memory_bytes(call));
    return MR_PASS;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    struct chunk chunk;
    if (is_finished(call))
        return MR_PASS;
    if (open_input(call, &chunk) != MR_PASS)
        return MR_FAIL;
    const struct runs runs = runs_of(call, &chunk);
    uint32_t block = (uint32_t)(mr_progress(call) >> 32);
    uint32_t at = block ? (uint32_t)mr_progress(call) : chunk.first_at;
    MR_ROLLED
    for (uint32_t run = (block + runs.blocks - 1) / runs.blocks; block < chunk.block_count;) {
        if (block == run * runs.blocks) {
            const struct chunk_cursor cursor = {block, at, {0, 0, 0, 0, 0}};
            if (mr_lane(call) == 0)
                ((struct chunk_cursor *)mr_scratch(call))[run] = cursor;
            chunk_prefetch(call->group, &chunk, at + WALK_AHEAD_BYTES, WALK_AHEAD_BYTES / 2);
            run++;
        }
        if (!chunk_skip_block(&chunk, &at))
            return mr_fail_for(call, DAMAGED);
        if (++block % BLOCKS_BETWEEN_LOOKS == 0 && mr_should_yield(call))
            return mr_yield(call, (uint64_t)block << 32 | at);
    }
    if (!chunk_may_end(&chunk, at))
        return mr_fail_for(call, DAMAGED);
    struct mr_buffer out = mr_rewrite(call, chunk.out_bytes);
    if (!out.size)
        return MR_FAIL;
    lz4_copy(call->group, out.data + out.size - chunk.rest_bytes, chunk.in + at, chunk.rest_bytes,
             0);
    mr_cut(call, (uint32_t)mr_max((runs.count + runs.in_slice - 1) / runs.in_slice, 1));
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct chunk chunk;
    if (is_finished(call))
        return MR_PASS;
    if (open_input(call, &chunk) != MR_PASS)
        return MR_FAIL;
    if (!mr_stepped(call)) /* it has a single byte */
        return mr_fail_for(call, DAMAGED);
    chunk.out = mr_rewritten(call, 0).data;
    const struct runs runs = runs_of(call, &chunk);
    const struct mr_group warp = mr_group_within(call->group, MR_WARP);
    uint32_t place = mr_lane(call) / warp.width, run = mr_slice(call) * runs.in_slice + place;
    uint32_t end = 0;
    bool has_run = place < runs.in_slice && run < runs.count;
    struct chunk_cursor *cursors = (struct chunk_cursor *)mr_scratch(call),
                        cursor = {0, 0, {0, 0, 0, 0, 0}};
    uint8_t *tile = (uint8_t *)mr_workspace(call);
    if (has_run) {
        cursor = cursors[run];
        end = (uint32_t)mr_min((run + 1ULL) * runs.blocks, chunk.block_count);
        tile += chunk.pixel_bytes ? place * chunk.block_bytes : 0;
    }
    do {
        uint64_t worst = mr_reduce(call, MR_MIN, chunk_decode(warp, &chunk, &cursor, end, tile));
        if (worst == LZ4_DAMAGED)
            return mr_fail_for(call, DAMAGED);
        if (worst == LZ4_DONE)
            return MR_PASS;
    } while (!mr_should_yield(call));
    if (has_run && warp.lane == 0)
        cursors[run] = cursor;
    return mr_yield(call, 0);
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    uint32_t *bytes = setup->allocate(setup, sizeof *bytes);
    if (!bytes)
        return setup->fail(setup, "no memory for its options");
    *bytes = (uint32_t)mr_min(setup->most_workspace_bytes, MOST_TILE_MEMORY_BYTES) / 8192 * 8192;
    options->tile_memory = (struct mr_bytes){(const uint8_t *)bytes, sizeof *bytes};
    setup->workspace_bytes = *bytes;
    setup->bound.scratch_bytes = MOST_RUNS * sizeof(struct chunk_cursor);
    setup->bound.bytes_in_tag = 1;
    setup->output.has_frames = true;
    return 0;
}
#endif
