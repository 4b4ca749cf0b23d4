/* Finds how an existing output ends, and mends an end that a crash tore, so that a reader reaches
 * what is appended. */
#ifndef MILLRACE_TRANSPORT_TAIL_H
#define MILLRACE_TRANSPORT_TAIL_H

#include "channel.h"
#include "compression.h"

#define MR_TAIL_FIRST_BYTES 1024
#define MR_TAIL_LAST_BYTES 32

/* Sizes are those of the contents, once decompressed, unless they say "stored". */
struct mr_tail {
    uint64_t stored_bytes, size;
    uint8_t first[MR_TAIL_FIRST_BYTES],
        last[MR_TAIL_LAST_BYTES]; /* `last` is filled from its end */
    size_t first_size;

    /* The repair, which the caller may change: keep this much, then add the patch and zeros. */
    uint64_t whole_bytes;
    uint8_t patch[MR_TAIL_LAST_BYTES];
    size_t patch_size, zero_bytes;

    /* Of a compressed file: */
    bool is_in_member;
    uint64_t member_stored_at, member_at, whole_stored_bytes;
};

struct mr_tail_parser {
    /* Returns the size of the unit that `bytes` begin with, or 0 if it is not all there. It is NULL
     * if the contents have no such units. */
    int64_t (*parse)(void *context, const uint8_t *bytes, size_t size);
    /* Whether `first` and `last` prove the contents whole, so that they need not be read. May be
     * NULL. */
    bool (*is_whole)(const struct mr_tail *tail);
};

/* Changes nothing. Damage that is followed by anything but zeros is no torn end, and fails. */
int mr_tail_read(struct mr_tail *tail, const struct mr_channel *channel, enum mr_codec codec,
                 const struct mr_tail_parser *parser, void *context);

/* Makes the repair, and updates stored_bytes. */
int mr_tail_mend(struct mr_tail *tail, struct mr_channel *channel, struct mr_encoder *encoder);

#endif
