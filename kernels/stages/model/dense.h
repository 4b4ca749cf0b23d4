/* A dense layer, in tasks of two shapes that give the same bits.
 *
 * A result is the sum, in order, of the sums of chunks of its inputs. A short task gives each chunk
 * of each result to a thread, so all of a layer's weights are on their way at once. A long task
 * gives a thread several results of several rows, and so does the most with each load.
 * In bf16, both have a warp sum each chunk on tensor cores, and so they still agree. */
#ifndef MILLRACE_MODEL_DENSE_H
#define MILLRACE_MODEL_DENSE_H

#include "functions.h"
#include "mma.h"
#include "tile.h"

#define THREAD_ROWS 4U /* in a long task */
#define THREAD_COLUMNS 8U
#define LONG_COLUMNS (MODEL_THREADS / (MODEL_TILE_ROWS / THREAD_ROWS) * THREAD_COLUMNS)
#define WARP_PANELS 2U /* at a time, in a long task in bf16; the sums of more would spill */

struct chunk {
    uint32_t value, input; /* its first, among the row's values and among the layer's inputs */
    uint32_t size;
};

MR_FN uint32_t chunk_count(const struct model_op *op)
{
    return divide_up(op->a.size, MODEL_CHUNK) + divide_up(op->b.size, MODEL_CHUNK);
}

/* One past the last is empty. */
MR_FN struct chunk chunk_of(const struct model_op *op, uint32_t number)
{
    uint32_t in_a = divide_up(op->a.size, MODEL_CHUNK);
    const struct model_operand operand = number < in_a ? op->a : op->b;
    uint32_t first = (number < in_a ? number : number - in_a) * MODEL_CHUNK,
             left = operand.size - first;
    struct chunk chunk = {operand.at + first, number < in_a ? first : op->a.size + first, 0};
    if (first < operand.size)
        chunk.size = left < MODEL_CHUNK ? left : MODEL_CHUNK;
    return chunk;
}

MR_FN const float *weights_at(struct tile tile, const struct model_op *op, uint32_t input,
                              uint32_t column)
{
    uint32_t panel_row = column / MODEL_PANEL * (op->a.size + op->b.size) + input;
    return tile.constants + (op->table + panel_row * MODEL_PANEL + column % MODEL_PANEL);
}

MR_FN float addend(struct tile tile, struct model_operand operand, uint32_t column, uint32_t row)
{
    if (!operand.size)
        return 0;
    return operand.is_constant ? tile.constants[operand.at + column]
                               : *tile_at(tile, operand.at + column, row);
}

MR_FN float dense_finish(struct tile tile, const struct model_op *op, uint32_t column, uint32_t row,
                         float total)
{
    float residual = addend(tile, op->d, column, row);
    bool is_after = op->how == MODEL_AFTER_FUNCTION;
    total += addend(tile, op->c, column, row);
    total = apply(op->function, is_after ? total : total + residual);
    return is_after ? total + residual : total;
}

/* ---- Short tasks ---- */

/* The threads that are left over from the chunks go to more columns. */
MR_FN uint32_t short_columns(const struct model_op *op)
{
    return MODEL_THREADS / power_of_two_for(chunk_count(op), MODEL_THREADS / MODEL_PANEL);
}

/* Leaves the chunk's sum for each row of the pass in the workspace. */
MR_FN void sum_chunk(struct mr_call *call, struct tile tile, const struct model_op *op,
                     struct chunk chunk, uint32_t column, uint32_t first_row, uint32_t place)
{
    if (column >= op->size || !chunk.size) {
        column = chunk.value = chunk.input = chunk.size = 0;
    }
    const float *from = weights_at(tile, op, chunk.input, column);
    float weights[MODEL_CHUNK];
    UNROLLED
    for (uint32_t k = 0; k < MODEL_CHUNK; k++)
        weights[k] = k < chunk.size ? from[k * MODEL_PANEL] : 0;
    mr_barrier(call);
    ROLLED
    for (uint32_t row = 0; chunk.size && row < MODEL_PASS_ROWS && first_row + row < tile.rows;
         row++) {
        const float *inputs = tile_at(tile, chunk.value, first_row + row);
        float sum = 0;
        UNROLLED
        for (uint32_t k = 0; k < MODEL_CHUNK; k++, inputs += tile.stride)
            sum = multiply_add(weights[k], k < chunk.size ? *inputs : 0, sum);
        tile.partial[row][place] = sum;
    }
}

