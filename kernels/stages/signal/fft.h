/* FFTs in place on a tile of the workspace, four radix-2 layers at a time in registers.
 *
 * The forward transform leaves its bins in bit-reversed order, and its transpose takes them so,
 * which spares a convolution any reordering. A thread writes only the places that it read, so a
 * pass needs one barrier, and works at any width. */
#ifndef MILLRACE_STAGES_SIGNAL_FFT_H
#define MILLRACE_STAGES_SIGNAL_FFT_H

#include <millrace/stage.h>

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED
#endif

#define FFT_LEAST_POINTS 64
#define FFT_MOST_POINTS 16384
#define FFT_RADIX 16U

struct MR_ALIGNED(8) __attribute__((may_alias)) cf32 {
    float re, im;
};

struct fft {
    struct cf32 *tile;
    /* For a pass of stride s, (4 + m) * s + j holds exp(-2 pi i * j * 2^m / (16 * s)), m < 4. */
    const struct cf32 *twiddles;
    uint32_t order;  /* a transform has 2^order points */
    uint32_t points; /* in the tile: one transform, or several side by side */
};

MR_FN struct cf32 cf32_make(float re, float im)
{
    struct cf32 value = {re, im};
    return value;
}

MR_FN struct cf32 cf32_times(struct cf32 a, struct cf32 b)
{
    return cf32_make(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re);
}

/* Where a point lies in the tile. Shared memory serves 16 points at once if their places differ
 * modulo 16, and every access here varies four bits of the index that this folds onto different
 * low bits. It is linear: the place of a ^ b is the place of a ^ the place of b. */
MR_FN uint32_t fft_place(uint32_t index)
{
    return index ^ ((index >> 4 ^ index >> 8 ^ index >> 12) & 15);
}

MR_FN uint32_t fft_reversed(uint32_t index, uint32_t order)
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
MR_FN struct cf32 fft_turned(struct cf32 v, uint32_t sixteenths)
{
    const float near = 0.923879533F, half = 0.707106781F, far = 0.382683432F;
    if (sixteenths & 4)
        v = cf32_make(v.im, -v.re);
    switch (sixteenths & 3) {
    case 1: return cf32_times(v, cf32_make(near, -far));
    case 2: return cf32_make(half * (v.re + v.im), half * (v.im - v.re));
    case 3: return cf32_times(v, cf32_make(far, -near));
    default: return v;
    }
}

/* One radix-2 layer, between points that are `gap` apart. */
MR_FN void fft_layer(struct cf32 *v, uint32_t gap, bool transposed)
{
    UNROLLED
    for (uint32_t pair = 0; pair < FFT_RADIX / 2; pair++) {
        uint32_t j = pair % gap, at = 2 * pair - j, turn = j * 8 / gap;
        struct cf32 a = v[at], b = transposed ? fft_turned(v[at + gap], turn) : v[at + gap];
        struct cf32 difference = cf32_make(a.re - b.re, a.im - b.im);
        v[at] = cf32_make(a.re + b.re, a.im + b.im);
        v[at + gap] = transposed ? difference : fft_turned(difference, turn);
    }
}

/* Transforms each run of 2^layers among 16 points. */
MR_FN void fft_butterfly(struct cf32 *v, uint32_t layers, bool transposed)
{
    UNROLLED
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t layer = transposed ? i : 3 - i;
        if (layer < layers)
            fft_layer(v, 1U << layer, transposed);
    }
}

/* Multiplies each point by w to the power of its reversed index, given w, w^2, w^4 and w^8.
 * Making the other powers is cheaper than loading them. */
MR_FN void fft_twiddle(struct cf32 *v, const struct cf32 *squares)
{
    struct cf32 powers[FFT_RADIX];
    UNROLLED
    for (uint32_t k = 1; k < FFT_RADIX; k++) {
        uint32_t bit = k >= 8 ? 3 : k >= 4 ? 2 : k / 2, rest = k - (1U << bit);
        powers[k] = rest ? cf32_times(powers[rest], squares[3 - bit]) : squares[3 - bit];
        v[k] = cf32_times(v[k], powers[k]);
    }
}

