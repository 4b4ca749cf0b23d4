/* How a writer copies messages into its queue. */
#ifndef MILLRACE_RUNTIME_QUEUE_FILL_H
#define MILLRACE_RUNTIME_QUEUE_FILL_H

#include "writer.h"

#define MR_COMMIT_BYTES (256U << 10) /* a long burst starts across the link before it ends */

static inline uint64_t mr_message_time(const struct mr_message *message, uint64_t now_ns)
{
    return message->time_ns == MR_TIME_ZERO ? 0 : message->time_ns ? message->time_ns : now_ns;
}

/* Fills the writer's latest claim, which is at `data`. */
void mr_fill(const mr_writer *writer, uint8_t *data, const struct mr_message *message,
             uint64_t parts);

/* Claims and fills the first of the messages, for as long as they are short and of one part, and
 * need no wrap and no fresh look at the readers. That takes a fraction of the time. Returns how
 * many. */
size_t mr_fill_plain(mr_writer *writer, const struct mr_message *messages, size_t count);

#endif
