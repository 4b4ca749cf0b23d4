/* Tells kinds of file from their first bytes, so that an error can say what it was given. */
#ifndef MILLRACE_TRANSPORT_MAGIC_H
#define MILLRACE_TRANSPORT_MAGIC_H

#include <stddef.h>
#include <stdint.h>

#define MR_MAGIC_BYTES 16 /* no more are looked at */

enum mr_content {
    MR_HOLDS_MESSAGES = 1,
    MR_HOLDS_SAMPLES = 2,
    MR_HOLDS_A_FILE = 4, /* in compressed form */
    MR_HOLDS_ANYTHING = 7,
};

/* Names a binary format that has one of `contents`, and the way to read it. Else returns NULL. */
const char *mr_magic_describe(const uint8_t *bytes, size_t size, unsigned contents);

/* Fails, saying that the file is not `wanted` ("a capture") and what it looks like. */
int mr_magic_refuse(const char *wanted, const uint8_t *bytes, size_t size);

#endif
