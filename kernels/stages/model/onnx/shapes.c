/* Operators that make constants, or change only a tensor's shape, type or order. */
#include "compiler.h"

/* ---- Constants ---- */

static void constant(struct compiler *c)
{
    const MrOnnx__Attribute *value = mr_onnx_attribute(c, "value", ATTRIBUTE_TENSOR);
    const MrOnnx__Attribute *real = mr_onnx_attribute(c, "value_float", ATTRIBUTE_REAL);
    const MrOnnx__Attribute *integer = mr_onnx_attribute(c, "value_int", ATTRIBUTE_INTEGER);
    const struct tensor *reals = mr_onnx_list(c, "value_floats");
    if (value)
        mr_onnx_give(c, 0, mr_onnx_load(c, value->tensor));
    else if (real)
        mr_onnx_give(c, 0, mr_onnx_scalar(c, real->real));
    else if (integer)
        mr_onnx_give(c, 0,
                     mr_onnx_wrap(c, (struct shape){0}, ONNX_INT64, ONNX_INT64, &integer->integer));
    else
        mr_onnx_give(c, 0, reals ? reals : mr_onnx_list(c, "value_ints"));
}

static struct element length_of(const struct compiler *c, const struct shape *shape, uint32_t axis)
{
    if (shape->open[axis] && c->draft.fixed_rows)
        return (struct element){.number = (double)shape->dims[axis] * c->draft.fixed_rows};
    return (struct element){.number = shape->dims[axis], .open = shape->open[axis]};
}

static struct element length_at(struct compiler *c, const struct tensor *lengths, uint32_t index)
{
    const struct element length = mr_onnx_get(c, lengths, index);
    if (length.is_place)
        mr_onnx_refuse(c, "it is supported only with a shape that does not depend on the row");
    return length;
}

static struct shape shape_from(struct compiler *c, const struct tensor *lengths)
{
    struct shape shape = {0};
    for (uint32_t i = 0; i < lengths->count; i++) {
        const struct element length = length_at(c, lengths, i);
        mr_onnx_add_axis(c, &shape, saturated(length.number), length.open);
    }
    return shape;
}

static uint32_t clamped_axis(int64_t axis, uint32_t rank)
{
    if (axis < 0)
        return axis < -(int64_t)rank ? 0 : (uint32_t)(axis + rank);
    return (uint32_t)mr_min((uint64_t)axis, rank);
}

static void shape_of(struct compiler *c)
{
    const struct shape *shape = &mr_onnx_input(c, 0)->shape;
    uint32_t first = clamped_axis(mr_onnx_integer(c, "start", 0), shape->rank);
    uint32_t end = clamped_axis(mr_onnx_integer(c, "end", MAX_RANK), shape->rank);
    const struct shape list = {1, {end > first ? end - first : 0}, {0}};
    struct tensor *lengths = mr_onnx_make(c, list, ONNX_INT64, false);
    for (uint32_t axis = first; axis < end; axis++)
        mr_onnx_put(c, lengths, axis - first, length_of(c, shape, axis));
    mr_onnx_give(c, 0, lengths);
}

static void constant_of_shape(struct compiler *c)
{
    const struct tensor *value = mr_onnx_list(c, "value");
    if (value && value->count != 1)
        mr_onnx_fail(c, "its value has %u elements", value->count);
    value = value ? mr_onnx_reshape(c, value, (struct shape){0}) : mr_onnx_scalar(c, 0);
    mr_onnx_give(c, 0, mr_onnx_broadcast(c, value, shape_from(c, mr_onnx_input(c, 0))));
}

/* ---- Types ---- */

static void identity(struct compiler *c)
{
    mr_onnx_give(c, 0, mr_onnx_input(c, 0));
}

static void dropout(struct compiler *c)
{
    const struct tensor *is_training = mr_onnx_optional_input(c, 2);
    if (is_training && mr_onnx_number_at(c, is_training, 0) != 0)
        mr_onnx_refuse(c, "it is in training mode; export the model after model.eval()");
    identity(c);
}

