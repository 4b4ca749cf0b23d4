/* Operators that multiply by a matrix of weights. */
#include "compiler.h"

struct panels mr_onnx_add_panels(struct compiler *c, uint32_t inputs, uint32_t columns)
{
    uint64_t padded = ((uint64_t)columns + MODEL_PANEL - 1) / MODEL_PANEL * MODEL_PANEL;
    inputs = model_padded(inputs);
    uint32_t table = mr_onnx_add_constants(c, padded * inputs + MODEL_SPARE, MODEL_PANEL);
    return (struct panels){table, inputs, columns};
}

static float weight_at(struct compiler *c, const struct tensor *tensor, uint32_t index)
{
    float weight;
    if (tensor->storage != ONNX_FLOAT)
        return (float)mr_onnx_number_at(c, tensor, index);
    memcpy(&weight, (const uint8_t *)tensor->data + index * sizeof weight, sizeof weight);
    return weight;
}

/* It goes panel by panel, which suits the cache whichever way the weights lie. */
void mr_onnx_pack(struct compiler *c, struct panels panels, struct weights weights)
{
    for (uint32_t done = 0, count; done < weights.columns; done += count) {
        uint32_t column = weights.first_column + done, within = column % MODEL_PANEL;
        count = (uint32_t)mr_min(MODEL_PANEL - within, weights.columns - done);
        for (uint32_t input = 0; input < weights.inputs; input++) {
            float *to = c->constants + panels.table +
                        model_weight_at(panels.inputs, weights.first_input + input, column);
            uint32_t at =
                weights.first + input * weights.input_stride + done * weights.column_stride;
            for (size_t k = 0; k < count; k++)
                to[4 * k] = weight_at(c, weights.tensor, at + (uint32_t)k * weights.column_stride);
        }
    }
}

/* ---- Products ---- */

/* A tensor, or the transpose of one that has two axes. */
struct factor {
    const struct tensor *tensor;
    bool is_transposed;
};

static struct factor factor_at(struct compiler *c, size_t index, bool is_transposed)
{
    const struct tensor *given =
        index < c->node->n_inputs ? mr_onnx_symbol(c, c->node->inputs[index])->tensor : NULL;
    if (given && given->storage == STORED_TRANSPOSED)
        return (struct factor){given->data, !is_transposed};
    return (struct factor){mr_onnx_real_input(c, index), is_transposed};
}

static const struct tensor *tensor_of(struct compiler *c, struct factor factor)
{
    return factor.is_transposed ? mr_onnx_swap(c, factor.tensor, 0, 1) : factor.tensor;
}

/* x · w, for a known vector or matrix w. */
static const struct tensor *times_weights(struct compiler *c, const struct tensor *x,
                                          struct factor w)
{
    const struct shape *stored = &w.tensor->shape;
    if (!is_known(w.tensor) || open_axes(stored) || stored->rank < 1 || stored->rank > 2)
        mr_onnx_refuse(c, "it is supported only where one factor is a constant matrix or vector");
    uint32_t last = mr_onnx_axis(c, -1, x->shape.rank), inputs = x->shape.dims[last];
    uint32_t columns = stored->rank == 2 ? stored->dims[!w.is_transposed] : 1;
    mr_onnx_require_closed(c, x, last);
    if (inputs != stored->dims[w.is_transposed])
        mr_onnx_fail(c, "it multiplies %u numbers by weights for %u", inputs,
                     stored->dims[w.is_transposed]);

    struct model_op op = {MODEL_DENSE, .a = mr_onnx_values(c, x),
                          .group = span_of(&x->shape, 0, last)};
    const struct panels panels = mr_onnx_add_panels(c, inputs, columns);
    mr_onnx_pack(c, panels,
                 (struct weights){w.tensor, .input_stride = w.is_transposed ? 1 : columns,
                                  .column_stride = w.is_transposed ? inputs : 1, .inputs = inputs,
                                  .columns = columns});
    op.table = panels.table;
    struct shape shape = x->shape;
    shape.dims[last] = columns;
    shape.rank -= stored->rank == 1;
    return mr_onnx_tensor_of(c, mr_onnx_emit(c, op, (uint64_t)op.group * columns), shape, x->type);
}

