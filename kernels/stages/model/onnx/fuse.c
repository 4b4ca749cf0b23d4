/* Shortens the program, since each operation costs a barrier between blocks. An operation that is
 * the only reader of another's results may take over the other's work. */
#include "compiler.h"

struct fusion {
    struct compiler *c;
    uint8_t *reads;   /* of each value: 0, 1, or 2 for more */
    bool *is_dropped; /* of each operation */
};

/* ---- Readers ---- */

static void read_values(struct fusion *fusion, uint32_t at, uint32_t size)
{
    for (uint8_t *reads = fusion->reads + at; size--; reads++)
        *reads += *reads < 2;
}

static void read_operands(struct fusion *fusion, const struct model_op *op)
{
    const struct model_operand operands[] = {op->a, op->b, op->c};
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++)
        if (!operands[i].is_constant)
            read_values(fusion, operands[i].at, operands[i].size);
    for (uint32_t i = 0; op->kind == MODEL_PICK && i < op->size; i++) {
        uint32_t place = mr_onnx_word(fusion->c, op->table + i);
        if (!(place & MODEL_CONSTANT))
            read_values(fusion, place, 1);
    }
}

static bool are_all_read(const struct fusion *fusion, const struct model_op *op, uint8_t times)
{
    for (uint32_t i = 0; i < op->size; i++)
        if (fusion->reads[op->out + i] != times)
            return false;
    return true;
}

static void drop_unread(struct fusion *fusion)
{
    const struct draft *draft = &fusion->c->draft;
    read_values(fusion, draft->program.output, draft->program.output_size);
    for (uint32_t i = 0; i < draft->program.state_count; i++)
        read_values(fusion, draft->states[i].out, draft->states[i].size);
    for (uint32_t i = draft->program.op_count; i--;) {
        fusion->is_dropped[i] = are_all_read(fusion, &draft->ops[i], 0);
        if (!fusion->is_dropped[i])
            read_operands(fusion, &draft->ops[i]);
    }
}

/* The operation whose results are just this operand of `reader`, and go nowhere else; or NULL. */
static struct model_op *sole_source(const struct fusion *fusion, const struct model_op *reader,
                                    struct model_operand operand)
{
    struct model_op *op = fusion->c->draft.ops;
    if (operand.is_constant || operand.size != reader->size)
        return NULL;
    while (op < reader && op->out != operand.at)
        op++;
    return op < reader && op->size == operand.size && are_all_read(fusion, op, 1) ? op : NULL;
}

/* ---- Merging ----
 *
 * Each of these changes `op` so that it also does `how` with `other`, and returns true; or else
 * leaves it as it is. */

static float constant_at(const struct compiler *c, struct model_operand operand, uint32_t index,
                         uint32_t size)
{
    return operand.size ? c->constants[operand.at + index / (size / operand.size)] : 0;
}

/* A bias may be shared, so it is replaced. Only recurrent layers share weights or have a b, and no
 * constant scales their gates. */
static void fold_into_weights(struct compiler *c, struct model_op *op, uint32_t how,
                              struct model_operand other)
{
    uint32_t bias = mr_onnx_add_constants(c, op->size, 1);
    for (uint32_t i = 0; i < op->size; i++) {
        float old = constant_at(c, op->c, i, op->size), number = constant_at(c, other, i, op->size);
        c->constants[bias + i] = how == MODEL_ADD ? old + number : old * number;
    }
    op->c = (struct model_operand){bias, op->size, true};
    if (how == MODEL_ADD)
        return;
    mr_onnx_spend(c, (uint64_t)op->size * op->a.size);
    float *weights = c->constants + op->table;
    for (uint32_t i = 0; i < op->size; i++) {
        float factor = constant_at(c, other, i, op->size);
        for (uint32_t input = 0; input < op->a.size; input++)
            weights[model_weight_at(model_padded(op->a.size), input, i)] *= factor;
    }
}

static bool merge_into_dense(struct compiler *c, struct model_op *op, uint32_t how,
                             struct model_operand other)
{
    bool is_linear = op->function.kind == MODEL_IDENTITY;
    if (op->d.size)
        return false;
    if (is_linear && other.is_constant &&
        (how == MODEL_ADD || (how == MODEL_MULTIPLY && op->group == 1))) {
        fold_into_weights(c, op, how, other);
        return true;
    }
    if (how != MODEL_ADD || other.size != op->size)
        return false;
    op->d = other;
    op->how = is_linear ? MODEL_BEFORE_FUNCTION : MODEL_AFTER_FUNCTION;
    return true;
}

static bool merge_into_reduction(struct model_op *op, uint32_t how, struct model_operand other)
{
    if (how == MODEL_MULTIPLY && !op->b.size && !op->c.size)
        op->b = other;
    else if (how == MODEL_ADD && !op->c.size)
        op->c = other;
    else
        return false;
    return true;
}

static bool merge_into_arithmetic(struct model_op *op, uint32_t how, struct model_operand other)
{
    if (op->how == MODEL_MULTIPLY && how == MODEL_ADD)
        op->how = MODEL_MULTIPLY_ADD;
    else if (op->how == MODEL_ADD && how == MODEL_MULTIPLY)
        op->how = MODEL_ADD_MULTIPLY;
    else if (op->how == MODEL_ADD && how == MODEL_DIVIDE)
        op->how = MODEL_ADD_DIVIDE;
    else
        return false;
    op->c = other;
    return true;
}

static bool merge(struct compiler *c, struct model_op *op, uint32_t how, struct model_operand other)
{
    if (op->kind == MODEL_DENSE && how != MODEL_COPY)
        return merge_into_dense(c, op, how, other);
    if (op->function.kind != MODEL_IDENTITY)
        return false;
    if (how == MODEL_COPY)
        return true;
    if (op->kind == MODEL_REDUCE)
        return merge_into_reduction(op, how, other);
    return op->kind == MODEL_ARITHMETIC && merge_into_arithmetic(op, how, other);
}

/* The merged operation runs in the reader's turn, when all its operands are ready. Only a copy has
 * a function yet. */
static bool take_over(struct fusion *fusion, struct model_op *reader, struct model_operand own,
                      struct model_operand other)
{
    struct model_op *source = sole_source(fusion, reader, own);
    if (!source || !merge(fusion->c, source, reader->how, other))
        return false;
    struct model_op merged = *source;
    merged.out = reader->out;
    if (reader->how == MODEL_COPY)
        merged.function = reader->function;
    *reader = merged;
    fusion->is_dropped[source - fusion->c->draft.ops] = true;
    return true;
}

void mr_onnx_fuse(struct compiler *c)
{
    struct model_program *program = &c->draft.program;
    struct model_op *ops = c->draft.ops;
    struct fusion fusion = {c, mr_onnx_allocate(c, program->value_count, 1),
                            mr_onnx_allocate(c, program->op_count, sizeof(bool))};
    drop_unread(&fusion);
    for (uint32_t i = 0; i < program->op_count; i++) {
        struct model_op *op = &ops[i];
        if (fusion.is_dropped[i] || op->kind != MODEL_ARITHMETIC)
            continue;
        bool commutes = op->how == MODEL_ADD || op->how == MODEL_MULTIPLY;
        if (!take_over(&fusion, op, op->a, op->b) && commutes)
            take_over(&fusion, op, op->b, op->a);
    }
    uint32_t kept = 0;
    for (uint32_t i = 0; i < program->op_count; i++)
        if (!fusion.is_dropped[i])
            ops[kept++] = ops[i];
    program->op_count = kept;
}
