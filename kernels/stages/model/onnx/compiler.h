/* Compiles an ONNX graph into a program for one row.
 *
 * The graph is run once, on tensors whose elements are either known numbers or places among the
 * row's values. An operator on known numbers is worked out at once. One that only moves elements
 * moves their places, and so costs nothing. Any other emits operations, which are then fused.
 *
 * An axis of the input along which rows lie, the batch or time, is open. A tensor holds only one
 * row's share of such an axis, and an operator that would work across it is refused.
 *
 * A failure jumps back to mr_model_compile(), which frees everything. So no function here returns
 * an error, and none frees memory. */
#ifndef MILLRACE_MODEL_COMPILER_H
#define MILLRACE_MODEL_COMPILER_H

#include "../program.h"

#include <onnx.pb-c.h>

#include <setjmp.h>

#define MAX_RANK 8
#define MAX_OPS 8192U
#define MAX_EXACT (1U << 24) /* a float holds every integer up to this */

/* ONNX's numbers for the types of elements. */
enum {
    ONNX_FLOAT = 1,
    ONNX_UINT8 = 2,
    ONNX_INT8 = 3,
    ONNX_INT32 = 6,
    ONNX_INT64 = 7,
    ONNX_BOOL = 9,
    ONNX_FLOAT16 = 10,
    ONNX_DOUBLE = 11,
};

/* And for the types of attributes. */
enum {
    ATTRIBUTE_REAL = 1,
    ATTRIBUTE_INTEGER = 2,
    ATTRIBUTE_TEXT = 3,
    ATTRIBUTE_TENSOR = 4,
    ATTRIBUTE_REALS = 6,
    ATTRIBUTE_INTEGERS = 7,
    ATTRIBUTE_TEXTS = 8,
};

/* Each open axis of the input has a bit. An axis that has such bits is as long as those axes and
 * its `dims` multiplied, and its elements go row by row. */
struct shape {
    uint32_t rank;
    uint32_t dims[MAX_RANK];
    uint8_t open[MAX_RANK];
};

struct element {
    double number;
    uint32_t place; /* among the row's values */
    bool is_place;  /* and not a number */
    uint8_t open;   /* the number is to be multiplied by the lengths of these axes */
};

/* How a tensor is stored, besides as one of ONNX's types. */
enum {
    STORED_ELEMENTS = 100, /* as struct element; for integers that were worked out */
    STORED_PLACES,         /* as the words of a MODEL_PICK */
    STORED_TRANSPOSED,     /* `data` is a matrix, as a struct tensor; only weights stay so */
};

struct tensor {
    struct shape shape;
    uint32_t count;
    uint32_t type, storage;
    const void *data; /* at any alignment, if it is of one of ONNX's types */
};

/* What a name in the graph stands for. */
struct symbol {
    const char *name;
    const MrOnnx__Node *producer;
    const MrOnnx__Tensor *initializer;
    const struct tensor *tensor;
    bool is_needed;
};

/* What one attempt at a graph has made. */
struct draft {
    struct model_op *ops;
    struct model_state *states;
    struct model_program program;
    uint32_t constant_count;
    uint64_t work;

    uint32_t fixed_rows;        /* the length of the open axis, if the file fixes it; or 0 */
    uint32_t state_input_count; /* the values after the row's, which further inputs give */
    struct shape row_shape;     /* of the first input */
    uint32_t step_size;         /* the input's last axis, if its others may be a batch and time */

    /* The open axes that have been used so: */
    uint8_t time_axes, batch_axes; /* by a recurrent layer */
    uint8_t last_taken;            /* by an operator that keeps their last row */
    uint8_t repeated_along;        /* by a broadcast of places */
};

struct compiler {
    struct mr_setup *setup;
    const struct model_request *request;
    jmp_buf *escape;
    char failure[512];
    struct allocation *allocations;
    uint64_t budget_bytes;
    struct side_file *side_files;

