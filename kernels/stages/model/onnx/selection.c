/* Operators that take parts of tensors, or join them. */
#include "compiler.h"

/* Only the last step of a sequence can be taken from an open axis: that is the row itself. */
static void take_last(struct compiler *c, const struct tensor *x, uint32_t axis)
{
    if (x->shape.dims[axis] != 1)
        mr_onnx_refuse_mixing(c);
    c->draft.last_taken |= x->shape.open[axis];
}

/* ---- Ranges ---- */

static int64_t clamped(int64_t index, int64_t length, int64_t least, int64_t most)
{
    if (index < 0)
        index += length;
    if (index > most)
        return most;
    return index < least ? least : index;
}

static const struct tensor *slice_axis(struct compiler *c, const struct tensor *x, uint32_t axis,
                                       int64_t first, int64_t end, int64_t step)
{
    int64_t length = x->shape.dims[axis];
    if (step == 0)
        mr_onnx_fail(c, "it has a step of 0");
    if (x->shape.open[axis]) {
        if (step != 1 || end < INT32_MAX || (first != 0 && first != -1))
            mr_onnx_refuse_mixing(c);
        if (first == 0)
            return x;
        take_last(c, x, axis);
    }
    if (length == 0)
        return x;
    first = clamped(first, length, 0, step > 0 ? length : length - 1);
    end = step > 0 ? clamped(end, length, 0, length) : clamped(end, length, -1, length - 1);
    int64_t count = (end - first + step - (step > 0 ? 1 : -1)) / step;
    return mr_onnx_slice(c, x, axis, (uint32_t)first, count > 0 ? (uint32_t)count : 0, step);
}

static void slice(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *steps = mr_onnx_optional_input(c, 4);
    const struct tensor *starts = mr_onnx_list_or_input(c, "starts", 1);
    const struct tensor *ends = mr_onnx_list_or_input(c, "ends", 2);
    const struct tensor *axes = mr_onnx_list_or_input(c, "axes", 3);
    if (!starts || !ends || starts->count > x->shape.rank)
        mr_onnx_fail(c, "its starts and ends do not suit its input");
    for (uint32_t i = 0; i < starts->count; i++) {
        uint32_t axis = mr_onnx_axis(c, axes ? mr_onnx_integer_at(c, axes, i) : i, x->shape.rank);
        x = slice_axis(c, x, axis, mr_onnx_integer_at(c, starts, i), mr_onnx_integer_at(c, ends, i),
                       steps ? mr_onnx_integer_at(c, steps, i) : 1);
    }
    mr_onnx_give(c, 0, x);
}

static void split(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *sizes = mr_onnx_list_or_input(c, "split", 1);
    uint32_t axis = mr_onnx_axis(c, mr_onnx_integer(c, "axis", 0), x->shape.rank);
    uint32_t length = x->shape.dims[axis], parts = (uint32_t)c->node->n_outputs, first = 0;
    mr_onnx_require_closed(c, x, axis);
    for (uint32_t i = 0; i < parts; i++) {
        uint64_t size = mr_min((length + parts - 1) / parts, length - first);
        if (sizes)
            size = (uint64_t)mr_onnx_integer_at(c, sizes, i);
        if (size > length - first || (i + 1 == parts && size < length - first))
            mr_onnx_fail(c, "its parts do not add up to %u", length);
        mr_onnx_give(c, i, mr_onnx_slice(c, x, axis, first, (uint32_t)size, 1));
        first += (uint32_t)size;
    }
}

/* ---- Indices ---- */

/* The shape of x, with that of the indices in the place of one axis. */
static struct shape gathered_shape(struct compiler *c, const struct shape *x, uint32_t axis,
                                   const struct shape *indices)
{
    struct shape shape = {0};
    for (uint32_t i = 0; i < x->rank; i++) {
        if (i != axis)
            mr_onnx_add_axis(c, &shape, x->dims[i], x->open[i]);
        for (uint32_t k = 0; i == axis && k < indices->rank; k++)
            mr_onnx_add_axis(c, &shape, indices->dims[k], indices->open[k]);
    }
    return shape;
}

const struct tensor *mr_onnx_look_up(struct compiler *c, const struct tensor *table,
                                     const struct tensor *indices)
{
    uint32_t entries = table->shape.dims[0];
    if (!table->count || entries > MAX_EXACT)
        mr_onnx_fail(c, "its table is empty, or over the limit of %u entries", MAX_EXACT);
    mr_onnx_require_closed(c, table, 0);
    struct model_op op = {MODEL_LOOK_UP, entries, .group = table->count / entries};
    op.table = mr_onnx_constants(c, table).at;
    op.a = mr_onnx_values(c, indices);
    return mr_onnx_tensor_of(c, mr_onnx_emit(c, op, (uint64_t)indices->count * op.group),
                             gathered_shape(c, &table->shape, 0, &indices->shape), table->type);
}

