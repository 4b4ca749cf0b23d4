/* Host code that the signal stages share. Tables are worked out in double, and rounded once. */
#ifndef MILLRACE_STAGES_SIGNAL_TABLES_H
#define MILLRACE_STAGES_SIGNAL_TABLES_H

#include "fft.h"

#include <complex.h>
#include <inttypes.h>
#include <stdio.h>

#define TURN 6.283185307179586476925

static inline int check_range(struct mr_setup *setup, const char *name, int64_t value,
                              int64_t least, int64_t most)
{
    if (value >= least && value <= most)
        return 0;
    return setup->fail(setup, "%s: %" PRId64 " is not from %" PRId64 " to %" PRId64, name, value,
                       least, most);
}

static inline int check_points(struct mr_setup *setup, const char *name, int64_t points)
{
    if (points >= FFT_LEAST_POINTS && points <= FFT_MOST_POINTS && (points & (points - 1)) == 0)
        return 0;
    return setup->fail(setup, "%s: %" PRId64 " is not a power of two from %d to %d", name, points,
                       FFT_LEAST_POINTS, FFT_MOST_POINTS);
}

/* The mr_element at this place in SIGNAL_FORMATS: MR_UNTYPED for auto, and past the last. */
static inline uint32_t format_at(int64_t index)
{
    const char *names = SIGNAL_FORMATS;
    for (; index > 0 && *names; names++)
        index -= *names == '|';
    char name[8];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(names, "|"), names);
    return mr_element_parse(name);
}

/* Settles the type of the samples. The runtime refuses a format= that the stream contradicts. */
static inline int choose_format(struct mr_setup *setup, struct mr_stage_options *options)
{
    uint32_t given = format_at(options->format), known = setup->input(setup).element;
    bool is_readable = known == MR_UNTYPED;
    for (int64_t i = 1; format_at(i); i++)
        is_readable |= format_at(i) == known;
    if (!is_readable)
        return setup->fail(setup, "the stream holds %s, and it takes only %s; convert the samples",
                           mr_element_name(known), strchr(SIGNAL_FORMATS, '|') + 1);
    setup->sample_type = given ? given : known;
    setup->guesses_type = !setup->sample_type;
    if (setup->guesses_type)
        setup->sample_type = MR_CF32;
    setup->skips_headers = options->skip > 0;
    options->format = setup->sample_type;
    return 0;
}

static inline void *make_table(struct mr_setup *setup, struct mr_bytes *table, uint64_t bytes)
{
    void *data = setup->allocate(setup, bytes);
    *table = (struct mr_bytes){data, data ? bytes : 0};
    return data;
}

static inline double complex clockwise(double turns)
{
    return cos(TURN * turns) - sin(TURN * turns) * I;
}

static inline struct cf32 cf32_rounded(double complex value)
{
    return cf32_make((float)creal(value), (float)cimag(value));
}

static inline int fft_make_twiddles(struct mr_setup *setup, uint32_t points, struct mr_bytes *table)
{
    struct cf32 *twiddles = make_table(setup, table, points / 2 * sizeof *twiddles);
    if (!twiddles)
        return setup->fail(setup, "no memory for the FFT's table");
    for (uint32_t stride = points / FFT_RADIX; stride > 1; stride /= FFT_RADIX)
        for (uint32_t m = 0; m < 4; m++)
            for (uint32_t j = 0; j < stride; j++)
                twiddles[(4 + m) * stride + j] =
                    cf32_rounded(clockwise((double)(j << m) / (FFT_RADIX * stride)));
    return 0;
}

/* Transforms `taps`, which it overwrites. The bins are in bit-reversed order, and then dealt so
 * that neighbouring threads of fft_convolve() read neighbouring ones. */
static inline void fft_make_response(double complex *taps, uint32_t points, struct cf32 *response)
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
        response[i % FFT_RADIX * (points / FFT_RADIX) + i / FFT_RADIX] =
            cf32_rounded(taps[i] / points);
}

#endif
