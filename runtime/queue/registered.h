/* Writers whose messages stay in the application's own memory. */
#ifndef MILLRACE_RUNTIME_QUEUE_REGISTERED_H
#define MILLRACE_RUNTIME_QUEUE_REGISTERED_H

#include "writer.h"

static inline bool mr_region_holds(struct mr_region region, struct mr_part part)
{
    uintptr_t offset = (uintptr_t)part.data - (uintptr_t)region.memory;
    return offset <= region.bytes && part.size <= region.bytes - offset;
}

/* Gives the message's one part, or fails if that is not in the writer's region. */
int mr_region_find(const mr_writer *writer, const struct mr_message *message, struct mr_part *out);

/* Pins the region of each writer that has one. */
int mr_regions_pin(const struct mr_path *path, struct mr_arena *arena);

/* Readers are lent a message's bytes from the region, and its verdict says that those are free. So
 * a reader of verdicts stays behind the readers of bytes. This is how far it may go in a source. */
uint64_t mr_verdicts_end(const mr_reader *reader, const mr_writer *writer);

/* Wakes the readers that may be waiting behind this one. */
void mr_verdict_readers_wake(const mr_reader *ahead);

#endif
