/* Turns a row's elements into floats, and its results into the output's elements. */
#ifndef MILLRACE_MODEL_NUMBERS_H
#define MILLRACE_MODEL_NUMBERS_H

#include <millrace/setup.h>

MR_FN float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

MR_FN uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MR_FN float float_of_half(uint32_t bits)
{
    uint32_t sign = bits >> 15 << 31, rest = (bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00)
        return float_of_bits(sign | 0x7f800000 | rest);
    return float_of_bits(sign | rest) * 0x1p112F;
}

/* An earlier stage may have left a part at any address. */
MR_NOINLINE_FN float convert_number(const uint8_t *from, uint32_t element)
{
    uint32_t bytes = MR_NUMBER_BYTES(element), spare = 64 - 8 * bytes;
    uint64_t bits = 0;
    for (uint32_t i = 0; i < bytes; i++)
        bits |= (uint64_t)from[i] << 8 * i;
    if (element & MR_UNSIGNED)
        return (float)bits;
    if (element & MR_SIGNED)
        return (float)((int64_t)(bits << spare % 64) >> spare % 64);
    if (bytes == 8)
        return (float)mr_bits_double(bits);
    return bytes == 4 ? float_of_bits((uint32_t)bits) : float_of_half((uint32_t)bits);
}

MR_FN float read_number(const uint8_t *row, uint32_t index, uint32_t element)
{
    if (element == MR_F32 && (uintptr_t)row % sizeof(float) == 0)
        return ((const float *)row)[index];
    return convert_number(row + (size_t)index * MR_NUMBER_BYTES(element), element);
}

MR_FN void write_number(uint8_t *row, uint32_t index, uint32_t element, float value)
{
    if (element == MR_F32)
        ((float *)row)[index] = value;
    else
        ((int64_t *)row)[index] = fabsf(value) < 0x1p63F ? (int64_t)value : INT64_MIN;
}

#endif
