/* Operators that make each result from one element of each input. */
#include "compiler.h"

#include "../functions.h"

#include <float.h>

static bool compares(uint32_t how)
{
    return how >= MODEL_BELOW && how <= MODEL_DIFFERENT;
}

/* ---- Known numbers ---- */

/* Exporters multiply and divide lengths, and compare them with -1. */
static struct element fold_lengths(struct compiler *c, uint32_t how, struct element a,
                                   struct element b)
{
    if (how == MODEL_MULTIPLY && !(a.open & b.open))
        return (struct element){.number = a.number * b.number, .open = a.open | b.open};
    if (how == MODEL_DIVIDE && !(b.open & ~a.open) && fmod(a.number, b.number) == 0)
        return (struct element){.number = a.number / b.number, .open = a.open ^ b.open};
    if (how == MODEL_SAME && (a.open == b.open || (a.number > 0) != (b.number > 0)))
        return (struct element){.number = a.number == b.number};
    mr_onnx_refuse_mixing(c);
}

static double fold_integers(struct compiler *c, uint32_t how, double a, double b)
{
    switch (how) {
    case MODEL_ADD: return a + b;
    case MODEL_SUBTRACT: return a - b;
    case MODEL_MULTIPLY: return a * b;
    case MODEL_DIVIDE: return trunc(a / b);
    case MODEL_POWER: return trunc(pow(a, b));
    case MODEL_LESSER: return fmin(a, b);
    case MODEL_GREATER: return fmax(a, b);
    case MODEL_BELOW: return a < b;
    case MODEL_AT_MOST: return a <= b;
    case MODEL_SAME: return a == b;
    case MODEL_DIFFERENT: return a != b;
    default: mr_onnx_refuse(c, "it is not supported on integers");
    }
}

static struct element fold(struct compiler *c, uint32_t how, const struct tensor *const *inputs,
                           uint32_t index)
{
    const struct element a = mr_onnx_get(c, inputs[0], index);
    if (how == MODEL_CHOOSE)
        return mr_onnx_get(c, inputs[a.number != 0 ? 1 : 2], index);
    const struct element b = mr_onnx_get(c, inputs[1], index);
    if (a.open | b.open)
        return fold_lengths(c, how, a, b);
    if (is_real(inputs[0]->type))
        return (struct element){.number = calculate(how, (float)a.number, (float)b.number, 0)};
    return (struct element){.number = fold_integers(c, how, a.number, b.number)};
}

/* ---- Building blocks ---- */

/* Gives the inputs one shape. Returns whether all are known. */
static bool broadcast_all(struct compiler *c, const struct tensor **inputs, uint32_t count)
{
    struct shape shape = {0};
    bool are_known = true;
    for (uint32_t i = 0; i < count; i++)
        if (!is_known(inputs[i]))
            shape = mr_onnx_common_shape(c, shape, inputs[i]->shape);
    for (uint32_t i = 0; i < count; i++) {
        inputs[i] = mr_onnx_per_row(c, inputs[i], shape);
        shape = mr_onnx_common_shape(c, shape, inputs[i]->shape);
        are_known &= is_known(inputs[i]);
    }
    for (uint32_t i = 0; i < count; i++)
        inputs[i] = mr_onnx_broadcast(c, inputs[i], shape);
    return are_known;
}

static bool changes_nothing(struct compiler *c, uint32_t how, const struct tensor *b)
{
    if (how == MODEL_ADD)
        return mr_onnx_is_all(c, b, 0);
    return (how == MODEL_MULTIPLY || how == MODEL_DIVIDE) && mr_onnx_is_all(c, b, 1);
}

static const struct tensor *combine(struct compiler *c, uint32_t how, const struct tensor **inputs)
{
    bool chooses = how == MODEL_CHOOSE, are_known = broadcast_all(c, inputs, chooses ? 3 : 2);
    uint32_t type = compares(how) ? ONNX_BOOL : inputs[chooses]->type;
    if (are_known) {
        struct tensor *result = mr_onnx_make(c, inputs[0]->shape, type, false);
        for (uint32_t i = 0; i < result->count; i++)
            mr_onnx_put(c, result, i, fold(c, how, inputs, i));
        return result;
    }
    if (!is_real(type) && type != ONNX_BOOL && !chooses)
        mr_onnx_refuse(c, "it is not supported on integers that depend on the row");
    if (changes_nothing(c, how, inputs[1]))
        return inputs[0];
    struct model_op op = {.kind = MODEL_ARITHMETIC, .how = how};
    op.a = mr_onnx_operand(c, inputs[0]);
    op.b = mr_onnx_operand(c, inputs[1]);
    if (chooses)
        op.c = mr_onnx_operand(c, inputs[2]);
    return mr_onnx_tensor_of(c, mr_onnx_emit(c, op, inputs[0]->count), inputs[0]->shape, type);
}

