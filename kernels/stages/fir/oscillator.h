/* An oscillator whose phase comes from the number of a sample, so that it never drifts. Phases are
 * fractions of a cycle in 64 bits, which wrap by themselves. */
#ifndef MILLRACE_STAGES_FIR_OSCILLATOR_H
#define MILLRACE_STAGES_FIR_OSCILLATOR_H

#include <millrace/stage.h>

/* The phase of sample 1, to 96 bits. That of sample 2^64 is then right to 2^-32 of a cycle. */
struct oscillator {
    uint64_t step;
    uint32_t fraction;
};

MR_FN uint64_t oscillator_phase(struct oscillator oscillator, uint64_t sample)
{
    return sample * oscillator.step + (sample >> 32) * oscillator.fraction +
           ((sample & UINT32_MAX) * oscillator.fraction >> 32);
}

MR_FN struct mr_complex oscillator_at(struct oscillator oscillator, uint64_t sample)
{
    float half_cycles =
        (float)(int32_t)(oscillator_phase(oscillator, sample) >> 32) / 2147483648.0F;
#ifdef __CUDACC__
    struct mr_complex value; /* sinf() would bring its code for huge angles, and a local array */
    sincospif(half_cycles, &value.im, &value.re);
    return value;
#else
    return mr_complex_polar(1, 3.14159265F * half_cycles);
#endif
}

#ifndef __CUDACC__

/* `frequency` is at most half of `rate`, either way. A double's quotient has too few bits, so this
 * is a long division, in which every step is exact. */
static inline struct oscillator oscillator_make(double frequency, double rate)
{
    struct oscillator oscillator = {0, 0};
    double rest = fabs(frequency);
    for (int bit = 0; bit < 96; bit++) {
        bool is_set = 2 * rest >= rate;
        rest = 2 * rest - (is_set ? rate : 0);
        oscillator.step = oscillator.step << 1 | oscillator.fraction >> 31;
        oscillator.fraction = oscillator.fraction << 1 | is_set;
    }
    if (frequency < 0) {
        oscillator.step = ~oscillator.step + (oscillator.fraction == 0);
        oscillator.fraction = 0 - oscillator.fraction;
    }
    return oscillator;
}

#endif

#endif