MR_FN void fft_take(struct fft fft, struct cf32 *v, uint32_t first, uint32_t shift)
{
    UNROLLED
    for (uint32_t k = 0; k < FFT_RADIX; k++)
        v[k] = fft.tile[fft_place(first) ^ fft_place(k << shift)];
}

MR_FN void fft_put(struct fft fft, const struct cf32 *v, uint32_t first, uint32_t shift)
{
    UNROLLED
    for (uint32_t k = 0; k < FFT_RADIX; k++)
        fft.tile[fft_place(first) ^ fft_place(k << shift)] = v[k];
}

/* Four layers, between points that are 2^shift apart. */
MR_FN void fft_pass(const struct mr_call *call, struct fft fft, uint32_t shift, bool transposed)
{
    ROLLED
    for (uint32_t t = mr_lane(call); t < fft.points / FFT_RADIX; t += mr_width(call)) {
        uint32_t j = t & ((1U << shift) - 1), first = (t - j) * FFT_RADIX + j;
        struct cf32 v[FFT_RADIX], squares[4];
        UNROLLED
        for (uint32_t m = 0; m < 4; m++)
            squares[m] = fft.twiddles[((4 + m) << shift) + j];
        fft_take(fft, v, first, shift);
        if (transposed)
            fft_twiddle(v, squares);
        fft_butterfly(v, 4, transposed);
        if (!transposed)
            fft_twiddle(v, squares);
        fft_put(fft, v, first, shift);
    }
    mr_sync(call);
}

/* The innermost pass has the one to four layers that the others leave, and no twiddles. */
MR_FN uint32_t fft_inner_layers(struct fft fft)
{
    return (fft.order - 1) % 4 + 1;
}

MR_FN void fft_outer_passes(const struct mr_call *call, struct fft fft)
{
    ROLLED
    for (uint32_t order = fft.order; order > 4; order -= 4)
        fft_pass(call, fft, order - 4, false);
}

/* The caller syncs after filling the tile. The result is visible to all threads on return. */
MR_FN void fft_forward(const struct mr_call *call, struct fft fft)
{
    fft_outer_passes(call, fft);
    ROLLED
    for (uint32_t t = mr_lane(call); t < fft.points / FFT_RADIX; t += mr_width(call)) {
        struct cf32 v[FFT_RADIX];
        fft_take(fft, v, t * FFT_RADIX, 0);
        fft_butterfly(v, fft_inner_layers(fft), false);
        fft_put(fft, v, t * FFT_RADIX, 0);
    }
    mr_sync(call);
}

/* Likewise, leaves the conjugate of a circular convolution: conjugating lets the forward twiddles
 * serve the way back. `response` is as fft_make_response() lays it out. */
MR_FN void fft_convolve(const struct mr_call *call, struct fft fft, const struct cf32 *response)
{
    uint32_t threads = fft.points / FFT_RADIX;
    fft_outer_passes(call, fft);
    ROLLED
    for (uint32_t t = mr_lane(call); t < threads; t += mr_width(call)) {
        struct cf32 v[FFT_RADIX], gains[FFT_RADIX];
        UNROLLED
        for (uint32_t k = 0; k < FFT_RADIX; k++)
            gains[k] = response[k * threads + t];
        fft_take(fft, v, t * FFT_RADIX, 0);
        fft_butterfly(v, fft_inner_layers(fft), false);
        UNROLLED
        for (uint32_t k = 0; k < FFT_RADIX; k++) {
            v[k] = cf32_times(v[k], gains[k]);
            v[k].im = -v[k].im;
        }
        fft_butterfly(v, fft_inner_layers(fft), true);
        fft_put(fft, v, t * FFT_RADIX, 0);
    }
    mr_sync(call);
    ROLLED
    for (uint32_t shift = fft_inner_layers(fft); shift < fft.order; shift += 4)
        fft_pass(call, fft, shift, true);
}

#endif
