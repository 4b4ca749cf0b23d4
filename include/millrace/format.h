/* What a stream holds. A source or a writer declares it, and it travels down the chain to the
 * sinks. For hosts and stages alike. */
#ifndef MILLRACE_FORMAT_H
#define MILLRACE_FORMAT_H

#ifndef __CUDACC_RTC__
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#else
#include "detail/standard.h"
#endif

/* An element's type is one of these, perhaps with MR_COMPLEX, plus the bytes of one number. */
#define MR_SIGNED 0x10
#define MR_UNSIGNED 0x20
#define MR_FLOATING 0x40
#define MR_COMPLEX 0x80 /* two numbers: I, then Q */

/* Numbers are in the host's byte order. */
enum mr_element {
    MR_UNTYPED = 0, /* nothing says what the bytes are */
    MR_I8 = MR_SIGNED | 1,
    MR_I16 = MR_SIGNED | 2,
    MR_I32 = MR_SIGNED | 4,
    MR_I64 = MR_SIGNED | 8,
    MR_U8 = MR_UNSIGNED | 1,
    MR_U16 = MR_UNSIGNED | 2,
    MR_U32 = MR_UNSIGNED | 4,
    MR_U64 = MR_UNSIGNED | 8,
    MR_F16 = MR_FLOATING | 2,
    MR_F32 = MR_FLOATING | 4,
    MR_F64 = MR_FLOATING | 8,
    MR_CI8 = MR_COMPLEX | MR_I8,
    MR_CI16 = MR_COMPLEX | MR_I16,
    MR_CI32 = MR_COMPLEX | MR_I32,
    MR_CI64 = MR_COMPLEX | MR_I64,
    MR_CU8 = MR_COMPLEX | MR_U8,
    MR_CU16 = MR_COMPLEX | MR_U16,
    MR_CU32 = MR_COMPLEX | MR_U32,
    MR_CU64 = MR_COMPLEX | MR_U64,
    MR_CF16 = MR_COMPLEX | MR_F16,
    MR_CF32 = MR_COMPLEX | MR_F32,
    MR_CF64 = MR_COMPLEX | MR_F64,
};

/* The bytes of one number, and of a whole element. Both are 0 for MR_UNTYPED. */
#define MR_NUMBER_BYTES(element) (15U & (uint32_t)(element))
#define MR_ELEMENT_BYTES(element) (MR_NUMBER_BYTES(element) << ((uint32_t)(element) >> 7 & 1))

/* For mr_format.spectrum. Rows are powers or complex channels, in the order of an FFT's bins
 * unless shifted. */
#define MR_IS_SPECTRUM 1
#define MR_IS_SHIFTED 2  /* zero frequency is in the middle */
#define MR_IS_MIRRORED 4 /* the samples were real, so negative frequencies repeat the others */
#define MR_IS_DECIBELS 8
#define MR_HAS_CHANNELS 16 /* complex channels alternate, but have been cut into other rows */
#define MR_HAS_OVERLAP 32  /* samples are repeated, and row_samples does not say how many */

/* All zeros says nothing. */
struct mr_format {
    uint32_t element;      /* an enum mr_element */
    uint32_t row_elements; /* in each message; 0: a stream, which may be cut anywhere */
    double sample_rate;    /* elements a second; 0: unknown */
    bool has_packets;      /* tags describe packets, as in packet.h */
    bool has_link_type;
    uint16_t link_type; /* a LINKTYPE_ number; of the first interface, if there are several */
    /* Messages are a detector's, as in frame.h. With an `element`, their last part holds what a
     * stage has made of the pixels. */
    bool has_frames;
    uint8_t spectrum;     /* MR_IS_SPECTRUM and the other flags above */
    uint16_t image_width; /* where a message's row_elements are an image; 0: unknown */
    uint32_t row_samples; /* of the input to rows, from one row to the next; 0: unknown */
    float input_rate;     /* of a spectrum's input, in samples a second; 0: unknown */
};

#ifndef __CUDACC_RTC__ /* the rest is for the host */

/* Whether messages repeat samples of those before. */
static inline bool mr_format_overlaps(const struct mr_format *format)
{
    if (format->spectrum)
        return format->spectrum & MR_HAS_OVERLAP;
    return format->row_samples && format->row_samples < format->row_elements;
}

#define MR_ELEMENT_NAMES                                                                           \
    "i8|i16|i32|i64|u8|u16|u32|u64|f16|f32|f64|ci8|ci16|ci32|ci64|cu8|cu16|cu32|cu64|cf16|cf32|"   \
    "cf64"

struct mr_named_element {
    uint32_t element;
    const char *name;
};

/* In the order of MR_ELEMENT_NAMES, and ended by MR_UNTYPED. */
static inline const struct mr_named_element *mr_named_elements(void)
{
    static const struct mr_named_element all[] = {
        {MR_I8, "i8"},     {MR_I16, "i16"},   {MR_I32, "i32"},         {MR_I64, "i64"},
        {MR_U8, "u8"},     {MR_U16, "u16"},   {MR_U32, "u32"},         {MR_U64, "u64"},
        {MR_F16, "f16"},   {MR_F32, "f32"},   {MR_F64, "f64"},         {MR_CI8, "ci8"},
        {MR_CI16, "ci16"}, {MR_CI32, "ci32"}, {MR_CI64, "ci64"},       {MR_CU8, "cu8"},
        {MR_CU16, "cu16"}, {MR_CU32, "cu32"}, {MR_CU64, "cu64"},       {MR_CF16, "cf16"},
        {MR_CF32, "cf32"}, {MR_CF64, "cf64"}, {MR_UNTYPED, "untyped"},
    };
    return all;
}

/* Such as "ci16". Any number that is no type is "untyped". */
static inline const char *mr_element_name(uint32_t element)
{
    const struct mr_named_element *named = mr_named_elements();
    while (named->element != MR_UNTYPED && named->element != element)
        named++;
    return named->name;
}

/* The type of that name, or MR_UNTYPED. */
static inline uint32_t mr_element_parse(const char *name)
{
    const struct mr_named_element *named = mr_named_elements();
    while (named->element != MR_UNTYPED && strcmp(named->name, name) != 0)
        named++;
    return named->element;
}

#endif

#endif
