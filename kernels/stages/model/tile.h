/* A tile: the values of the rows that go through the program together, and a task's view of them.
 *
 * Work is laid out for MODEL_THREADS threads, and a narrower block takes several places each. Sums
 * are always made in the same order, so a row's result depends on nothing but the row.
 *
 * A tile lies in the fork's memory, with a barrier between operations. But a lone row, if it fits,
 * is on chip. Its values then travel between blocks in the fork's cells. */
#ifndef MILLRACE_MODEL_TILE_H
#define MILLRACE_MODEL_TILE_H

#include "hints.h"
#include "numbers.h"
#include "program.h"

#define MODEL_THREADS 256U
#define MODEL_TILE_ROWS 64U /* at most */

/* What a dense layer's tasks take at a time. */
#define SHORT_ROWS 4U
#define SHORT_INPUTS 1024U
#define SHORT_PLACES (2 * MODEL_THREADS)
#define LONG_ROWS 32U
#define LONG_INPUTS 256U

#define FOR_EACH(call, i, count)                                                                   \
    ROLLED for (uint32_t i = mr_lane(call); (i) < (count); (i) += mr_width(call))

struct MR_ALIGNED(16) __attribute__((may_alias)) four {
    float at[4];
};

/* It travels as a fork's argument. */
struct tile_shape {
    uint32_t first_op;
    uint16_t rows;
    uint8_t is_for_throughput; /* few blocks would help, so long tasks are best */
    uint8_t is_on_chip;
};

/* Where a row of the tile comes from, and where its output goes. */
struct tile_row {
    const uint8_t *input;
    uint8_t *output;
};

/* A number of the state: where the program reads it, where it leaves the next, and the first. */
struct carried {
    uint32_t in, out;
    float first;
};

/* The program, and how this stream's rows meet it. */
struct MR_ALIGNED(16) layout {
    struct model_program program;
    uint32_t element, row_bytes, output_bytes;
    uint32_t tile_rows;
    uint32_t carried_count;
    uint64_t state_shape; /* a hash of the sizes of its states, never 0 */
    /* For a row on chip: the values that no helper has to do with, which need not travel, and the
     * tasks of each operation. */
    uint32_t fits_on_chip, private_first, private_count;
    uint32_t tasks[MR_MAX_PHASES];
};

struct workspace {
    /* Copies, since reads of device memory that wait for each other would take most of the time. */
    const void *version; /* that they are of */
    uint32_t first_op;
    const float *constants;
    const struct carried *carried;
    struct layout layout;
    struct model_op ops[MR_MAX_PHASES];

    uint32_t row_count;
    uint32_t tasks[MR_MAX_PHASES];
    struct tile_row rows[MODEL_TILE_ROWS];

    /* A task's. With a row on chip, it stays clear of `values`. */
    struct model_op vector_op;
    union {
        struct {
            float biases[SHORT_PLACES];
            struct MR_ALIGNED(16) {
                float inputs[SHORT_INPUTS], sums[SHORT_PLACES];
            } pass[SHORT_ROWS];
        };
        struct {
            float partial[8][MODEL_THREADS];
            float values[MODEL_CHIP_VALUES];
        };
        struct four slab[LONG_INPUTS][LONG_ROWS / 4];
    };
};

/* Each value has its rows side by side. */
struct tile {
    const struct mr_call *call;
    struct workspace *workspace;
    float *values;
    const float *constants;
    uint32_t rows, stride;
    uint32_t private_first, private_count; /* the values that do not travel in cells */
    bool is_on_chip;
};