/* With the weights on the left, it is the transpose of the product of the transposes. */
static const struct tensor *product(struct compiler *c, struct factor a, struct factor b)
{
    if (is_known(b.tensor))
        return times_weights(c, tensor_of(c, a), b);
    const struct tensor *x = tensor_of(c, b);
    uint32_t rank = x->shape.rank;
    bool is_matrix = a.tensor->shape.rank == 2;
    a.is_transposed ^= is_matrix;
    if (rank < 2)
        return times_weights(c, x, a);
    x = times_weights(c, mr_onnx_swap(c, x, rank - 2, rank - 1), a);
    return is_matrix ? mr_onnx_swap(c, x, rank - 2, rank - 1) : x;
}

static void mat_mul(struct compiler *c)
{
    mr_onnx_give(c, 0, product(c, factor_at(c, 0, false), factor_at(c, 1, false)));
}

static const struct tensor *scaled(struct compiler *c, const struct tensor *x, const char *name)
{
    return mr_onnx_calculate(c, MODEL_MULTIPLY, x, mr_onnx_scalar(c, mr_onnx_real(c, name, 1)));
}

static void gemm(struct compiler *c)
{
    const struct factor a = factor_at(c, 0, mr_onnx_integer(c, "transA", 0));
    const struct factor b = factor_at(c, 1, mr_onnx_integer(c, "transB", 0));
    if (b.tensor->shape.rank != 2 || (a.is_transposed && a.tensor->shape.rank != 2))
        mr_onnx_refuse(c, "its second factor, or one that it transposes, is no matrix");
    const struct tensor *y = scaled(c, product(c, a, b), "alpha"),
                        *bias = mr_onnx_optional_input(c, 2);
    if (bias && mr_onnx_real(c, "beta", 1) != 0)
        y = mr_onnx_calculate(c, MODEL_ADD, y, scaled(c, bias, "beta"));
    mr_onnx_give(c, 0, y);
}

/* ---- Linear models ---- */

static const struct tensor *linear_scores(struct compiler *c, int64_t targets)
{
    const struct tensor *x = mr_onnx_features(c), *weights = mr_onnx_list(c, "coefficients");
    const struct tensor *intercepts = mr_onnx_list(c, "intercepts");
    struct shape shape = {0};
    mr_onnx_add_axis(c, &shape, targets, 0);
    mr_onnx_add_axis(c, &shape, x->shape.dims[1], 0);
    if (!weights || (intercepts && intercepts->count != targets))
        mr_onnx_fail(c, "its coefficients or its intercepts do not suit %lld targets",
                     (long long)targets);
    x = times_weights(c, x, (struct factor){mr_onnx_reshape(c, weights, shape), true});
    return intercepts ? mr_onnx_calculate(c, MODEL_ADD, x, intercepts) : x;
}

static void linear_regressor(struct compiler *c)
{
    const struct tensor *scores = linear_scores(c, mr_onnx_integer(c, "targets", 1));
    mr_onnx_give(c, 0, mr_onnx_transform(c, scores, mr_onnx_post_transform(c)));
}

static void linear_classifier(struct compiler *c)
{
    const struct tensor *intercepts = mr_onnx_list(c, "intercepts");
    uint32_t classes = mr_onnx_class_count(c);
    if (classes == 2 && intercepts && intercepts->count == 1)
        mr_onnx_give_two_classes(c, linear_scores(c, 1), 1, 0);
    else
        mr_onnx_give_classes(c, linear_scores(c, classes));
}

const struct onnx_operator mr_onnx_linear_operators[] = {
    {"Gemm", gemm, 3, "alpha beta transA transB ", 0},
    {"MatMul", mat_mul, 2, "", 0},
    {"ml.LinearClassifier", linear_classifier, 1,
     "classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform ", 0},
    {"ml.LinearRegressor", linear_regressor, 1, "coefficients intercepts post_transform targets ",
     0},
    {0},
};
