/* Sample formats, and copies of samples by a whole group. */
#ifndef MILLRACE_STAGES_SIGNAL_SAMPLES_H
#define MILLRACE_STAGES_SIGNAL_SAMPLES_H

#include <millrace/fft.h>

/* Loads that each thread has in flight. The compiler cannot move a load above a store that may
 * alias it, so every copy here loads a batch and then stores it. */
#define COPY_DEPTH 16U

#define MOST_SAMPLE_BYTES 16 /* of cf64, the only type that does not fit in a word */

/* Where a copy puts samples: an array, a ring or a tile. And the threads that copy them. */
struct target {
    struct mr_complex *data;
    uint32_t mask; /* of a ring's indices, or all ones */
    bool is_tile;
    uint32_t lane, width;
    const float *window; /* or NULL */
    uint32_t window_mask;
};

MR_FN uint32_t divided_up(uint32_t count, uint32_t each)
{
    return (count + each - 1) / each;
}

MR_FN float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Integers are scaled to run from -1 to 1. Bits beyond the number are ignored. */
MR_FN float number_decode(uint32_t format, uint64_t bits)
{
    if (format & MR_FLOATING)
        return MR_NUMBER_BYTES(format) == 8 ? (float)mr_bits_double(bits)
                                            : float_from_bits((uint32_t)bits);
    /* Flipping its top bit makes an unsigned number a signed one, about the middle of its range. */
    uint32_t top = (uint32_t)bits << (32 - 8 * MR_NUMBER_BYTES(format));
    top ^= format & MR_UNSIGNED ? 0x80000000U : 0;
    /* The receivers that give cu8 have their zero at 127.5. */
    return (float)(int32_t)top * (1.0F / 2147483648.0F) + (format == MR_CU8 ? 1.0F / 256 : 0);
}

/* For a sample of up to 8 bytes. */
MR_FN struct mr_complex sample_decode(uint32_t format, uint64_t bits)
{
    struct mr_complex sample = {number_decode(format, bits), 0};
    if (format & MR_COMPLEX)
        sample.im = number_decode(format, bits >> 8 * MR_NUMBER_BYTES(format));
    return sample;
}

/* One to eight bytes at any address, and perhaps more above them. It reads the aligned words that
 * hold them, which a part's padding covers. */
MR_FN uint64_t load_unaligned(const uint8_t *from, uint32_t bytes)
{
    typedef uint64_t __attribute__((may_alias)) word;
    uint32_t offset = (uint32_t)((uintptr_t)from % 8);
    const word *words = (const word *)(from - offset);
    uint64_t low = words[0], high = words[offset + bytes > 8];
    return low >> 8 * offset | high << 1 << (63 - 8 * offset);
}

/* One, two, four or eight bytes, at a multiple of that. */
MR_FN uint64_t load_aligned(const uint8_t *from, uint32_t bytes)
{
    typedef uint16_t __attribute__((may_alias)) two;
    typedef uint32_t __attribute__((may_alias)) four;
    typedef uint64_t __attribute__((may_alias)) eight;
    switch (bytes) {
    case 1: return *from;
    case 2: return *(const two *)from;
    case 4: return *(const four *)from;
    default: return *(const eight *)from;
    }
}

/* Exactly `bytes`, from none to seven. */
MR_FN uint64_t load_few(const uint8_t *from, uint32_t bytes)
{
    return bytes ? load_unaligned(from, bytes) & (((uint64_t)1 << 8 * bytes) - 1) : 0;
}

MR_FN struct mr_complex sample_load(uint32_t format, const uint8_t *from)
{
    if (format != MR_CF64)
        return sample_decode(format, load_unaligned(from, MR_ELEMENT_BYTES(format)));
    return mr_complex_make(number_decode(MR_F64, load_unaligned(from, 8)),
                           number_decode(MR_F64, load_unaligned(from + 8, 8)));
}

/* Samples `stride` apart, from `first` on. Those past `last` repeat it, so that no branch comes
 * between their loads. */
struct gather {
    uint32_t first, stride, last;
    uint32_t count; /* a constant, up to COPY_DEPTH */
};

MR_FN void gather_load(struct gather gather, const uint8_t *from, uint32_t bytes, bool is_aligned,
                       uint64_t *held)
{
    MR_UNROLLED
    for (uint32_t k = 0, i = gather.first; k < gather.count; k++, i += gather.stride) {
        const uint8_t *at = from + (uint64_t)(i < gather.last ? i : gather.last) * bytes;
        held[k] = is_aligned ? load_aligned(at, bytes) : load_unaligned(at, bytes);
    }
}

MR_FN void gather_decode(struct gather gather, uint32_t format, const uint64_t *held,
                         struct mr_complex *samples)
{
    MR_UNROLLED
    for (uint32_t k = 0; k < gather.count; k++)
        samples[k] = sample_decode(format, held[k]);
}