MR_FN uint32_t least(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

MR_FN struct workspace *workspace_of(const struct mr_call *call)
{
    struct workspace *workspace = (struct workspace *)mr_workspace(call);
    IS_ON_CHIP(workspace);
    return workspace;
}

MR_FN struct tile tile_in(const struct mr_call *call, struct workspace *workspace, float *values,
                          uint32_t rows)
{
    uint32_t stride = rows == 1 ? 1 : (rows + 3) / 4 * 4;
    struct tile tile = {call, workspace,  values, workspace->constants, rows, stride,
                        0,    UINT32_MAX, false};
    IS_IN_DEVICE_MEMORY(tile.constants);
    return tile;
}

MR_FN struct tile tile_of(const struct mr_call *call, struct tile_shape shape)
{
    struct workspace *workspace = workspace_of(call);
    struct tile tile = tile_in(call, workspace, (float *)mr_task_memory(call), shape.rows);
    if (shape.is_on_chip) {
        tile.values = workspace->values;
        tile.private_first = workspace->layout.private_first;
        tile.private_count = workspace->layout.private_count;
        tile.is_on_chip = true;
    }
    return tile;
}

/* This block's copy, which for a row on chip holds only what it has fetched, or is private. */
MR_FN float *tile_at(struct tile tile, uint32_t value, uint32_t row)
{
    return tile.values + (value * tile.stride + row);
}

MR_FN bool travels(struct tile tile, uint32_t value)
{
    return tile.is_on_chip && value - tile.private_first >= tile.private_count;
}

MR_FN void tile_put(struct tile tile, uint32_t value, uint32_t row, float x)
{
    if (travels(tile, value))
        mr_cell_write(tile.call, value, bits_of_float(x));
    else
        *tile_at(tile, value, row) = x;
}

MR_FN float tile_get(struct tile tile, uint32_t value, uint32_t row)
{
    if (travels(tile, value))
        return float_of_bits(mr_cell_read(tile.call, value));
    return *tile_at(tile, value, row);
}

/* Four values of a lone row, in the time of one. */
MR_FN struct four tile_get_four(struct tile tile, const uint32_t values[4])
{
    const uint32_t none = UINT32_MAX;
    uint32_t cells[4], bits[4] = {0}, any = none;
    struct four got = {{0}};
    UNROLLED
    for (uint32_t i = 0; i < 4; i++) {
        cells[i] = travels(tile, values[i]) ? values[i] : none;
        any = least(any, cells[i]);
        if (cells[i] == none)
            got.at[i] = *tile_at(tile, values[i], 0);
    }
    if (any == none)
        return got;
    UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        cells[i] = cells[i] == none ? any : cells[i];
    mr_cells_read(tile.call, 4, cells, bits);
    UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        got.at[i] = cells[i] == values[i] ? float_of_bits(bits[i]) : got.at[i];
    return got;
}

MR_FN uint32_t tile_word(struct tile tile, uint32_t at)
{
    return ((const uint32_t *)tile.constants)[at];
}

/* The operand's element for the `index`th of `size` results. */
MR_FN float tile_read(struct tile tile, struct model_operand operand, uint32_t index, uint32_t size,
                      uint32_t row)
{
    if (!operand.size)
        return 0;
    uint32_t at = operand.at + (operand.size == size ? index : index / (size / operand.size));
    return operand.is_constant ? tile.constants[at] : *tile_at(tile, at, row);
}

MR_FN uint32_t divide_up(uint32_t count, uint32_t each)
{
    return (count + each - 1) / each;
}

/* The least power of two that is `count` or more, or else `most`. */
MR_FN uint32_t power_of_two_for(uint32_t count, uint32_t most)
{
    return count >= most ? most : 1U << mr_log2(2 * count - 1);
}

/* A thread takes four of `count` things, so that their loads overlap. This gives the `i`th for a
 * place below divide_up(count, 4). A place may have one twice. */
MR_FN uint32_t one_of_four(uint32_t count, uint32_t place, uint32_t i)
{
    uint32_t index = place + i * divide_up(count, 4);
    return index < count ? index : place;
}

/* It ends with a barrier, since the next may overlap it. */
MR_FN void fetch_operand(struct tile tile, const struct model_operand *operand)
{
    uint32_t count = operand->size;
    if (!count || operand->is_constant)
        return;
    FOR_EACH (tile.call, place, divide_up(count, 4)) {
        uint32_t values[4];
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            values[i] = operand->at + one_of_four(count, place, i);
        const struct four got = tile_get_four(tile, values);
        UNROLLED
        for (uint32_t i = 0; i < 4; i++)
            tile.workspace->values[values[i]] = got.at[i];
    }
    mr_sync(tile.call);
}

/* Waits until tile_at() has the operation's a, b and c. Those that come first are fetched first. */
MR_FN void await_operands(struct mr_call *call, struct tile tile, const struct model_op *op)
{
    if (!tile.is_on_chip) {
        mr_barrier(call);
    } else if (tile.private_count != UINT32_MAX) {
        ROLLED
        for (uint32_t k = 0; k < 3; k++)
            fetch_operand(tile, k == 0 ? &op->c : k == 1 ? &op->b : &op->a);
    }
}

#endif