/* A known number is added rather than subtracted, since sums are what is fused. */
const struct tensor *mr_onnx_calculate(struct compiler *c, enum model_arithmetic how,
                                       const struct tensor *a, const struct tensor *b)
{
    if (how == MODEL_SUBTRACT && is_known(b) && is_real(b->type)) {
        b = combine(c, MODEL_MULTIPLY, (const struct tensor *[]){b, mr_onnx_scalar(c, -1), NULL});
        how = MODEL_ADD;
    }
    return combine(c, how, (const struct tensor *[]){a, b, NULL});
}

static const struct tensor *applied(struct compiler *c, struct model_function function,
                                    const struct tensor *x)
{
    if (!is_known(x)) {
        const struct model_op op = {MODEL_ARITHMETIC, MODEL_COPY, .a = mr_onnx_operand(c, x),
                                    .function = function};
        return mr_onnx_tensor_of(c, mr_onnx_emit(c, op, x->count), x->shape, x->type);
    }
    struct tensor *result = mr_onnx_make(c, x->shape, x->type, false);
    for (uint32_t i = 0; i < x->count; i++)
        mr_onnx_put(c, result, i,
                    (struct element){.number = apply(function, (float)mr_onnx_number_at(c, x, i))});
    return result;
}

const struct tensor *mr_onnx_apply(struct compiler *c, enum model_function_kind kind,
                                   const struct tensor *x)
{
    return applied(c, (struct model_function){.kind = kind}, x);
}

/* ---- Functions ---- */

static void give_applied(struct compiler *c, uint32_t kind, float alpha, float beta)
{
    mr_onnx_give(c, 0,
                 applied(c, (struct model_function){kind, alpha, beta}, mr_onnx_real_input(c, 0)));
}

static void function(struct compiler *c)
{
    give_applied(c, c->rule->how, mr_onnx_real(c, "alpha", 1), 1);
}

static void leaky_relu(struct compiler *c)
{
    give_applied(c, MODEL_LEAKY_RELU, mr_onnx_real(c, "alpha", 0.01F), 0);
}

static void selu(struct compiler *c)
{
    give_applied(c, MODEL_SELU, mr_onnx_real(c, "alpha", 1.67326319F),
                 mr_onnx_real(c, "gamma", 1.05070102F));
}

static void hard_sigmoid(struct compiler *c)
{
    give_applied(c, MODEL_HARD_SIGMOID, mr_onnx_real(c, "alpha", 0.2F),
                 mr_onnx_real(c, "beta", 0.5F));
}

static void gelu(struct compiler *c)
{
    const char *approximation = mr_onnx_text(c, "approximate", "none");
    if (!is_same(approximation, "none") && !is_same(approximation, "tanh"))
        mr_onnx_refuse(c, "the approximation '%s' is not supported", approximation);
    give_applied(c, is_same(approximation, "tanh") ? MODEL_GELU_TANH : MODEL_GELU, 0, 0);
}

static float limit_of(struct compiler *c, const char *name, size_t index, float fallback)
{
    const struct tensor *given = mr_onnx_optional_input(c, index);
    return given ? (float)mr_onnx_number_at(c, given, 0) : mr_onnx_real(c, name, fallback);
}

static void clip(struct compiler *c)
{
    give_applied(c, MODEL_CLIP, limit_of(c, "min", 1, -FLT_MAX), limit_of(c, "max", 2, FLT_MAX));
}

/* ---- Arithmetic ---- */

static void binary(struct compiler *c)
{
    mr_onnx_give(c, 0,
                 mr_onnx_calculate(c, c->rule->how, mr_onnx_input(c, 0), mr_onnx_input(c, 1)));
}

static void reversed(struct compiler *c)
{
    mr_onnx_give(c, 0,
                 mr_onnx_calculate(c, c->rule->how, mr_onnx_input(c, 1), mr_onnx_input(c, 0)));
}

