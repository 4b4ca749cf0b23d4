/* Pouring: storing past the cache. An ordinary store first fetches its line, which for a ring that
 * is out of the cache takes longer than the store, and fetches nothing that anyone will read. */
#ifndef MILLRACE_RUNTIME_POUR_H
#define MILLRACE_RUNTIME_POUR_H

#include <stdint.h>
#include <string.h>

/* A sanitizer would not see such stores, so it gets ordinary ones, as other processors do. */
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <emmintrin.h>

static inline void mr_pour_16(void *to, const void *from)
{
    _mm_stream_si128(to, _mm_loadu_si128(from));
}

/* What is poured is out of order with every other store until this. It takes about 250 ns. */
static inline void mr_pour_end(void)
{
    _mm_sfence();
}
#else
static inline void mr_pour_16(void *to, const void *from)
{
    memcpy(to, from, 16);
}

static inline void mr_pour_end(void)
{
}
#endif

/* `to` is aligned to 16, and `size` is at least that. The padding is poured too, as zeros, since
 * one ordinary store would fetch the line after all. */
static inline void mr_pour(uint8_t *restrict to, const uint8_t *restrict from, size_t size)
{
    size_t at = 0;
    for (; at + 64 <= size; at += 64) {
        mr_pour_16(to + at, from + at);
        mr_pour_16(to + at + 16, from + at + 16);
        mr_pour_16(to + at + 32, from + at + 32);
        mr_pour_16(to + at + 48, from + at + 48);
    }
    for (; at + 16 <= size; at += 16)
        mr_pour_16(to + at, from + at);
    if (at == size)
        return;
    uint8_t end[32] = {0};
    memcpy(end, from + size - 16, 16);
    mr_pour_16(to + at, end + 16 - (size - at));
}

#endif
