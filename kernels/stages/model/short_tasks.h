/* A dense layer for few rows, which many blocks share. Each chunk of each result is a place, and a
 * thread loads its place's weights before the inputs have come. */
#ifndef MILLRACE_MODEL_SHORT_TASKS_H
#define MILLRACE_MODEL_SHORT_TASKS_H

#include "chunks.h"

#define SHORT_CHUNKS (SHORT_INPUTS / MODEL_CHUNK)
#define MANY_TASKS 32U
#define TOGETHER 8U /* quads of inputs that a thread loads at once */

/* As much of a layer as the threads have the weights of at once. A place's low `shift` bits are its
 * column, and the next `chunk_shift` its chunk. */
struct round {
    uint32_t first_column, columns, shift;
    uint32_t first_chunk, chunks, chunk_shift;
};

/* Only the member for the layer's precision is used. */
struct chunk_weights {
    struct four f32[CHUNK_QUADS];
    struct mma_weights bf16;
};

MR_FN uint32_t chunk_shift(const struct model_op *op)
{
    return mr_log2(2 * least(chunk_count(op), SHORT_CHUNKS) - 1);
}

/* A thread has one place, whose weights it holds in registers. It gets a second if that makes the
 * layer one task, or if there would be more tasks than blocks are likely to help. */
MR_FN uint32_t short_places(const struct model_op *op)
{
    uint32_t places = op->size << chunk_shift(op);
    uint32_t tasks = divide_up(places, MODEL_THREADS);
    return op->is_bf16 || tasks == 2 || tasks > MANY_TASKS ? SHORT_PLACES : MODEL_THREADS;
}

/* The places that are left over from the chunks go to more columns. */
MR_FN uint32_t short_shift(const struct model_op *op)
{
    return mr_log2(short_places(op)) - chunk_shift(op);
}

MR_FN uint32_t column_in(struct round round, uint32_t place)
{
    return place & ((1U << round.shift) - 1);
}

/* Tensor cores need the whole warp. */
MR_FN bool has_chunk(struct round round, uint32_t place, bool is_bf16)
{
    return place >> round.shift < round.chunks &&
           column_in(round, is_bf16 ? place & ~(MMA_LANES - 1) : place) < round.columns;
}

MR_FN void load_chunk(struct tile tile, const struct model_op *op, struct round round,
                      uint32_t place, bool is_bf16, struct chunk_weights *weights)
{
    uint32_t chunk = round.first_chunk + (place >> round.shift);
    uint32_t column = round.first_column + column_in(round, place);
    if (is_bf16) {
        weights->bf16 = load_weights(tile, op, chunk, column, place % MMA_LANES);
        return;
    }
    const struct four *from = weights_at(tile, op, chunk, column);
    UNROLLED
    for (uint32_t quad = 0; quad < CHUNK_QUADS; quad++)
        weights->f32[quad] = from[quad * MODEL_PANEL];
}

/* Brings a place's weights into the block's cache. */
MR_FN void prefetch_chunk(struct tile tile, const struct model_op *op, struct round round,
                          uint32_t place)
{
    const struct four *from = weights_at(tile, op, round.first_chunk + (place >> round.shift),
                                         round.first_column + column_in(round, place));
    UNROLLED
    for (uint32_t quad = 0; quad < CHUNK_QUADS; quad++)
        prefetch(&from[quad * MODEL_PANEL]);
}

/* Copies the round's inputs to the workspace, for the rows of a pass. A thread takes four. */
MR_FN void gather_inputs(struct tile tile, const struct model_op *op, struct round round,
                         uint32_t first_row)
{
    FOR_EACH (tile.call, place, round.chunks * CHUNK_QUADS) {
        const struct chunk chunk = chunk_of(op, round.first_chunk + place / CHUNK_QUADS);
        uint32_t first = place % CHUNK_QUADS, at = place / CHUNK_QUADS * MODEL_CHUNK + first;
        uint32_t values[4];
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            values[i] = chunk.value + least(first + i * CHUNK_QUADS, chunk.size - 1);
        if (tile.rows == 1) {
            const struct four got = tile_get_four(tile, values);
            UNROLLED
            for (uint32_t i = 0, k = 0; i < 4; i++, k += CHUNK_QUADS)
                tile.workspace->pass[0].inputs[at + k] = first + k < chunk.size ? got.at[i] : 0;
            continue;
        }
        struct four got[4];
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            got[i] = *(const struct four *)tile_at(tile, values[i], first_row);
        begin_loads();
        UNROLLED
        for (uint32_t i = 0; i < 4 * SHORT_ROWS; i++) {
            uint32_t k = i % 4 * CHUNK_QUADS;
            tile.workspace->pass[i / 4].inputs[at + k] =
                first + k < chunk.size ? got[i % 4].at[i / 4] : 0;
        }
    }
}

/* Where a place leaves its sum: with the others of its column. */
MR_FN uint32_t sum_at(struct round round, uint32_t place)
{
    return (column_in(round, place) << round.chunk_shift) + (place >> round.shift);
}

/* Leaves the place's sum for each row of the pass in the workspace. */
MR_FN void sum_chunk(struct workspace *workspace, const struct four *weights, uint32_t first_input,
                     uint32_t rows, uint32_t at)
{
    ROLLED
    for (uint32_t row = 0; row < rows; row++) {
        const struct four *inputs = (const struct four *)&workspace->pass[row].inputs[first_input];
        float sum = 0;
        UNROLLED
        for (uint32_t first = 0; first < CHUNK_QUADS; first += TOGETHER) {
            struct four fours[TOGETHER];
            UNROLLED
            for (uint32_t i = 0; i < TOGETHER; i++)
                fours[i] = inputs[first + i];
            begin_loads();
            UNROLLED
            for (uint32_t k = 0; k < 4 * TOGETHER; k++)
                sum = multiply_add(weights[first + k / 4].at[k % 4], fours[k / 4].at[k % 4], sum);
        }
        workspace->pass[row].sums[at] = sum;
    }
}

