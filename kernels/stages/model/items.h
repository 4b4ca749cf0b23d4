/* The operations in which one thread makes a result of a row by itself: arithmetic, the cells of
 * recurrent layers, and trees. Each such piece of work is an item. */
#ifndef MILLRACE_MODEL_ITEMS_H
#define MILLRACE_MODEL_ITEMS_H

#include "functions.h"
#include "tile.h"

MR_FN void put(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row, float x)
{
    *tile_at(tile, op->out + index, row) = apply(op->function, x);
}

MR_FN float gate(struct tile tile, struct model_operand gates, uint32_t index, uint32_t row)
{
    return *tile_at(tile, gates.at + index, row);
}

MR_FN void lstm_cell(struct tile tile, const struct model_op *op, uint32_t unit, uint32_t row)
{
    uint32_t units = op->size / 2;
    float in = sigmoid(gate(tile, op->a, unit, row));
    float forget = sigmoid(gate(tile, op->a, units + unit, row));
    float out = sigmoid(gate(tile, op->a, 3 * units + unit, row));
    float cell = forget * tile_read(tile, op->b, unit, units, row) +
                 in * tanhf(gate(tile, op->a, 2 * units + unit, row));
    put(tile, op, unit, row, out * tanhf(cell));
    put(tile, op, units + unit, row, cell);
}

MR_FN void gru_cell(struct tile tile, const struct model_op *op, uint32_t unit, uint32_t row)
{
    uint32_t second = op->size + unit, third = 2 * op->size + unit;
    float reset = sigmoid(gate(tile, op->a, unit, row) + gate(tile, op->b, unit, row));
    float update = sigmoid(gate(tile, op->a, second, row) + gate(tile, op->b, second, row));
    float next = tanhf(gate(tile, op->a, third, row) + reset * gate(tile, op->b, third, row));
    put(tile, op, unit, row,
        (1 - update) * next + update * tile_read(tile, op->c, unit, op->size, row));
}

MR_FN float picked(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row)
{
    uint32_t at = tile_word(tile, op->table + index);
    return at & MODEL_CONSTANT ? tile.constants[at - MODEL_CONSTANT] : *tile_at(tile, at, row);
}

MR_FN float looked_up(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row)
{
    float entry = *tile_at(tile, op->a.at + index / op->group, row), entries = (float)op->how;
    if (entry < 0)
        entry += entries;
    if (entry >= 0 && entry < entries)
        return tile.constants[op->table + (uint32_t)entry * op->group + index % op->group];
    return NAN;
}

MR_FN uint32_t compare(float feature, float threshold)
{
    if (feature != feature)
        return MODEL_IS_MISSING;
    if (feature == threshold)
        return MODEL_IS_EQUAL;
    return feature < threshold ? MODEL_IS_LESS : MODEL_IS_GREATER;
}

MR_FN const float *find_leaf(struct tile tile, const struct model_op *op, uint32_t tree,
                             uint32_t row)
{
    uint32_t at = tile_word(tile, op->table + tree);
    while (!(at & MODEL_LEAF)) {
        const struct model_node node = *(const struct model_node *)(tile.constants + at);
        float feature = *tile_at(tile, op->a.at + node.test / 16, row);
        at = node.test & compare(feature, node.threshold) ? node.next[1] : node.next[0];
    }
    return tile.constants + (at - MODEL_LEAF);
}

MR_FN void walk_trees(struct tile tile, const struct model_op *op, uint32_t run, uint32_t row)
{
    uint32_t runs = op->size / op->how;
    ROLLED
    for (uint32_t tree = 0; tree < op->group; tree++) {
        const float *leaf = find_leaf(tile, op, run * op->group + tree, row);
        ROLLED
        for (uint32_t j = 0; j < op->how; j++) {
            float *sum = tile_at(tile, op->out + j * runs + run, row);
            float total = tree ? *sum + leaf[j] : leaf[j];
            *sum = tree + 1 < op->group ? total : apply(op->function, total);
        }
    }
}

/* In each row. */
MR_FN uint32_t item_count(const struct model_op *op)
{
    if (op->kind == MODEL_TREES)
        return op->size / op->how;
    return op->kind == MODEL_LSTM ? op->size / 2 : op->size;
}

MR_FN uint32_t items_in_task(struct tile_shape shape)
{
    return MODEL_THREADS * (shape.is_for_throughput ? 16 : 2);
}

MR_FN void item_run(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row)
{
    switch (op->kind) {
    case MODEL_TREES: walk_trees(tile, op, index, row); break;
    case MODEL_LSTM: lstm_cell(tile, op, index, row); break;
    case MODEL_GRU: gru_cell(tile, op, index, row); break;
    case MODEL_PICK: put(tile, op, index, row, picked(tile, op, index, row)); break;
    case MODEL_LOOK_UP: put(tile, op, index, row, looked_up(tile, op, index, row)); break;
    default:
        put(tile, op, index, row,
            calculate(op->how, tile_read(tile, op->a, index, op->size, row),
                      tile_read(tile, op->b, index, op->size, row),
                      tile_read(tile, op->c, index, op->size, row)));
    }
}

MR_FN void items_task(struct mr_call *call, struct tile tile, struct tile_shape shape,
                      const struct model_op *op)
{
    uint32_t first = mr_task(call) * items_in_task(shape);
    uint32_t count = (uint32_t)mr_min(item_count(op) * tile.rows - first, items_in_task(shape));
    mr_barrier(call);
    FOR_EACH (call, i, count)
        item_run(tile, op, (first + i) / tile.rows, (first + i) % tile.rows);
}

#endif
