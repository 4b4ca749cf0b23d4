/* Moves bytes across the link. */
#ifndef MILLRACE_KERNELS_COPY_H
#define MILLRACE_KERNELS_COPY_H

#include "sheaf.h"

#define MR_COPY_DEPTH 8 /* loads that each thread has in flight */

/* Both ends are aligned to 16, and so is `bytes`. Threads are shifted so that a warp covers whole
 * 128-byte lines, since a part of a line costs the link as much as all of it. */
MR_FN void mr_copy(uint32_t lane, uint32_t width, uint8_t *to, const uint8_t *from, uint32_t bytes,
                   bool from_host)
{
    struct mr_vector *target = (struct mr_vector *)to;
    const struct mr_vector *source = (const struct mr_vector *)from;
    uint32_t count = bytes / 16, shift = (uint32_t)((uintptr_t)from / 16 % 8);
    for (uint32_t first = (lane + 8 * width - shift) & (width - 1); first < count;
         first += MR_COPY_DEPTH * width) {
        struct mr_vector held[MR_COPY_DEPTH] = {{0, 0}};
        for (uint32_t k = 0, i = first; k < MR_COPY_DEPTH; k++, i += width)
            if (i < count)
                held[k] = from_host ? mr_load_fresh(&source[i]) : source[i];
        for (uint32_t k = 0, i = first; k < MR_COPY_DEPTH; k++, i += width)
            if (i < count)
                target[i] = held[k];
    }
}

/* Reads 32 bytes of host memory. That takes two crossings of the link, one after the other. */
MR_FN void mr_fetch_pair(void *to, const void *from)
{
    struct mr_vector pair[2] = {mr_load_fresh((const struct mr_vector *)from),
                                mr_load_fresh((const struct mr_vector *)from + 1)};
    memcpy(to, pair, sizeof pair);
}

/* Two threads read a descriptor in one crossing. The first gets the tag and the time, and the
 * second the rest. */
MR_FN void mr_fetch_half(const struct mr_descriptor *from, bool is_second,
                         struct mr_descriptor *message)
{
    struct mr_vector half = mr_load_fresh((const struct mr_vector *)from + is_second);
    struct mr_vector none = {0, 0}, both[2] = {is_second ? none : half, is_second ? half : none};
    memcpy(message, both, sizeof both);
}

/* Copies a struct that is aligned to 8, and waits for the group. */
MR_FN void mr_copy_words(struct mr_group group, void *to, const void *from, uint64_t bytes)
{
    for (uint32_t i = group.lane; i < bytes / 8; i += group.width)
        ((mr_word_t *)to)[i] = ((const mr_word_t *)from)[i];
    mr_group_sync(group);
}

#endif
