/* What a model is compiled into: a list of operations on one row's values.
 *
 * A row has `value_count` floats. Its input is put in some of them, the operations run in order,
 * and its output is taken from others. An operation's results overlap none of its operands.
 * Weights, trees and indices are in one table of 32-bit words, the constants. */
#ifndef MILLRACE_MODEL_PROGRAM_H
#define MILLRACE_MODEL_PROGRAM_H

#include <millrace/setup.h>

/* Consecutive values of the row, or constants. One that is shorter than what it is combined with
 * has each element repeated, so its size must divide the other's. One of size 0 gives zeros. */
struct MR_ALIGNED(8) model_operand {
    uint32_t at;
    uint32_t size : 31;
    uint32_t is_constant : 1;
};

enum model_kind {
    /* out = (a, b) · W + c + d, where a and b are values, and b may be empty. The operands and the
     * results are `group` vectors each, which share W. The constants c, and d, are empty or as long
     * as the results. `how` is a model_residual.
     *
     * `table` is W, aligned to MODEL_PANEL words. Zeros pad a and b to chunks of MODEL_CHUNK
     * inputs, and the results to panels of MODEL_PANEL. See model_weight_at().
     *
     * With `is_bf16`, W has a block for each panel of the first chunk, then of the second, and so
     * on. A block is matrices A of mma.h: both halves of the panel for the chunk's first 16 inputs,
     * and so on. */
    MODEL_DENSE,
    /* out[i] = how(a[i], b[i], c[i]), for a model_arithmetic */
    MODEL_ARITHMETIC,
    /* out[i] = the value that the word table[i] names; or the constant, if it has MODEL_CONSTANT */
    MODEL_PICK,
    /* `table` has `how` entries of `group` floats, and each element of a gives the entry of that
     * index. A negative one counts from the end, and one that is out of range gives NaNs. */
    MODEL_LOOK_UP,
    /* A model_reduction over each `group` consecutive values of a. Then b, unless it is empty,
     * scales the results, and c shifts them. */
    MODEL_REDUCE,
    /* Walks trees on the features a. `table` has a word for each root, as in model_node.next. Every
     * `group` consecutive trees are a run, whose leaves are summed. A leaf has `how` floats, and
     * the sum of their jth for run r is out[j * runs + r]. */
    MODEL_TREES,
    /* From the gates a, in the order i, f, c, o, and the last cell b: out = (hidden, cell). */
    MODEL_LSTM,
    /* From the input's gates a and the hidden state's gates b, both in the order r, z, h, and the
     * last hidden state c: the next. The reset gate is applied to b. */
    MODEL_GRU,
};

/* When a dense layer adds d. */
enum model_residual { MODEL_BEFORE_FUNCTION, MODEL_AFTER_FUNCTION };

/* Each step is rounded by itself, so that a feature meets a tree's threshold as it did in training.
 * Truth is 1, and falsehood 0. */
enum model_arithmetic {
    MODEL_COPY, /* a */
    MODEL_ADD,
    MODEL_SUBTRACT,
    MODEL_MULTIPLY,
    MODEL_DIVIDE,
    MODEL_POWER,
    MODEL_LESSER,
    MODEL_GREATER,
    MODEL_PRELU,              /* a < 0 ? a * b : a */
    MODEL_DIVIDE_UNLESS_ZERO, /* b ? a / b : a */
    MODEL_BELOW,              /* a < b */
    MODEL_AT_MOST,
    MODEL_SAME,
    MODEL_DIFFERENT,
    MODEL_CHOOSE,       /* a ? b : c */
    MODEL_MULTIPLY_ADD, /* a * b + c */
    MODEL_ADD_MULTIPLY, /* (a + b) * c */
    MODEL_ADD_DIVIDE,
};

enum model_reduction {
    /* These give a result for each group. */
    MODEL_SUM,
    MODEL_SUM_OF_MAGNITUDES,
    MODEL_SUM_OF_SQUARES,
    MODEL_PRODUCT,
    MODEL_MIN,
    MODEL_MAX,
    MODEL_ARGMAX, /* the first */
    /* These give one for each element. */
    MODEL_SOFTMAX,
    MODEL_LOG_SOFTMAX,
    MODEL_LAYER_NORM, /* adds `epsilon` to the variance */
};

