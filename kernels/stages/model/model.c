/* model:FILE scores rows with a trained model, which its set-up compiles from ONNX.
 *
 * A block gathers the rows of its batch into tiles. Each of the program's operations is a phase of
 * a fork, so idle blocks share a lone row, and under load each block has tiles of its own. A long
 * message is cut into a slice for each tile. A model that carries state runs in the step instead,
 * one row after another. */
#define MR_STAGE_HELP "scores rows with a trained model, from an ONNX file"
#define MR_STAGE_ARGUMENT "file"
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS 256 /* so that each has 255 registers */
#define MR_STAGE_SETUP
#define MR_STAGE_TASKS
#define MR_STAGE_BATCH_END
#define MR_STAGE_STEP_ABOVE MR_BY_SETUP
#define MR_STAGE_WORKSPACE_BYTES sizeof(struct workspace)
#define MR_STAGE_REASONS "it has %1 bytes, and the model takes one or more rows of %2 bytes"
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(file, file, "", "the model, in ONNX")                                                        \
    X(text, output, "", "the model's output to give; by default its first of floats")              \
    X(text, format, "", "the type of the rows' numbers; by default the stream's, or f32")          \
    X(choice, precision, "f32|bf16", "of the weights and inputs of dense layers")                  \
    X(flag, stateless, "", "start each row from the model's initial state")                        \
    X(table, layout, "", "")                                                                       \
    X(table, ops, "", "")                                                                          \
    X(table, carried, "", "")                                                                      \
    X(table, constants, "", "")

#include <millrace/frame.h>
#include <millrace/stage.h>

#include "dense.h"
#include "items.h"
#include "numbers.h"
#include "reduce.h"

enum { PRECISION_F32, PRECISION_BF16 };

#define LEAST_HELPERS 4U /* that make up for the greater cost of short tasks */

/* An update to a model whose states have another shape starts them afresh. */
struct source_state {
    uint64_t shape;
};

MR_FN void copy_vectors(const struct mr_call *call, void *to, const void *from, size_t bytes)
{
    FOR_EACH (call, i, (uint32_t)(bytes / sizeof(struct mr_vector)))
        ((struct mr_vector *)to)[i] = ((const struct mr_vector *)from)[i];
}

/* Sees that the workspace has this version of the model, with the operations of one fork. No launch
 * outlasts a version, so an address tells them apart. */
MR_FN const struct layout *load_model(const struct mr_call *call, uint32_t first_op)
{
    struct workspace *workspace = workspace_of(call);
    const void *version = &mr_option(call, layout);
    if (workspace->version == version && workspace->first_op == first_op)
        return &workspace->layout;
    const struct mr_bytes ops = mr_option(call, ops);
    size_t skipped = first_op * sizeof(struct model_op);
    mr_sync(call);
    copy_vectors(call, &workspace->layout, mr_option(call, layout).data, sizeof(struct layout));
    copy_vectors(call, workspace->ops, ops.data + skipped,
                 mr_min(ops.size - skipped, sizeof workspace->ops));
    if (mr_lane(call) == 0) {
        workspace->version = version;
        workspace->first_op = first_op;
        workspace->constants = (const float *)mr_option(call, constants).data;
        workspace->carried = (const struct carried *)mr_option(call, carried).data;
    }
    mr_sync(call);
    return &workspace->layout;
}

/* ---- State ---- */

/* Only a model that carries state has any. The parentheses leave out the check that all have. */
MR_FN struct source_state *state_of(const struct mr_call *call)
{
    return (struct source_state *)(mr_source_state)(call);
}

