/* The graph's names, and the inputs, outputs and attributes of the node that is being compiled. */
#include "compiler.h"

#include <stdlib.h>

#define MAX_NAME_BYTES 4096

/* ---- Names ---- */

static int compare_symbols(const void *a, const void *b)
{
    return strcmp(((const struct symbol *)a)->name, ((const struct symbol *)b)->name);
}

static struct symbol *find(const struct compiler *c, const char *name, size_t among)
{
    const struct symbol key = {.name = name};
    return bsearch(&key, c->symbols, among, sizeof key, compare_symbols);
}

static void add_symbol(struct compiler *c, struct symbol symbol)
{
    if (strlen(symbol.name) > MAX_NAME_BYTES)
        mr_onnx_fail(c, "a name is over the limit of %d bytes", MAX_NAME_BYTES);
    if (*symbol.name)
        c->symbols[c->symbol_count++] = symbol;
}

/* An input that has an initializer is a constant. */
void mr_onnx_list_symbols(struct compiler *c)
{
    const MrOnnx__Graph *graph = c->graph;
    size_t most = graph->n_initializers + graph->n_inputs;
    for (size_t i = 0; i < graph->n_nodes; i++)
        most += graph->nodes[i]->n_outputs;
    c->symbols = mr_onnx_allocate(c, most, sizeof *c->symbols);

    for (size_t i = 0; i < graph->n_initializers; i++)
        add_symbol(c, (struct symbol){graph->initializers[i]->name,
                                      .initializer = graph->initializers[i]});
    size_t initializers = c->symbol_count;
    qsort(c->symbols, initializers, sizeof *c->symbols, compare_symbols);
    for (size_t i = 0; i < graph->n_inputs; i++)
        if (!find(c, graph->inputs[i]->name, initializers))
            add_symbol(c, (struct symbol){.name = graph->inputs[i]->name});
    for (size_t i = 0; i < graph->n_nodes; i++)
        for (size_t k = 0; k < graph->nodes[i]->n_outputs; k++)
            add_symbol(c,
                       (struct symbol){graph->nodes[i]->outputs[k], .producer = graph->nodes[i]});

    qsort(c->symbols, c->symbol_count, sizeof *c->symbols, compare_symbols);
    for (size_t i = 1; i < c->symbol_count; i++)
        if (is_same(c->symbols[i - 1].name, c->symbols[i].name))
            mr_onnx_fail(c, "the graph defines '%s' twice", c->symbols[i].name);
}

struct symbol *mr_onnx_symbol(struct compiler *c, const char *name)
{
    struct symbol *symbol = find(c, name, c->symbol_count);
    if (!symbol)
        mr_onnx_fail(c, "the graph uses '%s', and does not define it", name);
    return symbol;
}

const struct tensor *mr_onnx_tensor(struct compiler *c, const char *name)
{
    struct symbol *symbol = mr_onnx_symbol(c, name);
    if (!symbol->tensor && symbol->initializer)
        symbol->tensor = mr_onnx_load(c, symbol->initializer);
    if (!symbol->tensor)
        mr_onnx_fail(c, "the graph uses '%s' before it makes it", name);
    if (symbol->tensor->storage == STORED_TRANSPOSED)
        symbol->tensor = mr_onnx_swap(c, symbol->tensor->data, 0, 1);
    return symbol->tensor;
}

const MrOnnx__Node *mr_onnx_made_by(struct compiler *c, const char *name, const char *type,
                                    size_t inputs)
{
    const struct symbol *symbol = mr_onnx_symbol(c, name);
    const MrOnnx__Node *node = symbol->tensor ? symbol->producer : NULL;
    return node && is_same(node->op_type, type) && node->n_inputs == inputs ? node : NULL;
}

/* ---- Inputs and outputs ---- */

const struct tensor *mr_onnx_optional_input(struct compiler *c, size_t index)
{
    if (index >= c->node->n_inputs || !*c->node->inputs[index])
        return NULL;
    return mr_onnx_tensor(c, c->node->inputs[index]);
}

const struct tensor *mr_onnx_input(struct compiler *c, size_t index)
{
    const struct tensor *tensor = mr_onnx_optional_input(c, index);
    if (!tensor)
        mr_onnx_fail(c, "it lacks its input %zu", index);
    return tensor;
}

