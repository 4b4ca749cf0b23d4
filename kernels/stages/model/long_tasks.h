/* A dense layer for many rows. A thread has several results of several rows, and so does the most
 * with each load. */
#ifndef MILLRACE_MODEL_LONG_TASKS_H
#define MILLRACE_MODEL_LONG_TASKS_H

#include "chunks.h"

#define THREAD_ROWS 16U
#define THREAD_COLUMNS 4U /* a panel apart */
#define LONG_COLUMNS (MODEL_THREADS / (LONG_ROWS / THREAD_ROWS) * THREAD_COLUMNS)
#define THREAD_PLACES (IS_FULL_WIDTH ? 1U : MODEL_THREADS) /* at most */
#define NARROW_COLUMNS 64U /* at most, of a layer in which a thread has one row */
#define WARP_PANELS 2U     /* at a time, in bf16 */

/* Where a long task, or a place in one, begins. */
struct corner {
    uint32_t row, column;
};

/* A thread's results, and the weights that it has loaded ahead. */
struct patch {
    float totals[THREAD_COLUMNS][THREAD_ROWS];
    struct four weights[THREAD_COLUMNS];
};

/* Every fourth warp has the same scheduler. The skew keeps all four busy, with few rows or few
 * columns. */
MR_FN struct corner corner_of(struct corner task, uint32_t place)
{
    const uint32_t across = LONG_COLUMNS / THREAD_COLUMNS / MODEL_PANEL;
    uint32_t warp = place / MODEL_PANEL, down = warp / across;
    task.row += down * THREAD_ROWS;
    task.column += (warp + down) % across * THREAD_COLUMNS * MODEL_PANEL + place % MODEL_PANEL;
    return task;
}

/* Copies the next LONG_INPUTS inputs of the task's rows to the workspace. */
MR_FN void gather_slab(struct tile tile, const struct model_op *op, uint32_t first_chunk,
                       uint32_t chunks, uint32_t first_row)
{
    const uint32_t across = LONG_ROWS / 4, down = MODEL_THREADS / across;
    FOR_EACH (tile.call, place, MODEL_THREADS) {
        uint32_t four = place % across, row = first_row + 4 * four;
        struct four held[LONG_INPUTS * LONG_ROWS / 4 / MODEL_THREADS] = {{{0}}};
        UNROLLED
        for (uint32_t i = 0; i < LONG_INPUTS / down; i++) {
            uint32_t number = i * down / MODEL_CHUNK, k = i * down % MODEL_CHUNK + place / across;
            const struct chunk chunk = chunk_of(op, first_chunk + least(number, chunks - 1));
            if (number < chunks && k < chunk.size && row < tile.rows)
                held[i] = *(const struct four *)tile_at(tile, chunk.value + k, row);
        }
        UNROLLED
        for (uint32_t i = 0; i < LONG_INPUTS / down; i++)
            tile.workspace->slab[i * down + place / across][four] = held[i];
    }
}

MR_FN void add_quad(const struct four *weights, const struct four *inputs,
                    float sums[THREAD_COLUMNS][THREAD_ROWS])
{
    UNROLLED
    for (uint32_t i = 0; i < THREAD_ROWS; i++) {
        uint32_t k = i / (THREAD_ROWS / 4), four = i % (THREAD_ROWS / 4);
        const struct four rows = inputs[k * LONG_ROWS / 4 + four];
        UNROLLED
        for (uint32_t j = 0; j < 4 * THREAD_COLUMNS; j++) {
            float *sum = &sums[j / 4][4 * four + j % 4];
            *sum = multiply_add(weights[j / 4].at[k], rows.at[j % 4], *sum);
        }
    }
}

/* Each quad's weights are loaded while the one before is summed. Columns past the last repeat it.
 */
