/* Operators that work across axes of a row: sums, extremes, softmax and normalisation. */
#include "compiler.h"

#define SOFTMAX_OF_ONE_AXIS 13 /* the opset before which it took all the later axes too */

static uint32_t axes_from(uint32_t first, uint32_t rank)
{
    return (1U << rank) - (1U << first);
}

static uint32_t group_size(const struct shape *shape, uint32_t axes)
{
    uint32_t size = 1;
    for (uint32_t axis = 0; axis < shape->rank; axis++)
        size *= axes >> axis & 1 ? shape->dims[axis] : 1;
    return size;
}

/* The axes are moved to the end, and back again. */
static const struct tensor *reduced(struct compiler *c, struct model_op op, const struct tensor *x,
                                    uint32_t axes)
{
    uint32_t rank = x->shape.rank, order[MAX_RANK] = {0}, back[MAX_RANK] = {0}, count = 0;
    for (uint32_t is_reduced = 0; is_reduced < 2; is_reduced++) {
        for (uint32_t axis = 0; axis < rank; axis++) {
            if ((axes >> axis & 1) != is_reduced)
                continue;
            if (is_reduced)
                mr_onnx_require_closed(c, x, axis);
            back[axis] = count;
            order[count++] = axis;
        }
    }
    const struct tensor *moved = mr_onnx_transpose(c, x, order);
    struct shape shape = moved->shape;
    for (uint32_t i = 0; i < rank && op.how <= MODEL_ARGMAX; i++)
        if (axes >> order[i] & 1)
            shape.dims[i] = 1;
    op.kind = MODEL_REDUCE;
    op.a = mr_onnx_values(c, moved);
    op.group = group_size(&x->shape, axes);
    const struct model_operand results = mr_onnx_emit(c, op, span_of(&shape, 0, rank));
    uint32_t type = op.how == MODEL_ARGMAX ? ONNX_INT64 : x->type;
    return mr_onnx_transpose(c, mr_onnx_tensor_of(c, results, shape, type), back);
}

const struct tensor *mr_onnx_reduce(struct compiler *c, enum model_reduction how,
                                    const struct tensor *x, uint32_t axes)
{
    bool keeps_a_lone_number = how == MODEL_SUM || (how >= MODEL_PRODUCT && how <= MODEL_MAX);
    if (keeps_a_lone_number && group_size(&x->shape, axes) == 1) {
        for (uint32_t axis = 0; axis < x->shape.rank; axis++)
            if (axes >> axis & 1)
                mr_onnx_require_closed(c, x, axis);
        return x;
    }
    return reduced(c, (struct model_op){.how = how}, x, axes);
}

/* ---- A result for each group ---- */

static void give_reduced(struct compiler *c, const struct tensor *result, uint32_t axes)
{
    bool keeps = mr_onnx_integer(c, "keepdims", 1);
    struct shape shape = {0};
    for (uint32_t axis = 0; axis < result->shape.rank; axis++)
        if (keeps || !(axes >> axis & 1))
            mr_onnx_add_axis(c, &shape, result->shape.dims[axis], result->shape.open[axis]);
    mr_onnx_give(c, 0, mr_onnx_reshape(c, result, shape));
}

static void reduce(struct compiler *c)
{
    const struct tensor *x = mr_onnx_real_input(c, 0), *list = mr_onnx_list_or_input(c, "axes", 1);
    uint32_t axes = list ? mr_onnx_axes(c, list, x->shape.rank) : 0;
    if (!axes && !mr_onnx_integer(c, "noop_with_empty_axes", 0))
        axes = axes_from(0, x->shape.rank);
    const struct tensor *result = mr_onnx_reduce(c, c->rule->how, x, axes);
    if (is_same(c->rule->name, "ReduceMean"))
        result = mr_onnx_calculate(c, MODEL_MULTIPLY, result,
                                   mr_onnx_scalar(c, 1.0 / group_size(&x->shape, axes)));
    if (is_same(c->rule->name, "ReduceL2"))
        result = mr_onnx_apply(c, MODEL_SQRT, result);
    give_reduced(c, result, axes);
}

static void arg_max(struct compiler *c)
{
    const struct tensor *x = mr_onnx_real_input(c, 0);
    uint32_t axes = 1U << mr_onnx_axis(c, mr_onnx_integer(c, "axis", 0), x->shape.rank);
    if (mr_onnx_integer(c, "select_last_index", 0))
        mr_onnx_refuse(c, "select_last_index is not supported");
    give_reduced(c, mr_onnx_reduce(c, MODEL_ARGMAX, x, axes), axes);
}

/* ---- A result for each element ---- */