const struct tensor *mr_onnx_real_input(struct compiler *c, size_t index)
{
    const struct tensor *tensor = mr_onnx_input(c, index);
    if (!is_real(tensor->type))
        mr_onnx_refuse(c, "it is not supported on integers");
    return tensor;
}

bool mr_onnx_is_wanted(struct compiler *c, size_t output)
{
    return output < c->node->n_outputs && *c->node->outputs[output] &&
           mr_onnx_symbol(c, c->node->outputs[output])->is_needed;
}

void mr_onnx_give(struct compiler *c, size_t output, const struct tensor *tensor)
{
    if (mr_onnx_is_wanted(c, output))
        mr_onnx_symbol(c, c->node->outputs[output])->tensor = tensor;
}

/* ---- Attributes ---- */

static const MrOnnx__Attribute *named(const struct compiler *c, const char *name)
{
    for (size_t i = 0; i < c->node->n_attributes; i++)
        if (is_same(c->node->attributes[i]->name, name))
            return c->node->attributes[i];
    return NULL;
}

const MrOnnx__Attribute *mr_onnx_attribute(struct compiler *c, const char *name, int type)
{
    const MrOnnx__Attribute *attribute = named(c, name);
    if (attribute && (attribute->type != type || (type == ATTRIBUTE_TENSOR && !attribute->tensor)))
        mr_onnx_fail(c, "its attribute %s is of the wrong type", name);
    return attribute;
}

int64_t mr_onnx_integer(struct compiler *c, const char *name, int64_t fallback)
{
    const MrOnnx__Attribute *attribute = mr_onnx_attribute(c, name, ATTRIBUTE_INTEGER);
    return attribute ? attribute->integer : fallback;
}

float mr_onnx_real(struct compiler *c, const char *name, float fallback)
{
    const MrOnnx__Attribute *attribute = mr_onnx_attribute(c, name, ATTRIBUTE_REAL);
    return attribute ? attribute->real : fallback;
}

const char *mr_onnx_text(struct compiler *c, const char *name, const char *fallback)
{
    const MrOnnx__Attribute *attribute = mr_onnx_attribute(c, name, ATTRIBUTE_TEXT);
    return attribute ? attribute->text : fallback;
}

static const struct tensor *vector_of(struct compiler *c, uint32_t type, const void *data,
                                      size_t count)
{
    struct shape shape = {0};
    mr_onnx_add_axis(c, &shape, (int64_t)count, 0);
    return mr_onnx_wrap(c, shape, type, type, data);
}

const struct tensor *mr_onnx_list(struct compiler *c, const char *name)
{
    const MrOnnx__Attribute *list = named(c, name);
    if (!list)
        return NULL;
    if (list->type == ATTRIBUTE_REALS)
        return vector_of(c, ONNX_FLOAT, list->reals, list->n_reals);
    if (list->type == ATTRIBUTE_INTEGERS)
        return vector_of(c, ONNX_INT64, list->integers, list->n_integers);
    const struct tensor *tensor =
        mr_onnx_load(c, mr_onnx_attribute(c, name, ATTRIBUTE_TENSOR)->tensor);
    return vector_of(c, tensor->type, tensor->data, tensor->count);
}

const struct tensor *mr_onnx_list_or_input(struct compiler *c, const char *name, size_t index)
{
    const struct tensor *list = mr_onnx_list(c, name);
    return list ? list : mr_onnx_optional_input(c, index);
}

uint32_t mr_onnx_axis(struct compiler *c, int64_t axis, uint32_t rank)
{
    if (axis < -(int64_t)rank || axis >= rank)
        mr_onnx_fail(c, "it names axis %lld of a tensor that has %u", (long long)axis, rank);
    return (uint32_t)(axis < 0 ? axis + rank : axis);
}

uint32_t mr_onnx_axes(struct compiler *c, const struct tensor *list, uint32_t rank)
{
    uint32_t axes = 0;
    for (uint32_t i = 0; i < list->count; i++) {
        uint32_t axis = mr_onnx_axis(c, mr_onnx_integer_at(c, list, i), rank);
        if (axes >> axis & 1)
            mr_onnx_fail(c, "it names axis %u twice", axis);
        axes |= 1U << axis;
    }
    return axes;
}