enum model_function_kind {
    MODEL_IDENTITY,
    MODEL_RELU,
    MODEL_LEAKY_RELU, /* alpha is the slope */
    MODEL_SIGMOID,
    MODEL_TANH,
    MODEL_GELU,
    MODEL_GELU_TANH,
    MODEL_SELU, /* beta * (x > 0 ? x : alpha * (exp(x) - 1)) */
    MODEL_CELU, /* x > 0 ? x : alpha * (exp(x / alpha) - 1) */
    MODEL_SOFTPLUS,
    MODEL_SOFTSIGN,
    MODEL_HARD_SIGMOID, /* alpha * x + beta, within 0 and 1 */
    MODEL_HARD_SWISH,
    MODEL_SILU,
    MODEL_MISH,
    MODEL_CLIP, /* within alpha and beta */
    MODEL_EXP,
    MODEL_LOG,
    MODEL_SQRT,
    MODEL_ERF,
    MODEL_ABS,
    MODEL_TRUNCATE,
};

struct model_function {
    uint32_t kind;
    float alpha, beta;
};

#define MODEL_PANEL 32U
#define MODEL_CHUNK 64U
#define MODEL_QUAD (4 * MODEL_PANEL) /* words: the weights of four inputs in a panel */
#define MODEL_SPARE MODEL_QUAD       /* words after the last panel, for loads that run ahead */
#define MODEL_BF16_BLOCK (MODEL_PANEL * MODEL_CHUNK / 2) /* words */
#define MODEL_CONSTANT 0x80000000U

/* Within these, no index overflows 32 bits. */
#define MODEL_MAX_VALUES (1U << 22)
#define MODEL_MAX_CONSTANTS (1U << 29)

/* A row with no more values than this fits on chip, and none of them shares a place. */
#define MODEL_CHIP_VALUES 6144U

MR_FN uint32_t model_padded(uint32_t inputs)
{
    return (inputs + MODEL_CHUNK - 1) / MODEL_CHUNK * MODEL_CHUNK;
}

/* A weight's place in W. `inputs` and `input` count the padding. Each panel is a run of quads, in
 * which a column has its four weights side by side. */
MR_FN uint32_t model_weight_at(uint32_t inputs, uint32_t input, uint32_t column)
{
    return (column / MODEL_PANEL * inputs + input) / 4 * MODEL_QUAD + column % MODEL_PANEL * 4 +
           input % 4;
}

struct MR_ALIGNED(16) model_op {
    uint32_t kind, how;
    uint32_t out, size; /* where its results go, and how many they are */
    struct model_operand a, b, c, d;
    uint32_t table, group;
    float epsilon;
    struct model_function function; /* is applied to each result */
    uint32_t is_bf16;
};

/* How a feature can compare with a threshold. */
enum { MODEL_IS_LESS = 1, MODEL_IS_EQUAL = 2, MODEL_IS_GREATER = 4, MODEL_IS_MISSING = 8 };

#define MODEL_LEAF 0x80000000U

/* Nodes lie among the constants, aligned to their size. No path through them has a cycle. */
struct MR_ALIGNED(16) __attribute__((may_alias)) model_node {
    float threshold;
    uint32_t test;    /* 16 * the feature, plus the comparisons that lead to next[1] */
    uint32_t next[2]; /* the word at which a node begins; or a leaf, with MODEL_LEAF added */
};

/* Values that are carried from each row of a source to its next. */
struct model_state {
    uint32_t in, out, size; /* where the program reads them, and where it leaves the next */
    struct model_operand first;
};

struct model_program {
    uint32_t value_count;
    uint32_t input, input_size, output, output_size;
    uint32_t output_element; /* MR_F32, or MR_I64 for labels */
    uint32_t op_count, state_count;
    uint32_t reuses_places; /* a value may be written more than once */
};

#ifndef __CUDACC__

/* Its tables belong to the set-up. */
struct model {
    struct model_program program;
    struct mr_bytes ops, states, constants;
    uint32_t input_element; /* as the file declares it */
    uint32_t last_axis;     /* the size of the input's, if it has others that are fixed; or 0 */
    uint32_t row_shape[MR_MAX_ROW_AXES]; /* as in mr_setup */
    bool takes_steps; /* a row is a step of a sequence, even if the state is not kept */
    uint64_t work;    /* about how many numbers a row reads */
};

struct model_request {
    struct mr_bytes file; /* in ONNX */
    const char *output;   /* the name of the one to give, or empty */
    bool is_stateless;    /* every row starts from the initial state */
    bool is_bf16;         /* dense layers round their weights and inputs */
};

/* Returns 0, or the value for the set-up to return. */
int mr_model_compile(struct mr_setup *setup, const struct model_request *request,
                     struct model *model);

#endif

#endif
