/* The operations in which one thread makes a result of a row by itself: arithmetic, the cells of
 * recurrent layers, and trees. Each such piece of work is an item. */
#ifndef MILLRACE_MODEL_ITEMS_H
#define MILLRACE_MODEL_ITEMS_H

#include "functions.h"
#include "tile.h"

MR_FN void put(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row, float x)
{
    tile_put(tile, op->out + index, row, apply(op->function, x));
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
    return at & MODEL_CONSTANT ? tile.constants[at - MODEL_CONSTANT] : tile_get(tile, at, row);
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

/* An item of trees: a run of them, for a row. */
struct walk {
    uint32_t run, row;
    uint32_t at; /* a node, or a leaf */
};

/* Each step waits for a load, so a thread takes two walks side by side. One that has come to its
 * leaf reads the other's node, which needs no branch. */
MR_FN void find_leaves(struct tile tile, uint32_t features, struct walk walks[2])
{
    while (!(walks[0].at & walks[1].at & MODEL_LEAF)) {
        uint32_t either = least(walks[0].at, walks[1].at);
        struct model_node nodes[2];
        float got[2];
        UNROLLED
        for (uint32_t i = 0; i < 2; i++) {
            uint32_t at = walks[i].at & MODEL_LEAF ? either : walks[i].at;
            nodes[i] = *(const struct model_node *)(tile.constants + at);
        }
        begin_loads();
        UNROLLED
        for (uint32_t i = 0; i < 2; i++)
            got[i] = *tile_at(tile, features + nodes[i].test / 16, walks[i].row);
        begin_loads();
        UNROLLED
        for (uint32_t i = 0; i < 2; i++) {
            bool is_second = nodes[i].test & compare(got[i], nodes[i].threshold);
            if (!(walks[i].at & MODEL_LEAF))
                walks[i].at = is_second ? nodes[i].next[1] : nodes[i].next[0];
        }
    }
}

MR_FN void add_leaf(struct tile tile, const struct model_op *op, struct walk walk, uint32_t runs,
                    uint32_t tree)
{
    const float *leaf = tile.constants + (walk.at - MODEL_LEAF);
    ROLLED
    for (uint32_t j = 0, index = walk.run; j < op->how; j++, index += runs) {
        float *sum = tile_at(tile, op->out + index, walk.row);
        float total = tree ? *sum + leaf[j] : leaf[j];
        if (tree + 1 < op->group)
            *sum = total;
        else
            put(tile, op, index, walk.row, total);
    }
}

/* The two items may be the same. */
MR_FN void walk_trees(struct tile tile, const struct model_op *op, uint32_t first, uint32_t second)
{
    uint32_t runs = op->size / op->how;
    struct walk walks[] = {{first / tile.rows, first % tile.rows, 0},
                           {second / tile.rows, second % tile.rows, 0}};
    ROLLED
    for (uint32_t tree = 0; tree < op->group; tree++) {
        walks[0].at = tile_word(tile, op->table + walks[0].run * op->group + tree);
        walks[1].at = tile_word(tile, op->table + walks[1].run * op->group + tree);
        find_leaves(tile, op->a.at, walks);
        add_leaf(tile, op, walks[0], runs, tree);
        if (second != first)
            add_leaf(tile, op, walks[1], runs, tree);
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
    return MODEL_THREADS * (shape.is_for_throughput ? 32 : 2);
}

MR_FN void item_run(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row)
{
    switch (op->kind) {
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
                      const struct model_op *shared_op)
{
    const struct model_op held = *shared_op, *op = &held; /* read before the wait, and once */
    uint32_t first = mr_task(call) * items_in_task(shape);
    uint32_t count = (uint32_t)mr_min(item_count(op) * tile.rows - first, items_in_task(shape));
    await_operands(call, tile, shared_op);
    if (op->kind == MODEL_TREES) {
        uint32_t half = divide_up(count, 2);
        FOR_EACH (call, i, half)
            walk_trees(tile, op, first + i, first + (i + half < count ? i + half : i));
        return;
    }
    FOR_EACH (call, i, count) {
        uint32_t index = tile.rows == 1 ? first + i : (first + i) / tile.rows;
        item_run(tile, op, index, first + i - index * tile.rows);
    }
}

#endif
