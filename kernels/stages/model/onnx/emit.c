/* Adds values, constants and operations to the program, and makes operands of tensors. */
#include "compiler.h"

#include <stdlib.h>

#define MAX_WORK (UINT64_C(1) << 30)
#define MAX_WRITTEN_VALUES (1U << 24)

uint32_t mr_onnx_add_values(struct compiler *c, uint64_t count)
{
    uint32_t first = c->draft.program.value_count;
    if (count == 0)
        mr_onnx_refuse(c, "it is not supported on an empty tensor");
    if (count > MAX_WRITTEN_VALUES - first)
        mr_onnx_fail(c, "the model is over the limit of %u results for each row, in all its layers",
                     MAX_WRITTEN_VALUES);
    c->draft.program.value_count += (uint32_t)count;
    return first;
}

uint32_t mr_onnx_add_constants(struct compiler *c, uint64_t count, uint32_t alignment)
{
    uint32_t used = c->draft.constant_count, first = (used + alignment - 1) / alignment * alignment;
    if (count > MODEL_MAX_CONSTANTS - first)
        mr_onnx_fail(c, "the model's weights are over the limit of 2 GiB");
    size_t end = first + count;
    mr_onnx_spend(c, (end - used) * sizeof(float));
    if (end >= c->constant_capacity) {
        size_t capacity = end + end / 4 + 1024;
        float *constants = realloc(c->constants, capacity * sizeof(float));
        if (!constants)
            mr_onnx_fail(c, "no memory for the model");
        c->constants = constants;
        c->constant_capacity = capacity;
    }
    memset(c->constants + used, 0, (end - used) * sizeof(float));
    c->draft.constant_count = (uint32_t)end;
    return first;
}

void mr_onnx_set_word(struct compiler *c, uint32_t at, uint32_t word)
{
    memcpy(c->constants + at, &word, sizeof word);
}

uint32_t mr_onnx_word(const struct compiler *c, uint32_t at)
{
    uint32_t word;
    memcpy(&word, c->constants + at, sizeof word);
    return word;
}

void mr_onnx_add_work(struct compiler *c, uint64_t work)
{
    if (work > MAX_WORK - c->draft.work)
        mr_onnx_fail(
            c, "the model is over the limit of 2^30 multiplications and other steps for each row");
    c->draft.work += work;
}

struct model_operand mr_onnx_emit(struct compiler *c, struct model_op op, uint64_t size)
{
    struct draft *draft = &c->draft;
    if (draft->program.op_count == MAX_OPS)
        mr_onnx_fail(c, "the model is over the limit of %u operations", MAX_OPS);
    op.out = mr_onnx_add_values(c, size);
    op.size = (uint32_t)size;
    uint64_t touched = size + op.a.size + op.b.size + op.c.size;
    mr_onnx_spend(c, touched); /* for the passes that visit each */
    mr_onnx_add_work(c, touched);
    if (op.kind == MODEL_DENSE)
        mr_onnx_add_work(c, size / op.group * ((uint64_t)op.a.size + op.b.size));
    draft->ops[draft->program.op_count++] = op;
    return (struct model_operand){op.out, op.size, false};
}

const struct tensor *mr_onnx_tensor_of(struct compiler *c, struct model_operand values,
                                       struct shape shape, uint32_t type)
{
    struct tensor *tensor = mr_onnx_make(c, shape, type, true);
    for (uint32_t i = 0; i < tensor->count; i++)
        ((uint32_t *)tensor->data)[i] = values.at + i;
    return tensor;
}

/* ---- Operands ---- */

static struct model_operand first_constants(struct compiler *c, const struct tensor *tensor,
                                            uint32_t count)
{
    uint32_t at = mr_onnx_add_constants(c, count, 1);
    for (uint32_t i = 0; i < count; i++)
        c->constants[at + i] = mr_onnx_float_of(
            c, (struct element){.number = mr_onnx_number_at(c, tensor, i)}, tensor->type);
    return (struct model_operand){at, count, true};
}

struct model_operand mr_onnx_constants(struct compiler *c, const struct tensor *tensor)
{
    return first_constants(c, tensor, tensor->count);
}

/* If its places are consecutive values, each as many times over as the first: that count. Or 0. */
static uint32_t repetitions(struct compiler *c, const struct tensor *tensor)
{
    const uint32_t *places = tensor->data;
    uint32_t times = 1;
    if (!tensor->count || places[0] & MODEL_CONSTANT)
        return 0;
    mr_onnx_spend(c, tensor->count * sizeof(float));
    while (times < tensor->count && places[times] == places[0])
        times++;
    for (uint32_t i = 0; i < tensor->count; i++)
        if (places[i] != places[0] + i / times)
            return 0;
    return tensor->count % times ? 0 : times;
}

struct model_operand mr_onnx_values(struct compiler *c, const struct tensor *tensor)
{
    const uint32_t *places = tensor->data;
    if (is_known(tensor)) {
        const struct model_op copy = {MODEL_ARITHMETIC, MODEL_COPY,
                                      .a = mr_onnx_constants(c, tensor)};
        return mr_onnx_emit(c, copy, tensor->count);
    }
    if (repetitions(c, tensor) == 1)
        return (struct model_operand){places[0], tensor->count, false};
    uint32_t table = mr_onnx_add_constants(c, tensor->count, 1);
    memcpy(c->constants + table, places, tensor->count * sizeof *places);
    return mr_onnx_emit(c, (struct model_op){MODEL_PICK, .table = table}, tensor->count);
}

bool mr_onnx_is_all(struct compiler *c, const struct tensor *tensor, double number)
{
    if (!is_known(tensor))
        return false;
    mr_onnx_spend(c, tensor->count * sizeof(float));
    for (uint32_t i = 0; i < tensor->count; i++) {
        const struct element element = mr_onnx_get(c, tensor, i);
        if (element.number != number || element.open)
            return false;
    }
    return true;
}

struct model_operand mr_onnx_operand(struct compiler *c, const struct tensor *tensor)
{
    if (is_known(tensor) && tensor->count &&
        mr_onnx_is_all(c, tensor, mr_onnx_number_at(c, tensor, 0)))
        return first_constants(c, tensor, 1);
    if (is_known(tensor))
        return mr_onnx_constants(c, tensor);
    uint32_t times = repetitions(c, tensor);
    if (times)
        return (struct model_operand){*(const uint32_t *)tensor->data, tensor->count / times,
                                      false};
    return mr_onnx_values(c, tensor);
}
