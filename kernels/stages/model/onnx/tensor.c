/* Tensors while the graph is compiled: their elements, and the ways to rearrange them. */
#include "compiler.h"

#include "../numbers.h"

#define FILLING_COST_BYTES 12 /* from the budget, for the time that an element takes */

/* ---- Making ---- */

void mr_onnx_add_axis(struct compiler *c, struct shape *shape, int64_t size, uint8_t open)
{
    if (shape->rank == MAX_RANK)
        mr_onnx_fail(c, "a tensor is over the limit of %d axes", MAX_RANK);
    if (size < 0 || size > MODEL_MAX_CONSTANTS)
        mr_onnx_fail(c, "an axis of %lld elements is not from 0 to the limit of %u",
                     (long long)size, MODEL_MAX_CONSTANTS);
    shape->dims[shape->rank] = (uint32_t)size;
    shape->open[shape->rank++] = open;
}

/* Empty axes are left out of the limit, so that no product of dimensions can overflow. */
struct tensor *mr_onnx_wrap(struct compiler *c, struct shape shape, uint32_t type, uint32_t storage,
                            const void *data)
{
    uint64_t product = 1;
    uint8_t open = 0;
    for (uint32_t axis = 0; axis < shape.rank; axis++) {
        product *= mr_max(shape.dims[axis], 1);
        if (product > MODEL_MAX_CONSTANTS)
            mr_onnx_fail(c, "a tensor is over the limit of %u elements", MODEL_MAX_CONSTANTS);
        if (open & shape.open[axis])
            mr_onnx_refuse_mixing(c);
        open |= shape.open[axis];
    }
    struct tensor *tensor = mr_onnx_allocate(c, 1, sizeof *tensor);
    *tensor = (struct tensor){shape, span_of(&shape, 0, shape.rank), type, storage, data};
    return tensor;
}

struct tensor *mr_onnx_make(struct compiler *c, struct shape shape, uint32_t type, bool has_places)
{
    uint32_t storage = is_real(type) ? ONNX_FLOAT : STORED_ELEMENTS;
    struct tensor *tensor =
        mr_onnx_wrap(c, shape, type, has_places ? STORED_PLACES : storage, NULL);
    if (has_places && tensor->count > MODEL_MAX_VALUES)
        mr_onnx_fail(c, "a tensor has %u numbers for each row, and the limit is %u", tensor->count,
                     MODEL_MAX_VALUES);
    size_t each = tensor->storage == STORED_ELEMENTS ? sizeof(struct element) : sizeof(float);
    mr_onnx_spend(c, (uint64_t)tensor->count * FILLING_COST_BYTES);
    tensor->data = mr_onnx_allocate(c, tensor->count, each);
    return tensor;
}

const struct tensor *mr_onnx_scalar(struct compiler *c, double number)
{
    struct tensor *scalar = mr_onnx_make(c, (struct shape){0}, ONNX_FLOAT, false);
    mr_onnx_put(c, scalar, 0, (struct element){.number = number});
    return scalar;
}

const struct tensor *mr_onnx_retype(struct compiler *c, const struct tensor *tensor, uint32_t type)
{
    return mr_onnx_wrap(c, tensor->shape, type, tensor->storage, tensor->data);
}

/* ---- Elements ---- */

static uint64_t bits_at(const struct tensor *tensor, uint32_t index, size_t bytes)
{
    uint64_t bits = 0;
    memcpy(&bits, (const uint8_t *)tensor->data + index * bytes, bytes);
    return bits;
}

static double stored_number(const struct tensor *tensor, uint32_t index)
{
    switch (tensor->storage) {
    case ONNX_FLOAT: return float_of_bits((uint32_t)bits_at(tensor, index, 4));
    case ONNX_FLOAT16: return float_of_half((uint32_t)bits_at(tensor, index, 2));
    case ONNX_DOUBLE: return mr_bits_double(bits_at(tensor, index, 8));
    case ONNX_INT64: return (double)(int64_t)bits_at(tensor, index, 8);
    case ONNX_INT32: return (int32_t)bits_at(tensor, index, 4);
    case ONNX_INT8: return (int8_t)bits_at(tensor, index, 1);
    default: return (double)bits_at(tensor, index, 1);
    }
}

struct element mr_onnx_get(const struct compiler *c, const struct tensor *tensor, uint32_t index)
{
    if (tensor->storage == STORED_ELEMENTS)
        return ((const struct element *)tensor->data)[index];
    if (tensor->storage != STORED_PLACES)
        return (struct element){.number = stored_number(tensor, index)};
    uint32_t place = ((const uint32_t *)tensor->data)[index];
    if (place & MODEL_CONSTANT)
        return (struct element){.number = c->constants[place - MODEL_CONSTANT]};
    return (struct element){.place = place, .is_place = true};
}

