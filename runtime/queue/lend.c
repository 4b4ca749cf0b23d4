#include "lend.h"

#include "lend_plain.h"
#include "letter.h"
#include "writer.h"
#include <runtime/stage/instance.h>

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
    mr_stages_explain(reader->pipeline, failed.source, failed.sequence, entry->result);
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

static size_t lend_from(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                        size_t capacity)
{
    size_t count = 0;
    while (cursor->tally.sequence < cursor->end) {
        if (reader->what == MR_READ_OUTPUTS && !reader->batch && !cursor->has_express &&
            !is_flush(reader, cursor))
            count += mr_lend_plain(reader, cursor, out + count,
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

/* Whether it has passed all that the first `queues` have accepted. */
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
    return lane == pipeline->source_count && pipeline->open_sources <= 1 &&
           !has_passed(reader, lane);
}

bool mr_reader_has_ended(const mr_reader *reader)
{
    return reader->pipeline->open_sources == 0 &&
           has_passed(reader, reader->pipeline->writer_count);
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
