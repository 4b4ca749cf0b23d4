/* Takes a graph from its inputs to the chosen output, and hands the program to the set-up. */
#include "compiler.h"

#include <stdio.h>
#include <stdlib.h>

#define LEAST_BUDGET_BYTES (256U << 20)
#define LEAST_OPSET 7
#define MAX_ATTRIBUTES 32

/* ---- Operators ---- */

static const struct onnx_operator *find_operator(struct compiler *c)
{
    static const struct onnx_operator *const tables[] = {
        mr_onnx_shape_operators,     mr_onnx_selection_operators, mr_onnx_arithmetic_operators,
        mr_onnx_reduction_operators, mr_onnx_linear_operators,    mr_onnx_recurrent_operators,
        mr_onnx_tree_operators};
    const char *domain = c->node->domain;
    bool is_ml = is_same(domain, "ai.onnx.ml");
    if (!is_ml && *domain && !is_same(domain, "ai.onnx"))
        mr_onnx_refuse(c, "no operator of the domain '%s' is supported", domain);
    if (!is_ml && c->opset < LEAST_OPSET)
        mr_onnx_refuse(c, "it is of opset %lld, and the oldest that is supported is %d",
                       (long long)c->opset, LEAST_OPSET);
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        for (const struct onnx_operator *rule = tables[i]; rule->name; rule++)
            if ((strncmp(rule->name, "ml.", 3) == 0) == is_ml &&
                is_same(rule->name + (is_ml ? 3 : 0), c->node->op_type))
                return rule;
    mr_onnx_refuse(c, "this operator is not supported");
}

static bool is_listed(const char *list, const char *word)
{
    size_t length = strlen(word);
    for (; list && *list; list = strchr(list, ' ') + 1)
        if (strncmp(list, word, length) == 0 && list[length] == ' ')
            return true;
    return false;
}

/* What a later opset adds to an operator must not be ignored. */
static void check_node(struct compiler *c)
{
    const MrOnnx__Node *node = c->node;
    const struct onnx_operator *rule = find_operator(c);
    if (node->n_inputs > rule->most_inputs)
        mr_onnx_refuse(c, "it has %zu inputs, and %u are supported", node->n_inputs,
                       rule->most_inputs);
    if (node->n_attributes > MAX_ATTRIBUTES)
        mr_onnx_fail(c, "it has more attributes than any operator");
    for (size_t i = 0; i < node->n_attributes; i++)
        if (!is_listed(rule->attributes, node->attributes[i]->name))
            mr_onnx_refuse(c, "its attribute %s is not supported", node->attributes[i]->name);
}

static bool is_needed(struct compiler *c)
{
    for (size_t i = 0; i < c->node->n_outputs; i++)
        if (mr_onnx_is_wanted(c, i))
            return true;
    return false;
}

/* Only what leads to the output has to be supported. */
static void find_needed(struct compiler *c, const char *output)
{
    mr_onnx_symbol(c, output)->is_needed = true;
    for (size_t i = c->graph->n_nodes; i--;) {
        c->node = c->graph->nodes[i];
        if (!is_needed(c))
            continue;
        for (size_t k = 0; k < c->node->n_inputs; k++)
            if (*c->node->inputs[k])
                mr_onnx_symbol(c, c->node->inputs[k])->is_needed = true;
    }
    for (size_t i = 0; i < c->graph->n_nodes; i++) {
        c->node = c->graph->nodes[i];
        if (is_needed(c))
            check_node(c);
    }
    c->node = NULL;
}

static void compile_nodes(struct compiler *c)
{
    for (size_t i = 0; i < c->graph->n_nodes; i++) {
        c->node = c->graph->nodes[i];
        if (!is_needed(c))
            continue;
        c->rule = find_operator(c);
        if (!mr_onnx_compile_cell(c))
            c->rule->compile(c);
        for (size_t k = 0; k < c->node->n_outputs; k++)
            if (mr_onnx_is_wanted(c, k) && !mr_onnx_symbol(c, c->node->outputs[k])->tensor)
                mr_onnx_refuse(c, "its output %zu is not supported", k);
    }
    c->node = NULL;
}

/* ---- Inputs ---- */