MR_FN void carry_in(const struct mr_call *call, struct tile tile)
{
    const struct layout *layout = &tile.workspace->layout;
    const struct source_state *source = state_of(call);
    const float *kept = (const float *)(source + 1);
    FOR_EACH (call, place, divide_up(layout->carried_count, 4)) {
        bool is_first = source->shape != layout->state_shape;
        struct carried carried[4];
        float last[4];
        UNROLLED
        for (uint32_t i = 0; i < 4; i++) {
            carried[i] = tile.workspace->carried[one_of_four(layout->carried_count, place, i)];
            last[i] = kept[one_of_four(layout->carried_count, place, i)];
        }
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            tile_put(tile, carried[i].in, 0, is_first ? carried[i].first : last[i]);
    }
}

/* It ends with a barrier. */
MR_FN void carry_out(const struct mr_call *call, struct tile tile)
{
    const struct layout *layout = &tile.workspace->layout;
    struct source_state *source = state_of(call);
    float *kept = (float *)(source + 1);
    FOR_EACH (call, place, divide_up(layout->carried_count, 4)) {
        uint32_t values[4];
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            values[i] = tile.workspace->carried[one_of_four(layout->carried_count, place, i)].out;
        const struct four next = tile_get_four(tile, values);
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            kept[one_of_four(layout->carried_count, place, i)] = next.at[i];
    }
    if (mr_lane(call) == 0)
        source->shape = layout->state_shape;
    mr_sync(call);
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
    load_model(call, shape.first_op);
    const struct model_op *op = &workspace_of(call)->ops[mr_phase(call)];
    const struct tile tile = tile_of(call, shape);
    if (shape.is_on_chip && tile.workspace->layout.carried_count && !mr_phase(call) &&
        !mr_task(call)) {
        carry_in(call, tile); /* while helpers are on their way */
        mr_sync(call);
    }
    if (op->kind == MODEL_DENSE)
        dense_task(call, tile, shape, op);
    else if (op->kind == MODEL_REDUCE)
        reduce_task(call, tile, op);
    else
        items_task(call, tile, shape, op);
}

/* ---- Tiles ---- */

MR_FN struct tile_shape shape_for(const struct mr_call *call, uint32_t rows)
{
    struct tile_shape shape = {0, (uint16_t)rows, false, false};
    shape.is_for_throughput = rows > SHORT_ROWS && mr_idle_blocks(call) < LEAST_HELPERS;
    shape.is_on_chip = rows == 1 && workspace_of(call)->layout.fits_on_chip;
    return shape;
}

/* It begins and ends with a barrier. */
MR_FN void run_program(const struct mr_call *call, struct tile_shape shape)
{
    struct workspace *workspace = workspace_of(call);
    uint32_t count = workspace->layout.program.op_count;
    do {
        uint32_t phases = least(count - shape.first_op, MR_MAX_PHASES);
        uint64_t argument;
        memcpy(&argument, &shape, sizeof argument);
        load_model(call, shape.first_op);
        FOR_EACH (call, phase, shape.is_on_chip ? 0 : phases)
            workspace->tasks[phase] = task_count(shape, &workspace->ops[phase]);
        mr_fork(call, phases, shape.is_on_chip ? workspace->layout.tasks : workspace->tasks,
                argument);
    } while ((shape.first_op += MR_MAX_PHASES) < count);
}

/* Takes the rows that the workspace lists from their inputs to their outputs. It follows a barrier,
 * and ends with one. */
MR_FN void run_tile(const struct mr_call *call, struct tile_shape shape)
{
    const struct workspace *workspace = workspace_of(call);
    const struct model_program *program = &workspace->layout.program;
    const struct tile tile = tile_of(call, shape);
    FOR_EACH (call, i, shape.rows * program->input_size) {
        uint32_t row = shape.rows == 1 ? 0 : i / program->input_size;
        uint32_t index = i - row * program->input_size;
        tile_put(tile, program->input + index, row,
                 read_number(workspace->rows[row].input, index, workspace->layout.element));
    }
    run_program(call, shape);
    FOR_EACH (call, i, shape.rows * program->output_size) {
        uint32_t row = shape.rows == 1 ? 0 : i / program->output_size;
        uint32_t index = i - row * program->output_size;
        write_number(workspace->rows[row].output, index, program->output_element,
                     tile_get(tile, program->output + index, row));
    }
    mr_sync(call);
}