static const struct tensor *gathered(struct compiler *c, const struct tensor *x, uint32_t axis,
                                     const struct tensor *indices)
{
    if (!is_known(indices) && is_known(x) && axis == 0)
        return mr_onnx_look_up(c, x, indices);
    if (x->shape.open[axis]) {
        if (!mr_onnx_is_all(c, indices, -1))
            mr_onnx_refuse_mixing(c);
        take_last(c, x, axis);
    }
    const struct shape shape = gathered_shape(c, &x->shape, axis, &indices->shape);
    struct tensor *result = mr_onnx_make(c, shape, x->type, !is_known(x));
    if (!is_known(x))
        c->draft.repeated_along |= open_axes(&indices->shape);
    uint32_t length = x->shape.dims[axis], inner = span_of(&x->shape, axis + 1, x->shape.rank);
    for (uint32_t i = 0; i < result->count; i++) {
        int64_t index = mr_onnx_integer_at(c, indices, i / inner % indices->count);
        if (index < -(int64_t)length || index >= length)
            mr_onnx_fail(c, "it takes element %lld of %u", (long long)index, length);
        uint32_t entry =
            i / inner / indices->count * length + (uint32_t)(index < 0 ? index + length : index);
        mr_onnx_put(c, result, i, mr_onnx_get(c, x, entry * inner + i % inner));
    }
    return result;
}

static void gather(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0);
    uint32_t axis = mr_onnx_axis(c, mr_onnx_integer(c, "axis", 0), x->shape.rank);
    mr_onnx_give(c, 0, gathered(c, x, axis, mr_onnx_input(c, 1)));
}

static void extract_features(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *indices = mr_onnx_input(c, 1);
    const struct shape list = {1, {indices->count}, {open_axes(&indices->shape)}};
    uint32_t axis = mr_onnx_axis(c, -1, x->shape.rank);
    const struct tensor *result = gathered(c, x, axis, mr_onnx_reshape(c, indices, list));
    if (x->shape.rank == 1)
        result =
            mr_onnx_reshape(c, result, (struct shape){2, {1, list.dims[0]}, {0, list.open[0]}});
    mr_onnx_give(c, 0, result);
}

/* ---- Joining ---- */

static void check_part(struct compiler *c, const struct shape *part, const struct shape *like,
                       uint32_t axis)
{
    if (part->rank != like->rank)
        mr_onnx_fail(c, "it joins tensors of %u and %u axes", part->rank, like->rank);
    for (uint32_t i = 0; i < like->rank; i++) {
        if (part->open[i] != (i == axis ? 0 : like->open[i]))
            mr_onnx_refuse_mixing(c);
        if (i != axis && part->dims[i] != like->dims[i])
            mr_onnx_fail(c, "it joins axes of %u and %u elements", part->dims[i], like->dims[i]);
    }
}

static void concat(struct compiler *c)
{
    size_t count = c->node->n_inputs;
    const struct tensor *like = mr_onnx_input(c, 0);
    for (size_t i = 1; i < count && is_known(like); i++)
        like = mr_onnx_input(c, i);
    struct shape shape = like->shape;
    uint32_t axis = mr_onnx_axis(c, mr_onnx_integer(c, "axis", INT64_MAX), shape.rank);
    const struct tensor **parts = mr_onnx_allocate(c, count, sizeof *parts);
    uint64_t length = 0;
    for (size_t i = 0; i < count; i++) {
        parts[i] = mr_onnx_per_row(c, mr_onnx_input(c, i), like->shape);
        check_part(c, &parts[i]->shape, &like->shape, axis);
        length += parts[i]->shape.dims[axis];
    }
    shape.dims[axis] = (uint32_t)mr_min(length, UINT32_MAX);

    struct tensor *result = mr_onnx_make(c, shape, like->type, !is_known(like));
    uint32_t whole = span_of(&shape, axis, shape.rank), offset = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t own = span_of(&parts[i]->shape, axis, shape.rank);
        for (uint32_t k = 0; k < parts[i]->count; k++)
            mr_onnx_put(c, result, k / own * whole + offset + k % own, mr_onnx_get(c, parts[i], k));
        offset += own;
    }
    mr_onnx_give(c, 0, result);
}

const struct onnx_operator mr_onnx_selection_operators[] = {
    {"Concat", concat, UINT32_MAX, "axis ", 0},
    {"Gather", gather, 2, "axis ", 0},
    {"Slice", slice, 5, "starts ends axes ", 0},
    {"Split", split, 2, "axis split num_outputs ", 0},
    {"ml.ArrayFeatureExtractor", extract_features, 2, "", 0},
    {0},
};