float mr_onnx_float_of(struct compiler *c, struct element element, uint32_t type)
{
    if (element.open)
        mr_onnx_refuse_mixing(c);
    if (!is_real(type) && fabs(element.number) > MAX_EXACT)
        mr_onnx_refuse(c, "it has the integer %.0f, and only those up to %u are exact in a float",
                       element.number, MAX_EXACT);
    return (float)element.number;
}

void mr_onnx_put(struct compiler *c, struct tensor *tensor, uint32_t index, struct element element)
{
    if (tensor->storage == STORED_ELEMENTS) {
        ((struct element *)tensor->data)[index] = element;
    } else if (tensor->storage == ONNX_FLOAT) {
        ((float *)tensor->data)[index] = mr_onnx_float_of(c, element, tensor->type);
    } else if (element.is_place) {
        ((uint32_t *)tensor->data)[index] = element.place;
    } else {
        uint32_t at = mr_onnx_add_constants(c, 1, 1);
        c->constants[at] = mr_onnx_float_of(c, element, tensor->type);
        ((uint32_t *)tensor->data)[index] = at | MODEL_CONSTANT;
    }
}

double mr_onnx_number_at(struct compiler *c, const struct tensor *tensor, uint32_t index)
{
    if (index >= tensor->count)
        mr_onnx_fail(c, "a list of %u numbers is too short", tensor->count);
    const struct element element = mr_onnx_get(c, tensor, index);
    if (element.is_place)
        mr_onnx_refuse(c, "it is supported only with parameters that are constant");
    if (element.open)
        mr_onnx_refuse_mixing(c);
    return element.number;
}

int64_t mr_onnx_integer_at(struct compiler *c, const struct tensor *tensor, uint32_t index)
{
    return saturated(mr_onnx_number_at(c, tensor, index));
}

/* ---- Rearranging ---- */

void mr_onnx_require_closed(struct compiler *c, const struct tensor *tensor, uint32_t axis)
{
    if (tensor->shape.open[axis])
        mr_onnx_refuse_mixing(c);
}

static void find_strides(const struct shape *shape, int64_t *strides)
{
    for (uint32_t axis = 0; axis < shape->rank; axis++)
        strides[axis] = span_of(shape, axis + 1, shape->rank);
}

static bool keeps_order(const struct shape *shape, const int64_t *strides)
{
    for (uint32_t axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] > 1 && strides[axis] != span_of(shape, axis + 1, shape->rank))
            return false;
    return true;
}

/* The elements at `at` plus each index times its axis's stride. */
static const struct tensor *view(struct compiler *c, const struct tensor *tensor,
                                 struct shape shape, int64_t at, const int64_t *strides)
{
    const struct tensor *same = mr_onnx_wrap(c, shape, tensor->type, tensor->storage, tensor->data);
    if (same->count == tensor->count && keeps_order(&shape, strides))
        return same;
    struct tensor *result = mr_onnx_make(c, shape, tensor->type, !is_known(tensor));
    uint32_t position[MAX_RANK] = {0};
    for (uint32_t i = 0; i < result->count; i++) {
        mr_onnx_put(c, result, i, mr_onnx_get(c, tensor, (uint32_t)at));
        for (uint32_t axis = shape.rank; axis--;) {
            at += strides[axis];
            if (++position[axis] < shape.dims[axis])
                break;
            at -= strides[axis] * shape.dims[axis];
            position[axis] = 0;
        }
    }
    return result;
}

const struct tensor *mr_onnx_transpose(struct compiler *c, const struct tensor *tensor,
                                       const uint32_t *order)
{
    const struct shape *from = &tensor->shape;
    struct shape shape = {0};
    int64_t strides[MAX_RANK] = {0};
    for (uint32_t i = 0; i < from->rank; i++) {
        mr_onnx_add_axis(c, &shape, from->dims[order[i]], from->open[order[i]]);
        strides[i] = span_of(from, order[i] + 1, from->rank);
    }
    return view(c, tensor, shape, 0, strides);
}