/* Lists `count` of the message's rows from `first` on, after those that are `listed`. It ends with
 * a barrier. */
MR_FN void list_rows(const struct mr_call *call, uint8_t *output, uint32_t first, uint32_t count,
                     uint32_t listed)
{
    struct workspace *workspace = workspace_of(call);
    const struct layout *layout = &workspace->layout;
    const uint8_t *input = mr_input(call).data;
    FOR_EACH (call, i, count) {
        workspace->rows[listed + i].input = input + (size_t)(first + i) * layout->row_bytes;
        workspace->rows[listed + i].output = output + (size_t)(first + i) * layout->output_bytes;
    }
    mr_sync(call);
}

/* ---- Messages ---- */

MR_FN uint32_t row_count(const struct mr_call *call)
{
    uint32_t size = (uint32_t)mr_input(call).size, row_bytes = workspace_of(call)->layout.row_bytes;
    return size == row_bytes ? 1 : size / row_bytes;
}

/* Returns NULL if the message is not a whole number of rows, or there is no space. */
MR_FN uint8_t *make_output(struct mr_call *call, uint64_t rows)
{
    const struct layout *layout = &workspace_of(call)->layout;
    uint64_t size = mr_input(call).size;
    if (rows && rows * layout->row_bytes == size)
        return mr_rewrite(call, rows * layout->output_bytes).data;
    if (!MR_IS_START_OR_END(mr_tag(call)))
        mr_fail_with(call, 0, size, layout->row_bytes);
    return NULL;
}

/* The start and the end of a detector's series have no rows, and go on to the sinks. */
MR_FN int verdict_without_output(const struct mr_call *call)
{
    return MR_IS_START_OR_END(mr_tag(call)) ? MR_PASS : MR_FAIL;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    const struct layout *layout = load_model(call, 0);
    uint32_t row = (uint32_t)mr_progress(call), rows = row_count(call);
    uint8_t *output = row ? mr_rewritten(call, 0).data : make_output(call, rows);
    if (!output)
        return verdict_without_output(call);
    if (!layout->carried_count) {
        mr_cut(call, divide_up(rows, layout->tile_rows));
        return MR_PASS;
    }
    const struct tile_shape shape = shape_for(call, 1);
    mr_cut(call, 0);
    for (;;) {
        if (!shape.is_on_chip)
            carry_in(call, tile_of(call, shape));
        list_rows(call, output, row, 1, 0);
        run_tile(call, shape);
        carry_out(call, tile_of(call, shape));
        if (++row == rows)
            return MR_PASS;
        if (mr_should_yield(call))
            return mr_yield(call, row);
    }
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    const struct layout *layout = load_model(call, 0);
    uint32_t row = mr_slice(call) * layout->tile_rows, end = row_count(call);
    uint8_t *output = mr_stepped(call) ? mr_rewritten(call, 0).data : make_output(call, end);
    if (!output)
        return verdict_without_output(call);
    if (mr_stepped(call))
        end = least(end, row + layout->tile_rows);
    uint32_t listed = workspace_of(call)->row_count;
    while (row < end) {
        uint32_t count = least(end - row, layout->tile_rows - listed);
        list_rows(call, output, row, count, listed);
        row += count;
        listed += count;
        if (listed == layout->tile_rows) {
            run_tile(call, shape_for(call, listed));
            listed = 0;
        }
    }
    if (mr_lane(call) == 0)
        workspace_of(call)->row_count = listed;
    return MR_PASS;
}

MR_FN void mr_stage_batch_end(struct mr_call *call)
{
    uint32_t listed = workspace_of(call)->row_count;
    if (!listed)
        return;
    run_tile(call, shape_for(call, listed));
    if (mr_lane(call) == 0)
        workspace_of(call)->row_count = 0;
}

#ifndef __CUDACC__
#include "setup.h"
#endif
