/* LSTM and GRU, and the state that they carry from row to row.
 *
 * A layer carries its state if a further input of the graph gives it. It also does if that state
 * starts as a constant and a row is one step. Otherwise a row is a whole sequence, whose steps are
 * unrolled. */
#include "compiler.h"

/* Where a state is read, and whether the next row gets what this one leaves. */
struct start {
    struct model_operand values, first;
    bool is_carried;
};

/* ---- State ---- */

static bool is_state_input(const struct compiler *c, uint32_t place)
{
    return place - c->draft.program.input_size < c->draft.state_input_count;
}

static bool comes_from_input(const struct compiler *c, const struct tensor *state)
{
    return !is_known(state) && state->count && is_state_input(c, *(const uint32_t *)state->data);
}

static struct start start_from(struct compiler *c, const struct tensor *initial, bool carries)
{
    const struct draft *draft = &c->draft;
    if (is_known(initial) && carries) {
        const struct model_operand values = {mr_onnx_add_values(c, initial->count), initial->count,
                                             false};
        return (struct start){values, mr_onnx_operand(c, initial), true};
    }
    const struct model_operand values = mr_onnx_values(c, initial);
    for (uint32_t i = 0; i < draft->program.state_count; i++)
        if (values.at - draft->states[i].out < draft->states[i].size)
            mr_onnx_refuse(c, "it starts from the state that another layer carries");
    bool is_given = is_state_input(c, values.at) && is_state_input(c, values.at + values.size - 1);
    return (struct start){.values = values, .is_carried = is_given};
}

static void end_with(struct compiler *c, struct start start, struct model_operand last)
{
    if (start.is_carried)
        c->draft.states[c->draft.program.state_count++] =
            (struct model_state){start.values.at, last.at, last.size, start.first};
}

static struct model_operand part_of(struct model_operand whole, uint32_t part, uint32_t size)
{
    return (struct model_operand){whole.at + part * size, size, whole.is_constant};
}

/* ---- Weights ---- */

enum { INPUT_X, INPUT_W, INPUT_R, INPUT_B, INPUT_LENGTHS, INPUT_H, INPUT_C, INPUT_PEEPHOLES };

/* What a dense operation takes, of the input and the hidden state. */
enum { FROM_INPUT = 1, FROM_HIDDEN = 2, FROM_BOTH = 3 };

struct layer {
    bool is_lstm, is_batch_first;
    uint32_t features, units, gates;
    const struct tensor *x; /* time, batch, features */
    const struct tensor *w, *r, *bias;
    struct model_op dense[2];
};

/* `order` lists `count` of ONNX's gates, as the operation is to give them. */
static struct model_op pack_gates(struct compiler *c, const struct layer *layer, uint32_t from,
                                  const uint32_t *order, uint32_t count)
{
    uint32_t units = layer->units, features = from & FROM_INPUT ? layer->features : 0;
    uint32_t hidden = from & FROM_HIDDEN ? units : 0;
    uint32_t padded = model_padded(features);
    const struct panels panels = mr_onnx_add_panels(c, padded + hidden, count * units);
    uint32_t bias = mr_onnx_add_constants(c, panels.columns, 1);
    for (uint32_t gate = 0; gate < count; gate++) {
        uint32_t first = order[gate] * units, column = gate * units;
        mr_onnx_pack(
            c, panels,
            (struct weights){layer->w, first * features, 1, features, 0, features, column, units});
        mr_onnx_pack(
            c, panels,
            (struct weights){layer->r, first * hidden, 1, hidden, padded, hidden, column, units});
        for (uint32_t i = 0; layer->bias && i < units; i++) {
            float *sum = &c->constants[bias + column + i];
            if (features)
                *sum += (float)mr_onnx_number_at(c, layer->bias, first + i);
            if (hidden)
                *sum += (float)mr_onnx_number_at(c, layer->bias, layer->gates * units + first + i);
        }
    }
    return (struct model_op){MODEL_DENSE, .size = panels.columns, .c = {bias, panels.columns, true},
                             .table = panels.table, .group = 1};
}

static bool resets_first(struct compiler *c)
{
    return !mr_onnx_integer(c, "linear_before_reset", 0);
}

