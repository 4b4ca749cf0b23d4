/* FFTs by a whole group, in place, of 64 to 16,384 points. Include it after the stage's settings.
 *
 * The set-up makes a table with mr_fft_make_twiddles(). A hook then takes these steps:
 *
 *     struct mr_fft fft = mr_fft_make(mr_workspace(call), mr_option(call, twiddles), 1024, 1);
 *     for (uint32_t i = mr_lane(call); i < 1024; i += mr_width(call))
 *         *mr_fft_point(fft, 0, i) = samples[i];
 *     mr_sync(call);
 *     mr_fft_forward(call, fft);
 *     struct mr_complex third = mr_fft_bin(fft, 0, 3);
 *
 * The sign and the scale are those of numpy.fft.fft. For the inverse, conjugate the points and the
 * bins, and divide by the size. */
#ifndef MILLRACE_FFT_H
#define MILLRACE_FFT_H

#include "detail/fft.h"

#define MR_FFT_LEAST_POINTS 64
#define MR_FFT_MOST_POINTS 16384

/* `memory` holds `count` transforms of `size` points, and is quickest in the workspace. A thread
 * works on 16 points, so small transforms go side by side to keep a block busy. */
MR_FN struct mr_fft mr_fft_make(void *memory, struct mr_bytes twiddles, uint32_t size,
                                uint32_t count)
{
    struct mr_fft fft = {(struct mr_complex *)memory, (const struct mr_complex *)twiddles.data,
                         mr_log2(size), size * count};
    return fft;
}

/* Where to put a point of one of the transforms. */
MR_FN struct mr_complex *mr_fft_point(struct mr_fft fft, uint32_t transform, uint32_t index)
{
    return &fft.tile[mr_fft_place((transform << fft.order) + index)];
}

/* The caller syncs after putting in the points. The result is visible to all threads on return. */
MR_FN void mr_fft_forward(const struct mr_call *call, struct mr_fft fft)
{
    mr_fft_outer_passes(call, fft);
    MR_ROLLED
    for (uint32_t t = mr_lane(call); t < fft.points / MR_FFT_RADIX; t += mr_width(call)) {
        struct mr_complex v[MR_FFT_RADIX];
        mr_fft_take(fft, v, t * MR_FFT_RADIX, 0);
        mr_fft_butterfly(v, mr_fft_inner_layers(fft), false);
        mr_fft_put(fft, v, t * MR_FFT_RADIX, 0);
    }
    mr_sync(call);
}

MR_FN struct mr_complex mr_fft_bin(struct mr_fft fft, uint32_t transform, uint32_t index)
{
    return *mr_fft_point(fft, transform, mr_fft_reversed(index, fft.order));
}

#ifndef __CUDACC__

/* Fills a `table` option for transforms of `size` points. Returns 0, or the value for the set-up to
 * return. */
static inline int mr_fft_make_twiddles(struct mr_setup *setup, int64_t size, struct mr_bytes *table)
{
    if (size < MR_FFT_LEAST_POINTS || size > MR_FFT_MOST_POINTS || (size & (size - 1)))
        return setup->fail(setup, "an FFT's size of %lld is not a power of two from %d to %d",
                           (long long)size, MR_FFT_LEAST_POINTS, MR_FFT_MOST_POINTS);
    table->size = (uint64_t)size / 2 * sizeof(struct mr_complex);
    struct mr_complex *twiddles = setup->allocate(setup, table->size);
    if (!(table->data = (const uint8_t *)twiddles))
        return setup->fail(setup, "no memory for the FFT's table");
    for (uint32_t stride = (uint32_t)size / MR_FFT_RADIX; stride > 1; stride /= MR_FFT_RADIX)
        for (uint32_t m = 0; m < 4; m++)
            for (uint32_t j = 0; j < stride; j++) {
                double angle = 6.283185307179586476925 * (j << m) / (MR_FFT_RADIX * stride);
                twiddles[(4 + m) * stride + j] =
                    mr_complex_make((float)cos(angle), (float)-sin(angle));
            }
    return 0;
}

#endif

#endif