/* The same for a warp, whose places are one chunk of one panel. */
MR_FN void sum_chunk_bf16(struct workspace *workspace, const struct mma_weights *weights,
                          struct round round, uint32_t rows, uint32_t place)
{
    uint32_t lane = place % MMA_LANES, first_input = (place >> round.shift) * MODEL_CHUNK;
    if (!HAS_BF16_INSTRUCTIONS && row_of_sum(lane, 0) >= rows) /* only mma.sync needs it */
        return;
    const struct mma_source source = {&workspace->pass[0].inputs[first_input], MODEL_CHUNK, 1, rows,
                                      sizeof workspace->pass[0] / sizeof(float)};
    const struct mma_inputs inputs = load_inputs(source, lane);
    float sums[LANE_SUMS];
    multiply_chunk(weights, &inputs, sums);
    UNROLLED
    for (uint32_t i = 0; i < LANE_SUMS; i++)
        if (row_of_sum(lane, i) < rows)
            workspace->pass[row_of_sum(lane, i)]
                .sums[sum_at(round, place - lane + column_of_sum(lane, i))] = sums[i];
}

/* Does that for all places. It ends with a barrier. */
MR_FN void sum_chunks(struct mr_call *call, struct tile tile, const struct model_op *op,
                      struct round round, uint32_t first_row, bool is_bf16)
{
    uint32_t rows = least(tile.rows - first_row, SHORT_ROWS);
    struct chunk_weights weights;
    if (IS_FULL_WIDTH) {
        uint32_t lane = mr_lane(call);
        memset(&weights, 0, sizeof weights); /* or they would hold their registers for ever */
        if (has_chunk(round, lane, is_bf16))
            load_chunk(tile, op, round, lane, is_bf16, &weights);
        if (!is_bf16 && has_chunk(round, lane + MODEL_THREADS, is_bf16))
            prefetch_chunk(tile, op, round, lane + MODEL_THREADS);
    }
    if (!tile.is_on_chip)
        mr_barrier(call);
    gather_inputs(tile, op, round, first_row);
    await_copies();
    mr_sync(call);
    FOR_EACH (call, place, round.chunks << round.shift) {
        uint32_t first_input = (place >> round.shift) * MODEL_CHUNK;
        if (!has_chunk(round, place, is_bf16))
            continue;
        if (!IS_FULL_WIDTH || place != mr_lane(call))
            load_chunk(tile, op, round, place, is_bf16, &weights);
        if (is_bf16)
            sum_chunk_bf16(tile.workspace, &weights.bf16, round, rows, place);
        else
            sum_chunk(tile.workspace, weights.f32, first_input, rows, sum_at(round, place));
    }
    mr_sync(call);
}

/* Adds `count` sums in order. They are aligned if they are more than two. */
MR_FN float add_up(float total, const float *sums, uint32_t count)
{
    if (count <= 2)
        return total + sums[0] + (count == 2 ? sums[1] : 0);
    ROLLED
    for (uint32_t first = 0; first < count; first += 4) {
        const struct four four = *(const struct four *)&sums[first];
        UNROLLED
        for (uint32_t k = 0; k < 4; k++)
            total += first + k < count ? four.at[k] : 0;
    }
    return total;
}

/* Between rounds, a result's total so far is kept in its own place. */
MR_FN void add_sums(struct tile tile, const struct model_op *op, struct round round,
                    uint32_t first_row, bool is_last)
{
    FOR_EACH (tile.call, i, least(tile.rows - first_row, SHORT_ROWS) << round.shift) {
        uint32_t place = column_in(round, i), column = round.first_column + place;
        uint32_t row = tile.rows == 1 ? 0 : i >> round.shift;
        if (place >= round.columns)
            continue;
        const float *sums = &tile.workspace->pass[row].sums[place << round.chunk_shift];
        float *kept = tile_at(tile, op->out + column, first_row + row);
        float total = round.first_chunk ? *kept : 0;
        float bias = op->c.size ? tile.workspace->biases[place] : 0;
        total = add_up(total, sums, round.chunks);
        if (is_last)
            tile_put(tile, op->out + column, first_row + row,
                     dense_finish(tile, op, column, first_row + row, total + bias));
        else
            *kept = total;
    }
}

MR_FN void dense_short_task(struct mr_call *call, struct tile tile, const struct model_op *op,
                            uint32_t task)
{
    uint32_t shift = short_shift(op), chunks = chunk_count(op), first_column = task << shift;
    uint32_t columns = least(1U << shift, op->size - first_column);
    struct round round = {first_column, columns, shift, 0, 0, chunk_shift(op)};
    FOR_EACH (call, i, op->c.size ? columns : 0)
        copy_later(&tile.workspace->biases[i], &tile.constants[op->c.at + first_column + i]);
    ROLLED
    for (; round.first_chunk < chunks; round.first_chunk += SHORT_CHUNKS) {
        round.chunks = least(chunks - round.first_chunk, SHORT_CHUNKS);
        ROLLED
        for (uint32_t first_row = 0; first_row < tile.rows; first_row += SHORT_ROWS) {
            if (op->is_bf16)
                sum_chunks(call, tile, op, round, first_row, true);
            else
                sum_chunks(call, tile, op, round, first_row, false);
            add_sums(tile, op, round, first_row, round.first_chunk + round.chunks == chunks);
        }
    }
}

#endif
