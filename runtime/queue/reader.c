#include "reader.h"
#include "lend.h"
#include "registered.h"

#include <limits.h>
#include <stdlib.h>

/* What a release clears of an eager ring. Less can wait until the reader has nothing to do, and so
 * can more. A reader that falls behind thus gets fewer eager outputs, which cost it more time. */
#define LEAST_CLEAR_BYTES 2048U
#define MOST_CLEAR_BYTES 8192U

int mr_reader_make(struct mr_path *path, unsigned what, mr_reader **out)
{
    if (what >= 2 * MR_READ_DEAD_LETTERS)
        return mr_fail(MR_EINVAL, "%u is not a set of mr_read", what);
    if (what > MR_READ_DEAD_LETTERS)
        return mr_fail(MR_EINVAL, "dead letters need a reader of their own");
    if (path->reader_count == MR_MAX_READERS)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d sinks", MR_MAX_READERS);
    mr_reader *reader = mr_allocate_lines(sizeof *reader);
    if (!reader)
        return mr_fail(MR_ENOMEM, "no memory for a reader");
    pthread_mutex_init(&reader->loans.mutex, NULL);
    int rc = mr_waker_open(&reader->waker);
    reader->parts = malloc(MR_PART_CAPACITY * sizeof *reader->parts);
    if (rc < 0 || !reader->parts) {
        mr_reader_free(reader);
        return rc < 0 ? rc : mr_fail(MR_ENOMEM, "no memory for a reader");
    }
    reader->path = path;
    reader->parts_end = MR_PART_CAPACITY;
    reader->what =
        what == MR_READ_VERDICTS || what == MR_READ_DEAD_LETTERS ? what : what | MR_READ_OUTPUTS;
    reader->branch = mr_takes_dead_letters(reader) ? 0 : path->stages->branch_count;
    path->has_device_reader |= (what & MR_READ_ON_DEVICE) != 0;
    path->readers[path->reader_count++] = reader;
    *out = reader;
    return 0;
}

void mr_readers_prepare(struct mr_path *path)
{
    bool has_clearer = false;
    for (uint32_t i = 0; i < path->reader_count; i++) {
        mr_reader *reader = path->readers[i];
        reader->clears_eager_rings = !has_clearer && mr_reads_host_bytes(reader);
        has_clearer |= reader->clears_eager_rings;
        for (uint32_t source = 0; source < path->writer_count; source++)
            reader->cursors[source] = mr_cursor_for(reader, source);
    }
}

void mr_reader_free(mr_reader *reader)
{
    mr_waker_close(&reader->waker);
    pthread_mutex_destroy(&reader->loans.mutex);
    free(reader->parts);
    free(reader);
}

int mr_reader_format(const mr_reader *reader, struct mr_format *out)
{
    int rc = mr_run_require_started(reader->path->run, "asking for a format");
    if (rc == 0)
        *out = mr_format_for(reader);
    return rc;
}

/* ---- Releasing ---- */

static void post_release(mr_reader *reader, uint32_t source, uint64_t end)
{
    _Atomic uint64_t *released = &reader->posts[source].released;
    /* [release] Gives the messages' space back to the writer. */
    if (atomic_load_explicit(released, memory_order_relaxed) != end)
        atomic_store(released, end);
}

/* Any writer may be waiting for the pool, which all queues share. */
static void wake_writers(const struct mr_path *path)
{
    for (uint32_t i = 0; i < path->writer_count; i++)
        mr_waker_wake(&path->writers[i]->waker);
}

void mr_reader_free_up_to(mr_reader *reader, const uint64_t *ends)
{
    for (uint32_t i = 0; i < reader->path->writer_count; i++)
        post_release(reader, i, ends[i]);
    wake_writers(reader->path);
}

/* Puts the sentinel back, up to the latest eager output that all readers of bytes have released, if
 * that is `least_bytes` or more. */
static void clear_eager_ring(const struct mr_path *path, mr_writer *writer, uint32_t least_bytes,
                             uint32_t most_bytes)
{
    uint32_t cleared = atomic_load_explicit(&writer->eager_cleared, memory_order_relaxed);
    uint32_t at = cleared % MR_EAGER_RING_BYTES, bytes = most_bytes;
    for (uint32_t i = 0; i < path->reader_count; i++) {
        if (!mr_reads_host_bytes(path->readers[i]))
            continue;
        uint32_t end = atomic_load_explicit(&path->readers[i]->posts[writer->index].eager_at,
                                            memory_order_acquire);
        bytes =
            (uint32_t)mr_min(bytes, (end * sizeof(struct mr_vector) - at) % MR_EAGER_RING_BYTES);
    }
    if (bytes < least_bytes)
        return;
    uint8_t *ring = writer->queues->view.eager_bytes;
    uint32_t before_wrap = (uint32_t)mr_min(bytes, MR_EAGER_RING_BYTES - at);
    mr_fill_with_sentinel(ring + at, before_wrap);
    mr_fill_with_sentinel(ring, bytes - before_wrap);
    /* [clear] Gives that much of the ring back to the writer. */
    atomic_store_explicit(&writer->eager_cleared, cleared + bytes, memory_order_release);
}

