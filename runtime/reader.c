#include "reader.h"

#include "letter.h"
#include "process.h"
#include "step.h"
#include "writer.h"

#include <limits.h>
#include <stdlib.h>

#define PREFETCH_ENTRIES 96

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
    if (pipeline->tether && what & MR_READ_ON_DEVICE && (rc = mr_tether_open_device(pipeline)) < 0)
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

/* ---- Lending ---- */

void mr_reader_free_up_to(mr_reader *reader, const uint64_t *ends)
{
    mr_pipeline *pipeline = reader->pipeline;
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        _Atomic uint64_t *released = &reader->posts[i].released;
        /* [release] Gives the messages' space back to the writer. */
        if (atomic_load_explicit(released, memory_order_relaxed) != ends[i])
            atomic_store(released, ends[i]);
    }
    /* Any writer may be waiting for the pool, which all lanes share. */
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
    uint64_t ends[MR_MAX_LANES];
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

static bool is_flush(const mr_reader *reader, const struct mr_cursor *cursor)
{
    return cursor == &reader->cursors[reader->pipeline->source_count];
}

static struct mr_message heading(const mr_reader *reader, const struct mr_cursor *cursor,
                                 const struct mr_entry *entry, uint16_t status)
{
    bool is_end = is_flush(reader, cursor);
    uint64_t source = is_end ? MR_MARKER_SOURCE(entry->tag) : (uint64_t)(cursor - reader->cursors);
    return (struct mr_message){
        .tag = is_end ? 0 : entry->tag,
        .time_ns = entry->time_ns,
        .sequence = is_end ? reader->cursors[source].tally.sequence : cursor->tally.sequence,
        .word = entry->result.word,
        .source = (uint16_t)source,
        .status = status,
    };
}

static void report_failure(const mr_reader *reader, const struct mr_cursor *cursor,
                           const struct mr_entry *entry)
{
    struct mr_message failed = heading(reader, cursor, entry, MR_FAILED);
    mr_steps_explain(reader->pipeline, failed.source, failed.sequence, entry->result);
    if (is_flush(reader, cursor))
        mr_pipeline_fail(reader->pipeline,
                         mr_fail(MR_EINVAL, "a stage failed to flush source %u", failed.source),
                         MR_STREAMING);
}

/* Lends the entry's next output, unless it ends a batch or its parts do not fit beside those on
 * loan. */
static inline bool lend_output(mr_reader *reader, struct mr_cursor *cursor,
                               const struct mr_entry *entry, struct mr_message *out)
{
    struct mr_part *parts = reader->parts + reader->parts_lent;
    struct mr_place place = {entry->input, entry->input, entry->room};
    if (!cursor->has_express && (reader->batch || reader->what & MR_READ_ON_DEVICE))
        place = mr_cursor_place(cursor, reader->what & MR_READ_ON_DEVICE);
    uint32_t count = 0;
    for (bool is_last = false; !is_last; count++) {
        if (reader->parts_lent + count == reader->parts_end)
            return false;
        struct mr_span span = mr_entry_part(entry, cursor->next_part + count);
        parts[count].data = mr_span_data(place.input, place.room, span);
        parts[count].size = mr_span_size(span);
        is_last = span.size & MR_LAST_PART;
    }
    const void *area = is_flush(reader, cursor) ? place.room : place.area; /* one for each source */
    if (reader->batch &&
        !mr_batch_add(reader->batch, area, cursor->tally.sequence, parts[count - 1]))
        return false;
    *out = heading(reader, cursor, entry, MR_OUTPUT);
    out->parts = parts;
    out->part_count = count;
    out->data = parts[count - 1].data;
    out->size = parts[count - 1].size;
    __builtin_prefetch(out->data);
    reader->parts_lent += count;
    cursor->next_part += count;
    return true;
}

/* The same for a run of entries that are in the ring, and passed with one part or were filtered.
 * That is nearly all, and with everything in registers they take a quarter of the time. */
static size_t lend_plain(mr_reader *reader, struct mr_cursor *cursor,
                         struct mr_message *restrict out, size_t capacity)
{
    const struct mr_lane lane = cursor->lane->shared;
    struct mr_part *restrict parts = reader->parts + reader->parts_lent;
    uint64_t sequence = cursor->tally.sequence, end = mr_min(cursor->end, cursor->abandoned);
    uint16_t source = (uint16_t)(cursor - reader->cursors);
    bool has_fates = reader->pipeline->chain.count > 1 || reader->pipeline->chain.tests;
    size_t count = 0;
    for (; sequence < end && count < capacity; sequence++) {
        const struct mr_descriptor *input = &lane.descriptors[sequence & lane.entry_mask];
        const struct mr_result *result = &lane.results[sequence & lane.entry_mask];
        uint64_t ahead = mr_min(sequence + PREFETCH_ENTRIES, end - 1) & lane.entry_mask;
        __builtin_prefetch(&lane.descriptors[ahead]);
        __builtin_prefetch(&lane.results[ahead]);
        if (result->status == MR_FILTERED)
            continue;
        if (result->parts != 1 || input->large || !mr_cursor_follows(cursor, *result))
            break;
        uint8_t *room =
            lane.host_bytes + lane.ring_bytes + (input->room_at & (lane.ring_bytes - 1));
        const void *data =
            mr_span_data(lane.host_bytes + (input->at & (lane.ring_bytes - 1)), room, result->span);
        __builtin_prefetch(data);
        parts[count] = (struct mr_part){data, result->span.size};
        out[count] = (struct mr_message){data,
                                         result->span.size,
                                         &parts[count],
                                         input->tag,
                                         input->time_ns,
                                         sequence,
                                         1,
                                         result->word,
                                         source,
                                         MR_OUTPUT,
                                         0};
        count++;
    }
    /* A lone stage's fates are the tally itself. */
    for (uint64_t n = cursor->tally.sequence; has_fates && n < sequence; n++)
        mr_cursor_count_fate(cursor, &lane.results[n & lane.entry_mask]);
    cursor->tally.verdicts[MR_FILTERED] += sequence - cursor->tally.sequence - count;
    cursor->tally.verdicts[MR_PASSED] += count;
    cursor->tally.verdicts[MR_OUTPUT] += count;
    cursor->tally.sequence = sequence;
    reader->parts_lent += count;
    return count;
}

