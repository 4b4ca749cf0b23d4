/* The encodings of text that a byte order mark names. */
#ifndef MILLRACE_TRANSPORT_TEXT_H
#define MILLRACE_TRANSPORT_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct mr_encoding {
    const char *name; /* as iconv knows it */
    const char *mark, *newline;
    uint32_t mark_bytes, unit_bytes; /* a newline is one unit */
};

/* The encoding of a text that begins so, which is UTF-8 if it has no mark. Returns NULL if more
 * bytes could change the answer, unless these are `all` that it has. */
const struct mr_encoding *mr_encoding_of(const uint8_t *bytes, size_t size, bool is_all);

/* The first newline at or after `from`, which is at the start of a unit, or NULL. */
const uint8_t *mr_find_newline(const struct mr_encoding *encoding, const uint8_t *from,
                               const uint8_t *end);

#endif
