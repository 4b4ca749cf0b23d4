/* Circular convolution of a tile with a response that the set-up has transformed. */
#ifndef MILLRACE_STAGES_FIR_CONVOLVE_H
#define MILLRACE_STAGES_FIR_CONVOLVE_H

#include <millrace/fft.h>

/* The caller syncs after filling the tile. It leaves the conjugate of the result, since that lets
 * the forward twiddles serve the way back. `response` is as fft_make_response() lays it out. */
MR_FN void fft_convolve(const struct mr_call *call, struct mr_fft fft,
                        const struct mr_complex *response)
{
    uint32_t threads = fft.points / MR_FFT_RADIX;
    mr_fft_outer_passes(call, fft);
    MR_ROLLED
    for (uint32_t t = mr_lane(call); t < threads; t += mr_width(call)) {
        struct mr_complex v[MR_FFT_RADIX], gains[MR_FFT_RADIX];
        MR_UNROLLED
        for (uint32_t k = 0; k < MR_FFT_RADIX; k++)
            gains[k] = response[k * threads + t];
        mr_fft_take(fft, v, t * MR_FFT_RADIX, 0);
        mr_fft_butterfly(v, mr_fft_inner_layers(fft), false);
        MR_UNROLLED
        for (uint32_t k = 0; k < MR_FFT_RADIX; k++) {
            v[k] = mr_complex_multiply(v[k], gains[k]);
            v[k].im = -v[k].im;
        }
        mr_fft_butterfly(v, mr_fft_inner_layers(fft), true);
        mr_fft_put(fft, v, t * MR_FFT_RADIX, 0);
    }
    mr_sync(call);
    MR_ROLLED
    for (uint32_t shift = mr_fft_inner_layers(fft); shift < fft.order; shift += 4)
        mr_fft_pass(call, fft, shift, true);
}

#ifndef __CUDACC__
#include "../signal/tables.h"

#include <complex.h>

static inline double complex clockwise(double turns)
{
    return cos(TURN * turns) - sin(TURN * turns) * I;
}

static inline struct mr_complex complex_rounded(double complex value)
{
    return mr_complex_make((float)creal(value), (float)cimag(value));
}

/* Transforms `taps`, which it overwrites. The bins are in bit-reversed order, and then dealt so
 * that neighbouring threads of fft_convolve() read neighbouring ones. */
static inline void fft_make_response(double complex *taps, uint32_t points,
                                     struct mr_complex *response)
{
    for (uint32_t gap = points / 2; gap; gap /= 2) {
        for (uint32_t j = 0; j < gap; j++) {
            double complex twiddle = clockwise(j / (2.0 * gap));
            for (uint32_t at = j; at < points; at += 2 * gap) {
                double complex difference = taps[at] - taps[at + gap];
                taps[at] += taps[at + gap];
                taps[at + gap] = difference * twiddle;
            }
        }
    }
    for (uint32_t i = 0; i < points; i++)
        response[i % MR_FFT_RADIX * (points / MR_FFT_RADIX) + i / MR_FFT_RADIX] =
            complex_rounded(taps[i] / points);
}

#endif

#endif
