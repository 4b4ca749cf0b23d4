/* The compiler of ONNX models. A program that it makes must keep the contract of program.h: every
 * index is in range, nothing is read before it is written, and every tree ends. */
#include <kernels/stages/model/program.h>

#include <stdlib.h>

#define MOST_TABLES 3

struct host {
    struct mr_setup setup;
    void *tables[MOST_TABLES];
    size_t table_count;
};

struct checker {
    const uint32_t *constants;
    uint64_t constant_count, value_count;
    bool reuses_places;
    bool *is_written;
    uint8_t *visits; /* of each word that begins a node */
};

enum { UNSEEN, ENTERED, LEFT };

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* ---- The set-up ---- */

static void *adopt(struct mr_setup *setup, void *table)
{
    struct host *host = (struct host *)setup;
    require(host->table_count < MOST_TABLES);
    return host->tables[host->table_count++] = table;
}

static void *allocate(struct mr_setup *setup, uint64_t bytes)
{
    return adopt(setup, calloc(1, mr_max(bytes, 1)));
}

/* Any file beside the model has the model's own bytes. */
static int read_beside(struct mr_setup *setup, struct mr_bytes file, const char *name,
                       struct mr_bytes *out)
{
    (void)setup;
    *out = file;
    return *name == '/' ? -1 : 0;
}

static int fail(struct mr_setup *setup, const char *format, ...)
{
    (void)setup;
    (void)format;
    return -1;
}

/* ---- Operands ---- */

static void check_constants(const struct checker *checker, uint64_t at, uint64_t size)
{
    require(at + size <= checker->constant_count);
}

static void check_read(const struct checker *checker, uint64_t at, uint64_t size)
{
    require(at + size <= checker->value_count);
    for (uint64_t i = at; i < at + size; i++)
        require(checker->is_written[i]);
}

static void write_values(const struct checker *checker, uint64_t at, uint64_t size)
{
    require(size && at + size <= checker->value_count);
    require(checker->reuses_places || !memchr(checker->is_written + at, true, size));
    memset(checker->is_written + at, true, size);
}

static void check_source(const struct checker *checker, const struct model_op *op, uint32_t at,
                         uint32_t size)
{
    check_read(checker, at, size);
    require(at + size <= op->out || op->out + op->size <= at);
}

static void check_operand(const struct checker *checker, const struct model_op *op,
                          struct model_operand operand)
{
    if (operand.is_constant)
        check_constants(checker, operand.at, operand.size);
    else if (operand.size)
        check_source(checker, op, operand.at, operand.size);
}

static bool fills(struct model_operand operand, uint32_t size)
{
    return !operand.size || size % operand.size == 0;
}

static bool has_values(struct model_operand operand, uint64_t size)
{
    return size && !operand.is_constant && operand.size == size;
}

/* ---- Operations ---- */

static void check_dense(const struct checker *checker, const struct model_op *op)
{
    require(op->group && has_values(op->a, op->a.size) && !op->b.is_constant);
    require(op->size % op->group == 0 && op->a.size % op->group == 0 &&
            op->b.size % op->group == 0);
    require(!op->c.size || (op->c.size == op->size && op->c.is_constant));
    require(!op->d.size || op->d.size == op->size);
    uint64_t panels = (op->size / op->group + MODEL_PANEL - 1) / MODEL_PANEL;
    require(op->table % MODEL_PANEL == 0);
    uint32_t in_a = op->a.size / op->group, in_b = op->b.size / op->group;
    uint32_t chunks =
        (in_a + MODEL_CHUNK - 1) / MODEL_CHUNK + (in_b + MODEL_CHUNK - 1) / MODEL_CHUNK;
    check_constants(checker, op->table,
                    op->is_bf16 ? panels * chunks * MODEL_BF16_BLOCK
                                : panels * chunks * MODEL_PANEL * MODEL_CHUNK + MODEL_SPARE);
}

static void check_pick(const struct checker *checker, const struct model_op *op)
{
    check_constants(checker, op->table, op->size);
    for (uint32_t i = 0; i < op->size; i++) {
        uint32_t word = checker->constants[op->table + i];
        if (word & MODEL_CONSTANT)
            check_constants(checker, word - MODEL_CONSTANT, 1);
        else
            check_source(checker, op, word, 1);
    }
}

/* A fuzzer's trees are too small to overflow the stack. */
static void check_subtree(const struct checker *checker, const struct model_op *op, uint32_t at)
{
    struct model_node node;
    if (at & MODEL_LEAF) {
        check_constants(checker, at - MODEL_LEAF, op->how);
        return;
    }
    check_constants(checker, at, sizeof node / 4);
    require(at * 4 % sizeof node == 0 && checker->visits[at] != ENTERED);
    if (checker->visits[at] == LEFT)
        return;
    memcpy(&node, checker->constants + at, sizeof node);
    require(node.test / 16 < op->a.size);
    checker->visits[at] = ENTERED;
    check_subtree(checker, op, node.next[0]);
    check_subtree(checker, op, node.next[1]);
    checker->visits[at] = LEFT;
}