    const MrOnnx__Graph *graph;
    int64_t opset;
    struct symbol *symbols; /* in order of name */
    size_t symbol_count;
    const MrOnnx__Node *node; /* that is being compiled, or NULL */
    const struct onnx_operator *rule;

    float *constants; /* from malloc(), and so it may move */
    size_t constant_capacity;
    struct draft draft;
};

struct onnx_operator {
    const char *name; /* with "ml." before one of the domain ai.onnx.ml */
    void (*compile)(struct compiler *c);
    uint32_t most_inputs;
    const char *attributes; /* all that it may have, with a space after each */
    uint32_t how;           /* for `compile` */
};

/* Each is ended by one with no name. */
extern const struct onnx_operator mr_onnx_shape_operators[], mr_onnx_selection_operators[],
    mr_onnx_arithmetic_operators[], mr_onnx_reduction_operators[], mr_onnx_linear_operators[],
    mr_onnx_recurrent_operators[], mr_onnx_tree_operators[];

static inline bool is_real(uint32_t type)
{
    return type == ONNX_FLOAT || type == ONNX_DOUBLE || type == ONNX_FLOAT16;
}

static inline bool is_known(const struct tensor *tensor)
{
    return tensor->storage != STORED_PLACES;
}

static inline bool is_same(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

static inline int64_t saturated(double number)
{
    return (int64_t)fmax(fmin(number, 0x1p62), -0x1p62);
}

/* The product of the dimensions from `first` up to `end`. */
static inline uint32_t span_of(const struct shape *shape, uint32_t first, uint32_t end)
{
    uint32_t product = 1;
    while (first < end)
        product *= shape->dims[first++];
    return product;
}

static inline uint8_t open_axes(const struct shape *shape)
{
    uint8_t all = 0;
    for (uint32_t axis = 0; axis < shape->rank; axis++)
        all |= shape->open[axis];
    return all;
}

/* ---- failure.c ---- */

#define MR_ONNX_FAILS __attribute__((noreturn, format(printf, 2, 3)))

/* For a file that is damaged, or past a limit. Each of these names the node, if there is one. */
MR_ONNX_FAILS void mr_onnx_fail(struct compiler *c, const char *format, ...);

/* For a sound model that the stage cannot run. */
MR_ONNX_FAILS void mr_onnx_refuse(struct compiler *c, const char *format, ...);

__attribute__((noreturn)) void mr_onnx_refuse_mixing(struct compiler *c);

/* ---- memory.c ---- */

/* Each byte of the model's files adds to the budget, which bounds both memory and time. */
void mr_onnx_earn(struct compiler *c, uint64_t file_bytes);
void mr_onnx_spend(struct compiler *c, uint64_t bytes);

/* Zeroed. */
void *mr_onnx_allocate(struct compiler *c, uint64_t count, size_t size);

/* Takes NULL. It gives nothing back to the budget. */
void mr_onnx_release(void *memory);
void mr_onnx_release_all(struct compiler *c);

/* ---- file.c ---- */

/* Sets the graph and the opset. */
void mr_onnx_parse(struct compiler *c);

/* Its numbers stay where they lie. */
const struct tensor *mr_onnx_load(struct compiler *c, const MrOnnx__Tensor *stored);

/* ---- node.c ---- */

void mr_onnx_list_symbols(struct compiler *c);
struct symbol *mr_onnx_symbol(struct compiler *c, const char *name);
const struct tensor *mr_onnx_tensor(struct compiler *c, const char *name);

/* The node that makes that name, if it is of that type and has so many inputs; or NULL. */
const MrOnnx__Node *mr_onnx_made_by(struct compiler *c, const char *name, const char *type,
                                    size_t inputs);

/* The rest are about the node that is being compiled. */
const struct tensor *mr_onnx_input(struct compiler *c, size_t index);
const struct tensor *mr_onnx_optional_input(struct compiler *c, size_t index);
const struct tensor *mr_onnx_real_input(struct compiler *c, size_t index);
bool mr_onnx_is_wanted(struct compiler *c, size_t output);
void mr_onnx_give(struct compiler *c, size_t output, const struct tensor *tensor);

const MrOnnx__Attribute *mr_onnx_attribute(struct compiler *c, const char *name, int type);
int64_t mr_onnx_integer(struct compiler *c, const char *name, int64_t fallback);
float mr_onnx_real(struct compiler *c, const char *name, float fallback);
const char *mr_onnx_text(struct compiler *c, const char *name, const char *fallback);

/* An attribute that is a list of numbers or a tensor, as a vector; or NULL. */
const struct tensor *mr_onnx_list(struct compiler *c, const char *name);

/* Later opsets take as an input what earlier ones had as an attribute. NULL if it has neither. */
const struct tensor *mr_onnx_list_or_input(struct compiler *c, const char *name, size_t index);

/* Counts a negative axis from the end. */
uint32_t mr_onnx_axis(struct compiler *c, int64_t axis, uint32_t rank);

/* A bit for each axis of the list. */
uint32_t mr_onnx_axes(struct compiler *c, const struct tensor *list, uint32_t rank);

/* ---- tensor.c ---- */

void mr_onnx_add_axis(struct compiler *c, struct shape *shape, int64_t size, uint8_t open);

/* One over `data`, which it does not copy. */
struct tensor *mr_onnx_wrap(struct compiler *c, struct shape shape, uint32_t type, uint32_t storage,
                            const void *data);

/* One for mr_onnx_put() to fill. */
struct tensor *mr_onnx_make(struct compiler *c, struct shape shape, uint32_t type, bool has_places);
const struct tensor *mr_onnx_scalar(struct compiler *c, double number);

struct element mr_onnx_get(const struct compiler *c, const struct tensor *tensor, uint32_t index);
void mr_onnx_put(struct compiler *c, struct tensor *tensor, uint32_t index, struct element element);

/* Refuses a number, from a tensor of that type, that no float can stand for. */
float mr_onnx_float_of(struct compiler *c, struct element element, uint32_t type);

/* These check the index, and refuse an element that is not known. */
double mr_onnx_number_at(struct compiler *c, const struct tensor *tensor, uint32_t index);
int64_t mr_onnx_integer_at(struct compiler *c, const struct tensor *tensor, uint32_t index);

/* Axis i of the result is axis order[i]. */
const struct tensor *mr_onnx_transpose(struct compiler *c, const struct tensor *tensor,
                                       const uint32_t *order);

/* Exchanges two axes. */
const struct tensor *mr_onnx_swap(struct compiler *c, const struct tensor *tensor, uint32_t a,
                                  uint32_t b);

/* The axis is closed afterwards. */
const struct tensor *mr_onnx_slice(struct compiler *c, const struct tensor *tensor, uint32_t axis,
                                   uint32_t first, uint32_t count, int64_t step);
const struct tensor *mr_onnx_reshape(struct compiler *c, const struct tensor *tensor,
                                     struct shape shape);
const struct tensor *mr_onnx_retype(struct compiler *c, const struct tensor *tensor, uint32_t type);

/* A file with a fixed batch may have a constant that repeats for each row, where `like` has its
 * open axis. This gives one row's share of such a constant, and any other tensor as it is. */
const struct tensor *mr_onnx_per_row(struct compiler *c, const struct tensor *tensor,
                                     struct shape like);

struct shape mr_onnx_common_shape(struct compiler *c, struct shape a, struct shape b);
const struct tensor *mr_onnx_broadcast(struct compiler *c, const struct tensor *tensor,
                                       struct shape shape);

/* Refuses an operator that works across an axis which is open. */
void mr_onnx_require_closed(struct compiler *c, const struct tensor *tensor, uint32_t axis);

/* ---- emit.c ---- */

/* Each returns where they begin. Constants are zeroed. */
uint32_t mr_onnx_add_values(struct compiler *c, uint64_t count);
uint32_t mr_onnx_add_constants(struct compiler *c, uint64_t count, uint32_t alignment);
void mr_onnx_set_word(struct compiler *c, uint32_t at, uint32_t word);
uint32_t mr_onnx_word(const struct compiler *c, uint32_t at);
void mr_onnx_add_work(struct compiler *c, uint64_t work);

/* Gives the operation `size` new values, and returns them. */
struct model_operand mr_onnx_emit(struct compiler *c, struct model_op op, uint64_t size);
const struct tensor *mr_onnx_tensor_of(struct compiler *c, struct model_operand values,
                                       struct shape shape, uint32_t type);

/* A tensor's elements as constants, as consecutive values, or as the shortest operand of either
 * kind. The last two may emit an operation. */
struct model_operand mr_onnx_constants(struct compiler *c, const struct tensor *tensor);
struct model_operand mr_onnx_values(struct compiler *c, const struct tensor *tensor);
struct model_operand mr_onnx_operand(struct compiler *c, const struct tensor *tensor);

/* Whether each of its elements is known to be that number. */
bool mr_onnx_is_all(struct compiler *c, const struct tensor *tensor, double number);

/* ---- fuse.c, and then place.c ---- */

/* Drops the operations whose results nothing reads, and merges others. */
void mr_onnx_fuse(struct compiler *c);

/* Until this, each value is written once. It lets those that are no longer read be used again. */
void mr_onnx_place(struct compiler *c);

/* ---- precision.c ---- */

/* It comes last, since fusing changes weights. Fails if the model has no dense layer. */
void mr_onnx_round_to_bf16(struct compiler *c);

/* ---- What operators build on ---- */

/* arithmetic.c */
const struct tensor *mr_onnx_calculate(struct compiler *c, enum model_arithmetic how,
                                       const struct tensor *a, const struct tensor *b);
const struct tensor *mr_onnx_apply(struct compiler *c, enum model_function_kind kind,
                                   const struct tensor *x);

/* reductions.c: `axes` has a bit for each. Those that are reduced are kept, with a length of 1. */
const struct tensor *mr_onnx_reduce(struct compiler *c, enum model_reduction how,
                                    const struct tensor *x, uint32_t axes);

/* selection.c: the entries of a table, along its first axis. */
const struct tensor *mr_onnx_look_up(struct compiler *c, const struct tensor *table,
                                     const struct tensor *indices);

/* linear.c: the W of a MODEL_DENSE. */
struct panels {
    uint32_t table, inputs, columns; /* the inputs count their padding */
};

/* A block of weights, and where it goes among the panels. */
struct weights {
    const struct tensor *tensor;
    uint32_t first, input_stride, column_stride;
    uint32_t first_input, inputs, first_column, columns;
};

struct panels mr_onnx_add_panels(struct compiler *c, uint32_t inputs, uint32_t columns);
void mr_onnx_pack(struct compiler *c, struct panels panels, struct weights weights);

/* scores.c: for the operators of ai.onnx.ml, whose input is a matrix with a row for each case. */
enum transform { TRANSFORM_NONE, TRANSFORM_SOFTMAX, TRANSFORM_LOGISTIC };

const struct tensor *mr_onnx_features(struct compiler *c);
enum transform mr_onnx_post_transform(struct compiler *c);
const struct tensor *mr_onnx_transform(struct compiler *c, const struct tensor *scores,
                                       enum transform transform);

/* Gives a classifier's outputs, from a score for each class or from that of the second of two.
 * The first then has `total` less that, and the second wins above `threshold`. */
uint32_t mr_onnx_class_count(struct compiler *c);
void mr_onnx_give_classes(struct compiler *c, const struct tensor *scores);
void mr_onnx_give_two_classes(struct compiler *c, const struct tensor *score, float total,
                              float threshold);

/* recurrent.c: compiles the node, and returns true, if it ends an LSTMCell or GRUCell of PyTorch.
 */
bool mr_onnx_compile_cell(struct compiler *c);

#endif