static void pack_layer(struct compiler *c, struct layer *layer)
{
    static const uint32_t lstm[] = {0, 2, 3, 1}, gru[] = {1, 0, 2};
    if (layer->is_lstm) {
        layer->dense[0] = pack_gates(c, layer, FROM_BOTH, lstm, 4);
    } else if (resets_first(c)) {
        layer->dense[0] = pack_gates(c, layer, FROM_BOTH, gru, 2);
        layer->dense[1] = pack_gates(c, layer, FROM_BOTH, gru + 2, 1);
        layer->dense[0].function.kind = MODEL_SIGMOID;
        layer->dense[1].function.kind = MODEL_TANH;
    } else {
        layer->dense[0] = pack_gates(c, layer, FROM_INPUT, gru, 3);
        layer->dense[1] = pack_gates(c, layer, FROM_HIDDEN, gru, 3);
    }
}

/* ---- Steps ---- */

static struct model_operand dense(struct compiler *c, struct model_op op, struct model_operand a,
                                  struct model_operand b)
{
    op.a = a;
    op.b = b;
    return mr_onnx_emit(c, op, op.size);
}

static struct model_operand arithmetic(struct compiler *c, uint32_t how, struct model_operand a,
                                       struct model_operand b)
{
    return mr_onnx_emit(c, (struct model_op){MODEL_ARITHMETIC, how, .a = a, .b = b}, a.size);
}

/* Each returns the next hidden state, which for an LSTM is followed by its cell. */
static struct model_operand lstm_step(struct compiler *c, struct model_operand gates,
                                      struct model_operand cell)
{
    return mr_onnx_emit(c, (struct model_op){MODEL_LSTM, .a = gates, .b = cell},
                        2 * (uint64_t)cell.size);
}

static struct model_operand gru_step(struct compiler *c, struct model_operand of_input,
                                     struct model_operand of_hidden, struct model_operand hidden)
{
    return mr_onnx_emit(c, (struct model_op){MODEL_GRU, .a = of_input, .b = of_hidden, .c = hidden},
                        hidden.size);
}

static struct model_operand step(struct compiler *c, const struct layer *layer,
                                 struct model_operand x, const struct model_operand *state)
{
    const struct model_operand none = {0}, hidden = state[0];
    if (layer->is_lstm)
        return lstm_step(c, dense(c, layer->dense[0], x, hidden), state[1]);
    if (!resets_first(c)) {
        const struct model_operand of_input = dense(c, layer->dense[0], x, none);
        return gru_step(c, of_input, dense(c, layer->dense[1], hidden, none), hidden);
    }
    const struct model_operand gates = dense(c, layer->dense[0], x, hidden);
    const struct model_operand reset =
        arithmetic(c, MODEL_MULTIPLY, part_of(gates, 0, layer->units), hidden);
    const struct model_operand next = dense(c, layer->dense[1], x, reset);
    const struct model_operand gap = arithmetic(c, MODEL_SUBTRACT, hidden, next);
    return arithmetic(c, MODEL_ADD,
                      arithmetic(c, MODEL_MULTIPLY, gap, part_of(gates, 1, layer->units)), next);
}

/* ---- Layers ---- */

static void check_options(struct compiler *c, const struct layer *layer)
{
    const char *direction = mr_onnx_text(c, "direction", "forward");
    if (!is_same(direction, "forward"))
        mr_onnx_refuse(c, "it is %s, and only the forward direction is supported", direction);
    const MrOnnx__Attribute *functions = mr_onnx_attribute(c, "activations", ATTRIBUTE_TEXTS);
    for (size_t i = 0; functions && i < functions->n_texts; i++)
        if (!is_same(functions->texts[i], i ? "Tanh" : "Sigmoid"))
            mr_onnx_refuse(c, "only the usual activations are supported");
    const struct tensor *peepholes = mr_onnx_optional_input(c, INPUT_PEEPHOLES);
    if ((peepholes && !mr_onnx_is_all(c, peepholes, 0)) || mr_onnx_integer(c, "input_forget", 0))
        mr_onnx_refuse(c, "peepholes and input_forget are not supported");
    const struct tensor *lengths = mr_onnx_optional_input(c, INPUT_LENGTHS);
    if (lengths &&
        (layer->x->shape.open[0] || !mr_onnx_is_all(c, lengths, layer->x->shape.dims[0])))
        mr_onnx_refuse(c, "sequence_lens is not supported");
}

