/* What a reader tells other threads about one queue. Its counts are under a sequence lock, so that
 * reading them never holds up the stream. */
#ifndef MILLRACE_RUNTIME_QUEUE_POST_H
#define MILLRACE_RUNTIME_QUEUE_POST_H

#include "cursor.h"

#define MR_TALLY_WORDS (sizeof(struct mr_tally) / sizeof(uint64_t))
#define MR_FATE_WORDS (sizeof(struct mr_fates) / sizeof(uint64_t))

struct mr_post {
    _Atomic uint64_t released MR_ALIGNED(128);
    uint64_t version MR_ALIGNED(128); /* odd while the counts are being written */
    uint64_t tally[MR_TALLY_WORDS];
    uint64_t fates[MR_FATE_WORDS];
};

/* The reader's thread. */
void mr_post_write(struct mr_post *post, struct mr_cursor *cursor);

/* `fates` may be NULL. Any thread. */
struct mr_tally mr_post_read(const struct mr_post *post, struct mr_fates *fates);

#endif
