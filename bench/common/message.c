#include "bench.h"

#include <inttypes.h>

uint64_t message_pattern[PATTERN_WORDS];

__attribute__((constructor)) static void make_pattern(void)
{
    for (uint64_t i = 0; i < PATTERN_WORDS; i++)
        message_pattern[i] = (i + 1) * 0x9e3779b97f4a7c15;
}

void message_fill(void *data, size_t size, uint64_t number)
{
    const size_t step = sizeof message_pattern;
    for (size_t at = 0; at < size; at += step)
        memcpy((char *)data + at, message_pattern, size - at < step ? size - at : step);
    message_stamp(data, size, number);
}

void message_reject(uint64_t number, const char *what)
{
    die("message %" PRIu64 " came back with the wrong %s", number, what);
}