MR_FN void add_slab(struct tile tile, const struct model_op *op, struct corner corner,
                    uint32_t first_chunk, uint32_t chunks, struct patch *patch)
{
    const struct four *inputs = &tile.workspace->slab[0][corner.row % LONG_ROWS / 4];
    const struct four *from[THREAD_COLUMNS];
    UNROLLED
    for (uint32_t i = 0; i < THREAD_COLUMNS; i++) {
        uint32_t column = least(corner.column + i * MODEL_PANEL, op->size - 1);
        from[i] = weights_at(tile, op, first_chunk, column);
        if (first_chunk == 0)
            patch->weights[i] = *from[i];
    }
    ROLLED
    for (; chunks; chunks--) {
        float sums[THREAD_COLUMNS][THREAD_ROWS] = {{0}};
        UNROLLED_BY_2
        for (uint32_t quad = 0; quad < CHUNK_QUADS; quad++, inputs += LONG_ROWS) {
            struct four weights[THREAD_COLUMNS];
            UNROLLED
            for (uint32_t i = 0; i < THREAD_COLUMNS; i++) {
                weights[i] = patch->weights[i];
                patch->weights[i] = *(from[i] += MODEL_PANEL);
            }
            add_quad(weights, inputs, sums);
        }
        UNROLLED
        for (uint32_t i = 0; i < THREAD_COLUMNS * THREAD_ROWS; i++)
            patch->totals[i / THREAD_ROWS][i % THREAD_ROWS] +=
                sums[i / THREAD_ROWS][i % THREAD_ROWS];
    }
}

/* The loop stays rolled, since each column's totals move to the first's registers in their turn. */
MR_FN void finish_patch(struct tile tile, const struct model_op *op, struct corner corner,
                        float totals[THREAD_COLUMNS][THREAD_ROWS], bool is_plain)
{
    uint32_t end = least(op->size, corner.column + THREAD_COLUMNS * MODEL_PANEL);
    ROLLED
    for (uint32_t column = corner.column; column < end; column += MODEL_PANEL) {
        float bias = bias_of(tile, op, column);
        UNROLLED
        for (uint32_t first = 0, row = corner.row; first < THREAD_ROWS; first += 4, row += 4) {
            struct four results;
            if (row >= tile.rows)
                break;
            UNROLLED
            for (uint32_t i = 0; i < 4; i++) {
                float total = totals[0][first + i] + bias;
                results.at[i] = is_plain ? apply_plain(op->function, total)
                                         : dense_finish(tile, op, column, row + i, total);
            }
            *(struct four *)tile_at(tile, op->out + column, row) = results;
        }
        UNROLLED
        for (uint32_t i = 0; i < (THREAD_COLUMNS - 1) * THREAD_ROWS; i++)
            totals[i / THREAD_ROWS][i % THREAD_ROWS] = totals[i / THREAD_ROWS + 1][i % THREAD_ROWS];
    }
}

MR_FN void dense_long_task(struct mr_call *call, struct tile tile, const struct model_op *op,
                           struct corner task)
{
    struct patch patches[THREAD_PLACES];
    FOR_EACH (call, place, MODEL_THREADS)
        memset(&patches[place % THREAD_PLACES], 0, sizeof *patches);
    ROLLED
    for (uint32_t first = 0; first < chunk_count(op); first += LONG_INPUTS / MODEL_CHUNK) {
        uint32_t chunks = least(chunk_count(op) - first, LONG_INPUTS / MODEL_CHUNK);
        mr_sync(call);
        gather_slab(tile, op, first, chunks, task.row);
        mr_sync(call);
        FOR_EACH (call, place, MODEL_THREADS) {
            const struct corner corner = corner_of(task, place);
            if (corner.column < op->size && corner.row < tile.rows)
                add_slab(tile, op, corner, first, chunks, &patches[place % THREAD_PLACES]);
        }
    }
    const struct model_op held = *op; /* or it would be read again after each store */
    FOR_EACH (call, place, MODEL_THREADS) {
        const struct corner corner = corner_of(task, place);
        if (!held.d.size && held.function.kind <= MODEL_RELU) /* a copy with no branches */
            finish_patch(tile, &held, corner, patches[place % THREAD_PLACES].totals, true);
        else
            finish_patch(tile, &held, corner, patches[place % THREAD_PLACES].totals, false);
    }
}

/* Panels past the last repeat it, so that no branch comes between the loads. */
MR_FN void add_chunk_bf16(struct tile tile, const struct model_op *op, uint32_t number,
                          struct corner corner, uint32_t lane,
                          float totals[WARP_PANELS * LANE_SUMS])
{
    const struct chunk chunk = chunk_of(op, number);
    const struct mma_source source = {tile_at(tile, chunk.value, corner.row), chunk.size,
                                      tile.stride, tile.rows - corner.row, 1};
    const struct mma_inputs inputs = load_inputs(source, lane);
    UNROLLED
    for (uint32_t panel = 0; panel < WARP_PANELS; panel++) {
        uint32_t column = least(corner.column + panel * MODEL_PANEL, op->size - 1);
        const struct mma_weights weights = load_weights(tile, op, number, column, lane);
        float sums[LANE_SUMS];
        multiply_chunk(&weights, &inputs, sums);
        UNROLLED
        for (uint32_t i = 0; i < LANE_SUMS; i++)
            totals[panel * LANE_SUMS + i] += sums[i];
    }
}

