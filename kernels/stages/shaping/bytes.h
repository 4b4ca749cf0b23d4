/* What the stages that only move bytes share. Each has the text option `format`, and the table
 * `element`. */
#ifndef MILLRACE_STAGES_SHAPING_BYTES_H
#define MILLRACE_STAGES_SHAPING_BYTES_H

#include "../signal/samples.h"

#define WORDS_DEPTH 8U /* loads that each thread has in flight */

/* Copies between any addresses, as one of `width` threads. It touches no byte outside the two
 * ranges, so others may be writing their neighbours. For that, the first and last 8 to 15 bytes go
 * singly. */
MR_NOINLINE_FN void bytes_copy(uint32_t lane, uint32_t width, uint8_t *to, const uint8_t *from,
                               uint32_t size)
{
    typedef uint64_t __attribute__((may_alias)) word;
    uint32_t head = (uint32_t)mr_min(15 - ((uintptr_t)to + 7) % 8, size);
    uint32_t count = size - head < 16 ? 0 : (size - head) / 8 - 1;
    MR_ROLLED
    for (uint32_t first = lane; first < count; first += WORDS_DEPTH * width) {
        uint64_t held[WORDS_DEPTH];
        MR_UNROLLED
        for (uint32_t k = 0; k < WORDS_DEPTH; k++)
            held[k] = load_unaligned(from + head + 8 * mr_min(first + k * width, count - 1), 8);
        MR_UNROLLED
        for (uint32_t k = 0; k < WORDS_DEPTH; k++)
            if (first + k * width < count)
                ((word *)(to + head))[first + k * width] = held[k];
    }
    MR_ROLLED
    for (uint32_t i = lane; i < size - 8 * count; i += width) {
        uint32_t at = i < head ? i : i + 8 * count;
        to[at] = from[at];
    }
}

/* Later stages count on the alignment of their input, so other pieces of a part are copied. */
MR_FN bool may_forward(const uint8_t *data)
{
    return (uintptr_t)data % sizeof(struct mr_vector) == 0;
}

/* Like mr_rewrite(), with a piece of the input for the new bytes. */
MR_FN void emit_forwarded(struct mr_call *call, uint32_t offset, uint32_t size)
{
    for (uint32_t index = 0; index < mr_part_count(call); index++) {
        if (index == mr_input_index(call))
            mr_forward_range(call, index, offset, size);
        else
            mr_forward(call, index);
    }
    mr_emit(call);
}

MR_FN uint32_t element_of(const struct mr_call *call)
{
    return *(const uint32_t *)mr_option(call, element).data;
}

/* 1 for a stream of no known type. */
MR_FN uint32_t sample_bytes(const struct mr_call *call)
{
    return (uint32_t)mr_max(MR_ELEMENT_BYTES(element_of(call)), 1);
}

#ifndef __CUDACC__

#include <inttypes.h>

static inline int check_within(struct mr_setup *setup, const char *name, int64_t value,
                               int64_t least, int64_t most)
{
    if (value >= least && value <= most)
        return 0;
    return setup->fail(setup, "%s: %" PRId64 " is not from %" PRId64 " to %" PRId64, name, value,
                       least, most);
}

/* Declares the type that format= names, or else the stream's. Standard input and tcp: are then read
 * as raw bytes, and not as lines. */
static inline int keep_format(struct mr_setup *setup, struct mr_stage_options *options)
{
    const char *name = options->format.size ? (const char *)options->format.data : "";
    uint32_t given = mr_element_parse(name);
    if (*name && !given)
        return setup->fail(setup, "format: '%s' is not one of " MR_ELEMENT_NAMES, name);
    uint32_t *element = setup->allocate(setup, sizeof *element);
    if (!element)
        return setup->fail(setup, "no memory for an option");
    struct mr_format input = setup->input(setup);
    *element = given ? given : input.element;
    options->element = (struct mr_bytes){(const uint8_t *)element, sizeof *element};
    setup->sample_type = input.element ? input.element : MR_U8;
    setup->takes_any_type = !input.element;
    setup->output.element = *element;
    if (!input.element || *element == input.element)
        setup->output.sample_rate = input.sample_rate;
    if (input.spectrum & (MR_IS_SPECTRUM | MR_HAS_CHANNELS) && input.element & MR_COMPLEX)
        setup->output.spectrum = MR_HAS_CHANNELS;
    if (mr_format_overlaps(&input))
        setup->output.spectrum |= MR_HAS_OVERLAP;
    return 0;
}

#endif

#endif