static const MrOnnx__TensorType *declared_type(struct compiler *c, const MrOnnx__Port *input)
{
    const MrOnnx__TensorType *type = input->type ? input->type->tensor : NULL;
    if (!type || !type->shape)
        mr_onnx_refuse(c, "its input '%s' is no tensor of a stated shape", input->name);
    if (type->element != ONNX_FLOAT && type->element != ONNX_DOUBLE &&
        type->element != ONNX_INT32 && type->element != ONNX_INT64)
        mr_onnx_refuse(c,
                       "its input '%s' is of ONNX's type %d, and not float, double, int32 or int64",
                       input->name, type->element);
    return type;
}

static uint32_t element_of(int32_t type)
{
    switch (type) {
    case ONNX_DOUBLE: return MR_F64;
    case ONNX_INT32: return MR_I32;
    case ONNX_INT64: return MR_I64;
    default: return MR_F32;
    }
}

static bool is_given(struct compiler *c, const MrOnnx__Port *input)
{
    return !mr_onnx_symbol(c, input->name)->initializer;
}

/* The one that takes the rows. */
static const MrOnnx__Port *first_input(struct compiler *c)
{
    for (size_t i = 0; i < c->graph->n_inputs; i++)
        if (is_given(c, c->graph->inputs[i]))
            return c->graph->inputs[i];
    mr_onnx_fail(c, "the model has no input");
}

/* In a shape that is all fixed, the batch may be the first axis that is longer than 1, unless that
 * is the last axis. Returns its length, or 0. */
static uint32_t fixed_batch_of(const MrOnnx__Shape *declared)
{
    int64_t rows = 0;
    for (size_t axis = 0; axis < declared->n_dims; axis++) {
        if (declared->dims[axis]->size <= 0)
            return 0;
        if (!rows && declared->dims[axis]->size > 1 && axis + 1 < declared->n_dims)
            rows = declared->dims[axis]->size;
    }
    return rows <= MODEL_MAX_CONSTANTS ? (uint32_t)rows : 0;
}

static struct shape row_shape(struct compiler *c, const MrOnnx__Shape *declared)
{
    struct shape shape = {0};
    uint8_t next = 1;
    for (size_t axis = 0; axis < declared->n_dims; axis++) {
        int64_t size = declared->dims[axis]->size;
        if (size > 0 && (size != c->draft.fixed_rows || next > 1)) {
            mr_onnx_add_axis(c, &shape, size, 0);
            continue;
        }
        if (next > 2)
            mr_onnx_refuse(c, "its input has more than two axes whose size is not fixed");
        mr_onnx_add_axis(c, &shape, 1, next);
        next *= 2;
    }
    return shape;
}

/* A state's batch is its last axis but one. */
static struct shape state_shape(struct compiler *c, const MrOnnx__Shape *declared,
                                const struct shape *row)
{
    struct shape shape = {0};
    for (size_t axis = 0; axis < declared->n_dims; axis++) {
        int64_t size = declared->dims[axis]->size;
        if (size <= 0 || (size == c->draft.fixed_rows && axis + 2 == declared->n_dims))
            mr_onnx_add_axis(c, &shape, 1, open_axes(row) & 1);
        else
            mr_onnx_add_axis(c, &shape, size, 0);
    }
    return shape;
}

static const struct tensor *new_values(struct compiler *c, struct shape shape, uint32_t type)
{
    uint32_t count = mr_onnx_wrap(c, shape, type, STORED_PLACES, NULL)->count;
    const struct model_operand values = {mr_onnx_add_values(c, count), count, false};
    return mr_onnx_tensor_of(c, values, shape, type);
}

static void define_inputs(struct compiler *c)
{
    struct draft *draft = &c->draft;
    const MrOnnx__Port *first = first_input(c);
    const MrOnnx__TensorType *type = declared_type(c, first);
    const struct tensor *row = new_values(c, row_shape(c, type->shape), (uint32_t)type->element);
    const struct shape *shape = &row->shape;
    mr_onnx_symbol(c, first->name)->tensor = row;
    draft->program.input_size = row->count;
    draft->row_shape = *shape;
    if (shape->rank > 2 || (shape->rank && !open_axes(shape)))
        draft->step_size = shape->dims[shape->rank - 1];

    for (size_t i = 0; i < c->graph->n_inputs; i++) {
        const MrOnnx__Port *input = c->graph->inputs[i];
        struct symbol *symbol = mr_onnx_symbol(c, input->name);
        if (input == first || !is_given(c, input) || !symbol->is_needed)
            continue;
        type = declared_type(c, input);
        symbol->tensor = new_values(c, state_shape(c, type->shape, shape), (uint32_t)type->element);
        draft->state_input_count += symbol->tensor->count;
    }
}