const struct tensor *mr_onnx_swap(struct compiler *c, const struct tensor *tensor, uint32_t a,
                                  uint32_t b)
{
    uint32_t order[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    order[a] = b;
    order[b] = a;
    return mr_onnx_transpose(c, tensor, order);
}

const struct tensor *mr_onnx_slice(struct compiler *c, const struct tensor *tensor, uint32_t axis,
                                   uint32_t first, uint32_t count, int64_t step)
{
    struct shape shape = tensor->shape;
    int64_t strides[MAX_RANK] = {0};
    find_strides(&shape, strides);
    int64_t at = first * strides[axis];
    shape.dims[axis] = count;
    shape.open[axis] = 0;
    strides[axis] *= count > 1 ? step : 1;
    return view(c, tensor, shape, at, strides);
}

static uint32_t axis_with(const struct shape *shape, uint8_t open)
{
    uint32_t axis = 0;
    while (axis < shape->rank && !(shape->open[axis] & open))
        axis++;
    return axis;
}

/* Each open axis must have as many elements outside it as before. Two may merge, but not part. */
static bool keeps_rows(const struct shape *from, const struct shape *to)
{
    uint32_t was[] = {axis_with(from, 1), axis_with(from, 2)};
    uint32_t is[] = {axis_with(to, 1), axis_with(to, 2)};
    if (open_axes(from) != open_axes(to))
        return false;
    for (uint32_t i = 0; i < 2; i++)
        if (span_of(from, 0, was[i]) != span_of(to, 0, is[i]))
            return false;
    return is[0] == is[1] || (was[0] != was[1] && (was[0] < was[1]) == (is[0] < is[1]));
}

const struct tensor *mr_onnx_reshape(struct compiler *c, const struct tensor *tensor,
                                     struct shape shape)
{
    const struct tensor *result =
        mr_onnx_wrap(c, shape, tensor->type, tensor->storage, tensor->data);
    if (!keeps_rows(&tensor->shape, &shape) && open_axes(&tensor->shape) | open_axes(&shape))
        mr_onnx_refuse_mixing(c);
    if (result->count != tensor->count)
        mr_onnx_fail(c, "it would put %u elements in a shape of %u", tensor->count, result->count);
    return result;
}

/* ---- Broadcasting ---- */

static bool repeats(struct compiler *c, const struct tensor *tensor, uint32_t axis, uint32_t times)
{
    uint32_t whole = span_of(&tensor->shape, axis, tensor->shape.rank), each = whole / times;
    mr_onnx_spend(c, tensor->count * sizeof(float));
    for (uint32_t i = 0; i < tensor->count; i++)
        if (i % whole >= each &&
            mr_onnx_number_at(c, tensor, i) != mr_onnx_number_at(c, tensor, i - each))
            return false;
    return true;
}

const struct tensor *mr_onnx_per_row(struct compiler *c, const struct tensor *tensor,
                                     struct shape like)
{
    uint32_t rows = c->draft.fixed_rows, theirs = axis_with(&like, 1);
    uint32_t axis = theirs + tensor->shape.rank - like.rank;
    if (!rows || !is_known(tensor) || theirs == like.rank || axis >= tensor->shape.rank ||
        tensor->shape.dims[axis] != (uint64_t)rows * like.dims[theirs] ||
        !repeats(c, tensor, axis, rows))
        return tensor;
    tensor = mr_onnx_slice(c, tensor, axis, 0, like.dims[theirs], 1);
    struct shape shape = tensor->shape;
    shape.open[axis] = 1;
    return mr_onnx_wrap(c, shape, tensor->type, tensor->storage, tensor->data);
}

static bool stretches(const struct shape *shape, uint32_t axis)
{
    return shape->dims[axis] == 1 && !shape->open[axis];
}

static void require_same_axis(struct compiler *c, const struct shape *a, uint32_t in_a,
                              const struct shape *b, uint32_t in_b)
{
    if (a->open[in_a] != b->open[in_b])
        mr_onnx_refuse_mixing(c);
    if (a->dims[in_a] != b->dims[in_b])
        mr_onnx_fail(c, "axes of %u and %u elements do not broadcast", a->dims[in_a],
                     b->dims[in_b]);
}

struct shape mr_onnx_common_shape(struct compiler *c, struct shape a, struct shape b)
{
    struct shape common = a.rank > b.rank ? a : b;
    const struct shape *shorter = a.rank > b.rank ? &b : &a;
    for (uint32_t i = 0, axis = common.rank - shorter->rank; i < shorter->rank; i++, axis++) {
        if (stretches(&common, axis)) {
            common.dims[axis] = shorter->dims[i];
            common.open[axis] = shorter->open[i];
        } else if (!stretches(shorter, i)) {
            require_same_axis(c, &common, axis, shorter, i);
        }
    }
    return common;
}

const struct tensor *mr_onnx_broadcast(struct compiler *c, const struct tensor *tensor,
                                       struct shape shape)
{
    const struct shape *from = &tensor->shape;
    int64_t strides[MAX_RANK] = {0};
    if (from->rank > shape.rank)
        mr_onnx_fail(c, "a tensor of %u axes does not broadcast to %u", from->rank, shape.rank);
    for (uint32_t i = 0, axis = shape.rank - from->rank; i < from->rank; i++, axis++) {
        if (stretches(from, i))
            continue;
        require_same_axis(c, from, i, &shape, axis);
        strides[axis] = span_of(from, i + 1, from->rank);
    }
    if (!is_known(tensor))
        c->draft.repeated_along |= open_axes(&shape) & ~open_axes(from);
    return view(c, tensor, shape, 0, strides);
}