/* For any format but cf64, at any address. Each branch has a constant for what would otherwise be
 * asked at every sample. */
MR_FN void gather_read(struct gather gather, const uint8_t *from, uint32_t format,
                       struct mr_complex *samples)
{
    uint64_t held[COPY_DEPTH];
    uint32_t bytes = MR_ELEMENT_BYTES(format);
    if ((uintptr_t)from & (bytes - 1))
        gather_load(gather, from, bytes, false, held);
    else if (bytes == 8)
        gather_load(gather, from, 8, true, held);
    else if (bytes == 4)
        gather_load(gather, from, 4, true, held);
    else if (bytes == 2)
        gather_load(gather, from, 2, true, held);
    else
        gather_load(gather, from, 1, true, held);
    uint32_t integer = format & (MR_UNSIGNED | 7);
    if (format == MR_CF32)
        gather_decode(gather, MR_CF32, held, samples);
    else if (format == MR_F32)
        gather_decode(gather, MR_F32, held, samples);
    else if (format == MR_F64)
        gather_decode(gather, MR_F64, held, samples);
    else if (format & MR_COMPLEX)
        gather_decode(gather, integer | MR_COMPLEX, held, samples);
    else
        gather_decode(gather, integer, held, samples);
}

MR_FN struct target target_make(const struct mr_call *call, struct mr_complex *data, uint32_t mask,
                                bool is_tile)
{
    struct target target = {data, mask, is_tile, mr_lane(call), mr_width(call), NULL, 0};
    return target;
}

MR_FN float target_weight(struct target to, uint32_t index)
{
    return to.window ? to.window[index & to.window_mask] : 1;
}

MR_FN void target_put(struct target to, uint32_t index, struct mr_complex value, float weight)
{
    to.data[to.is_tile ? mr_fft_place(index) : index & to.mask] =
        mr_complex_make(value.re * weight, value.im * weight);
}

MR_FN void samples_clear(struct target to, uint32_t at, uint32_t end)
{
    MR_ROLLED
    for (uint32_t i = at + to.lane; i < end; i += to.width)
        target_put(to, i, mr_complex_make(0, 0), 1);
}

/* Copies from[(from_at + i) & from_mask] to at + i. Loads past the end repeat the last sample,
 * so that no branch comes between them. */
MR_FN void samples_copy(struct target to, uint32_t at, const struct mr_complex *from,
                        uint32_t from_at, uint32_t from_mask, uint32_t count)
{
    uint32_t width = to.width;
    MR_ROLLED
    for (uint32_t first = to.lane; first < count; first += COPY_DEPTH * width) {
        struct mr_complex held[COPY_DEPTH];
        float weights[COPY_DEPTH];
        MR_UNROLLED
        for (uint32_t k = 0; k < COPY_DEPTH; k++) {
            uint32_t i = first + k * width < count ? first + k * width : count - 1;
            held[k] = from[(from_at + i) & from_mask];
            weights[k] = target_weight(to, at + i);
        }
        MR_UNROLLED
        for (uint32_t k = 0; k < COPY_DEPTH; k++)
            if (first + k * width < count)
                target_put(to, at + first + k * width, held[k], weights[k]);
    }
}

/* Likewise from samples of any format, at any address. */
MR_FN void samples_decode(struct target to, uint32_t at, const uint8_t *from, uint32_t format,
                          uint32_t count)
{
    if (format == MR_CF32 && (uintptr_t)from % sizeof(struct mr_complex) == 0) {
        samples_copy(to, at, (const struct mr_complex *)from, 0, UINT32_MAX, count);
        return;
    }
    uint32_t width = to.width, bytes = MR_ELEMENT_BYTES(format);
    if (format == MR_CF64) {
        MR_ROLLED
        for (uint32_t i = to.lane; i < count; i += width)
            target_put(to, at + i, sample_load(MR_CF64, from + (uint64_t)i * bytes),
                       target_weight(to, at + i));
        return;
    }
    MR_ROLLED
    for (uint32_t first = to.lane; first < count; first += COPY_DEPTH * width) {
        const struct gather gather = {first, width, count - 1, COPY_DEPTH};
        struct mr_complex samples[COPY_DEPTH];
        float weights[COPY_DEPTH];
        MR_UNROLLED
        for (uint32_t k = 0; k < COPY_DEPTH; k++)
            weights[k] = target_weight(to, at + first + k * width);
        gather_read(gather, from, format, samples);
        MR_UNROLLED
        for (uint32_t k = 0; k < COPY_DEPTH; k++)
            if (first + k * width < count)
                target_put(to, at + first + k * width, samples[k], weights[k]);
    }
}

#endif