/* Each further input must be the state of recurrent layers, all of it and once. */
static void check_further_inputs(struct compiler *c)
{
    const struct draft *draft = &c->draft;
    uint32_t first = draft->program.input_size, count = draft->state_input_count;
    uint16_t *uses = mr_onnx_allocate(c, count, sizeof *uses);
    for (const struct model_state *state = draft->states;
         state < draft->states + draft->program.state_count; state++)
        for (uint32_t i = state->in - first; i < count && i < state->in - first + state->size; i++)
            uses[i]++;
    for (size_t i = 0; i < c->graph->n_inputs; i++) {
        const struct symbol *symbol = mr_onnx_symbol(c, c->graph->inputs[i]->name);
        const struct tensor *input = symbol->initializer ? NULL : symbol->tensor;
        for (uint32_t k = 0; input && k < input->count; k++) {
            uint32_t place = mr_onnx_get(c, input, k).place;
            if (place >= first && uses[place - first] != 1)
                mr_onnx_refuse(c,
                               "rows go to its input '%s', and its input '%s' is not the state of "
                               "an LSTM or GRU",
                               first_input(c)->name, symbol->name);
        }
    }
}

/* With nothing to carry, each state is copied from its first value before the program runs. */
static void forget_states(struct compiler *c)
{
    struct draft *draft = &c->draft;
    uint32_t count = draft->program.state_count;
    if (draft->program.op_count + count > MAX_OPS)
        mr_onnx_fail(c, "the model is over the limit of %u operations", MAX_OPS);
    memmove(draft->ops + count, draft->ops, draft->program.op_count * sizeof *draft->ops);
    for (uint32_t i = 0; i < count; i++) {
        const struct model_state *state = &draft->states[i];
        draft->ops[i] = (struct model_op){MODEL_ARITHMETIC, MODEL_COPY, state->in, state->size,
                                          .a = state->first};
    }
    draft->program.op_count += count;
    draft->program.state_count = 0;
}

/* ---- The output ---- */

/* One that is no tensor comes from a ZipMap, and holds probabilities. */
static bool holds_reals(const MrOnnx__Port *output)
{
    return output->type &&
           (!output->type->tensor || is_real((uint32_t)output->type->tensor->element));
}

static const char *choose_output(struct compiler *c)
{
    const MrOnnx__Graph *graph = c->graph;
    const char *wanted = c->request->output;
    char names[200] = "";
    if (!graph->n_outputs)
        mr_onnx_fail(c, "the model has no output");
    for (size_t i = 0; i < graph->n_outputs; i++) {
        const char *name = graph->outputs[i]->name;
        if (*wanted ? is_same(name, wanted) : holds_reals(graph->outputs[i]))
            return name;
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", name);
    }
    if (*wanted)
        mr_onnx_fail(c, "output: the model has no '%s'; its outputs are %s", wanted, names);
    return graph->outputs[0]->name;
}

static bool goes_row_by_row(const struct shape *shape)
{
    uint32_t axis = 0;
    while (axis < shape->rank && !shape->open[axis] && shape->dims[axis] == 1)
        axis++;
    return axis < shape->rank && shape->open[axis];
}

static void define_output(struct compiler *c, const struct tensor *output)
{
    struct draft *draft = &c->draft;
    if (draft->last_taken & ~draft->time_axes ||
        (draft->repeated_along | draft->batch_axes) & draft->time_axes)
        mr_onnx_refuse_mixing(c);
    /* A fixed batch of sequences stays together, since a source has one state. */
    if (draft->fixed_rows && (draft->program.state_count || !goes_row_by_row(&output->shape)))
        mr_onnx_refuse_mixing(c);
    const struct model_operand values = mr_onnx_values(c, output);
    draft->program.output = values.at;
    draft->program.output_size = values.size;
    draft->program.output_element = is_real(output->type) ? MR_F32 : MR_I64;
}