static void check_weights(struct compiler *c, const struct tensor *weights, uint64_t rows,
                          uint32_t columns)
{
    const struct shape *shape = &weights->shape;
    if (shape->rank != 3 || shape->dims[0] != 1 || shape->dims[1] != rows ||
        shape->dims[2] != columns || !weights->count)
        mr_onnx_fail(c, "its weights do not suit its input and its hidden_size");
}

static struct layer read_layer(struct compiler *c)
{
    struct layer layer = {.is_lstm = c->rule->how == MODEL_LSTM,
                          .is_batch_first = mr_onnx_integer(c, "layout", 0)};
    layer.gates = layer.is_lstm ? 4 : 3;
    layer.x = mr_onnx_real_input(c, INPUT_X);
    layer.w = mr_onnx_real_input(c, INPUT_W);
    layer.r = mr_onnx_real_input(c, INPUT_R);
    layer.bias = mr_onnx_optional_input(c, INPUT_B);
    if (layer.x->shape.rank != 3 || layer.r->shape.rank != 3 || !layer.x->count)
        mr_onnx_fail(c, "its input is empty, or it or the weights lack three axes");
    if (layer.is_batch_first)
        layer.x = mr_onnx_swap(c, layer.x, 0, 1);
    check_options(c, &layer);
    mr_onnx_require_closed(c, layer.x, 2);
    layer.features = layer.x->shape.dims[2];
    layer.units = layer.r->shape.dims[2];
    check_weights(c, layer.w, (uint64_t)layer.gates * layer.units, layer.features);
    check_weights(c, layer.r, (uint64_t)layer.gates * layer.units, layer.units);
    pack_layer(c, &layer);
    return layer;
}

/* Whether a state that starts as a constant is carried. */
static bool goes_on_from_row_to_row(struct compiler *c, const struct shape *x)
{
    struct draft *draft = &c->draft;
    uint8_t time = x->open[0];
    draft->batch_axes |= x->open[1];
    draft->time_axes |= time;
    if (time && (draft->fixed_rows || x->dims[0] != 1 || time & (time - 1)))
        mr_onnx_refuse_mixing(c);
    bool is_one_step =
        x->dims[0] == 1 && (uint64_t)x->dims[1] * draft->step_size == draft->program.input_size;
    return time || (is_one_step && !draft->time_axes && !draft->state_input_count);
}

static struct shape state_shape(const struct layer *layer)
{
    const struct shape *x = &layer->x->shape;
    return (struct shape){3, {1, x->dims[1], layer->units}, {0, x->open[1], 0}};
}

static const struct tensor *initial_state(struct compiler *c, const struct layer *layer,
                                          size_t input)
{
    const struct tensor *given = mr_onnx_optional_input(c, input);
    const struct shape shape = state_shape(layer);
    if (!given)
        return mr_onnx_broadcast(c, mr_onnx_scalar(c, 0), shape);
    if (given->shape.rank == 3 && layer->is_batch_first)
        given = mr_onnx_swap(c, given, 0, 1);
    given = mr_onnx_per_row(c, given, shape);
    if (given->shape.rank != 3 ||
        memcmp(given->shape.dims, shape.dims, 3 * sizeof *shape.dims) != 0)
        mr_onnx_fail(c, "its initial state does not suit its input and its hidden_size");
    if (layer->x->shape.open[0] && !is_known(given) && !comes_from_input(c, given))
        mr_onnx_refuse(c, "its initial state depends on the sequence");
    return given;
}

static void put_values(struct compiler *c, struct tensor *tensor, uint32_t vector,
                       struct model_operand values)
{
    for (uint32_t i = 0; i < values.size; i++)
        mr_onnx_put(c, tensor, vector * values.size + i,
                    (struct element){.place = values.at + i, .is_place = true});
}

/* Takes one member of the batch through all its steps. `outputs` are the operator's. */
static void unroll(struct compiler *c, const struct layer *layer, uint32_t member,
                   const struct tensor *const *initial, struct tensor *const *outputs)
{
    const struct shape *shape = &layer->x->shape;
    const struct tensor *sequence = mr_onnx_slice(c, layer->x, 1, member, 1, 1);
    bool carries = goes_on_from_row_to_row(c, shape);
    uint32_t states = layer->is_lstm ? 2 : 1;
    struct start starts[2] = {0};
    struct model_operand state[2] = {0};
    for (uint32_t k = 0; k < states; k++) {
        starts[k] = start_from(c, mr_onnx_slice(c, initial[k], 1, member, 1, 1), carries);
        state[k] = starts[k].values;
    }
    for (uint32_t time = 0; time < shape->dims[0]; time++) {
        const struct model_operand x = mr_onnx_values(c, mr_onnx_slice(c, sequence, 0, time, 1, 1));
        const struct model_operand next = step(c, layer, x, state);
        for (uint32_t k = 0; k < states; k++)
            state[k] = part_of(next, k, layer->units);
        put_values(c, outputs[0], time * shape->dims[1] + member, state[0]);
    }
    for (uint32_t k = 0; k < states; k++) {
        end_with(c, starts[k], state[k]);
        put_values(c, outputs[1 + k], member, state[k]);
    }
}

