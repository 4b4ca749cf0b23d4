/* model:FILE scores rows with a trained model, which its set-up compiles from ONNX.
 *
 * A block gathers the rows of its batch into tiles. Each of the program's operations is a phase of
 * a fork, so idle blocks share a lone row, and under load each block has tiles of its own. A long
 * message is cut into a slice for each tile. A model that carries state runs in the step instead,
 * one row after another. */
#define MR_STAGE_HELP "scores rows with a trained model, from an ONNX file"
#define MR_STAGE_ARGUMENT "file"
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS 512
#define MR_STAGE_SETUP
#define MR_STAGE_TASKS
#define MR_STAGE_BATCH_END
#define MR_STAGE_STEP_ABOVE MR_BY_SETUP
#define MR_STAGE_WORKSPACE_BYTES sizeof(struct workspace)
#define MR_STAGE_SOURCE_STATE_BYTES sizeof(struct source_state)
#define MR_STAGE_REASONS "it has %1 bytes, and the model takes one or more rows of %2 bytes"
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(file, file, "", "the model, in ONNX")                                                        \
    X(text, output, "", "the model's output to give; by default its first of floats")              \
    X(text, format, "", "the type of the rows' numbers; by default the stream's, or f32")          \
    X(choice, precision, "f32|bf16", "of the weights and inputs of dense layers")                  \
    X(flag, stateless, "", "start each row from the model's initial state")                        \
    X(table, layout, "", "")                                                                       \
    X(table, ops, "", "")                                                                          \
    X(table, states, "", "")                                                                       \
    X(table, constants, "", "")

#include <millrace/stage.h>

#include "dense.h"
#include "items.h"
#include "numbers.h"
#include "reduce.h"

enum { PRECISION_F32, PRECISION_BF16 };

#define LEAST_LONG_ROWS 32U /* of a tile that is worth long tasks */

/* The program, and how this stream's rows meet it. */
struct layout {
    struct model_program program;
    uint32_t element, row_bytes, output_bytes;
    uint32_t tile_rows;
    uint64_t state_shape; /* a hash of the sizes of its states, never 0 */
};

/* An update to a model whose states have another shape starts them afresh. */
struct source_state {
    uint64_t shape;
};

MR_FN const struct layout *layout_of(const struct mr_call *call)
{
    return (const struct layout *)mr_option(call, layout).data;
}

MR_FN const struct model_op *op_at(const struct mr_call *call, uint32_t index)
{
    return (const struct model_op *)mr_option(call, ops).data + index;
}

/* ---- Tasks ---- */

MR_FN uint32_t task_count(struct tile_shape shape, const struct model_op *op)
{
    if (op->kind == MODEL_DENSE)
        return dense_task_count(shape, op);
    if (op->kind == MODEL_REDUCE)
        return reduce_task_count(shape, op);
    return divide_up(item_count(op) * shape.rows, items_in_task(shape));
}

MR_FN void mr_stage_task(struct mr_call *call)
{
    uint64_t argument = mr_fork_argument(call);
    struct tile_shape shape;
    memcpy(&shape, &argument, sizeof shape);
    const struct model_op op = *op_at(call, shape.first_op + mr_phase(call));
    const struct tile tile = tile_of(call, shape);
    if (op.kind == MODEL_DENSE)
        dense_task(call, tile, shape, &op);
    else if (op.kind == MODEL_REDUCE)
        reduce_task(call, tile, &op);
    else
        items_task(call, tile, shape, &op);
}

/* ---- Tiles ---- */

MR_FN void run_program(const struct mr_call *call, struct tile_shape shape)
{
    uint32_t *tasks = workspace_of(call)->tasks, count = layout_of(call)->program.op_count;
    ROLLED
    for (; shape.first_op < count; shape.first_op += MR_MAX_PHASES) {
        uint32_t phases = (uint32_t)mr_min(count - shape.first_op, MR_MAX_PHASES);
        uint64_t argument;
        memcpy(&argument, &shape, sizeof argument);
        FOR_EACH (call, phase, phases)
            tasks[phase] = task_count(shape, op_at(call, shape.first_op + phase));
        mr_fork(call, phases, tasks, argument);
    }
}

/* Takes the rows that the workspace lists from their inputs to their outputs. It follows a barrier,
 * and ends with one. */
