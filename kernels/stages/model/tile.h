/* A tile: the values of the rows that go through the program together, and a task's view of them.
 *
 * Work is laid out for MODEL_THREADS threads, and a narrower block takes several places each. Sums
 * are always made in the same order, so a row's result depends on nothing but the row. */
#ifndef MILLRACE_MODEL_TILE_H
#define MILLRACE_MODEL_TILE_H

#include "program.h"

#define MODEL_THREADS 512U
#define MODEL_TILE_ROWS 64U /* at most */
#define MODEL_PASS_ROWS 8U  /* whose partial sums fit in the workspace */

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define UNROLLED_BY_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
#define multiply_add __fmaf_rn
#define IS_IN_DEVICE_MEMORY(pointer) __builtin_assume(__isGlobal(pointer))
#define IS_ON_CHIP(pointer) __builtin_assume(__isShared(pointer))
#else
#define UNROLLED
#define UNROLLED_BY_4
#define ROLLED
#define multiply_add(a, b, c) ((a) * (b) + (c))
#define IS_IN_DEVICE_MEMORY(pointer) ((void)0)
#define IS_ON_CHIP(pointer) ((void)0)
#endif

#define FOR_EACH(call, i, count)                                                                   \
    ROLLED for (uint32_t i = mr_lane(call); (i) < (count); (i) += mr_width(call))

/* It travels as a fork's argument. */
struct tile_shape {
    uint32_t first_op;
    uint16_t rows;
    uint16_t is_for_throughput; /* no block is idle, so long tasks are best */
};

/* Where a row of the tile comes from, and where its output goes. */
struct tile_row {
    const uint8_t *input;
    uint8_t *output;
};

struct workspace {
    uint32_t row_count;
    uint32_t tasks[MR_MAX_PHASES];
    struct tile_row rows[MODEL_TILE_ROWS];
    float partial[MODEL_PASS_ROWS][MODEL_THREADS]; /* a task's */
};

/* Each value has its rows side by side. */
struct tile {
    float *values;
    const float *constants;
    float (*partial)[MODEL_THREADS];
    uint32_t rows, stride;
};

MR_FN struct workspace *workspace_of(const struct mr_call *call)
{
    struct workspace *workspace = (struct workspace *)mr_workspace(call);
    IS_ON_CHIP(workspace);
    return workspace;
}

MR_FN struct tile tile_of(const struct mr_call *call, struct tile_shape shape)
{
    struct tile tile = {(float *)mr_task_memory(call),
                        (const float *)mr_option(call, constants).data, workspace_of(call)->partial,
                        shape.rows, shape.is_for_throughput ? (shape.rows + 3U) & ~3U : shape.rows};
    IS_IN_DEVICE_MEMORY(tile.values);
    IS_IN_DEVICE_MEMORY(tile.constants);
    return tile;
}

MR_FN float *tile_at(struct tile tile, uint32_t value, uint32_t row)
{
    return tile.values + (value * tile.stride + row);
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

#endif
