/* How a writer finds space for a message, in its rings or in the pool. */
#ifndef MILLRACE_RUNTIME_QUEUE_SPACE_H
#define MILLRACE_RUNTIME_QUEUE_SPACE_H

#include "writer.h"

#define MR_EAGER_MOST_BYTES 16384U /* of an output buffer in the eager ring */
#define MR_PREFETCH_DESCRIPTORS 96

/* What a message asks of a queue. Its span holds its parts, padded, and their table. */
struct mr_request {
    uint64_t payload_bytes, span_bytes, parts;
    uint64_t tag, time_ns;
};

static inline uint64_t mr_time_of(const struct mr_message *message, uint64_t now_ns)
{
    if (!message->time_ns)
        return now_ns;
    return message->time_ns == MR_TIME_ZERO ? 0 : message->time_ns;
}

/* The registers of a writer's loop. Where a processor does not speculate past stores, as under some
 * hypervisors, an address that is loaded holds up every later load. */
struct mr_reservations {
    struct mr_descriptor *descriptor;
    uint8_t *bytes;
    uint32_t at, output_at, eager_at;
    struct mr_space space;
    uint32_t eager_bytes;
};

static inline struct mr_reservations mr_reservations_begin(const mr_writer *writer)
{
    const struct mr_queue *queue = writer->queue;
    return (struct mr_reservations){
        .descriptor = &queue->view.descriptors[queue->next.index & queue->view.entry_mask],
        .bytes = queue->view.host_bytes + (queue->next.at & (queue->view.ring_bytes - 1)),
        .at = queue->next.at,
        .output_at = queue->next.output_at,
        .eager_at = writer->eager.at,
        .space = queue->space,
        .eager_bytes = writer->eager.bytes,
    };
}

static inline bool mr_space_holds(struct mr_space space, uint64_t size, uint64_t output_bytes)
{
    return space.entries && mr_padded(size) <= space.bytes && output_bytes <= space.output_bytes;
}

/* Describes the next message, which the space must hold, and returns the place for its bytes. */
static inline uint8_t *mr_reservations_take(struct mr_reservations *reservations, uint32_t size,
                                            uint32_t parts, uint32_t output_bytes, uint64_t tag,
                                            uint64_t time_ns)
{
    uint32_t bytes = (uint32_t)mr_padded(size), eager_at = 0;
    if (output_bytes - 1 < mr_min(reservations->eager_bytes, MR_EAGER_MOST_BYTES)) {
        eager_at = reservations->eager_at % MR_EAGER_RING_BYTES / sizeof(struct mr_vector);
        reservations->eager_at += output_bytes;
        reservations->eager_bytes -= output_bytes;
    }
    /* As words, since a compiler would merge the bit fields with what is there, and wait for it. */
    struct mr_vector *words = (struct mr_vector *)reservations->descriptor;
    words[0] = (struct mr_vector){tag, time_ns};
    words[1] =
        (struct mr_vector){reservations->at | (uint64_t)size << 32,
                           reservations->output_at | (uint64_t)(parts | eager_at << 18) << 32};
    __builtin_prefetch(reservations->descriptor++ + MR_PREFETCH_DESCRIPTORS, 1);
    reservations->at += bytes;
    reservations->output_at += output_bytes;
    reservations->space.entries--;
    reservations->space.bytes -= bytes;
    reservations->space.output_bytes -= output_bytes;
    reservations->bytes += bytes;
    return reservations->bytes - bytes;
}

/* With several queues: records where the newest `count` messages are. */
void mr_record_placements(mr_writer *writer, uint32_t count);

static inline void mr_reservations_end(mr_writer *writer,
                                       const struct mr_reservations *reservations)
{
    struct mr_queue *queue = writer->queue;
    uint32_t count = queue->space.entries - reservations->space.entries;
    queue->next =
        (struct mr_position){queue->next.index + count, reservations->at, reservations->output_at};
    queue->space = reservations->space;
    writer->eager.at = reservations->eager_at;
    writer->eager.bytes = reservations->eager_bytes;
    writer->reserved += count;
    if (writer->placements)
        mr_record_placements(writer, count);
}

void mr_eager_space_find(mr_writer *writer);

/* Before a call's first message, once writer->time_ns is set. */
static inline void mr_eager_space_keep_up(mr_writer *writer)
{
    if (writer->eager.bytes < MR_EAGER_MOST_BYTES && writer->time_ns >= writer->eager.retry_ns)
        mr_eager_space_find(writer);
}

/* Updates writer->released. Fails if the writer is closed. */
int mr_look_at_readers(mr_writer *writer);

/* With several queues: picks the one for the next messages. */
void mr_deal(mr_writer *writer);

/* Describes the writer's next message, of any kind, and gives the place for its bytes. Or fails,
 * which for MR_EAGAIN leaves no message. */
int mr_reserve(mr_writer *writer, const struct mr_request *request, uint8_t **data);

/* The same for a message of one part that was reserved as `before`, needs no more space now, and
 * starts no later in the rings. So it cannot fail. */
uint8_t *mr_reserve_again(mr_writer *writer, const struct mr_request *request,
                          const struct mr_descriptor *before);

/* Goes on trying after MR_EAGAIN. With a deadline of 0 it only arms the writer's descriptor. */
int mr_reserve_by(mr_writer *writer, const struct mr_request *request, uint64_t deadline_ns,
                  uint8_t **data);

#endif
