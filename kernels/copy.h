/* Moves bytes. Both ends of a copy are aligned to 16, and so is its size. */
#ifndef MILLRACE_KERNELS_COPY_H
#define MILLRACE_KERNELS_COPY_H

#include "layout.h"

#define MR_DEPTH 4 /* loads that each thread has in flight, in a short copy */

#ifdef __CUDACC__

/* Each thread has `depth` loads in flight. Threads are shifted so that a warp covers whole 128-byte
 * lines, since a part of a line costs the link as much as all of it. `width` is a power of two. */
template <uint32_t depth, bool is_from_host>
MR_FN void mr_copy_deeply(uint32_t lane, uint32_t width, uint8_t *to, const uint8_t *from,
                          uint32_t bytes)
{
    struct mr_vector *target = (struct mr_vector *)to;
    const struct mr_vector *source = (const struct mr_vector *)from;
    uint32_t count = bytes / 16, shift = (uint32_t)((uintptr_t)from / 16 % 8);
    MR_ROLLED
    for (uint32_t first = (lane - shift) & (width - 1); first < count; first += depth * width) {
        struct mr_vector held[depth] = {};
        for (uint32_t k = 0, i = first; k < depth; k++, i += width)
            if (i < count)
                held[k] = is_from_host ? mr_load_fresh(&source[i]) : source[i];
        for (uint32_t k = 0, i = first; k < depth; k++, i += width)
            if (i < count)
                target[i] = held[k];
    }
}

#define mr_copy mr_copy_deeply<MR_DEPTH, false>
#define mr_copy_from_host mr_copy_deeply<8, true>

#else

/* Each thread copies a run of its own. A mailbox's rings are copied onto themselves. */
MR_FN void mr_copy(uint32_t lane, uint32_t width, uint8_t *to, const uint8_t *from, uint32_t bytes)
{
    uint64_t begin = (uint64_t)bytes * lane / width, end = (uint64_t)bytes * (lane + 1) / width;
    if (begin < end && to != from)
        memcpy(to + begin, from + begin, end - begin);
}

#define mr_copy_from_host mr_copy

#endif

#endif