static size_t lend_from(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                        size_t capacity)
{
    size_t count = 0;
    while (cursor->tally.sequence < cursor->end) {
        if (reader->what == MR_READ_OUTPUTS && !reader->batch && !cursor->has_express &&
            !is_flush(reader, cursor))
            count += lend_plain(reader, cursor, out + count,
                                mr_min(capacity - count, MR_PART_CAPACITY - reader->parts_lent));
        else if (mr_takes_dead_letters(reader) && !cursor->has_express)
            mr_skip_the_living(cursor);
        if (count == capacity || cursor->tally.sequence == cursor->end)
            break;
        struct mr_entry entry = mr_cursor_entry(cursor);
        while (reader->what & MR_READ_OUTPUTS && cursor->next_part < entry.result.parts) {
            if (count == capacity || !lend_output(reader, cursor, &entry, &out[count]))
                return count;
            count++;
        }
        if (reader->what & MR_READ_VERDICTS && !is_flush(reader, cursor) &&
            mr_cursor_follows(cursor, entry.result)) {
            if (count == capacity)
                return count;
            out[count++] = heading(reader, cursor, &entry, entry.result.status);
        }
        if (mr_takes_dead_letters(reader) && mr_is_dead(entry.result) &&
            !is_flush(reader, cursor)) {
            out[count] = heading(reader, cursor, &entry, entry.result.status);
            if (!mr_lend_as_written(reader, cursor, &out[count]))
                return count;
            count++;
        }
        if (entry.result.status == MR_FAILED && reader == reader->pipeline->readers[0])
            report_failure(reader, cursor, &entry);
        mr_cursor_advance(cursor, &entry);
    }
    return count;
}

/* Whether it has passed all that the first `lanes` have accepted. */
static bool has_passed(const mr_reader *reader, uint32_t lanes)
{
    for (uint32_t i = 0; i < lanes; i++)
        if (reader->cursors[i].tally.sequence < mr_lane_accepted(reader->cursors[i].lane))
            return false;
    return true;
}

/* The last flush comes after all else. A periodic one cannot wait for a stream that goes on. */
static bool must_wait_its_turn(const mr_reader *reader, uint32_t lane)
{
    const mr_pipeline *pipeline = reader->pipeline;
    return lane == pipeline->source_count && pipeline->open_lanes <= 1 && !has_passed(reader, lane);
}

static bool has_ended(const mr_reader *reader)
{
    return reader->pipeline->open_lanes == 0 && has_passed(reader, reader->pipeline->writer_count);
}

static int lend(mr_reader *reader, struct mr_message *out, size_t capacity)
{
    mr_pipeline *pipeline = reader->pipeline;
    bool is_sealed = atomic_load(&pipeline->phase) >= MR_SEALED, has_found = false;
    size_t count = 0;
    for (uint32_t turn = 0; turn < pipeline->writer_count && count < capacity; turn++) {
        uint32_t lane = reader->next_lane;
        struct mr_cursor *cursor = &reader->cursors[lane];
        reader->next_lane = lane + 1 == pipeline->writer_count ? 0 : lane + 1;
        if (!mr_cursor_find(cursor, is_sealed) || must_wait_its_turn(reader, lane))
            continue;
        has_found = true;
        count += lend_from(reader, cursor, out + count, capacity - count);
        mr_post_write(&reader->posts[lane], cursor);
        if (!is_sealed && !mr_takes_dead_letters(reader))
            mr_probes_reach(&pipeline->writers[lane]->probes, cursor->tally.sequence);
        if (count == 0 && cursor->tally.sequence < cursor->end)
            return mr_fail(MR_ESTATE, "%u parts are on loan; release them first", MR_PART_CAPACITY);
        if (count && reader->batch)
            break;
    }
    reader->has_loans |= count > 0;
    if (has_found && reader->what & MR_READ_ON_DEVICE)
        mr_loans_note(reader, count > 0);
    else if (has_found && !reader->has_loans)
        mr_reader_release(reader);
    if (count)
        return (int)count;
    if (!has_ended(reader))
        return MR_EAGAIN;
    int failure = mr_pipeline_failure(pipeline);
    return failure ? failure : mr_fail_quickly(MR_ECLOSED, "the stream has ended");
}

/* ---- Sleeping ---- */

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
    if (progress.delivered > seen || has_ended(reader) || pipeline->phase >= MR_SEALED)
        mr_waker_wake(&reader->waker);
    else if (progress.accepted > seen)
        mr_waker_wake(&pipeline->steward_waker);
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
    rc = lend(reader, messages, capacity);
    uint64_t deadline_ns = rc == MR_EAGAIN && timeout_ms ? mr_deadline_ns(timeout_ms) : 0;
    while (rc == MR_EAGAIN && deadline_ns) {
        struct mr_spin spin = {.shares_cores = reader->pipeline->device.shares_cores};
        while (rc == MR_EAGAIN && mr_spin(&spin))
            rc = lend(reader, messages, capacity);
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