static const struct tensor *cast_known(struct compiler *c, const struct tensor *x, uint32_t type)
{
    struct tensor *result = mr_onnx_make(c, x->shape, type, false);
    for (uint32_t i = 0; i < x->count; i++) {
        struct element element = mr_onnx_get(c, x, i);
        element.number = trunc(element.number);
        mr_onnx_put(c, result, i, element);
    }
    return result;
}

static void cast_to(struct compiler *c, int64_t type)
{
    const struct tensor *x = mr_onnx_input(c, 0);
    if (type != ONNX_FLOAT && type != ONNX_DOUBLE && type != ONNX_INT32 && type != ONNX_INT64 &&
        type != ONNX_BOOL)
        mr_onnx_refuse(c, "a cast to ONNX's type %lld is not supported", (long long)type);
    bool stays_real = is_real(x->type) && is_real((uint32_t)type);
    if (type == ONNX_BOOL)
        x = mr_onnx_calculate(c, MODEL_DIFFERENT, x, mr_onnx_scalar(c, 0));
    else if (is_known(x) && !stays_real)
        x = cast_known(c, x, (uint32_t)type);
    else if (is_real(x->type) && !stays_real)
        x = mr_onnx_apply(c, MODEL_TRUNCATE, x);
    mr_onnx_give(c, 0, mr_onnx_retype(c, x, (uint32_t)type));
}

static void cast(struct compiler *c)
{
    cast_to(c, mr_onnx_integer(c, "to", 0));
}

static void cast_like(struct compiler *c)
{
    cast_to(c, mr_onnx_input(c, 1)->type);
}

/* ---- Shapes ---- */

/* Works out the length that was given as -1. */
static void infer_length(struct compiler *c, const struct tensor *x, struct shape *shape,
                         uint32_t axis)
{
    uint64_t count = x->count, others = mr_onnx_wrap(c, *shape, x->type, x->storage, NULL)->count;
    if (c->draft.fixed_rows && open_axes(&x->shape))
        count *= c->draft.fixed_rows;
    else
        shape->open[axis] = open_axes(&x->shape) & ~open_axes(shape);
    if (!others || count % others || count / others > MODEL_MAX_CONSTANTS)
        mr_onnx_fail(c, "its shape does not suit %u elements", x->count);
    shape->dims[axis] = (uint32_t)(count / others);
}

/* The rows of a fixed batch are in the first axis that can hold them with as many elements outside
 * it as before. */
static void find_fixed_rows(struct compiler *c, const struct shape *from, struct shape *shape)
{
    uint32_t rows = c->draft.fixed_rows, was = 0;
    while (!from->open[was])
        was++;
    for (uint32_t axis = 0; axis < shape->rank; axis++) {
        if (span_of(shape, 0, axis) == span_of(from, 0, was) && shape->dims[axis] % rows == 0) {
            shape->dims[axis] /= rows;
            shape->open[axis] = 1;
            return;
        }
    }
}

static void reshape(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *lengths = mr_onnx_input(c, 1);
    bool zero_copies = !mr_onnx_integer(c, "allowzero", 0);
    struct shape shape = {0};
    uint32_t inferred = MAX_RANK;
    for (uint32_t axis = 0; axis < lengths->count; axis++) {
        struct element length = length_at(c, lengths, axis);
        if (length.number == 0 && zero_copies && axis < x->shape.rank)
            length = length_of(c, &x->shape, axis);
        if (length.number == -1 && !length.open && inferred == MAX_RANK) {
            inferred = axis;
            length.number = 1;
        }
        mr_onnx_add_axis(c, &shape, saturated(length.number), length.open);
    }
    if (inferred < MAX_RANK)
        infer_length(c, x, &shape, inferred);
    if (c->draft.fixed_rows && open_axes(&x->shape))
        find_fixed_rows(c, &x->shape, &shape);
    mr_onnx_give(c, 0, mr_onnx_reshape(c, x, shape));
}

static void flatten(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0);
    uint32_t rank = x->shape.rank;
    int64_t given = mr_onnx_integer(c, "axis", 1);
    uint32_t cut = given == rank ? rank : mr_onnx_axis(c, given, rank);
    struct shape shape = {2, {span_of(&x->shape, 0, cut), span_of(&x->shape, cut, rank)}, {0}};
    for (uint32_t axis = 0; axis < rank; axis++)
        shape.open[axis >= cut] |= x->shape.open[axis];
    mr_onnx_give(c, 0, mr_onnx_reshape(c, x, shape));
}

