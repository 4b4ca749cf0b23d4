/* Complex numbers, as MR_CF32 lays them out. C's own do not compile for a GPU. Part of stage.h. */
#ifndef MILLRACE_COMPLEX_H
#define MILLRACE_COMPLEX_H

#include "device.h"

struct MR_ALIGNED(8) __attribute__((may_alias)) mr_complex {
    float re, im;
};

MR_FN struct mr_complex mr_complex_make(float re, float im)
{
    struct mr_complex value = {re, im};
    return value;
}

MR_FN struct mr_complex mr_complex_polar(float magnitude, float radians)
{
    return mr_complex_make(magnitude * cosf(radians), magnitude * sinf(radians));
}

MR_FN struct mr_complex mr_complex_add(struct mr_complex a, struct mr_complex b)
{
    return mr_complex_make(a.re + b.re, a.im + b.im);
}

MR_FN struct mr_complex mr_complex_subtract(struct mr_complex a, struct mr_complex b)
{
    return mr_complex_make(a.re - b.re, a.im - b.im);
}

MR_FN struct mr_complex mr_complex_multiply(struct mr_complex a, struct mr_complex b)
{
    return mr_complex_make(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re);
}

MR_FN struct mr_complex mr_complex_scale(struct mr_complex a, float factor)
{
    return mr_complex_make(a.re * factor, a.im * factor);
}

MR_FN struct mr_complex mr_complex_conjugate(struct mr_complex a)
{
    return mr_complex_make(a.re, -a.im);
}

/* The square of its magnitude. */
MR_FN float mr_complex_power(struct mr_complex a)
{
    return a.re * a.re + a.im * a.im;
}

MR_FN float mr_complex_angle(struct mr_complex a)
{
    return atan2f(a.im, a.re);
}

#endif
