/* Sample formats, and copies of samples by a whole group. */
#ifndef MILLRACE_STAGES_SIGNAL_SAMPLES_H
#define MILLRACE_STAGES_SIGNAL_SAMPLES_H

#include "fft.h"

/* Loads that each thread has in flight. The compiler cannot move a load above a store that may
 * alias it, so every copy here loads a batch and then stores it. */
#define COPY_DEPTH 16U
#define DECODE_DEPTH 8U

enum sample_format { CF32, F32, CI16, CI8, CU8 }; /* as in SIGNAL_OPTIONS */

/* Where a copy puts samples: an array, a ring or a tile. */
struct target {
    struct cf32 *data;
    uint32_t mask; /* of a ring's indices, or all ones */
    bool is_tile;
    const float *window; /* or NULL */
    uint32_t window_mask;
};

MR_FN uint32_t sample_bytes(uint32_t format)
{
    return format == CF32 ? 8 : format == F32 || format == CI16 ? 4 : 2;
}

MR_FN float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Bits beyond the sample are ignored. */
MR_FN struct cf32 sample_decode(uint32_t format, uint64_t bits)
{
    uint32_t low = (uint32_t)bits;
    if (format == CF32 || format == F32)
        return cf32_make(float_from_bits(low),
                         format == CF32 ? float_from_bits((uint32_t)(bits >> 32)) : 0);
    if (format == CI16)
        return cf32_make((float)(int16_t)low * (1.0F / 32768),
                         (float)(int16_t)(low >> 16) * (1.0F / 32768));
    /* Flipping the sign bit makes a signed byte an unsigned one, about 128. */
    float middle = format == CI8 ? 128 : 127.5F;
    low ^= format == CI8 ? 0x8080 : 0;
    return cf32_make(((float)(low & 255) - middle) * (1.0F / 128),
                     ((float)(low >> 8 & 255) - middle) * (1.0F / 128));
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

/* Exactly `bytes`, from none to seven. */
MR_FN uint64_t load_few(const uint8_t *from, uint32_t bytes)
{
    return bytes ? load_unaligned(from, bytes) & (((uint64_t)1 << 8 * bytes) - 1) : 0;
}

MR_FN struct target target_make(struct cf32 *data, uint32_t mask, bool is_tile)
{
    struct target target = {data, mask, is_tile, NULL, 0};
    return target;
}

MR_FN float target_weight(struct target to, uint32_t index)
{
    return to.window ? to.window[index & to.window_mask] : 1;
}

MR_FN void target_put(struct target to, uint32_t index, struct cf32 value, float weight)
{
    to.data[to.is_tile ? fft_place(index) : index & to.mask] =
        cf32_make(value.re * weight, value.im * weight);
}

MR_FN void samples_clear(const struct mr_call *call, struct target to, uint32_t at, uint32_t end)
{
    ROLLED
    for (uint32_t i = at + mr_lane(call); i < end; i += mr_width(call))
        target_put(to, i, cf32_make(0, 0), 1);
}

/* Copies from[(from_at + i) & from_mask] to at + i. Loads past the end repeat the last sample,
 * so that no branch comes between them. */
MR_FN void samples_copy(const struct mr_call *call, struct target to, uint32_t at,
                        const struct cf32 *from, uint32_t from_at, uint32_t from_mask,
                        uint32_t count)
{
    uint32_t width = mr_width(call);
    ROLLED
    for (uint32_t first = mr_lane(call); first < count; first += COPY_DEPTH * width) {
        struct cf32 held[COPY_DEPTH];
        float weights[COPY_DEPTH];
        UNROLLED
        for (uint32_t k = 0; k < COPY_DEPTH; k++) {
            uint32_t i = first + k * width < count ? first + k * width : count - 1;
            held[k] = from[(from_at + i) & from_mask];
            weights[k] = target_weight(to, at + i);
        }
        UNROLLED
        for (uint32_t k = 0; k < COPY_DEPTH; k++)
            if (first + k * width < count)
                target_put(to, at + first + k * width, held[k], weights[k]);
    }
}

/* Likewise from samples of any format, at any address. */
MR_FN void samples_decode(const struct mr_call *call, struct target to, uint32_t at,
                          const uint8_t *from, uint32_t format, uint32_t count)
{
    if (format == CF32 && (uintptr_t)from % sizeof(struct cf32) == 0) {
        samples_copy(call, to, at, (const struct cf32 *)from, 0, UINT32_MAX, count);
        return;
    }
    uint32_t width = mr_width(call), bytes = sample_bytes(format);
    ROLLED
    for (uint32_t first = mr_lane(call); first < count; first += DECODE_DEPTH * width) {
        uint64_t held[DECODE_DEPTH];
        float weights[DECODE_DEPTH];
        UNROLLED
        for (uint32_t k = 0; k < DECODE_DEPTH; k++) {
            uint32_t i = first + k * width < count ? first + k * width : count - 1;
            held[k] = load_unaligned(from + (uint64_t)i * bytes, bytes);
            weights[k] = target_weight(to, at + i);
        }
        UNROLLED
        for (uint32_t k = 0; k < DECODE_DEPTH; k++)
            if (first + k * width < count)
                target_put(to, at + first + k * width, sample_decode(format, held[k]), weights[k]);
    }
}

#endif
