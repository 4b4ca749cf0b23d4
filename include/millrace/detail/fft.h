/* The passes of fft.h, which do four radix-2 layers at a time in registers.
 *
 * The forward transform leaves its bins in bit-reversed order, and its transpose takes them so,
 * which spares a convolution any reordering. A thread writes only the places that it read, so a
 * pass needs one barrier, and works at any width. */
#ifndef MILLRACE_DETAIL_FFT_H
#define MILLRACE_DETAIL_FFT_H

#include "../stage.h"

#define MR_FFT_RADIX 16U

struct mr_fft {
    struct mr_complex *tile;
    /* For a pass of stride s, (4 + m) * s + j holds exp(-2 pi i * j * 2^m / (16 * s)), m < 4. */
    const struct mr_complex *twiddles;
    uint32_t order;  /* a transform has 2^order points */
    uint32_t points; /* in the tile: one transform, or several side by side */
};

/* Where a point lies in the tile. Shared memory serves 16 points at once if their places differ
 * modulo 16, and every access here varies four bits of the index that this folds onto different
 * low bits. It is linear: the place of a ^ b is the place of a ^ the place of b. */
MR_FN uint32_t mr_fft_place(uint32_t index)
{
    return index ^ ((index >> 4 ^ index >> 8 ^ index >> 12) & 15);
}

MR_FN uint32_t mr_fft_reversed(uint32_t index, uint32_t order)
{
#ifdef __CUDACC__
    return __brev(index) >> (32 - order);
#else
    index = (index & 0x5555) << 1 | (index >> 1 & 0x5555);
    index = (index & 0x3333) << 2 | (index >> 2 & 0x3333);
    index = (index & 0x0f0f) << 4 | (index >> 4 & 0x0f0f);
    return ((index & 0xff) << 8 | index >> 8) >> (16 - order);
#endif
}

/* Turns clockwise. `sixteenths` is a constant below 8, so one case is left of this. */
MR_FN struct mr_complex mr_fft_turned(struct mr_complex v, uint32_t sixteenths)
{
    const float near = 0.923879533F, half = 0.707106781F, far = 0.382683432F;
    if (sixteenths & 4)
        v = mr_complex_make(v.im, -v.re);
    switch (sixteenths & 3) {
    case 1: return mr_complex_multiply(v, mr_complex_make(near, -far));
    case 2: return mr_complex_make(half * (v.re + v.im), half * (v.im - v.re));
    case 3: return mr_complex_multiply(v, mr_complex_make(far, -near));
    default: return v;
    }
}

/* One radix-2 layer, between points that are `gap` apart. */
MR_FN void mr_fft_layer(struct mr_complex *v, uint32_t gap, bool transposed)
{
    MR_UNROLLED
    for (uint32_t pair = 0; pair < MR_FFT_RADIX / 2; pair++) {
        uint32_t j = pair % gap, at = 2 * pair - j, turn = j * 8 / gap;
        struct mr_complex a = v[at],
                          b = transposed ? mr_fft_turned(v[at + gap], turn) : v[at + gap];
        struct mr_complex difference = mr_complex_make(a.re - b.re, a.im - b.im);
        v[at] = mr_complex_make(a.re + b.re, a.im + b.im);
        v[at + gap] = transposed ? difference : mr_fft_turned(difference, turn);
    }
}

/* Transforms each run of 2^layers among 16 points. */
MR_FN void mr_fft_butterfly(struct mr_complex *v, uint32_t layers, bool transposed)
{
    MR_UNROLLED
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t layer = transposed ? i : 3 - i;
        if (layer < layers)
            mr_fft_layer(v, 1U << layer, transposed);
    }
}

/* Multiplies each point by w to the power of its reversed index, given w, w^2, w^4 and w^8.
 * Making the other powers is cheaper than loading them. */
MR_FN void mr_fft_twiddle(struct mr_complex *v, const struct mr_complex *squares)
{
    struct mr_complex powers[MR_FFT_RADIX];
    MR_UNROLLED
    for (uint32_t k = 1; k < MR_FFT_RADIX; k++) {
        uint32_t bit = k >= 8 ? 3 : k >= 4 ? 2 : k / 2, rest = k - (1U << bit);
        powers[k] = rest ? mr_complex_multiply(powers[rest], squares[3 - bit]) : squares[3 - bit];
        v[k] = mr_complex_multiply(v[k], powers[k]);
    }
}

MR_FN void mr_fft_take(struct mr_fft fft, struct mr_complex *v, uint32_t first, uint32_t shift)
{
    MR_UNROLLED
    for (uint32_t k = 0; k < MR_FFT_RADIX; k++)
        v[k] = fft.tile[mr_fft_place(first) ^ mr_fft_place(k << shift)];
}

MR_FN void mr_fft_put(struct mr_fft fft, const struct mr_complex *v, uint32_t first, uint32_t shift)
{
    MR_UNROLLED
    for (uint32_t k = 0; k < MR_FFT_RADIX; k++)
        fft.tile[mr_fft_place(first) ^ mr_fft_place(k << shift)] = v[k];
}

/* Four layers, between points that are 2^shift apart. */
MR_FN void mr_fft_pass(const struct mr_call *call, struct mr_fft fft, uint32_t shift,
                       bool transposed)
{
    MR_ROLLED
    for (uint32_t t = mr_lane(call); t < fft.points / MR_FFT_RADIX; t += mr_width(call)) {
        uint32_t j = t & ((1U << shift) - 1), first = (t - j) * MR_FFT_RADIX + j;
        struct mr_complex v[MR_FFT_RADIX], squares[4];
        MR_UNROLLED
        for (uint32_t m = 0; m < 4; m++)
            squares[m] = fft.twiddles[((4 + m) << shift) + j];
        mr_fft_take(fft, v, first, shift);
        if (transposed)
            mr_fft_twiddle(v, squares);
        mr_fft_butterfly(v, 4, transposed);
        if (!transposed)
            mr_fft_twiddle(v, squares);
        mr_fft_put(fft, v, first, shift);
    }
    mr_sync(call);
}

/* The innermost pass has the one to four layers that the others leave, and no twiddles. */
MR_FN uint32_t mr_fft_inner_layers(struct mr_fft fft)
{
    return (fft.order - 1) % 4 + 1;
}

MR_FN void mr_fft_outer_passes(const struct mr_call *call, struct mr_fft fft)
{
    MR_ROLLED
    for (uint32_t order = fft.order; order > 4; order -= 4)
        mr_fft_pass(call, fft, order - 4, false);
}

#endif
