/* Rounds the dense layers' weights to bf16, and lays them out as tensor cores take them. */
#include "compiler.h"

#include "../bf16.h"

static float scaled_weight(struct compiler *c, float weight)
{
    float scaled = weight * BF16_HEADROOM;
    if (isfinite(weight) && isinf(bf16_low(bf16_of(scaled))))
        mr_onnx_fail(c, "precision: the weight %g is too large for bf16; leave the option out",
                     weight);
    return scaled;
}

/* `from` is the first of a chunk's `inputs` rows in a panel. ../mma.h describes the fragments. */
static void pack_block(struct compiler *c, const float *from, uint32_t inputs, uint32_t *to)
{
    for (uint32_t word = 0; word < MODEL_BF16_BLOCK; word++) {
        uint32_t i = word % 4, lane = word / 4 % 32, matrix = word / 128;
        uint32_t column = 16 * (matrix % 2) + lane / 4 + 8 * (i % 2);
        uint32_t input = 16 * (matrix / 2) + 2 * (lane % 4) + 8 * (i / 2);
        float pair[2] = {0};
        for (uint32_t k = 0; k < 2 && input + k < inputs; k++)
            pair[k] = scaled_weight(c, from[(input + k) * MODEL_PANEL + column]);
        to[word] = bf16_pair(pair[0], pair[1]);
    }
}

static uint32_t chunks_in(uint32_t inputs)
{
    return (inputs + MODEL_CHUNK - 1) / MODEL_CHUNK;
}

/* Returns the new table. It takes the place of the old, unless padding has made it larger. */
static uint32_t round_weights(struct compiler *c, const struct model_op *op)
{
    uint32_t in_a = op->a.size / op->group, in_b = op->b.size / op->group, inputs = in_a + in_b;
    uint32_t panels = (op->size / op->group + MODEL_PANEL - 1) / MODEL_PANEL;
    uint64_t count = (uint64_t)(chunks_in(in_a) + chunks_in(in_b)) * panels * MODEL_BF16_BLOCK;
    uint32_t *words = mr_onnx_allocate(c, count, sizeof *words), *to = words;
    for (uint32_t first = 0, size; first < inputs; first += size) {
        size = (uint32_t)mr_min((first < in_a ? in_a : inputs) - first, MODEL_CHUNK);
        for (uint32_t panel = 0; panel < panels; panel++, to += MODEL_BF16_BLOCK)
            pack_block(c, c->constants + op->table + (panel * inputs + first) * MODEL_PANEL, size,
                       to);
    }
    uint32_t table = op->table;
    if (count > (uint64_t)panels * inputs * MODEL_PANEL)
        table = mr_onnx_add_constants(c, count, MODEL_PANEL);
    memcpy(c->constants + table, words, count * sizeof *words);
    mr_onnx_release(words);
    return table;
}

void mr_onnx_round_to_bf16(struct compiler *c)
{
    struct model_op *end = c->draft.ops + c->draft.program.op_count;
    bool has_layers = false;
    for (struct model_op *op = c->draft.ops; op < end; op++) {
        if (op->kind != MODEL_DENSE || op->is_bf16)
            continue;
        has_layers = true;
        uint32_t old = op->table, table = round_weights(c, op);
        /* The steps of a recurrent layer share their weights. */
        for (struct model_op *user = op; user < end; user++) {
            if (user->kind == MODEL_DENSE && user->table == old) {
                user->table = table;
                user->is_bf16 = true;
            }
        }
    }
    if (!has_layers)
        mr_onnx_fail(c, "precision: bf16 is for dense, linear and recurrent layers, and the model "
                        "has none; leave the option out");
}
