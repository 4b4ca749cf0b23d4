/* The common case of writing: messages that are short and of one part. */
#ifndef MILLRACE_RUNTIME_QUEUE_WRITE_PLAIN_H
#define MILLRACE_RUNTIME_QUEUE_WRITE_PLAIN_H

#include "space.h"

#define MR_LEAST_COMMIT_BYTES 3072U /* two such commits fit in a device slot */
#define MR_MOST_COMMIT_BYTES (64U << 10)

static inline bool mr_has_list(const struct mr_message *message)
{
    return message->parts && message->part_count;
}

/* A long burst is committed as it goes, so that work can start. One that is much longer than the
 * writer's usual ones is catching up after a delay, and is cut finer, so that many workers share
 * it. A writer whose bursts are all long has no time for that. */
static inline uint32_t mr_commit_bytes(const mr_writer *writer)
{
    return (uint32_t)mr_min(mr_max(4 * writer->burst_bytes, MR_LEAST_COMMIT_BYTES),
                            MR_MOST_COMMIT_BYTES);
}

/* Puts as many as the space that the writer knows of holds, and one commit should have. Returns how
 * many. */
size_t mr_put_plain(mr_writer *writer, const struct mr_message *messages, size_t count);

#endif
