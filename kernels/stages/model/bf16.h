/* bfloat16: the upper half of a float, so it has a float's range and 8 of its 24 bits. */
#ifndef MILLRACE_MODEL_BF16_H
#define MILLRACE_MODEL_BF16_H

#include "numbers.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define HAS_BF16_INSTRUCTIONS 1
#else
#define HAS_BF16_INSTRUCTIONS 0
#endif

/* The largest floats would round to infinity. So a layer's inputs are divided by this before they
 * are rounded, and its weights, which the set-up can check, are multiplied by it. */
#define BF16_HEADROOM 2.0F

/* To the nearest, and a tie to the even one. */
MR_FN uint32_t bf16_of(float value)
{
    uint32_t bits = bits_of_float(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

MR_FN uint32_t bf16_pair(float low, float high)
{
#if HAS_BF16_INSTRUCTIONS
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return bf16_of(high) << 16 | bf16_of(low);
#endif
}

MR_FN float bf16_low(uint32_t pair)
{
    return float_of_bits(pair << 16);
}

MR_FN float bf16_high(uint32_t pair)
{
    return float_of_bits(pair & 0xffff0000);
}

#endif
