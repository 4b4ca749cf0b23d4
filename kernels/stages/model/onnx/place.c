/* Gives the values their places, so that a tile holds many rows however deep the model is.
 *
 * Values that something reads or writes together must stay side by side, and form a range. A range
 * lives from its first use to its last, and takes the lowest gap among those that live with it.
 * If all fit on chip, they live to the end, so that each value can travel in a cell of its own. */
#include "compiler.h"

#include <stdlib.h>

/* The inputs are written at time 1, and operation i runs at time i + 2. */
struct value {
    uint16_t birth, death; /* 0 if it is not used */
    uint32_t place : 31;
    uint32_t is_joined : 1; /* to the one before */
};

struct range {
    uint32_t first, size, place;
    uint16_t birth, death;
    struct range *next; /* of the living, by place */
};

typedef void visitor(struct value *values, uint32_t *at, uint32_t size, uint16_t time);

static void visit_op(struct compiler *c, struct value *values, visitor *visit, uint32_t index)
{
    struct model_op *op = &c->draft.ops[index];
    struct model_operand *operands[] = {&op->a, &op->b, &op->c, &op->d};
    uint16_t time = (uint16_t)(index + 2);
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++)
        if (operands[i]->size && !operands[i]->is_constant)
            visit(values, &operands[i]->at, operands[i]->size, time);
    for (uint32_t i = 0; op->kind == MODEL_PICK && i < op->size; i++) {
        uint32_t place = mr_onnx_word(c, op->table + i);
        if (!(place & MODEL_CONSTANT))
            visit(values, &place, 1, time);
        mr_onnx_set_word(c, op->table + i, place);
    }
    visit(values, &op->out, op->size, time);
}

/* Every mention of values, in order of time. */
static void visit_all(struct compiler *c, struct value *values, visitor *visit)
{
    struct model_program *program = &c->draft.program;
    struct model_state *states = c->draft.states;
    uint16_t end = (uint16_t)(program->op_count + 2);
    visit(values, &program->input, program->input_size, 1);
    for (uint32_t i = 0; i < program->state_count; i++)
        visit(values, &states[i].in, states[i].size, 1);
    for (uint32_t i = 0; i < program->op_count; i++)
        visit_op(c, values, visit, i);
    for (uint32_t i = 0; i < program->state_count; i++)
        visit(values, &states[i].out, states[i].size, end);
    visit(values, &program->output, program->output_size, end);
}

static void use(struct value *values, uint32_t *at, uint32_t size, uint16_t time)
{
    for (uint32_t i = 0; i < size; i++) {
        struct value *value = &values[*at + i];
        if (!value->birth)
            value->birth = time;
        value->death = time;
        value->is_joined |= i > 0;
    }
}

static void move(struct value *values, uint32_t *at, uint32_t size, uint16_t time)
{
    (void)size;
    (void)time;
    *at = values[*at].place;
}

static struct range *find_ranges(struct compiler *c, const struct value *values, size_t *count)
{
    uint32_t value_count = c->draft.program.value_count;
    size_t most = 0;
    for (uint32_t i = 0; i < value_count; i++)
        most += values[i].birth && !values[i].is_joined;
    struct range *ranges = mr_onnx_allocate(c, most, sizeof *ranges);
    for (uint32_t i = 0; i < value_count; i++) {
        if (!values[i].birth)
            continue;
        if (!values[i].is_joined)
            ranges[(*count)++] = (struct range){.first = i, .birth = UINT16_MAX};
        struct range *range = &ranges[*count - 1];
        range->size++;
        range->birth = (uint16_t)mr_min(range->birth, values[i].birth);
        range->death = (uint16_t)mr_max(range->death, values[i].death);
    }
    return ranges;
}

static int compare_births(const void *first, const void *second)
{
    const struct range *a = first, *b = second;
    if (a->birth != b->birth)
        return a->birth - b->birth;
    return (a->first > b->first) - (a->first < b->first);
}

static void find_gap(struct range **link, struct range *range)
{
    while (*link) {
        struct range *other = *link;
        if (other->death < range->birth) {
            *link = other->next;
            continue;
        }
        if (other->place >= range->place + range->size)
            break;
        range->place = other->place + other->size;
        link = &other->next;
    }
    range->next = *link;
    *link = range;
}

void mr_onnx_place(struct compiler *c)
{
    struct model_program *program = &c->draft.program;
    struct value *values = mr_onnx_allocate(c, program->value_count, sizeof *values);
    size_t count = 0;
    visit_all(c, values, use);
    struct range *ranges = find_ranges(c, values, &count), *living = NULL;
    qsort(ranges, count, sizeof *ranges, compare_births);
    uint32_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += ranges[i].size;
    program->reuses_places = total > MODEL_CHIP_VALUES;
    program->value_count = 0;
    for (struct range *range = ranges; range < ranges + count; range++) {
        if (!program->reuses_places)
            range->death = UINT16_MAX;
        find_gap(&living, range);
        program->value_count = (uint32_t)mr_max(program->value_count, range->place + range->size);
        for (uint32_t i = 0; i < range->size; i++)
            values[range->first + i].place = range->place + i;
    }
    if (program->value_count > MODEL_MAX_VALUES)
        mr_onnx_fail(c, "the model needs %u numbers at once for each row, and the limit is %u",
                     program->value_count, MODEL_MAX_VALUES);
    visit_all(c, values, move);
}