static void recurrent_layer(struct compiler *c)
{
    const struct layer layer = read_layer(c);
    const struct shape *x = &layer.x->shape;
    const struct shape steps = {
        4, {x->dims[0], 1, x->dims[1], layer.units}, {x->open[0], 0, x->open[1], 0}};
    const struct tensor *initial[] = {initial_state(c, &layer, INPUT_H),
                                      initial_state(c, &layer, INPUT_C)};
    struct tensor *outputs[3];
    for (uint32_t k = 0; k < 3; k++)
        outputs[k] = mr_onnx_make(c, k ? state_shape(&layer) : steps, layer.x->type, true);
    for (uint32_t member = 0; member < x->dims[1]; member++)
        unroll(c, &layer, member, initial, outputs);

    const uint32_t batch_first[MAX_RANK] = {2, 0, 1, 3};
    mr_onnx_give(c, 0,
                 layer.is_batch_first ? mr_onnx_transpose(c, outputs[0], batch_first) : outputs[0]);
    for (uint32_t k = 1; k < (layer.is_lstm ? 3 : 2); k++)
        mr_onnx_give(c, k, layer.is_batch_first ? mr_onnx_swap(c, outputs[k], 0, 1) : outputs[k]);
}

#define OF_A_LAYER "activations direction hidden_size layout "

const struct onnx_operator mr_onnx_recurrent_operators[] = {
    {"GRU", recurrent_layer, 6, OF_A_LAYER "linear_before_reset ", MODEL_GRU},
    {"LSTM", recurrent_layer, 8, OF_A_LAYER "input_forget ", MODEL_LSTM},
    {0},
};

/* ---- PyTorch's cells ----
 *
 * These are exported as plain arithmetic. That has been compiled by the time of a cell's last node,
 * and is dropped later, since nothing then reads it. */

/* The name of an input of the node that makes `name`, if that is of this type. Takes NULL. */
static const char *operand_of(struct compiler *c, const char *name, const char *type, size_t index)
{
    size_t inputs = is_same(type, "Sigmoid") || is_same(type, "Tanh") ? 1 : 2;
    const MrOnnx__Node *node = name ? mr_onnx_made_by(c, name, type, inputs) : NULL;
    return node ? node->inputs[index] : NULL;
}

/* What a linear layer was applied to, if `name` is its result. Takes NULL. */
static const char *before_linear(struct compiler *c, const char *name)
{
    for (size_t inputs = 2; name && inputs <= 3; inputs++) {
        const MrOnnx__Node *gemm = mr_onnx_made_by(c, name, "Gemm", inputs);
        if (gemm)
            return gemm->inputs[0];
    }
    return operand_of(c, name, "MatMul", 0);
}

static const char *before_split(struct compiler *c, const char *name)
{
    for (size_t inputs = 1; name && inputs <= 2; inputs++) {
        const MrOnnx__Node *split = mr_onnx_made_by(c, name, "Split", inputs);
        if (split)
            return split->inputs[0];
    }
    return NULL;
}

/* Whether each of the names was found, and all have the shape of the first. */
static bool are_alike(struct compiler *c, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!names[i])
            return false;
        const struct shape *first = &mr_onnx_tensor(c, names[0])->shape;
        const struct shape *shape = &mr_onnx_tensor(c, names[i])->shape;
        if (shape->rank != first->rank ||
            memcmp(shape->dims, first->dims, shape->rank * sizeof *shape->dims) != 0 ||
            memcmp(shape->open, first->open, shape->rank) != 0)
            return false;
    }
    return true;
}

