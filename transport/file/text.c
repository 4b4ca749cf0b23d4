#include "text.h"

#include <string.h>

/* A mark comes before any that it begins with. */
static const struct mr_encoding encodings[] = {
    {"UTF-32LE", "\xff\xfe\0\0", "\n\0\0\0", 4, 4}, {"UTF-32BE", "\0\0\xfe\xff", "\0\0\0\n", 4, 4},
    {"UTF-16LE", "\xff\xfe", "\n\0", 2, 2},         {"UTF-16BE", "\xfe\xff", "\0\n", 2, 2},
    {"UTF-8", "\xef\xbb\xbf", "\n", 3, 1},          {"UTF-8", "", "\n", 0, 1},
};

const struct mr_encoding *mr_encoding_of(const uint8_t *bytes, size_t size, bool is_all)
{
    for (const struct mr_encoding *encoding = encodings;; encoding++) {
        if (size >= encoding->mark_bytes &&
            memcmp(bytes, encoding->mark, encoding->mark_bytes) == 0)
            return encoding;
        if (size < encoding->mark_bytes && !is_all && memcmp(bytes, encoding->mark, size) == 0)
            return NULL;
    }
}

const uint8_t *mr_find_newline(const struct mr_encoding *encoding, const uint8_t *from,
                               const uint8_t *end)
{
    size_t unit_bytes = encoding->unit_bytes;
    for (const uint8_t *at = from; (at = memchr(at, '\n', (size_t)(end - at))); at++) {
        const uint8_t *unit = at - (size_t)(at - from) % unit_bytes;
        if ((size_t)(end - unit) >= unit_bytes && memcmp(unit, encoding->newline, unit_bytes) == 0)
            return unit;
    }
    return NULL;
}
