/* Decompresses gzip data of any number of members, however its bytes are cut. */
#ifndef MILLRACE_TRANSPORT_GZIP_H
#define MILLRACE_TRANSPORT_GZIP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ZLIB_CONST
#include <zlib.h>

struct mr_gzip {
    z_stream stream;
    uint64_t fed_bytes;
    bool is_in_member;
    const char *damage; /* once it is found */
};

enum mr_gzip_guess { MR_GZIP_NO, MR_GZIP_MAYBE, MR_GZIP_YES };

/* Judges the start of a file. MAYBE means that all of its few bytes fit. */
enum mr_gzip_guess mr_gzip_guess(const uint8_t *bytes, size_t size);

/* Close takes a struct that is zeroed, too. */
int mr_gzip_open(struct mr_gzip *gzip);
void mr_gzip_close(struct mr_gzip *gzip);

/* The bytes are in use until mr_gzip_read() returns 0. */
void mr_gzip_feed(struct mr_gzip *gzip, const uint8_t *bytes, size_t size);

/* Returns the bytes made, or 0 if it must be fed. It fails only after all that precedes damage. */
int64_t mr_gzip_read(struct mr_gzip *gzip, uint8_t *to, size_t capacity);

/* Fails if the data may not end here. */
int mr_gzip_end(const struct mr_gzip *gzip);

#endif
