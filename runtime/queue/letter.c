#include "letter.h"

void mr_skip_the_living(struct mr_cursor *cursor)
{
    const struct mr_result *results = cursor->lane->shared.results;
    uint32_t mask = cursor->lane->shared.entry_mask;
    uint64_t sequence = cursor->tally.sequence, end = mr_min(cursor->end, cursor->abandoned);
    uint64_t passed = 0;
    for (; sequence < end && !mr_is_dead(results[sequence & mask]); sequence++) {
        passed += results[sequence & mask].status == MR_PASSED;
        mr_cursor_count_fate(cursor, &results[sequence & mask]);
    }
    cursor->tally.verdicts[MR_PASSED] += passed;
    cursor->tally.verdicts[MR_FILTERED] += sequence - cursor->tally.sequence - passed;
    cursor->tally.sequence = sequence;
}

bool mr_lend_as_written(mr_reader *reader, const struct mr_cursor *cursor, struct mr_message *out)
{
    const struct mr_lane *lane = &cursor->lane->shared;
    struct mr_descriptor message = mr_descriptor_of(lane, cursor->tally.sequence);
    uint32_t count = message.parts;
    if (count > reader->parts_end - reader->parts_lent)
        return false;
    const uint8_t *input = mr_cursor_place(cursor, false).input;
    const struct mr_span only = {0, message.size};
    const struct mr_span *spans = count > 1 ? (const struct mr_span *)input : &only;
    struct mr_part *parts = reader->parts + reader->parts_lent;
    for (uint32_t i = 0; i < count; i++)
        parts[i] = (struct mr_part){input + spans[i].at, mr_span_size(spans[i])};
    reader->parts_lent += count;
    out->parts = parts;
    out->part_count = count;
    out->data = parts[count - 1].data;
    out->size = parts[count - 1].size;
    return true;
}
