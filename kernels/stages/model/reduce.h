/* Operations on groups of a row's values: sums, extremes, softmax and layer normalisation.
 * A number of threads that depends only on the group's size share each group of each row. */
#ifndef MILLRACE_MODEL_REDUCE_H
#define MILLRACE_MODEL_REDUCE_H

#include "functions.h"
#include "tile.h"

#define SHARE_ELEMENTS 8U /* for each thread, until a group has this many threads: */
#define MOST_SHARERS 32U

/* The rows of the workspace. A pass leaves its result for each group in its own. */
enum { PARTIAL_RESULTS, FIRST_PASS, SECOND_PASS };

/* One thread's part of a group. */
struct share {
    uint32_t slot;  /* of the group in its task */
    uint32_t group; /* within the row */
    uint32_t row;
    uint32_t first, step; /* its elements */
    bool exists;
};

MR_FN uint32_t sharers_of(const struct model_op *op)
{
    return power_of_two_for(divide_up(op->group, SHARE_ELEMENTS), MOST_SHARERS);
}

MR_FN uint32_t reduce_task_count(struct tile_shape shape, const struct model_op *op)
{
    return divide_up(op->a.size / op->group * shape.rows, MODEL_THREADS / sharers_of(op));
}

MR_FN struct share share_of(const struct mr_call *call, struct tile tile, const struct model_op *op,
                            uint32_t place)
{
    uint32_t step = sharers_of(op), slots = MODEL_THREADS / step;
    uint32_t number = mr_task(call) * slots + place % slots;
    struct share share = {
        place % slots, number / tile.rows, number % tile.rows, place / slots, step, false};
    share.exists = share.group * op->group < op->a.size;
    return share;
}

MR_FN float element_of(struct tile tile, const struct model_op *op, struct share share, uint32_t i)
{
    return *tile_at(tile, op->a.at + share.group * op->group + i, share.row);
}

/* The model_arithmetic with which a pass combines its terms. */
MR_FN uint32_t combiner_of(const struct model_op *op, uint32_t pass)
{
    if (pass == SECOND_PASS)
        return op->how == MODEL_ARGMAX ? MODEL_LESSER : MODEL_ADD;
    if (op->how < MODEL_PRODUCT || op->how == MODEL_LAYER_NORM)
        return MODEL_ADD;
    if (op->how == MODEL_PRODUCT)
        return MODEL_MULTIPLY;
    return op->how == MODEL_MIN ? MODEL_LESSER : MODEL_GREATER;
}

MR_FN float combine(uint32_t how, float a, float b)
{
    if (how == MODEL_ADD)
        return a + b;
    if (how == MODEL_MULTIPLY)
        return a * b;
    return how == MODEL_LESSER ? lesser(a, b) : greater(a, b);
}

MR_FN float first_term(const struct model_op *op, float x)
{
    if (op->how == MODEL_SUM_OF_SQUARES)
        return rounded_product(x, x);
    return op->how == MODEL_SUM_OF_MAGNITUDES ? fabsf(x) : x;
}

/* A term of the second pass, given the result of the first. */
MR_FN float second_term(const struct model_op *op, float x, uint32_t i, float first)
{
    if (op->how == MODEL_ARGMAX)
        return x == first || x != x ? (float)i : INFINITY;
    if (op->how != MODEL_LAYER_NORM)
        return expf(x - first);
    x -= first / (float)op->group;
    return rounded_product(x, x);
}

MR_FN void reduce_pass(const struct mr_call *call, struct tile tile, const struct model_op *op,
                       uint32_t pass)
{
    uint32_t how = combiner_of(op, pass), slots = MODEL_THREADS / sharers_of(op);
    FOR_EACH (call, place, MODEL_THREADS) {
        const struct share share = share_of(call, tile, op, place);
        float result = 0;
        UNROLLED_BY_4
        for (uint32_t i = share.first; share.exists && i < op->group; i += share.step) {
            float term = element_of(tile, op, share, i);
            if (pass == FIRST_PASS)
                term = first_term(op, term);
            else
                term = second_term(op, term, i, tile.workspace->partial[FIRST_PASS][share.slot]);
            result = i == share.first ? term : combine(how, result, term);
        }
        tile.workspace->partial[PARTIAL_RESULTS][place] = result;
    }
    mr_sync(call);
    FOR_EACH (call, slot, slots) {
        float result = tile.workspace->partial[PARTIAL_RESULTS][slot];
        UNROLLED_BY_4
        for (uint32_t place = slot + slots; place < MODEL_THREADS; place += slots)
            result = combine(how, result, tile.workspace->partial[PARTIAL_RESULTS][place]);
        tile.workspace->partial[pass][slot] = result;
    }
    mr_sync(call);
}

MR_FN float normalised(struct tile tile, const struct model_op *op, struct share share, uint32_t i)
{
    float x = element_of(tile, op, share, i), size = (float)op->group;
    float first = tile.workspace->partial[FIRST_PASS][share.slot];
    float second = tile.workspace->partial[SECOND_PASS][share.slot];
    if (op->how == MODEL_SOFTMAX)
        return expf(x - first) / second;
    if (op->how == MODEL_LOG_SOFTMAX)
        return x - first - logf(second);
    return (x - first / size) / sqrtf(second / size + op->epsilon);
}

MR_FN void reduce_finish(struct tile tile, const struct model_op *op, uint32_t index, uint32_t row,
                         float x)
{
    if (op->b.size)
        x = rounded_product(x, tile_read(tile, op->b, index, op->size, row));
    x += tile_read(tile, op->c, index, op->size, row);
    tile_put(tile, op->out + index, row, apply(op->function, x));
}

MR_FN void reduce_task(struct mr_call *call, struct tile tile, const struct model_op *op)
{
    uint32_t last_pass = op->how >= MODEL_ARGMAX ? SECOND_PASS : FIRST_PASS;
    await_operands(call, tile, op);
    ROLLED
    for (uint32_t pass = FIRST_PASS; pass <= last_pass; pass++)
        reduce_pass(call, tile, op, pass);
    FOR_EACH (call, place, MODEL_THREADS) {
        const struct share share = share_of(call, tile, op, place);
        if (share.exists && op->how <= MODEL_ARGMAX && share.first == 0)
            reduce_finish(tile, op, share.group, share.row,
                          tile.workspace->partial[last_pass][share.slot]);
        if (!share.exists || op->how <= MODEL_ARGMAX)
            continue;
        ROLLED
        for (uint32_t i = share.first; i < op->group; i += share.step)
            reduce_finish(tile, op, share.group * op->group + i, share.row,
                          normalised(tile, op, share, i));
    }
}

#endif