static void check_trees(const struct checker *checker, const struct model_op *op)
{
    require(op->how && op->group && op->size % op->how == 0 && has_values(op->a, op->a.size));
    uint64_t trees = (uint64_t)op->size / op->how * op->group;
    check_constants(checker, op->table, trees);
    for (uint64_t i = 0; i < trees; i++)
        check_subtree(checker, op, checker->constants[op->table + i]);
}

static void check_op(const struct checker *checker, const struct model_op *op)
{
    const struct model_operand operands[] = {op->a, op->b, op->c, op->d};
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++)
        check_operand(checker, op, operands[i]);
    switch (op->kind) {
    case MODEL_DENSE: check_dense(checker, op); break;
    case MODEL_PICK: check_pick(checker, op); break;
    case MODEL_TREES: check_trees(checker, op); break;
    case MODEL_ARITHMETIC:
        require(fills(op->a, op->size) && fills(op->b, op->size) && fills(op->c, op->size));
        break;
    case MODEL_LOOK_UP:
        require(op->group && op->size % op->group == 0 && has_values(op->a, op->size / op->group));
        check_constants(checker, op->table, (uint64_t)op->how * op->group);
        break;
    case MODEL_REDUCE:
        require(has_values(op->a, (uint64_t)op->size * (op->how <= MODEL_ARGMAX ? op->group : 1)));
        require(op->group && op->a.size % op->group == 0);
        require(fills(op->b, op->size) && fills(op->c, op->size));
        break;
    case MODEL_LSTM:
        require(op->size % 2 == 0 && has_values(op->a, 2 * op->size) && fills(op->b, op->size / 2));
        break;
    case MODEL_GRU:
        require(has_values(op->a, 3 * op->size) && has_values(op->b, 3 * op->size));
        require(fills(op->c, op->size));
        break;
    default: abort();
    }
    write_values(checker, op->out, op->size);
}

static void check_model(const struct model *model)
{
    const struct model_program *program = &model->program;
    const struct model_op *ops = (const struct model_op *)model->ops.data;
    const struct model_state *states = (const struct model_state *)model->states.data;
    struct checker checker = {(const uint32_t *)model->constants.data,
                              model->constants.size / 4,
                              program->value_count,
                              program->reuses_places,
                              NULL,
                              NULL};
    require(checker.value_count <= MODEL_MAX_VALUES &&
            checker.constant_count <= MODEL_MAX_CONSTANTS);
    checker.is_written = calloc(checker.value_count + 1, sizeof(bool));
    checker.visits = calloc(checker.constant_count + 1, 1);
    require(checker.is_written && checker.visits);

    write_values(&checker, program->input, program->input_size);
    for (const struct model_state *state = states; state < states + program->state_count; state++) {
        require(fills(state->first, state->size) &&
                (!state->first.size || state->first.is_constant));
        check_constants(&checker, state->first.at, state->first.size);
        write_values(&checker, state->in, state->size);
    }
    for (uint32_t i = 0; i < program->op_count; i++)
        check_op(&checker, &ops[i]);
    for (uint32_t i = 0; i < program->state_count; i++)
        check_read(&checker, states[i].out, states[i].size);
    require(program->output_size);
    check_read(&checker, program->output, program->output_size);
    free(checker.is_written);
    free(checker.visits);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct host host = {
        .setup = {.allocate = allocate, .adopt = adopt, .read_beside = read_beside, .fail = fail}};
    const struct model_request request = {{data, size}, "", size % 4 == 0, size % 3 == 0};
    struct model model;
    if (mr_model_compile(&host.setup, &request, &model) == 0)
        check_model(&model);
    while (host.table_count)
        free(host.tables[--host.table_count]);
    return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

/* Most changes of size break a length that encloses them, and get no further than the parser. So
 * this mostly nudges the byte after the key of an integer: a dimension, an axis or a type. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    if (size < 2 || seed % 4 == 0)
        return LLVMFuzzerMutate(data, size, most);
    size_t at = (size_t)rand_r(&seed) % (size - 1);
    bool seeks_key = rand_r(&seed) % 2;
    while (seeks_key && at + 2 < size && (!data[at] || data[at] % 8 || data[at] > 64))
        at++;
    data[at + 1] =
        (uint8_t)(rand_r(&seed) % 2 ? rand_r(&seed) % 10 : data[at + 1] + rand_r(&seed) % 5 - 2);
    return size;
}
