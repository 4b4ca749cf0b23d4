/* The benchmark's messages. Message n is a fixed pattern with n in its first and last 8 bytes.
 * `size` is a multiple of 8, and `mask` is what the stage has done to every word. The checks are
 * inline, or they would take as long as what is measured. */
#ifndef MILLRACE_BENCH_MESSAGE_H
#define MILLRACE_BENCH_MESSAGE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define PATTERN_WORDS 8192 /* repeated in a longer message */
#define FLIPPED UINT64_MAX

extern uint64_t message_pattern[PATTERN_WORDS];

void message_fill(void *data, size_t size, uint64_t number);
_Noreturn void message_reject(uint64_t number, const char *what);

static inline void message_stamp(void *data, size_t size, uint64_t number)
{
    memcpy(data, &number, 8);
    memcpy((char *)data + size - 8, &number, 8);
}

static inline uint64_t message_word(const void *data, size_t index)
{
    uint64_t word;
    memcpy(&word, (const char *)data + 8 * index, 8);
    return word;
}

static inline bool message_has_stamps(const void *data, size_t size, uint64_t number, uint64_t mask)
{
    return (message_word(data, 0) ^ mask) == number &&
           (message_word(data, size / 8 - 1) ^ mask) == number;
}

static inline bool message_has_pattern(const void *data, size_t size, uint64_t mask)
{
    uint64_t difference = 0;
    /* The inner loop has no remainder in it, so that the compiler vectorises it. */
    for (size_t lap = 0, last = size / 8 - 1; lap < last; lap += PATTERN_WORDS) {
        size_t end = last - lap < PATTERN_WORDS ? last - lap : PATTERN_WORDS;
        for (size_t i = lap == 0; i < end; i++)
            difference |= message_word(data, lap + i) ^ mask ^ message_pattern[i];
    }
    return difference == 0;
}

static inline bool message_is(const void *data, size_t size, uint64_t number, uint64_t mask)
{
    return message_has_stamps(data, size, number, mask) &&
           (size == 64 ? message_has_pattern(data, 64, mask)
                       : message_has_pattern(data, size, mask));
}

static inline void message_check(const void *data, size_t size, uint64_t number, uint64_t mask)
{
    if (!message_is(data, size, number, mask))
        message_reject(number, "bytes");
}

static inline void message_check_stamps(const void *data, size_t size, uint64_t number,
                                        uint64_t mask)
{
    if (!message_has_stamps(data, size, number, mask))
        message_reject(number, "stamps");
}

#endif