/* ---- The whole ---- */

static void make_draft(struct compiler *c, const char *output, uint32_t fixed_rows)
{
    c->node = NULL;
    c->draft = (struct draft){.fixed_rows = fixed_rows};
    c->draft.ops = mr_onnx_allocate(c, MAX_OPS, sizeof *c->draft.ops);
    c->draft.states = mr_onnx_allocate(c, 2 * MAX_OPS, sizeof *c->draft.states);
    for (size_t i = 0; i < c->symbol_count; i++)
        c->symbols[i].tensor = NULL;
    define_inputs(c);
    compile_nodes(c);
    define_output(c, mr_onnx_tensor(c, output));
    check_further_inputs(c);
}

/* Whether the graph treats the rows of its fixed batch alike, and each by itself. */
static bool tries_fixed_batch(struct compiler *c, const char *output, uint32_t rows)
{
    jmp_buf escape, *outer = c->escape;
    c->escape = &escape;
    if (setjmp(escape)) {
        c->escape = outer;
        return false;
    }
    make_draft(c, output, rows);
    c->escape = outer;
    return true;
}

static struct mr_bytes table_of(struct compiler *c, const void *data, size_t size)
{
    uint8_t *table = c->setup->allocate(c->setup, size);
    if (!table)
        mr_onnx_fail(c, "no memory for the model");
    return (struct mr_bytes){memcpy(table, data, size), size};
}

static void hand_over(struct compiler *c, struct model *model)
{
    const struct draft *draft = &c->draft;
    model->program = draft->program;
    model->work = draft->work;
    model->ops = table_of(c, draft->ops, draft->program.op_count * sizeof *draft->ops);
    model->states = table_of(c, draft->states, draft->program.state_count * sizeof *draft->states);
    mr_onnx_add_constants(c, 0, 1); /* so that there is a table */
    model->constants.size = draft->constant_count * sizeof(float);
    model->constants.data = c->setup->adopt(c->setup, c->constants);
    c->constants = NULL;
    if (!model->constants.data)
        mr_onnx_fail(c, "no memory for the model");
}

static void compile(struct compiler *c, struct model *model)
{
    mr_onnx_parse(c);
    mr_onnx_list_symbols(c);
    const char *output = choose_output(c);
    find_needed(c, output);
    const MrOnnx__TensorType *input = declared_type(c, first_input(c));
    model->input_element = element_of(input->element);
    uint32_t rows = fixed_batch_of(input->shape);
    if (!rows || !tries_fixed_batch(c, output, rows))
        make_draft(c, output, 0);
    model->last_axis = c->draft.step_size < c->draft.program.input_size ? c->draft.step_size : 0;
    const struct shape *row = &c->draft.row_shape;
    _Static_assert(MAX_RANK <= MR_MAX_ROW_AXES, "any row has a shape");
    for (uint32_t axis = 0, count = 0; axis < row->rank; axis++)
        if (!row->open[axis])
            model->row_shape[count++] = row->dims[axis];
    model->takes_steps = c->draft.program.state_count > 0;
    if (c->request->is_stateless)
        forget_states(c);
    mr_onnx_fuse(c);
    mr_onnx_place(c);
    if (c->request->is_bf16)
        mr_onnx_round_to_bf16(c);
    hand_over(c, model);
}

static int try_to_compile(struct compiler *c, struct model *model)
{
    if (setjmp(*c->escape))
        return *c->failure ? c->setup->fail(c->setup, "%s", c->failure) : -1;
    compile(c, model);
    return 0;
}

int mr_model_compile(struct mr_setup *setup, const struct model_request *request,
                     struct model *model)
{
    jmp_buf escape;
    struct compiler c = {
        .setup = setup, .request = request, .escape = &escape, .budget_bytes = LEAST_BUDGET_BYTES};
    *model = (struct model){0};
    int rc = try_to_compile(&c, model);
    mr_onnx_release_all(&c);
    free(c.constants);
    return rc;
}