static struct model_operand joined(struct compiler *c, const char *const *names, uint32_t count)
{
    uint32_t size = mr_onnx_tensor(c, names[0])->count;
    struct tensor *all = mr_onnx_make(c, (struct shape){2, {count, size}, {0}}, ONNX_FLOAT, true);
    for (uint32_t gate = 0; gate < count; gate++) {
        const struct tensor *tensor = mr_onnx_tensor(c, names[gate]);
        for (uint32_t i = 0; i < size; i++)
            mr_onnx_put(c, all, gate * size + i, mr_onnx_get(c, tensor, i));
    }
    return mr_onnx_values(c, all);
}

/* Of the two that the gates are made from, the one that is a further input; or NULL. */
static const struct tensor *given_hidden_state(struct compiler *c, const char *gate)
{
    for (size_t i = 0; i < 2; i++) {
        const char *name = before_linear(c, operand_of(c, before_split(c, gate), "Add", i));
        if (name && comes_from_input(c, mr_onnx_tensor(c, name)))
            return mr_onnx_tensor(c, name);
    }
    return NULL;
}

/* sigmoid(o) * tanh(sigmoid(f) * cell + sigmoid(i) * tanh(g)) */
static bool compile_lstm_cell(struct compiler *c)
{
    const char *sum = operand_of(c, c->node->inputs[1], "Tanh", 0);
    const char *kept = operand_of(c, sum, "Add", 0), *added = operand_of(c, sum, "Add", 1);
    const char *const names[] = {operand_of(c, operand_of(c, added, "Mul", 0), "Sigmoid", 0),
                                 operand_of(c, operand_of(c, kept, "Mul", 0), "Sigmoid", 0),
                                 operand_of(c, operand_of(c, added, "Mul", 1), "Tanh", 0),
                                 operand_of(c, c->node->inputs[0], "Sigmoid", 0),
                                 operand_of(c, kept, "Mul", 1)};
    if (!are_alike(c, names, 5))
        return false;
    const struct tensor *cell = mr_onnx_tensor(c, names[4]),
                        *hidden = given_hidden_state(c, names[0]);
    const struct start start = start_from(c, cell, false);
    const struct model_operand next = lstm_step(c, joined(c, names, 4), start.values);
    if (hidden && hidden->count == cell->count)
        end_with(c, start_from(c, hidden, false), part_of(next, 0, cell->count));
    end_with(c, start, part_of(next, 1, cell->count));
    mr_onnx_give(c, 0, mr_onnx_tensor_of(c, next, cell->shape, cell->type));
    mr_onnx_symbol(c, sum)->tensor =
        mr_onnx_tensor_of(c, part_of(next, 1, cell->count), cell->shape, cell->type);
    return true;
}

/* (hidden - n) * sigmoid(hz + xz) + n, where n is tanh(xn + hn * sigmoid(hr + xr)) */
static bool compile_gru_cell(struct compiler *c)
{
    const char *kept = c->node->inputs[0], *n = c->node->inputs[1];
    const char *gap = operand_of(c, kept, "Mul", 0), *taken = operand_of(c, gap, "Sub", 1);
    const char *update = operand_of(c, operand_of(c, kept, "Mul", 1), "Sigmoid", 0);
    const char *sum = operand_of(c, n, "Tanh", 0), *product = operand_of(c, sum, "Add", 1);
    const char *reset = operand_of(c, operand_of(c, product, "Mul", 1), "Sigmoid", 0);
    const char *const names[] = {operand_of(c, reset, "Add", 1),  operand_of(c, update, "Add", 1),
                                 operand_of(c, sum, "Add", 0),    operand_of(c, reset, "Add", 0),
                                 operand_of(c, update, "Add", 0), operand_of(c, product, "Mul", 0),
                                 operand_of(c, gap, "Sub", 0)};
    if (!taken || !is_same(taken, n) || !are_alike(c, names, 7))
        return false;
    const struct tensor *hidden = mr_onnx_tensor(c, names[6]);
    const struct start start = start_from(c, hidden, false);
    const struct model_operand of_input = joined(c, names, 3);
    const struct model_operand next = gru_step(c, of_input, joined(c, names + 3, 3), start.values);
    end_with(c, start, next);
    mr_onnx_give(c, 0, mr_onnx_tensor_of(c, next, hidden->shape, hidden->type));
    return true;
}

bool mr_onnx_compile_cell(struct compiler *c)
{
    if (c->node->n_inputs != 2)
        return false;
    if (is_same(c->rule->name, "Mul"))
        return compile_lstm_cell(c);
    return is_same(c->rule->name, "Add") && compile_gru_cell(c);
}