/* The same for a warp, whose places are one chunk of one panel. A pass is MMA_ROWS rows. */
MR_FN void sum_chunk_bf16(struct mr_call *call, struct tile tile, const struct model_op *op,
                          uint32_t number, uint32_t column, uint32_t first_row, uint32_t place)
{
    const struct chunk chunk = chunk_of(op, number);
    uint32_t lane = place % MMA_LANES;
    bool is_idle = column - lane >= op->size || !chunk.size;
    const struct mma_weights weights =
        load_weights(tile, op, is_idle ? 0 : number, is_idle ? 0 : column, lane);
    mr_barrier(call);
    /* Only mma.sync needs the lanes that have no row. */
    if (is_idle || (!HAS_BF16_INSTRUCTIONS && first_row + row_of_sum(lane, 0) >= tile.rows))
        return;
    const struct mma_inputs inputs = load_inputs(tile, chunk.value, chunk.size, first_row, lane);
    float sums[LANE_SUMS];
    multiply_chunk(&weights, &inputs, sums);
    UNROLLED
    for (uint32_t i = 0; i < LANE_SUMS; i++)
        if (first_row + row_of_sum(lane, i) < tile.rows)
            tile.partial[row_of_sum(lane, i)][place - lane + column_of_sum(lane, i)] = sums[i];
}

MR_FN void dense_short_task(struct mr_call *call, struct tile tile, const struct model_op *op,
                            uint32_t task)
{
    uint32_t columns = short_columns(op), shift = mr_log2(columns);
    uint32_t first_column = task * columns, chunks = chunk_count(op);
    ROLLED
    for (uint32_t first = 0; first < chunks; first += MODEL_THREADS >> shift) {
        uint32_t count = (uint32_t)mr_min(chunks - first, MODEL_THREADS >> shift);
        ROLLED
        for (uint32_t first_row = 0; first_row < tile.rows; first_row += MODEL_PASS_ROWS) {
            FOR_EACH (call, place, MODEL_THREADS) {
                uint32_t number = first + (place >> shift);
                uint32_t column = first_column + (place & (columns - 1));
                if (op->is_bf16)
                    sum_chunk_bf16(call, tile, op, number, column, first_row, place);
                else
                    sum_chunk(call, tile, op, chunk_of(op, number), column, first_row, place);
            }
            mr_sync(call);
            FOR_EACH (call, i, (uint32_t)mr_min(tile.rows - first_row, MODEL_PASS_ROWS) << shift) {
                uint32_t place = i & (columns - 1), column = first_column + place;
                uint32_t row = first_row + (i >> shift);
                if (column >= op->size)
                    continue;
                float *out = tile_at(tile, op->out + column, row), total = first ? *out : 0;
                UNROLLED_BY_4
                for (uint32_t k = 0; k < count; k++)
                    total += tile.partial[i >> shift][(k << shift) + place];
                *out = first + count < chunks ? total : dense_finish(tile, op, column, row, total);
            }
            mr_sync(call);
        }
    }
}

/* ---- Long tasks ---- */

struct MR_ALIGNED(16) __attribute__((may_alias)) four {
    float at[4];
};

MR_FN void add_chunk(struct tile tile, const float *weights, const float *inputs, uint32_t size,
                     float totals[THREAD_COLUMNS][THREAD_ROWS])
{
    float sums[THREAD_COLUMNS][THREAD_ROWS] = {{0}};
    UNROLLED_BY_4
    for (uint32_t k = 0; k < size; k++, weights += MODEL_PANEL, inputs += tile.stride) {
        const struct four rows = *(const struct four *)inputs;
        const struct four columns[] = {*(const struct four *)weights,
                                       *(const struct four *)(weights + 4)};
        UNROLLED
        for (uint32_t column = 0; column < THREAD_COLUMNS; column++) {
            UNROLLED
            for (uint32_t row = 0; row < THREAD_ROWS; row++)
                sums[column][row] = multiply_add(columns[column / 4].at[column % 4], rows.at[row],
                                                 sums[column][row]);
        }
    }
    UNROLLED
    for (uint32_t i = 0; i < THREAD_COLUMNS * THREAD_ROWS; i++)
        totals[i / THREAD_ROWS][i % THREAD_ROWS] += sums[i / THREAD_ROWS][i % THREAD_ROWS];
}

/* A warp has 32 rows of one panel, so each of its loads is of one cache line. */
MR_FN void dense_long_task(struct mr_call *call, struct tile tile, const struct model_op *op,
                           uint32_t task)
{
    const uint32_t across = MODEL_PANEL / THREAD_COLUMNS, down = MODEL_TILE_ROWS / THREAD_ROWS;
    mr_barrier(call);
    FOR_EACH (call, place, MODEL_THREADS) {
        uint32_t first_row = place / across % down * THREAD_ROWS;
        uint32_t first_column = task * LONG_COLUMNS + place / (across * down) * MODEL_PANEL +
                                place % across * THREAD_COLUMNS;
        if (first_column >= op->size || first_row >= tile.rows)
            continue;
        float totals[THREAD_COLUMNS][THREAD_ROWS] = {{0}};
        ROLLED
        for (uint32_t number = 0; number < chunk_count(op); number++) {
            const struct chunk chunk = chunk_of(op, number);
            add_chunk(tile, weights_at(tile, op, chunk.input, first_column),
                      tile_at(tile, chunk.value, first_row), chunk.size, totals);
        }
        UNROLLED
        for (uint32_t k = 0, column = first_column; k < THREAD_COLUMNS; k++, column++) {
            struct four results;
            if (column >= op->size)
                break;
            UNROLLED
            for (uint32_t row = 0; row < THREAD_ROWS; row++)
                results.at[row] = dense_finish(tile, op, column, first_row + row, totals[k][row]);
            *(struct four *)tile_at(tile, op->out + column, first_row) = results;
        }
    }
}

