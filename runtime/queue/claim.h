/* How a writer finds space for a message, in its rings or in the pool. */
#ifndef MILLRACE_RUNTIME_QUEUE_CLAIM_H
#define MILLRACE_RUNTIME_QUEUE_CLAIM_H

#include "writer.h"

#define MR_PREFETCH_BYTES 8192 /* beyond a short burst, whose commit waits for all its lines */
#define MR_PREFETCH_DESCRIPTORS 96
#define MR_LINE_BYTES 64

/* What a message asks of a queue. Its span holds its parts, padded, and their table. */
struct mr_request {
    uint64_t payload_bytes, span_bytes, parts;
    uint64_t tag, time_ns;
};

int mr_claim_check_open(const mr_writer *writer);
int mr_claim_check_limits(const mr_writer *writer, const struct mr_request *request);

uint64_t mr_claim_learn_room(mr_writer *writer, uint64_t size, uint64_t parts);

/* What the stages may make of a message. Working that out takes longer than a short copy. */
static inline uint64_t mr_claim_room(mr_writer *writer, uint64_t size, uint64_t parts)
{
    uint32_t known = parts == 1 && size < MR_KNOWN_SIZES ? writer->known_rooms[size] : 0;
    return __builtin_expect(known != 0, true) ? known - 1
                                              : mr_claim_learn_room(writer, size, parts);
}

/* Describes the writer's next message, and gives the place for its bytes. Or MR_EAGAIN. */
int mr_claim(mr_writer *writer, const struct mr_request *request, uint8_t **data);

/* Goes on trying after MR_EAGAIN. With a deadline of 0 it only arms the writer's descriptor. */
int mr_claim_by(mr_writer *writer, const struct mr_request *request, uint64_t deadline_ns,
                uint8_t **data);

/* Skips to the front of the rings if the queue is empty. A stream that its readers keep up with
 * then stays in the cache, where it is quicker to write. */
void mr_claim_rewind(mr_writer *writer);

/* For a burst that may wait, when its writer knows of no spare entry. If it looked at the readers
 * for each burst that they release, it would slow them by a quarter just when they are the limit.
 * So where a look finds the ring tight, it pauses for them to get ahead. */
void mr_claim_hang_back(mr_writer *writer);

/* The lines of a ring were last read from another core, or across the link. */
static inline void mr_prefetch_descriptor(const struct mr_descriptor *written)
{
    __builtin_prefetch(written + MR_PREFETCH_DESCRIPTORS, 1);
}

static inline void mr_prefetch_line(const uint8_t *written)
{
    __builtin_prefetch(written + MR_PREFETCH_BYTES, 1);
}

#endif