/* x * sigmoid(x) is how SiLU is exported. */
static void multiply(struct compiler *c)
{
    const struct tensor *a = mr_onnx_input(c, 0), *b = mr_onnx_input(c, 1);
    const MrOnnx__Node *gate = mr_onnx_made_by(c, c->node->inputs[1], "Sigmoid", 1);
    if (gate && is_same(gate->inputs[0], c->node->inputs[0]))
        give_applied(c, MODEL_SILU, 0, 0);
    else
        mr_onnx_give(c, 0, mr_onnx_calculate(c, MODEL_MULTIPLY, a, b));
}

static const struct tensor *of_all_inputs(struct compiler *c)
{
    const struct tensor *result = mr_onnx_input(c, 0);
    for (size_t i = 1; i < c->node->n_inputs; i++)
        result = mr_onnx_calculate(c, c->rule->how, result, mr_onnx_input(c, i));
    return result;
}

static void variadic(struct compiler *c)
{
    mr_onnx_give(c, 0, of_all_inputs(c));
}

static void mean(struct compiler *c)
{
    const struct tensor *count = mr_onnx_scalar(c, (double)c->node->n_inputs);
    mr_onnx_give(c, 0, mr_onnx_calculate(c, MODEL_DIVIDE, of_all_inputs(c), count));
}

static void negate(struct compiler *c)
{
    mr_onnx_give(c, 0,
                 mr_onnx_calculate(c, MODEL_MULTIPLY, mr_onnx_input(c, 0), mr_onnx_scalar(c, -1)));
}

static void reciprocal(struct compiler *c)
{
    mr_onnx_give(
        c, 0, mr_onnx_calculate(c, MODEL_DIVIDE, mr_onnx_scalar(c, 1), mr_onnx_real_input(c, 0)));
}

static void logical_not(struct compiler *c)
{
    mr_onnx_give(c, 0, mr_onnx_calculate(c, MODEL_SAME, mr_onnx_input(c, 0), mr_onnx_scalar(c, 0)));
}

static void is_nan(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0);
    mr_onnx_give(c, 0, mr_onnx_calculate(c, MODEL_DIFFERENT, x, x));
}

static void where(struct compiler *c)
{
    const struct tensor *inputs[] = {mr_onnx_input(c, 0), mr_onnx_input(c, 1), mr_onnx_input(c, 2)};
    mr_onnx_give(c, 0, combine(c, MODEL_CHOOSE, inputs));
}

/* ---- Preparing features ---- */

/* Shapes a list so that it broadcasts along the second axis of x, or its only one. */
static const struct tensor *for_channels(struct compiler *c, const struct tensor *list,
                                         const struct tensor *x)
{
    struct shape shape = {0};
    if (!list || !x->shape.rank ||
        (list->count != 1 && list->count != x->shape.dims[x->shape.rank > 1]))
        mr_onnx_fail(c, "its parameters do not suit its input");
    mr_onnx_add_axis(c, &shape, list->count, 0);
    for (uint32_t axis = 2; axis < x->shape.rank; axis++)
        mr_onnx_add_axis(c, &shape, 1, 0);
    return mr_onnx_reshape(c, list, shape);
}

static void batch_normalization(struct compiler *c)
{
    if (mr_onnx_integer(c, "training_mode", 0) || c->node->n_outputs > 1)
        mr_onnx_refuse(c, "it is in training mode, which mixes the rows of a batch; export the "
                          "model after model.eval()");
    const struct tensor *x = mr_onnx_real_input(c, 0), *given[4];
    for (size_t i = 0; i < 4; i++)
        given[i] = for_channels(c, mr_onnx_real_input(c, i + 1), x);
    const struct tensor *scale = given[0], *bias = given[1], *average = given[2],
                        *variance = given[3];
    variance = mr_onnx_calculate(c, MODEL_ADD, variance,
                                 mr_onnx_scalar(c, mr_onnx_real(c, "epsilon", 1e-5F)));
    scale = mr_onnx_calculate(c, MODEL_DIVIDE, scale, mr_onnx_apply(c, MODEL_SQRT, variance));
    bias = mr_onnx_calculate(c, MODEL_SUBTRACT, bias,
                             mr_onnx_calculate(c, MODEL_MULTIPLY, average, scale));
    mr_onnx_give(
        c, 0,
        mr_onnx_calculate(c, MODEL_ADD, mr_onnx_calculate(c, MODEL_MULTIPLY, x, scale), bias));
}

