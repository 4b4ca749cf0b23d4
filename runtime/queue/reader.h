/* A reader: the other end of all queues. It merges them by taking from each in turn. */
#ifndef MILLRACE_RUNTIME_QUEUE_READER_H
#define MILLRACE_RUNTIME_QUEUE_READER_H

#include "loans.h"
#include "post.h"
#include "rows.h"
#include <runtime/pipeline/pipeline.h>

/* Room for the parts on loan. Only the pages that are used take memory. */
#define MR_PART_CAPACITY (1U << 20)

struct mr_reader {
    mr_pipeline *pipeline;
    unsigned what;
    uint32_t branch;          /* or 0, for all results */
    struct mr_endpoint *sink; /* or NULL */
    struct mr_waker waker;
    _Atomic uint64_t seen; /* messages of all queues that it had passed when it armed the waker */
    struct mr_loans loans; /* of a reader on the device */
    struct mr_post posts[MR_MAX_QUEUES];

    /* The owning thread's alone: */
    struct mr_cursor cursors[MR_MAX_QUEUES];
    uint32_t next_lane;
    struct mr_part *parts; /* of the messages on loan */
    size_t parts_lent, parts_end;
    struct mr_batch *batch; /* while one is being borrowed */
    bool has_loans, has_fd;
};

/* How far the reader has come in a queue. Any thread. */
static inline struct mr_tally mr_reader_tally(const mr_reader *reader, uint32_t lane)
{
    return mr_post_read(&reader->posts[lane], NULL);
}

static inline bool mr_takes_dead_letters(const mr_reader *reader)
{
    return reader->what == MR_READ_DEAD_LETTERS;
}

/* Gives each queue's writer the space of the messages below its count. */
void mr_reader_free_up_to(mr_reader *reader, const uint64_t *ends);

/* Called after a commit. A GPU cannot signal a descriptor, so the control thread has to watch the
 * doorbells for any reader that sleeps. */
static inline void mr_readers_expect_news(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        if (atomic_load(&pipeline->readers[i]->waker.is_armed))
            mr_waker_wake(&pipeline->control_waker);
}

/* Whether any reader takes the bytes of outputs from host memory. */
bool mr_readers_want_bytes(const mr_pipeline *pipeline);

/* Points the cursors at the queues, at the start. */
void mr_reader_attach(mr_reader *reader);

void mr_reader_free(mr_reader *reader);

#endif