void mr_reader_release(mr_reader *reader)
{
    if (mr_is_inherited(reader->path->run))
        return;
    reader->has_loans = false;
    reader->parts_lent = 0;
    if (reader->what & MR_READ_ON_DEVICE) {
        mr_loans_return(reader, MR_ALL, NULL);
        return;
    }
    const struct mr_path *path = reader->path;
    for (uint32_t i = 0; i < path->writer_count; i++) {
        atomic_store_explicit(&reader->posts[i].eager_at, reader->cursors[i].eager_at,
                              memory_order_release);
        post_release(reader, i, reader->cursors[i].counts.sequence);
    }
    wake_writers(path);
    if (path->has_region)
        mr_verdict_readers_wake(reader);
    reader->has_to_clear = reader->clears_eager_rings;
    /* One that waits on its descriptor may never find itself with nothing to do. */
    uint32_t most_bytes = reader->has_fd ? MR_EAGER_RING_BYTES : MOST_CLEAR_BYTES;
    for (uint32_t i = 0; reader->has_to_clear && i < path->writer_count; i++)
        clear_eager_ring(path, path->writers[i], LEAST_CLEAR_BYTES, most_bytes);
}

int mr_reader_release_after(mr_reader *reader, unsigned borrows, void *stream)
{
    int rc = mr_require_own(reader->path->run);
    if (rc == 0 && !(reader->what & MR_READ_ON_DEVICE))
        return mr_fail(MR_EINVAL, "only a reader with MR_READ_ON_DEVICE releases after a stream");
    return rc < 0 ? rc : mr_loans_return(reader, borrows, &stream);
}

/* ---- Borrowing ---- */

/* A reader that has to wait behind another has as good as seen all that has been delivered. */
static uint64_t count_seen(const mr_reader *reader)
{
    uint64_t seen = 0;
    for (uint32_t i = 0; i < reader->path->writer_count; i++) {
        mr_writer *writer = reader->path->writers[i];
        uint64_t sequence = reader->cursors[i].counts.sequence;
        seen += sequence < mr_verdicts_end(reader, writer) ? sequence : mr_writer_delivered(writer);
    }
    return seen;
}

/* Leaves the descriptor unready until there is news, which may be at once. */
static void arm(mr_reader *reader)
{
    struct mr_path *path = reader->path;
    uint64_t seen = count_seen(reader);
    atomic_store(&reader->seen, seen);
    mr_waker_arm(&reader->waker);
    if (path->has_region)
        atomic_store(&reader->seen, seen = count_seen(reader));
    struct mr_progress progress = mr_path_progress(path);
    if (progress.delivered > seen || mr_reader_has_ended(reader) || path->run->phase >= MR_SEALED)
        mr_waker_wake(&reader->waker);
    else if (progress.accepted > seen)
        mr_waker_wake(&path->run->control_waker);
}

static void use_spare_time(mr_reader *reader)
{
    for (uint32_t i = 0; i < reader->path->writer_count; i++)
        clear_eager_ring(reader->path, reader->path->writers[i], 1, MR_EAGER_RING_BYTES);
    reader->has_to_clear = false;
}

int mr_reader_fd(mr_reader *reader)
{
    if (mr_is_inherited(reader->path->run))
        return mr_require_own(reader->path->run);
    if (!reader->has_fd && reader->path->run->phase == MR_CONFIGURING)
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
    int rc = mr_run_require_started(reader->path->run, "reading from it");
    if (rc == 0 && reader->what & MR_READ_ON_DEVICE)
        rc = mr_loans_prepare(reader);
    if (rc < 0)
        return rc;
    capacity = mr_min(capacity, INT_MAX);
    rc = mr_lend(reader, messages, capacity);
    if (rc == MR_EAGAIN && reader->has_to_clear)
        use_spare_time(reader);
    uint64_t deadline_ns = rc == MR_EAGAIN && timeout_ms ? mr_deadline_ns(timeout_ms) : 0;
    while (rc == MR_EAGAIN && deadline_ns) {
        struct mr_spin spin = {.shares_cores = reader->path->shares_cores};
        while (rc == MR_EAGAIN && mr_spin(&spin))
            rc = mr_lend(reader, messages, capacity);
        if (rc != MR_EAGAIN || mr_clock_ns() >= deadline_ns)
            break;
        arm(reader);
        mr_waker_sleep(&reader->waker, deadline_ns);
        rc = mr_lend(reader, messages, capacity);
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
    struct mr_rows rows = {0};
    reader->rows = &rows;
    int rc = mr_reader_borrow(reader, messages, capacity, timeout_ms);
    reader->rows = NULL;
    *stride = rows.stride;
    return rc;
}