static void scaler(struct compiler *c)
{
    const struct tensor *x = mr_onnx_retype(c, mr_onnx_input(c, 0), ONNX_FLOAT);
    x = mr_onnx_calculate(c, MODEL_SUBTRACT, x, for_channels(c, mr_onnx_list(c, "offset"), x));
    mr_onnx_give(
        c, 0,
        mr_onnx_calculate(c, MODEL_MULTIPLY, x, for_channels(c, mr_onnx_list(c, "scale"), x)));
}

static void imputer(struct compiler *c)
{
    const struct tensor *x = mr_onnx_real_input(c, 0);
    float missing = mr_onnx_real(c, "replaced_value_float", 0);
    const struct tensor *inputs[] = {
        isnan(missing) ? mr_onnx_calculate(c, MODEL_DIFFERENT, x, x)
                       : mr_onnx_calculate(c, MODEL_SAME, x, mr_onnx_scalar(c, missing)),
        for_channels(c, mr_onnx_list(c, "imputed_value_floats"), x), x};
    mr_onnx_give(c, 0, combine(c, MODEL_CHOOSE, inputs));
}

static void binarizer(struct compiler *c)
{
    const struct tensor *x = mr_onnx_input(c, 0);
    const struct tensor *threshold = mr_onnx_scalar(c, mr_onnx_real(c, "threshold", 0));
    mr_onnx_give(c, 0, mr_onnx_retype(c, mr_onnx_calculate(c, MODEL_BELOW, threshold, x), x->type));
}

const struct onnx_operator mr_onnx_arithmetic_operators[] = {
    {"Abs", function, 1, "", MODEL_ABS},
    {"Add", binary, 2, "", MODEL_ADD},
    {"And", binary, 2, "", MODEL_LESSER},
    {"BatchNormalization", batch_normalization, 5, "epsilon momentum spatial training_mode ", 0},
    {"Celu", function, 1, "alpha ", MODEL_CELU},
    {"Clip", clip, 3, "min max ", 0},
    {"Div", binary, 2, "", MODEL_DIVIDE},
    {"Elu", function, 1, "alpha ", MODEL_SELU},
    {"Equal", binary, 2, "", MODEL_SAME},
    {"Erf", function, 1, "", MODEL_ERF},
    {"Exp", function, 1, "", MODEL_EXP},
    {"Gelu", gelu, 1, "approximate ", 0},
    {"Greater", reversed, 2, "", MODEL_BELOW},
    {"GreaterOrEqual", reversed, 2, "", MODEL_AT_MOST},
    {"HardSigmoid", hard_sigmoid, 1, "alpha beta ", 0},
    {"HardSwish", function, 1, "", MODEL_HARD_SWISH},
    {"IsNaN", is_nan, 1, "", 0},
    {"LeakyRelu", leaky_relu, 1, "alpha ", 0},
    {"Less", binary, 2, "", MODEL_BELOW},
    {"LessOrEqual", binary, 2, "", MODEL_AT_MOST},
    {"Log", function, 1, "", MODEL_LOG},
    {"Max", variadic, UINT32_MAX, "", MODEL_GREATER},
    {"Mean", mean, UINT32_MAX, "", MODEL_ADD},
    {"Min", variadic, UINT32_MAX, "", MODEL_LESSER},
    {"Mish", function, 1, "", MODEL_MISH},
    {"Mul", multiply, 2, "", 0},
    {"Neg", negate, 1, "", 0},
    {"Not", logical_not, 1, "", 0},
    {"Or", binary, 2, "", MODEL_GREATER},
    {"PRelu", binary, 2, "", MODEL_PRELU},
    {"Pow", binary, 2, "", MODEL_POWER},
    {"Reciprocal", reciprocal, 1, "", 0},
    {"Relu", function, 1, "", MODEL_RELU},
    {"Selu", selu, 1, "alpha gamma ", 0},
    {"Sigmoid", function, 1, "", MODEL_SIGMOID},
    {"Softplus", function, 1, "", MODEL_SOFTPLUS},
    {"Softsign", function, 1, "", MODEL_SOFTSIGN},
    {"Sqrt", function, 1, "", MODEL_SQRT},
    {"Sub", binary, 2, "", MODEL_SUBTRACT},
    {"Sum", variadic, UINT32_MAX, "", MODEL_ADD},
    {"Tanh", function, 1, "", MODEL_TANH},
    {"Where", where, 3, "", 0},
    {"ml.Binarizer", binarizer, 1, "threshold ", 0},
    {"ml.Imputer", imputer, 1, "imputed_value_floats replaced_value_float ", 0},
    {"ml.Scaler", scaler, 1, "offset scale ", 0},
    {0},
};
