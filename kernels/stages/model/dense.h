/* Cuts a dense layer into tasks. */
#ifndef MILLRACE_MODEL_DENSE_H
#define MILLRACE_MODEL_DENSE_H

#include "long_tasks.h"
#include "short_tasks.h"

MR_FN uint32_t tasks_for_vector(struct tile_shape shape, const struct model_op *op)
{
    if (shape.is_for_throughput)
        return divide_up(op->size, LONG_COLUMNS);
    return ((op->size - 1) >> short_shift(op)) + 1;
}

MR_FN struct model_operand part_of(struct model_operand operand, uint32_t part, uint32_t parts)
{
    operand.size /= parts;
    operand.at += part * operand.size;
    return operand;
}

/* The operation on one of its vectors, which is all that its tasks know of. */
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
                      const struct model_op *op)
{
    uint32_t task = mr_task(call), vectors = op->group;
    if (vectors > 1) {
        if (mr_lane(call) == 0)
            tile.workspace->vector_op = for_vector(*op, task % vectors);
        mr_sync(call);
        op = &tile.workspace->vector_op;
        task /= vectors;
    }
    if (shape.is_for_throughput) {
        mr_barrier(call);
        run_long_task(call->group, tile.workspace, tile.values, tile.rows, op, task);
        return;
    }
    /* A lone row gets its own copy of the code, with less to work out while others wait for it. */
    const struct model_op held = *op;
    const struct tile_shape lone = {0, 1, false, true};
    if (shape.is_on_chip)
        dense_short_task(call, tile_of(call, lone), &held, task);
    else
        dense_short_task(call, tile_in(call, tile.workspace, tile.values, tile.rows), op, task);
}

#endif