static void squeeze(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *list = mr_onnx_list_or_input(c, "axes", 1);
    uint32_t axes = list ? mr_onnx_axes(c, list, x->shape.rank) : 0;
    struct shape shape = {0};
    for (uint32_t axis = 0; axis < x->shape.rank; axis++) {
        bool goes = axes ? axes >> axis & 1 : x->shape.dims[axis] == 1 && !x->shape.open[axis];
        if (!goes)
            mr_onnx_add_axis(c, &shape, x->shape.dims[axis], x->shape.open[axis]);
    }
    mr_onnx_give(c, 0, mr_onnx_reshape(c, x, shape));
}

static void unsqueeze(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *list = mr_onnx_list_or_input(c, "axes", 1);
    if (!list)
        mr_onnx_fail(c, "it names no axes");
    uint32_t rank = x->shape.rank + list->count;
    if (rank > MAX_RANK)
        mr_onnx_fail(c, "a tensor is over the limit of %d axes", MAX_RANK);
    uint32_t axes = mr_onnx_axes(c, list, rank);
    struct shape shape = {0};
    for (uint32_t axis = 0, old = 0; axis < rank; axis++) {
        if (axes >> axis & 1) {
            mr_onnx_add_axis(c, &shape, 1, 0);
        } else {
            mr_onnx_add_axis(c, &shape, x->shape.dims[old], x->shape.open[old]);
            old++;
        }
    }
    mr_onnx_give(c, 0, mr_onnx_reshape(c, x, shape));
}

static void expand(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0);
    struct shape shape = shape_from(c, mr_onnx_input(c, 1));
    for (uint32_t back = 1; back <= shape.rank && back <= x->shape.rank; back++) {
        const struct element own = length_of(c, &x->shape, x->shape.rank - back);
        uint32_t axis = shape.rank - back;
        if (own.number == shape.dims[axis] && !shape.open[axis] && !own.open)
            shape.dims[axis] = 1; /* which keeps x's, should that be a fixed batch */
    }
    mr_onnx_give(c, 0, mr_onnx_broadcast(c, x, mr_onnx_common_shape(c, x->shape, shape)));
}

/* Exporters leave it to the reader to transpose large weights, which needs no copy. */
static void transpose(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0), *given = mr_onnx_list(c, "perm");
    uint32_t rank = x->shape.rank, order[MAX_RANK] = {0};
    if (given && mr_onnx_axes(c, given, rank) != (1U << rank) - 1)
        mr_onnx_fail(c, "its perm does not name all %u axes", rank);
    for (uint32_t i = 0; i < rank; i++)
        order[i] = given ? mr_onnx_axis(c, mr_onnx_integer_at(c, given, i), rank) : rank - 1 - i;
    if (rank == 2 && order[0] == 1 && is_known(x))
        mr_onnx_give(c, 0, mr_onnx_wrap(c, (struct shape){0}, x->type, STORED_TRANSPOSED, x));
    else
        mr_onnx_give(c, 0, mr_onnx_transpose(c, x, order));
}

const struct onnx_operator mr_onnx_shape_operators[] = {
    {"Cast", cast, 1, "to saturate round_mode ", 0},
    {"CastLike", cast_like, 2, "saturate round_mode ", 0},
    {"Constant", constant, 0, "value value_float value_floats value_int value_ints ", 0},
    {"ConstantOfShape", constant_of_shape, 1, "value ", 0},
    {"Dropout", dropout, 3, "ratio seed ", 0},
    {"Expand", expand, 2, "", 0},
    {"Flatten", flatten, 1, "axis ", 0},
    {"Identity", identity, 1, "", 0},
    {"Reshape", reshape, 2, "allowzero ", 0},
    {"Shape", shape_of, 1, "start end ", 0},
    {"Squeeze", squeeze, 2, "axes ", 0},
    {"Transpose", transpose, 1, "perm ", 0},
    {"Unsqueeze", unsqueeze, 2, "axes ", 0},
    {"ml.ZipMap", identity, 1, "classlabels_int64s classlabels_strings ", 0},
    {0},
};