/* A warp has MMA_ROWS rows of WARP_PANELS panels at a time. */
MR_FN void dense_long_task_bf16(struct mr_call *call, struct tile tile, const struct model_op *op,
                                struct corner task)
{
    const uint32_t across = LONG_COLUMNS / MODEL_PANEL / WARP_PANELS, down = LONG_ROWS / MMA_ROWS;
    FOR_EACH (call, place, across * down * MMA_LANES) {
        uint32_t warp = place / MMA_LANES, lane = place % MMA_LANES;
        const struct corner corner = {task.row + warp % down * MMA_ROWS,
                                      task.column + warp / down * WARP_PANELS * MODEL_PANEL};
        if (corner.column >= op->size || corner.row >= tile.rows)
            continue;
        float totals[WARP_PANELS * LANE_SUMS] = {0};
        ROLLED
        for (uint32_t number = 0; number < chunk_count(op); number++)
            add_chunk_bf16(tile, op, number, corner, lane, totals);
        UNROLLED
        for (uint32_t i = 0; i < WARP_PANELS * LANE_SUMS; i++) {
            uint32_t column = corner.column + column_of_sum(lane, i);
            uint32_t row = corner.row + row_of_sum(lane, i);
            if (column < op->size && row < tile.rows)
                *tile_at(tile, op->out + column, row) =
                    dense_finish(tile, op, column, row, totals[i] + bias_of(tile, op, column));
        }
    }
}

/* A thread has four columns of one row. Columns past the last are padding. */
MR_FN void dense_narrow_task(struct mr_call *call, struct tile tile, const struct model_op *op)
{
    FOR_EACH (call, place, divide_up(op->size, 4) * tile.rows) {
        uint32_t row = place % tile.rows, first_column = place / tile.rows * 4;
        float totals[4] = {0};
        ROLLED
        for (uint32_t number = 0; number < chunk_count(op); number++) {
            const struct chunk chunk = chunk_of(op, number);
            const struct four *weights = weights_at(tile, op, number, first_column);
            float inputs[MODEL_CHUNK], sums[4] = {0};
            UNROLLED
            for (uint32_t k = 0; k < MODEL_CHUNK; k++)
                inputs[k] = k < chunk.size ? *tile_at(tile, chunk.value + k, row) : 0;
            UNROLLED
            for (uint32_t i = 0; i < 4 * CHUNK_QUADS; i++) {
                const struct four four = weights[i / 4 * MODEL_PANEL + i % 4];
                UNROLLED
                for (uint32_t k = 0; k < 4; k++)
                    sums[i % 4] = multiply_add(four.at[k], inputs[i / 4 * 4 + k], sums[i % 4]);
            }
            UNROLLED
            for (uint32_t i = 0; i < 4; i++)
                totals[i] += sums[i];
        }
        UNROLLED
        for (uint32_t i = 0, column = first_column; i < 4 && column < op->size; i++, column++)
            *tile_at(tile, op->out + column, row) =
                dense_finish(tile, op, column, row, totals[i] + bias_of(tile, op, column));
    }
}

/* It takes no more of the call than it needs, since its arguments go through memory. */
MR_NOINLINE_FN void long_task(struct mr_group block, struct workspace *workspace, float *values,
                              uint32_t rows, const struct model_op *op, uint32_t task)
{
    struct mr_call call = mr_empty_call(block);
    const struct tile tile = tile_in(&call, workspace, values, rows);
    call.group.kind = MR_BLOCK;
    IS_ON_CHIP(workspace);
    IS_ON_CHIP(op);
    IS_IN_DEVICE_MEMORY(values);
    if (op->size <= NARROW_COLUMNS && !op->is_bf16) {
        dense_narrow_task(&call, tile, op);
        return;
    }
    ROLLED
    for (struct corner corner = {0, task * LONG_COLUMNS}; corner.row < rows;
         corner.row += LONG_ROWS) {
        if (op->is_bf16)
            dense_long_task_bf16(&call, tile, op, corner);
        else
            dense_long_task(&call, tile, op, corner);
    }
}

/* Called directly, it would share a GPU's registers with its callers, and have too few left to load
 * ahead. Through a pointer, it saves theirs and has them all. */
#ifdef __CUDACC__
static __device__ decltype(&long_task) volatile run_long_task = long_task;
#else
#define run_long_task long_task
#endif

#endif
