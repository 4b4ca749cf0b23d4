#include "reader.h"

#include "lend.h"
#include "writer.h"
#include <runtime/launch/process.h>

#include <limits.h>
#include <stdlib.h>

int mr_reader_open(mr_pipeline *pipeline, unsigned what, mr_reader **out)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a sink");
    if (rc < 0)
        return rc;
    if (what >= 2 * MR_READ_DEAD_LETTERS)
        return mr_fail(MR_EINVAL, "%u is not a set of mr_read", what);
    if (what > MR_READ_DEAD_LETTERS)
        return mr_fail(MR_EINVAL, "dead letters need a reader of their own");
    if (pipeline->reader_count == MR_MAX_READERS)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d sinks", MR_MAX_READERS);
    if (pipeline->shm_client && what & MR_READ_ON_DEVICE &&
        (rc = mr_shm_client_open_device(pipeline)) < 0)
        return rc;
    mr_reader *reader = mr_allocate_lines(sizeof *reader);
    if (!reader)
        return mr_fail(MR_ENOMEM, "no memory for a reader");
    pthread_mutex_init(&reader->loans.mutex, NULL);
    rc = mr_waker_open(&reader->waker);
    reader->parts = malloc(MR_PART_CAPACITY * sizeof *reader->parts);
    if (rc < 0 || !reader->parts) {
        mr_reader_free(reader);
        return rc < 0 ? rc : mr_fail(MR_ENOMEM, "no memory for a reader");
    }
    reader->pipeline = pipeline;
    reader->parts_end = MR_PART_CAPACITY;
    reader->what =
        what == MR_READ_VERDICTS || what == MR_READ_DEAD_LETTERS ? what : what | MR_READ_OUTPUTS;
    reader->branch = mr_takes_dead_letters(reader) ? 0 : pipeline->branch_count;
    pipeline->has_device_reader |= (what & MR_READ_ON_DEVICE) != 0;
    pipeline->readers[pipeline->reader_count++] = reader;
    *out = reader;
    return 0;
}

bool mr_readers_want_bytes(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        if ((pipeline->readers[i]->what & (MR_READ_OUTPUTS | MR_READ_ON_DEVICE)) == MR_READ_OUTPUTS)
            return true;
    return false;
}

void mr_reader_attach(mr_reader *reader)
{
    const mr_pipeline *pipeline = reader->pipeline;
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        mr_cursor_start(&reader->cursors[i], &pipeline->writers[i]->lane, (struct mr_tally){0},
                        reader->branch);
}

void mr_reader_free(mr_reader *reader)
{
    mr_waker_close(&reader->waker);
    pthread_mutex_destroy(&reader->loans.mutex);
    free(reader->parts);
    free(reader);
}

/* ---- Releasing ---- */

void mr_reader_free_up_to(mr_reader *reader, const uint64_t *ends)
{
    mr_pipeline *pipeline = reader->pipeline;
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        _Atomic uint64_t *released = &reader->posts[i].released;
        /* [release] Gives the messages' space back to the writer. */
        if (atomic_load_explicit(released, memory_order_relaxed) != ends[i])
            atomic_store(released, ends[i]);
    }
    /* Any writer may be waiting for the pool, which all queues share. */
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        mr_waker_wake(&pipeline->writers[i]->waker);
}

void mr_reader_release(mr_reader *reader)
{
    if (mr_is_inherited(reader->pipeline))
        return;
    reader->has_loans = false;
    reader->parts_lent = 0;
    if (reader->what & MR_READ_ON_DEVICE) {
        mr_loans_return(reader, MR_ALL, NULL);
        return;
    }
    uint64_t ends[MR_MAX_QUEUES];
    for (uint32_t i = 0; i < reader->pipeline->writer_count; i++)
        ends[i] = reader->cursors[i].tally.sequence;
    mr_reader_free_up_to(reader, ends);
}

int mr_reader_release_after(mr_reader *reader, unsigned borrows, void *stream)
{
    int rc = mr_require_own(reader->pipeline);
    if (rc == 0 && !(reader->what & MR_READ_ON_DEVICE))
        return mr_fail(MR_EINVAL, "only a reader with MR_READ_ON_DEVICE releases after a stream");
    return rc < 0 ? rc : mr_loans_return(reader, borrows, &stream);
}

/* ---- Borrowing ---- */

/* Leaves the descriptor unready until there is news, which may be at once. */
static void arm(mr_reader *reader)
{
    mr_pipeline *pipeline = reader->pipeline;
    uint64_t seen = 0;
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        seen += reader->cursors[i].tally.sequence;
    atomic_store(&reader->seen, seen);
    mr_waker_arm(&reader->waker);
    struct mr_progress progress = mr_pipeline_progress(pipeline);
    if (progress.delivered > seen || mr_reader_has_ended(reader) || pipeline->phase >= MR_SEALED)
        mr_waker_wake(&reader->waker);
    else if (progress.accepted > seen)
        mr_waker_wake(&pipeline->control_waker);
}

int mr_reader_fd(mr_reader *reader)
{
    if (mr_is_inherited(reader->pipeline))
        return mr_require_own(reader->pipeline);
    if (!reader->has_fd && reader->pipeline->phase == MR_CONFIGURING)
        mr_waker_arm(&reader->waker);
    else if (!reader->has_fd)
        arm(reader);
    reader->has_fd = true;
    return reader->waker.fd;
}

int mr_reader_borrow(mr_reader *reader, struct mr_message *messages, size_t capacity,
                     int timeout_ms)
{
    if (capacity == 0)
        return mr_fail(MR_EINVAL, "a borrow needs room for at least one message");
    int rc = mr_pipeline_require_started(reader->pipeline, "reading from it");
    if (rc == 0 && reader->what & MR_READ_ON_DEVICE)
        rc = mr_loans_prepare(reader);
    if (rc < 0)
        return rc;
    capacity = mr_min(capacity, INT_MAX);
    rc = mr_lend(reader, messages, capacity);
    uint64_t deadline_ns = rc == MR_EAGAIN && timeout_ms ? mr_deadline_ns(timeout_ms) : 0;
    while (rc == MR_EAGAIN && deadline_ns) {
        struct mr_spin spin = {.shares_cores = reader->pipeline->device.shares_cores};
        while (rc == MR_EAGAIN && mr_spin(&spin))
            rc = mr_lend(reader, messages, capacity);
        if (rc != MR_EAGAIN || mr_clock_ns() >= deadline_ns)
            break;
        arm(reader);
        mr_waker_sleep(&reader->waker, deadline_ns);
    }
    if (reader->has_fd && (rc == MR_EAGAIN || (rc > 0 && (size_t)rc < capacity)))
        arm(reader);
    else if (reader->has_fd)
        mr_waker_wake(&reader->waker);
    return rc == MR_EAGAIN ? mr_fail_quickly(rc, "there is nothing to borrow yet") : rc;
}

int mr_reader_borrow_batch(mr_reader *reader, struct mr_message *messages, size_t capacity,
                           size_t *stride, int timeout_ms)
{
    if (reader->what & MR_READ_VERDICTS)
        return mr_fail(MR_EINVAL, "a batch holds outputs alone; give verdicts their own reader");
    if (mr_takes_dead_letters(reader))
        return mr_fail(MR_EINVAL, "a batch holds outputs alone; borrow dead letters singly");
    struct mr_batch batch = {0};
    reader->batch = &batch;
    int rc = mr_reader_borrow(reader, messages, capacity, timeout_ms);
    reader->batch = NULL;
    *stride = batch.stride;
    return rc;
}
