/* A warp multiplies a chunk of a panel of bf16 weights by that chunk of 8 rows, on tensor cores.
 *
 * The instruction is mma.m16n8k16, which gives D = A · B + D. Here A has 16 of a layer's columns by
 * 16 of its inputs, and B has those inputs by 8 rows. PTX deals each matrix out to the lanes as
 * fragments. With g = lane / 4 and t = lane % 4, a lane's registers hold:
 *
 *     a[i]   A[g + 8 * (i % 2)][k] and [k + 1], for k = 2 * t + 8 * (i / 2)
 *     b[i]   B[k][g] and [k + 1][g],            for k = 2 * t + 8 * i
 *     d[i]   D[g + 8 * (i / 2)][2 * t + i % 2]
 *
 * Where there is no such instruction, on the cpu back end and on sm_75, a lane loads the fragments
 * of all the lanes that its results depend on, and does the sums itself. */
#ifndef MILLRACE_MODEL_MMA_H
#define MILLRACE_MODEL_MMA_H

#include "bf16.h"
#include "tile.h"

#define MMA_LANES 32U
#define MMA_ROWS 8U
#define MMA_INPUTS 16U
#define MMA_STEPS (MODEL_CHUNK / MMA_INPUTS)
#define LANE_SUMS (MODEL_PANEL * MMA_ROWS / MMA_LANES)

/* How many lanes' fragments a lane loads. */
#define A_LANES (HAS_BF16_INSTRUCTIONS ? 1U : 4U)
#define B_LANES (HAS_BF16_INSTRUCTIONS ? 1U : 8U)

struct MR_ALIGNED(16) __attribute__((may_alias)) a_fragment {
    uint32_t at[4];
};

struct b_fragment {
    uint32_t at[2];
};

struct mma_weights {
    struct a_fragment at[2 * MMA_STEPS][A_LANES];
};

struct mma_inputs {
    struct b_fragment at[MMA_STEPS][B_LANES];
};

MR_FN float add_pair(uint32_t a, uint32_t b, float sum)
{
    return multiply_add(bf16_high(a), bf16_high(b), multiply_add(bf16_low(a), bf16_low(b), sum));
}

/* All the lanes of a warp must call it together. */
MR_FN void mma(const struct a_fragment *a, const struct b_fragment *b, float *d)
{
#if HAS_BF16_INSTRUCTIONS
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a->at[0]), "r"(a->at[1]), "r"(a->at[2]), "r"(a->at[3]), "r"(b->at[0]),
                   "r"(b->at[1]));
#else
    UNROLLED
    for (uint32_t t = 0; t < 4; t++) {
        UNROLLED
        for (uint32_t i = 0; i < 4; i++) {
            const struct b_fragment *row = &b[i % 2 * 4 + t];
            d[i] = add_pair(a[t].at[i / 2], row->at[0], d[i]);
            d[i] = add_pair(a[t].at[i / 2 + 2], row->at[1], d[i]);
        }
    }
#endif
}

/* `column` is any of the panel's. */
MR_FN struct mma_weights load_weights(struct tile tile, const struct model_op *op, uint32_t chunk,
                                      uint32_t column, uint32_t lane)
{
    uint32_t block = chunk * divide_up(op->size, MODEL_PANEL) + column / MODEL_PANEL;
    const struct a_fragment *from =
        (const struct a_fragment *)(tile.constants + (op->table + block * MODEL_BF16_BLOCK));
    struct mma_weights weights;
    UNROLLED
    for (uint32_t i = 0; i < 2 * MMA_STEPS; i++) {
        UNROLLED
        for (uint32_t k = 0; k < A_LANES; k++)
            weights.at[i][k] = from[i * MMA_LANES + lane / A_LANES * A_LANES + k];
    }
    return weights;
}

/* A chunk of up to MMA_ROWS rows. Further inputs are zeros, and further rows repeat the last. */
struct mma_source {
    const float *first;
    uint32_t inputs, input_stride, rows, row_stride;
};

MR_FN struct mma_inputs load_inputs(struct mma_source source, uint32_t lane)
{
    struct mma_inputs inputs;
    UNROLLED
    for (uint32_t k = 0; k < B_LANES; k++) {
        uint32_t owner = HAS_BF16_INSTRUCTIONS ? lane : lane % 4 * B_LANES + k;
        uint32_t row = least(owner / 4, source.rows - 1), input = 2 * (owner % 4);
        const float *from = source.first + (input * source.input_stride + row * source.row_stride);
        UNROLLED
        for (uint32_t i = 0; i < 2 * MMA_STEPS; i++, input += 8, from += 8 * source.input_stride) {
            float low = input < source.inputs ? from[0] : 0;
            float high = input + 1 < source.inputs ? from[source.input_stride] : 0;
            inputs.at[i / 2][k].at[i % 2] =
                bf16_pair(low * (1 / BF16_HEADROOM), high * (1 / BF16_HEADROOM));
        }
    }
    return inputs;
}

MR_FN void multiply_chunk(const struct mma_weights *weights, const struct mma_inputs *inputs,
                          float sums[LANE_SUMS])
{
    UNROLLED
    for (uint32_t i = 0; i < LANE_SUMS; i++)
        sums[i] = 0;
    UNROLLED
    for (uint32_t i = 0; i < 2 * MMA_STEPS; i++)
        mma(weights->at[i], inputs->at[i / 2], &sums[i % 2 * 4]);
}

/* Which of the panel's columns, and which of the 8 rows, a lane's `i`th sum is for. */
MR_FN uint32_t column_of_sum(uint32_t lane, uint32_t i)
{
    return lane / 4 + 8 * (i / 2);
}

MR_FN uint32_t row_of_sum(uint32_t lane, uint32_t i)
{
    return 2 * (lane % 4) + i % 2;
}

#endif
