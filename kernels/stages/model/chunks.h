/* What the two shapes of a dense layer's tasks share, so that they give the same bits.
 *
 * A result is the sum, in order, of the sums of chunks of its inputs. In bf16, a warp sums each
 * chunk on tensor cores. */
#ifndef MILLRACE_MODEL_CHUNKS_H
#define MILLRACE_MODEL_CHUNKS_H

#include "functions.h"
#include "mma.h"
#include "tile.h"

#define CHUNK_QUADS (MODEL_CHUNK / 4)

struct chunk {
    uint32_t value; /* its first */
    uint32_t size;
};

MR_FN uint32_t chunk_count(const struct model_op *op)
{
    return divide_up(op->a.size, MODEL_CHUNK) + divide_up(op->b.size, MODEL_CHUNK);
}

MR_FN struct chunk chunk_of(const struct model_op *op, uint32_t number)
{
    uint32_t first = number * MODEL_CHUNK;
    uint32_t at = op->a.at, size = op->a.size, b_at = op->b.at, b_size = op->b.size;
    if (first >= size) {
        first -= model_padded(size);
        at = b_at;
        size = b_size;
    }
    const struct chunk chunk = {at + first, least(size - first, MODEL_CHUNK)};
    return chunk;
}

/* The column's first four weights in the chunk. Its next four are MODEL_PANEL further on. */
MR_FN const struct four *weights_at(struct tile tile, const struct model_op *op, uint32_t chunk,
                                    uint32_t column)
{
    uint32_t at = model_weight_at(chunk_count(op) * MODEL_CHUNK, chunk * MODEL_CHUNK, column);
    return (const struct four *)(tile.constants + (op->table + at));
}

MR_FN float bias_of(struct tile tile, const struct model_op *op, uint32_t column)
{
    return op->c.size ? tile.constants[op->c.at + column] : 0;
}

/* `total` has its bias. */
MR_FN float dense_finish(struct tile tile, const struct model_op *op, uint32_t column, uint32_t row,
                         float total)
{
    if (!op->d.size)
        return apply(op->function, total);
    uint32_t at = op->d.at + column;
    float residual = op->d.is_constant ? tile.constants[at] : tile_get(tile, at, row);
    bool is_after = op->how == MODEL_AFTER_FUNCTION;
    total = apply(op->function, is_after ? total : total + residual);
    return is_after ? total + residual : total;
}

#endif
