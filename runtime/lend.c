#include "lend.h"

#include "letter.h"
#include "step.h"
#include "writer.h"

#define PREFETCH_ENTRIES 96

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

/* Entries that lie side by side in a lane's arrays, and whose outputs lie alike: at the same offset
 * from their inputs, or from their rooms. */
struct run {
    const struct mr_descriptor *inputs;
    const struct mr_result *results;
    size_t count; /* at most; lend_run() cuts it to those that it passed */
    const uint8_t *base;
    uint32_t mask;
    struct mr_message model;
};

_Static_assert(offsetof(struct mr_message, source) == sizeof(struct mr_message) - sizeof(uint64_t),
               "what is alike in a run's messages is their last word");

/* The parts, the status and the branch, which share a result's last word. */
static inline uint32_t outcome_of(const struct mr_result *result)
{
    uint32_t outcome;
    memcpy(&outcome, (const char *)(result + 1) - sizeof outcome, sizeof outcome);
    return outcome;
}

/* Returns how many outputs. As in the writer's loops, every address stays in a register. */
__attribute__((always_inline)) static inline size_t lend_run(struct run *run, bool is_in_room,
                                                             struct mr_message *restrict out,
                                                             struct mr_part *restrict parts)
{
    const struct mr_descriptor *input = run->inputs;
    const struct mr_result *result = run->results, *end = result + run->count;
    const uint8_t *base = run->base;
    const uint32_t mask = run->mask, offset = result->span.at, outcome = outcome_of(result);
    uint64_t sequence = run->model.sequence, tail;
    memcpy(&tail, &run->model.source, sizeof tail);
    struct mr_part *part = parts;
    for (; result < end; result++, input++, sequence++) {
        __builtin_prefetch(input + PREFETCH_ENTRIES);
        __builtin_prefetch(result + PREFETCH_ENTRIES);
        if (__builtin_expect(outcome_of(result) != outcome || result->span.at != offset ||
                                 input->large,
                             false)) {
            if (result->status == MR_FILTERED)
                continue;
            break;
        }
        *part = (struct mr_part){base + ((is_in_room ? input->room_at : input->at) & mask),
                                 result->span.size};
        __builtin_prefetch(part->data);
        out->data = part->data;
        out->size = part->size;
        out->parts = part++;
        out->tag = input->tag;
        out->time_ns = input->time_ns;
        out->sequence = sequence;
        out->part_count = 1;
        out->word = result->word;
        memcpy((char *)++out - sizeof tail, &tail, sizeof tail);
    }
    run->count = (size_t)(result - run->results);
    return (size_t)(part - parts);
}

__attribute__((noinline)) static size_t lend_inputs(struct run *run, struct mr_message *out,
                                                    struct mr_part *parts)
{
    return lend_run(run, false, out, parts);
}

__attribute__((noinline)) static size_t lend_rooms(struct run *run, struct mr_message *out,
                                                   struct mr_part *parts)
{
    return lend_run(run, true, out, parts);
}

/* Does as lend_output() for entries that are in the ring, and passed with one part or were
 * filtered. That is nearly all, and this way takes a fraction of the time. */
static size_t lend_plain(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                         size_t capacity)
{
    const struct mr_lane *lane = &cursor->lane->shared;
    uint64_t sequence = cursor->tally.sequence, end = mr_min(cursor->end, cursor->abandoned);
    bool has_fates = reader->pipeline->chain.count > 1 || reader->pipeline->chain.tests;
    size_t count = 0;
    while (sequence < end && count < capacity) {
        size_t slot = sequence & lane->entry_mask;
        const struct mr_result *first = &lane->results[slot];
        if (first->status == MR_FILTERED) {
            __builtin_prefetch(
                &lane->results[mr_min(sequence + PREFETCH_ENTRIES, end - 1) & lane->entry_mask]);
            sequence++;
            continue;
        }
        if (first->parts != 1 || lane->descriptors[slot].large ||
            !mr_cursor_follows(cursor, *first))
            break;
        struct run run = {
            .inputs = &lane->descriptors[slot],
            .results = first,
            .count = mr_min(mr_min(end - sequence, capacity - count), lane->entry_mask + 1 - slot),
            .base =
                mr_span_data(lane->host_bytes, lane->host_bytes + lane->ring_bytes, first->span),
            .mask = lane->ring_bytes - 1,
            .model = {.sequence = sequence,
                      .source = (uint16_t)(cursor - reader->cursors),
                      .status = MR_OUTPUT},
        };
        count += (first->span.at & MR_IN_ROOM ? lend_rooms : lend_inputs)(
            &run, out + count, reader->parts + reader->parts_lent + count);
        sequence += run.count;
    }
    /* A lone stage's fates are the tally itself. */
    for (uint64_t n = cursor->tally.sequence; has_fates && n < sequence; n++)
        mr_cursor_count_fate(cursor, &lane->results[n & lane->entry_mask]);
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

bool mr_reader_has_ended(const mr_reader *reader)
{
    return reader->pipeline->open_lanes == 0 && has_passed(reader, reader->pipeline->writer_count);
}

int mr_lend(mr_reader *reader, struct mr_message *out, size_t capacity)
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
    if (!mr_reader_has_ended(reader))
        return MR_EAGAIN;
    int failure = mr_pipeline_failure(pipeline);
    return failure ? failure : mr_fail_quickly(MR_ECLOSED, "the stream has ended");
}
