#include "lend_plain.h"

#define PREFETCH_ENTRIES 96
#define PREFETCH_OUTPUTS 64

/* Entries whose outputs lie alike: at the same offset from their inputs, or from their rooms. They
 * are all in one sheaf, or all in none. */
struct run {
    const struct mr_descriptor *inputs; /* of a sheaf, its first alone */
    const struct mr_result *results;
    size_t count; /* at most; lend_run() cuts it to those that it passed */
    const uint8_t *base;
    uint32_t mask;
    uint32_t stride; /* between the outputs of a sheaf */
    size_t ahead;    /* the messages by which it may prefetch those */
    uint64_t sequence, tail;
};

_Static_assert(offsetof(struct mr_message, source) == sizeof(struct mr_message) - sizeof(uint64_t),
               "what is alike in a run's messages is their last word");

static uint64_t tail_of(uint16_t source)
{
    const struct mr_message model = {.source = source, .status = MR_OUTPUT};
    uint64_t tail;
    memcpy(&tail, (const char *)(&model + 1) - sizeof tail, sizeof tail);
    return tail;
}

/* The parts, the status and the branch, which share a result's last word. */
static inline uint32_t outcome_of(const struct mr_result *result)
{
    uint32_t outcome;
    memcpy(&outcome, (const char *)(result + 1) - sizeof outcome, sizeof outcome);
    return outcome;
}

/* Returns how many outputs. As in the writer's loops, every address stays in a register. */
__attribute__((always_inline)) static inline size_t lend_run(struct run *run, bool is_sheaf,
                                                             bool is_in_room,
                                                             struct mr_message *restrict out,
                                                             struct mr_part *restrict parts)
{
    const struct mr_descriptor *input = run->inputs;
    const struct mr_result *result = run->results, *end = result + run->count;
    const uint8_t *base = run->base;
    const uint32_t mask = run->mask, offset = result->span.at, outcome = outcome_of(result);
    const size_t stride = is_sheaf ? run->stride : 0, ahead = run->ahead * stride;
    uint64_t sequence = run->sequence, tail = run->tail;
    struct mr_part *part = parts;
    for (; result < end; result++, input += !is_sheaf, base += stride, sequence++) {
        if (!is_sheaf)
            __builtin_prefetch(input + PREFETCH_ENTRIES);
        __builtin_prefetch(result + PREFETCH_ENTRIES);
        if (__builtin_expect(outcome_of(result) != outcome || result->span.at != offset ||
                                 (!is_sheaf && input->large),
                             false)) {
            if (result->status == MR_FILTERED)
                continue;
            break;
        }
        uint32_t at = is_sheaf ? 0 : (is_in_room ? input->room_at : input->at) & mask;
        *part = (struct mr_part){base + at, result->span.size};
        __builtin_prefetch(base + at + ahead);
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
    return lend_run(run, false, false, out, parts);
}

__attribute__((noinline)) static size_t lend_rooms(struct run *run, struct mr_message *out,
                                                   struct mr_part *parts)
{
    return lend_run(run, false, true, out, parts);
}

__attribute__((noinline)) static size_t lend_sheaf(struct run *run, struct mr_message *out,
                                                   struct mr_part *parts)
{
    return lend_run(run, true, false, out, parts);
}

/* Lends a run that has only its sequence, count, ahead and tail so far. It is empty if its first
 * entry is large. */
static inline size_t lend_next(const struct mr_lane *lane, struct run *run, struct mr_message *out,
                               struct mr_part *parts)
{
    const struct mr_sheaf *sheaf = mr_sheaf_of(lane, run->sequence);
    run->results = &lane->results[run->sequence & lane->entry_mask];
    run->mask = lane->ring_bytes - 1;
    run->base =
        mr_span_data(lane->host_bytes, lane->host_bytes + lane->ring_bytes, run->results->span);
    bool is_in_room = run->results->span.at & MR_IN_ROOM;
    if (lane->sheaves)
        __builtin_prefetch(mr_lane_sheaf(lane, run->sequence + PREFETCH_ENTRIES));
    if (!sheaf) {
        run->inputs = &lane->descriptors[run->sequence & lane->entry_mask];
        return (is_in_room ? lend_rooms : lend_inputs)(run, out, parts);
    }
    run->inputs = &sheaf->first;
    run->stride = (uint32_t)(is_in_room ? sheaf->band.room_bytes : mr_padded(sheaf->first.size));
    run->base += ((is_in_room ? sheaf->first.room_at : sheaf->first.at) & run->mask) +
                 run->sequence % MR_SHEAF_MESSAGES * run->stride;
    return lend_sheaf(run, out, parts);
}

size_t mr_lend_plain(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                     size_t capacity)
{
    const struct mr_lane *lane = &cursor->lane->shared;
    uint64_t sequence = cursor->tally.sequence, end = mr_min(cursor->end, cursor->abandoned);
    bool has_fates = reader->pipeline->chain.count > 1 || reader->pipeline->chain.tests;
    struct run run = {.tail = tail_of((uint16_t)(cursor - reader->cursors))};
    size_t count = 0, absorbed = 0;
    while (sequence < end && count < capacity) {
        const struct mr_result *first = &lane->results[sequence & lane->entry_mask];
        bool is_absorbed = first->status == MR_PASSED && first->parts == 0;
        if (first->status == MR_FILTERED || is_absorbed) {
            absorbed += is_absorbed;
            __builtin_prefetch(
                &lane->results[mr_min(sequence + PREFETCH_ENTRIES, end - 1) & lane->entry_mask]);
            sequence++;
            continue;
        }
        if (first->parts != 1 || !mr_cursor_follows(cursor, *first))
            break;
        run.sequence = sequence;
        run.ahead = end - sequence >= PREFETCH_OUTPUTS + MR_SHEAF_MESSAGES ? PREFETCH_OUTPUTS : 0;
        run.count = mr_min(mr_min(end, mr_sheaf_end(sequence)) - sequence, capacity - count);
        count += lend_next(lane, &run, out + count, reader->parts + reader->parts_lent + count);
        if (run.count == 0)
            break;
        sequence += run.count;
    }
    /* A lone stage's fates are the tally itself. */
    for (uint64_t n = cursor->tally.sequence; has_fates && n < sequence; n++)
        mr_cursor_count_fate(cursor, &lane->results[n & lane->entry_mask]);
    cursor->tally.verdicts[MR_FILTERED] += sequence - cursor->tally.sequence - count - absorbed;
    cursor->tally.verdicts[MR_PASSED] += count + absorbed;
    cursor->tally.verdicts[MR_OUTPUT] += count;
    cursor->tally.sequence = sequence;
    reader->parts_lent += count;
    return count;
}