/* Panels past the last repeat it, so that no branch comes between the loads. */
MR_FN void add_chunk_bf16(struct tile tile, const struct model_op *op, uint32_t number,
                          uint32_t first_column, uint32_t first_row, uint32_t lane,
                          float totals[WARP_PANELS * LANE_SUMS])
{
    const struct chunk chunk = chunk_of(op, number);
    const struct mma_inputs inputs = load_inputs(tile, chunk.value, chunk.size, first_row, lane);
    UNROLLED
    for (uint32_t panel = 0; panel < WARP_PANELS; panel++) {
        uint32_t column = first_column + panel * MODEL_PANEL;
        const struct mma_weights weights =
            load_weights(tile, op, number, column < op->size ? column : op->size - 1, lane);
        float sums[LANE_SUMS];
        multiply_chunk(&weights, &inputs, sums);
        UNROLLED
        for (uint32_t i = 0; i < LANE_SUMS; i++)
            totals[panel * LANE_SUMS + i] += sums[i];
    }
}

/* A warp has MMA_ROWS rows of WARP_PANELS panels. */
MR_FN void dense_long_task_bf16(struct mr_call *call, struct tile tile, const struct model_op *op,
                                uint32_t task)
{
    const uint32_t across = LONG_COLUMNS / MODEL_PANEL / WARP_PANELS;
    const uint32_t down = MODEL_TILE_ROWS / MMA_ROWS;
    mr_barrier(call);
    FOR_EACH (call, place, across * down * MMA_LANES) {
        uint32_t warp = place / MMA_LANES, lane = place % MMA_LANES;
        uint32_t first_row = warp % down * MMA_ROWS;
        uint32_t first_column = task * LONG_COLUMNS + warp / down * WARP_PANELS * MODEL_PANEL;
        if (first_column >= op->size || first_row >= tile.rows)
            continue;
        float totals[WARP_PANELS * LANE_SUMS] = {0};
        ROLLED
        for (uint32_t number = 0; number < chunk_count(op); number++)
            add_chunk_bf16(tile, op, number, first_column, first_row, lane, totals);
        UNROLLED
        for (uint32_t i = 0; i < WARP_PANELS * LANE_SUMS; i++) {
            uint32_t column = first_column + column_of_sum(lane, i);
            uint32_t row = first_row + row_of_sum(lane, i);
            if (column < op->size && row < tile.rows)
                *tile_at(tile, op->out + column, row) =
                    dense_finish(tile, op, column, row, totals[i]);
        }
    }
}

/* ---- Either ---- */

MR_FN bool has_long_tasks(struct tile_shape shape, const struct model_op *op)
{
    return shape.is_for_throughput && op->size >= LONG_COLUMNS / 2;
}

MR_FN uint32_t tasks_for_vector(struct tile_shape shape, const struct model_op *op)
{
    return divide_up(op->size, has_long_tasks(shape, op) ? LONG_COLUMNS : short_columns(op));
}

MR_FN struct model_operand part_of(struct model_operand operand, uint32_t part, uint32_t parts)
{
    operand.size /= parts;
    operand.at += part * operand.size;
    return operand;
}

/* The operation on one of its vectors, which is all that the functions above know of. */
MR_FN struct model_op for_vector(struct model_op op, uint32_t vector)
{
    if (op.group == 1)
        return op;
    op.size /= op.group;
    op.out += vector * op.size;
    op.a = part_of(op.a, vector, op.group);
    op.b = part_of(op.b, vector, op.group);
    op.c = part_of(op.c, vector, op.group);
    op.d = part_of(op.d, vector, op.group);
    return op;
}

MR_FN uint32_t dense_task_count(struct tile_shape shape, const struct model_op *op)
{
    const struct model_op first = for_vector(*op, 0);
    return op->group * tasks_for_vector(shape, &first);
}

MR_FN void dense_task(struct mr_call *call, struct tile tile, struct tile_shape shape,
                      const struct model_op *whole)
{
    const struct model_op op = for_vector(*whole, mr_task(call) % whole->group);
    uint32_t task = mr_task(call) / whole->group;
    if (!has_long_tasks(shape, &op))
        dense_short_task(call, tile, &op, task);
    else if (op.is_bf16)
        dense_long_task_bf16(call, tile, &op, task);
    else
        dense_long_task(call, tile, &op, task);
}

#endif