static void softmax(struct compiler *c)
{
    const struct tensor *x = mr_onnx_real_input(c, 0);
    bool is_old = c->opset < SOFTMAX_OF_ONE_AXIS;
    uint32_t axis = mr_onnx_axis(c, mr_onnx_integer(c, "axis", is_old ? 1 : -1), x->shape.rank);
    uint32_t axes = is_old ? axes_from(axis, x->shape.rank) : 1U << axis;
    mr_onnx_give(c, 0, mr_onnx_reduce(c, c->rule->how, x, axes));
}

static void layer_normalization(struct compiler *c)
{
    const struct tensor *x = mr_onnx_real_input(c, 0), *bias = mr_onnx_optional_input(c, 2);
    uint32_t axis = mr_onnx_axis(c, mr_onnx_integer(c, "axis", -1), x->shape.rank);
    const struct model_op op = {.how = MODEL_LAYER_NORM,
                                .epsilon = mr_onnx_real(c, "epsilon", 1e-5F)};
    x = reduced(c, op, x, axes_from(axis, x->shape.rank));
    x = mr_onnx_calculate(c, MODEL_MULTIPLY, x, mr_onnx_real_input(c, 1));
    mr_onnx_give(c, 0, bias ? mr_onnx_calculate(c, MODEL_ADD, x, bias) : x);
}

/* skl2onnx normalises the probabilities of a logistic regression once more. */
static bool sums_to_one(struct compiler *c)
{
    const MrOnnx__Node *own = c->node;
    const MrOnnx__Node *source = mr_onnx_made_by(c, own->inputs[0], "LinearClassifier", 1);
    if (!source || source->n_outputs != 2 || !is_same(source->outputs[1], own->inputs[0]))
        return false;
    c->node = source;
    bool is_softmax = mr_onnx_post_transform(c) == TRANSFORM_SOFTMAX && mr_onnx_class_count(c) > 2;
    c->node = own;
    return is_softmax;
}

static void normalizer(struct compiler *c)
{
    const struct tensor *x = mr_onnx_retype(c, mr_onnx_input(c, 0), ONNX_FLOAT), *norm;
    const char *kind = mr_onnx_text(c, "norm", "MAX");
    if (x->shape.rank > 2)
        mr_onnx_fail(c, "its input has %u axes", x->shape.rank);
    uint32_t axes = 1U << mr_onnx_axis(c, -1, x->shape.rank);
    if (is_same(kind, "L1") && sums_to_one(c))
        norm = NULL;
    else if (is_same(kind, "L1"))
        norm = mr_onnx_reduce(c, MODEL_SUM_OF_MAGNITUDES, x, axes);
    else if (is_same(kind, "L2"))
        norm = mr_onnx_apply(c, MODEL_SQRT, mr_onnx_reduce(c, MODEL_SUM_OF_SQUARES, x, axes));
    else if (is_same(kind, "MAX"))
        norm = mr_onnx_reduce(c, MODEL_MAX, x, axes);
    else
        mr_onnx_refuse(c, "the norm '%s' is not supported", kind);
    mr_onnx_give(c, 0, norm ? mr_onnx_calculate(c, MODEL_DIVIDE_UNLESS_ZERO, x, norm) : x);
}

#define OF_A_REDUCTION "axes keepdims noop_with_empty_axes "

const struct onnx_operator mr_onnx_reduction_operators[] = {
    {"ArgMax", arg_max, 1, "axis keepdims select_last_index ", 0},
    {"LayerNormalization", layer_normalization, 3, "axis epsilon stash_type ", 0},
    {"LogSoftmax", softmax, 1, "axis ", MODEL_LOG_SOFTMAX},
    {"ReduceL1", reduce, 2, OF_A_REDUCTION, MODEL_SUM_OF_MAGNITUDES},
    {"ReduceL2", reduce, 2, OF_A_REDUCTION, MODEL_SUM_OF_SQUARES},
    {"ReduceMax", reduce, 2, OF_A_REDUCTION, MODEL_MAX},
    {"ReduceMean", reduce, 2, OF_A_REDUCTION, MODEL_SUM},
    {"ReduceMin", reduce, 2, OF_A_REDUCTION, MODEL_MIN},
    {"ReduceProd", reduce, 2, OF_A_REDUCTION, MODEL_PRODUCT},
    {"ReduceSum", reduce, 2, OF_A_REDUCTION, MODEL_SUM},
    {"ReduceSumSquare", reduce, 2, OF_A_REDUCTION, MODEL_SUM_OF_SQUARES},
    {"Softmax", softmax, 1, "axis ", MODEL_SOFTMAX},
    {"ml.Normalizer", normalizer, 1, "norm ", 0},
    {0},
};
