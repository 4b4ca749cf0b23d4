/* How a writer copies into its ring.
 *
 * Non-temporal copies store past the cache. An ordinary store first fetches its line, which
 * for a ring that is out of the cache takes longer than the store, and fetches nothing that anyone
 * will read.
 *
 * Such stores are out of order with other stores until a locked instruction. The swap of every
 * commit is one, and waits about 250 ns for it. */
#ifndef MILLRACE_RUNTIME_QUEUE_COPY_H
#define MILLRACE_RUNTIME_QUEUE_COPY_H

#include <millrace/millrace.h>

#include <stdbool.h>
#include <string.h>

#define MR_NONTEMPORAL_BYTES 4096 /* fewer do not pay for the wait at the commit */
#define MR_SHORT_BYTES 16384
#define MR_LINE_BYTES 64
#define MR_PREFETCH_BYTES 8192 /* beyond a short burst, whose commit waits for all its lines */

/* A sanitizer would not see such stores, so it gets ordinary ones, as other processors do. */
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <emmintrin.h>

static inline void mr_store_nontemporal(void *to, const void *from)
{
    _mm_stream_si128(to, _mm_loadu_si128(from));
}
#else
static inline void mr_store_nontemporal(void *to, const void *from)
{
    memcpy(to, from, 16);
}
#endif

/* Copies the last `count` of `size` bytes, and zeros up to 16. */
static inline void mr_copy_tail_nontemporal(uint8_t *to, const uint8_t *from, size_t size,
                                            size_t count)
{
    typedef uint64_t pair_t __attribute__((vector_size(16)));
    __extension__ unsigned __int128 tail = 0;
    if (size >= sizeof tail) {
        memcpy(&tail, from + size - sizeof tail, sizeof tail);
        tail >>= 8 * (sizeof tail - count);
    } else {
#pragma GCC unroll 1
        for (size_t i = size; i--;)
            tail = tail << 8 | from[i];
    }
    const pair_t pair = {(uint64_t)tail, (uint64_t)(tail >> 64)};
    mr_store_nontemporal(to, &pair);
}

/* `to` is aligned to 16. The padding is stored too, since one ordinary store would fetch the line
 * after all. */
static inline void mr_copy_nontemporal(uint8_t *restrict to, const uint8_t *restrict from,
                                       size_t size)
{
    size_t at = 0;
    for (; at + 64 <= size; at += 64) {
        mr_store_nontemporal(to + at, from + at);
        mr_store_nontemporal(to + at + 16, from + at + 16);
        mr_store_nontemporal(to + at + 32, from + at + 32);
        mr_store_nontemporal(to + at + 48, from + at + 48);
    }
    for (; at + 16 <= size; at += 16)
        mr_store_nontemporal(to + at, from + at);
    if (at < size)
        mr_copy_tail_nontemporal(to + at, from, size, size - at);
}

/* memcpy() spends longer choosing a method than a short copy takes, and waits for each line that
 * it writes. Over long copies the processor does better by itself. */
static inline void mr_copy_cached(uint8_t *restrict to, const uint8_t *restrict from, size_t size)
{
    if (size < 16 || size > MR_SHORT_BYTES) {
        if (size)
            memcpy(to, from, size);
        return;
    }
    size_t at = 0;
    for (; at + MR_LINE_BYTES <= size; at += MR_LINE_BYTES) {
        __builtin_prefetch(to + at + MR_PREFETCH_BYTES, 1);
        memcpy(to + at, from + at, MR_LINE_BYTES);
    }
    if (at == size)
        return;
    __builtin_prefetch(to + at + MR_PREFETCH_BYTES, 1);
    for (; at + 16 < size; at += 16)
        memcpy(to + at, from + at, 16);
    memcpy(to + size - 16, from + size - 16, 16);
}

__attribute__((always_inline)) static inline void mr_copy_part(uint8_t *to, struct mr_part part,
                                                               bool is_nontemporal)
{
    if (is_nontemporal)
        mr_copy_nontemporal(to, part.data, part.size);
    else
        mr_copy_cached(to, part.data, part.size);
}

#endif
