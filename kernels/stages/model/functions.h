/* Activations and arithmetic on single numbers. A NaN stays a NaN. */
#ifndef MILLRACE_MODEL_FUNCTIONS_H
#define MILLRACE_MODEL_FUNCTIONS_H

#include "program.h"

MR_FN float clipped(float x, float least, float most)
{
    x = x < least ? least : x;
    return x > most ? most : x;
}

MR_FN float sigmoid(float x)
{
#ifdef __CUDACC__
    return __fdividef(1, 1 + expf(-x)); /* as exact, here, and with no branch */
#else
    return 1 / (1 + expf(-x));
#endif
}

MR_FN float softplus(float x)
{
    return clipped(x, 0, INFINITY) + log1pf(expf(-fabsf(x)));
}

MR_NOINLINE_FN float apply_any(uint32_t kind, float alpha, float beta, float x)
{
    switch (kind) {
    case MODEL_LEAKY_RELU: return x < 0 ? alpha * x : x;
    case MODEL_SIGMOID: return sigmoid(x);
    case MODEL_TANH: return tanhf(x);
    case MODEL_GELU: return x / 2 * (1 + erff(x * 0.70710678F));
    case MODEL_GELU_TANH: return x / 2 * (1 + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
    case MODEL_SELU: return beta * (x > 0 ? x : alpha * expm1f(x));
    case MODEL_CELU: return x > 0 ? x : alpha * expm1f(x / alpha);
    case MODEL_SOFTPLUS: return softplus(x);
    case MODEL_SOFTSIGN: return x / (1 + fabsf(x));
    case MODEL_HARD_SIGMOID: return clipped(alpha * x + beta, 0, 1);
    case MODEL_HARD_SWISH: return x * clipped(x / 6 + 0.5F, 0, 1);
    case MODEL_SILU: return x * sigmoid(x);
    case MODEL_MISH: return x * tanhf(softplus(x));
    case MODEL_CLIP: return clipped(x, alpha, beta);
    case MODEL_EXP: return expf(x);
    case MODEL_LOG: return logf(x);
    case MODEL_SQRT: return sqrtf(x);
    case MODEL_ERF: return erff(x);
    case MODEL_ABS: return fabsf(x);
    case MODEL_TRUNCATE: return truncf(x);
    default: return x;
    }
}

/* For MODEL_IDENTITY and MODEL_RELU. */
MR_FN float apply_plain(struct model_function function, float x)
{
    return function.kind == MODEL_RELU && x < 0 ? 0 : x;
}

MR_FN float apply(struct model_function function, float x)
{
    if (function.kind > MODEL_RELU)
        return apply_any(function.kind, function.alpha, function.beta, x);
    return apply_plain(function, x);
}

MR_FN float lesser(float a, float b)
{
    return a < b || a != a ? a : b;
}

MR_FN float greater(float a, float b)
{
    return a > b || a != a ? a : b;
}

/* A product that the compiler does not fuse with a sum. */
MR_FN float rounded_product(float a, float b)
{
#ifdef __CUDACC__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
}

MR_FN float calculate(uint32_t how, float a, float b, float c)
{
    switch (how) {
    case MODEL_ADD: return a + b;
    case MODEL_SUBTRACT: return a - b;
    case MODEL_MULTIPLY: return a * b;
    case MODEL_DIVIDE: return a / b;
    case MODEL_POWER: return powf(a, b);
    case MODEL_LESSER: return lesser(a, b);
    case MODEL_GREATER: return greater(a, b);
    case MODEL_PRELU: return a < 0 ? a * b : a;
    case MODEL_DIVIDE_UNLESS_ZERO: return b != 0 ? a / b : a;
    case MODEL_BELOW: return (float)(a < b);
    case MODEL_AT_MOST: return (float)(a <= b);
    case MODEL_SAME: return (float)(a == b);
    case MODEL_DIFFERENT: return (float)(a != b);
    case MODEL_CHOOSE: return a != 0 ? b : c;
    case MODEL_MULTIPLY_ADD: return rounded_product(a, b) + c;
    case MODEL_ADD_MULTIPLY: return (a + b) * c;
    case MODEL_ADD_DIVIDE: return (a + b) / c;
    default: return a;
    }
}

#endif