MR_FN void run_tile(const struct mr_call *call)
{
    struct workspace *workspace = workspace_of(call);
    const struct layout layout = *layout_of(call);
    const struct model_program *program = &layout.program;
    struct tile_shape shape = {0, (uint16_t)workspace->row_count, false};
    shape.is_for_throughput = shape.rows >= LEAST_LONG_ROWS && mr_idle_blocks(call) < 2;
    const struct tile tile = tile_of(call, shape);
    FOR_EACH (call, i, shape.rows * program->input_size) {
        uint32_t row = i / program->input_size, index = i % program->input_size;
        *tile_at(tile, program->input + index, row) =
            read_number(workspace->rows[row].input, index, layout.element);
    }
    run_program(call, shape);
    mr_sync(call);
    FOR_EACH (call, i, shape.rows * program->output_size) {
        uint32_t row = i / program->output_size, index = i % program->output_size;
        write_number(workspace->rows[row].output, index, program->output_element,
                     *tile_at(tile, program->output + index, row));
    }
    if (mr_lane(call) == 0)
        workspace->row_count = 0;
    mr_sync(call);
}

/* Lists as many of the message's rows from `first` to `end` as the tile has space for, and returns
 * how many. It ends with a barrier. */
MR_FN uint32_t add_rows(const struct mr_call *call, uint8_t *output, uint32_t first, uint32_t end)
{
    struct workspace *workspace = workspace_of(call);
    const struct layout *layout = layout_of(call);
    uint32_t listed = workspace->row_count;
    uint32_t count = (uint32_t)mr_min(end - first, layout->tile_rows - listed);
    const uint8_t *input = mr_input(call).data;
    FOR_EACH (call, i, count) {
        workspace->rows[listed + i].input = input + (size_t)(first + i) * layout->row_bytes;
        workspace->rows[listed + i].output = output + (size_t)(first + i) * layout->output_bytes;
    }
    mr_sync(call);
    if (mr_lane(call) == 0)
        workspace->row_count = listed + count;
    mr_sync(call);
    return count;
}

/* ---- Messages ---- */

MR_FN uint32_t row_count(const struct mr_call *call)
{
    return (uint32_t)mr_input(call).size / layout_of(call)->row_bytes;
}

/* Returns NULL if the message fails. */
MR_FN uint8_t *make_output(struct mr_call *call)
{
    const struct layout *layout = layout_of(call);
    uint64_t size = mr_input(call).size, rows = row_count(call);
    if (rows && rows * layout->row_bytes == size)
        return mr_rewrite(call, rows * layout->output_bytes).data;
    mr_fail_with(call, 0, size, layout->row_bytes);
    return NULL;
}

/* Moves the source's state into the tile's one row, or the next state out of it. */
MR_FN void carry_state(const struct mr_call *call, bool is_inward)
{
    const struct layout *layout = layout_of(call);
    const struct tile_shape one_row = {0, 1, false};
    const struct tile tile = tile_of(call, one_row);
    struct source_state *source = (struct source_state *)mr_source_state(call);
    float *kept = (float *)(source + 1);
    bool is_first = is_inward && source->shape != layout->state_shape;
    ROLLED
    for (uint32_t k = 0; k < layout->program.state_count; k++) {
        const struct model_state state =
            ((const struct model_state *)mr_option(call, states).data)[k];
        FOR_EACH (call, i, state.size) {
            if (is_inward)
                *tile_at(tile, state.in + i, 0) =
                    is_first ? tile_read(tile, state.first, i, state.size, 0) : kept[i];
            else
                kept[i] = *tile_at(tile, state.out + i, 0);
        }
        kept += state.size;
    }
    if (!is_inward && mr_lane(call) == 0)
        source->shape = layout->state_shape;
    mr_sync(call);
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    uint32_t row = (uint32_t)mr_progress(call), rows = row_count(call);
    uint8_t *output = row ? mr_rewritten(call, 0).data : make_output(call);
    if (!output)
        return MR_FAIL;
    if (!layout_of(call)->program.state_count) {
        mr_cut(call, divide_up(rows, layout_of(call)->tile_rows));
        return MR_PASS;
    }
    for (;;) {
        add_rows(call, output, row, row + 1);
        carry_state(call, true);
        run_tile(call);
        carry_state(call, false);
        if (++row == rows)
            return MR_PASS;
        if (mr_should_yield(call))
            return mr_yield(call, row);
    }
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    const struct layout *layout = layout_of(call);
    if (layout->program.state_count)
        return MR_PASS;
    uint8_t *output = mr_stepped(call) ? mr_rewritten(call, 0).data : make_output(call);
    if (!output)
        return MR_FAIL;
    uint32_t row = mr_slice(call) * layout->tile_rows, end = row_count(call);
    if (mr_stepped(call))
        end = (uint32_t)mr_min(end, row + layout->tile_rows);
    while (row < end) {
        row += add_rows(call, output, row, end);
        if (workspace_of(call)->row_count == layout->tile_rows)
            run_tile(call);
    }
    return MR_PASS;
}

MR_FN void mr_stage_batch_end(struct mr_call *call)
{
    if (workspace_of(call)->row_count)
        run_tile(call);
}

#ifndef __CUDACC__
#include "setup.h"
#endif
