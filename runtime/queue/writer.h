/* A writer: the one thread's end of a queue. */
#ifndef MILLRACE_RUNTIME_QUEUE_WRITER_H
#define MILLRACE_RUNTIME_QUEUE_WRITER_H

#include "latency.h"
#include "queue.h"
#include <runtime/pipeline/pipeline.h>

#include <millrace/format.h>

#define MR_KNOWN_SIZES 2048

/* Places in a queue's rings. All run freely, and are masked at use. */
struct mr_position {
    uint64_t sequence;
    uint32_t at, room_at;
};

struct mr_writer {
    mr_pipeline *pipeline;
    uint32_t index;
    bool is_for_source;         /* a drain leaves the closing to its source */
    struct mr_endpoint *source; /* or NULL */
    struct mr_format format;    /* as the program has declared it */
    _Atomic uint64_t refused;
    struct mr_waker waker;
    struct mr_host_lane lane;
    struct mr_probes probes;

    /* The owning thread's alone: */
    struct mr_position next MR_ALIGNED(128);
    struct mr_position freed; /* a cached copy of the slowest reader's */
    uint64_t committed;
    uint64_t time_ns, last_commit_ns, last_probe_ns;
    uint64_t next_pause_ns; /* before which it does not hang back */
    uint32_t larges;
    uint32_t looked_at;          /* `next.at` when it last tried to rewind */
    uint32_t lap, express_words; /* of the latest express message */
    bool has_fd;
    uint32_t known_rooms[MR_KNOWN_SIZES]; /* 1 more than the room of one part of each size, or 0 */
};

/* The place of a descriptor, which a message in a sheaf leaves unused. */
static inline struct mr_descriptor *mr_writer_descriptor(const mr_writer *writer, uint64_t sequence)
{
    return &writer->lane.shared.descriptors[sequence & writer->lane.shared.entry_mask];
}

/* As of its latest look at the readers. */
static inline uint64_t mr_writer_spare_entries(const mr_writer *writer)
{
    return writer->lane.shared.entry_mask + 1 - (writer->next.sequence - writer->freed.sequence);
}

uint64_t mr_epoch_ns(void);

/* The time of this call's messages. The clock is read late, so that a pour can drain meanwhile. */
static inline uint64_t mr_writer_time(mr_writer *writer)
{
    if (!writer->time_ns)
        writer->time_ns = mr_epoch_ns();
    return writer->time_ns;
}

/* How many of the queue's messages every reader has released. */
uint64_t mr_writer_released(const mr_writer *writer);

/* Closes the queue and wakes its writer. Any thread; safe in a signal handler. */
void mr_writer_shut(mr_writer *writer);

/* Commits a message of no parts, which asks for a flush. It waits for space. */
int mr_writer_mark(mr_writer *writer, uint64_t marker);

void mr_writer_free(mr_writer *writer);

#endif
