/* Walks the verdicts of one queue in order, and counts them. */
#ifndef MILLRACE_RUNTIME_QUEUE_CURSOR_H
#define MILLRACE_RUNTIME_QUEUE_CURSOR_H

#include "queue.h"

#include <kernels/express.h>

/* A place in a queue, and the counts of all before it. */
struct mr_tally {
    uint64_t sequence, lap;
    uint64_t verdicts[MR_DROPPED + 1]; /* by mr_status; MR_OUTPUT counts output messages */
};

/* Where in the chain a tally's inputs ended. The commonest fates cost nothing to count, since they
 * are what is left of the tally: hop 1 has no counts here, and nor has the trunk. */
struct mr_fates {
    struct {
        uint64_t filtered, failed; /* by the hop of this number */
        uint64_t passed;           /* in the branch of this number */
    } at[MR_MAX_HOPS];
};

static inline uint64_t mr_verdict_count(const struct mr_tally *tally)
{
    uint64_t count = 0;
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        count += tally->verdicts[i];
    return count;
}

static inline void mr_tally_add_verdicts(struct mr_tally *sum, struct mr_tally tally)
{
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        sum->verdicts[i] += tally.verdicts[i];
}

/* One input and what became of it. */
struct mr_entry {
    uint8_t *input, *room;
    struct mr_result result;
    uint64_t tag, time_ns;
};

struct mr_cursor {
    const struct mr_host_lane *lane;
    struct mr_tally tally;
    uint64_t end;       /* entries below this can be read */
    uint64_t abandoned; /* those from this one on never got a verdict */
    uint32_t branch;    /* the only one whose outputs it sees, or 0 */
    uint32_t next_part; /* of the current entry */
    bool has_express;   /* the current entry is `express` */
    bool has_new_fates;
    struct mr_entry express;
    mr_word_t payload[MR_EXPRESS_BUFFER_WORDS] MR_ALIGNED(16);
    struct mr_fates fates;
};

void mr_cursor_start(struct mr_cursor *cursor, const struct mr_host_lane *lane,
                     struct mr_tally tally, uint32_t branch);

/* Looks at the doorbell if need be, and returns whether there is a current entry. */
bool mr_cursor_find(struct mr_cursor *cursor, bool is_sealed);

/* Where the current entry's bytes are, on one side of the link. Not for an express message. */
struct mr_place {
    uint8_t *area; /* the allocation that holds the other two */
    uint8_t *input, *room;
};

static inline struct mr_place mr_cursor_place(const struct mr_cursor *cursor, bool on_device)
{
    const struct mr_lane *lane = &cursor->lane->shared;
    struct mr_descriptor message = mr_descriptor_of(lane, cursor->tally.sequence);
    if (message.large) {
        const struct mr_large *large = &lane->larges[message.room_at];
        uint8_t *block = on_device ? large->device : large->host;
        return (struct mr_place){block, block, block + mr_padded(message.size)};
    }
    uint8_t *ring = on_device ? lane->device_bytes : lane->host_bytes;
    uint32_t mask = lane->ring_bytes - 1;
    return (struct mr_place){ring, ring + (message.at & mask),
                             ring + lane->ring_bytes + (message.room_at & mask)};
}

static inline struct mr_entry mr_cursor_whole_entry(const struct mr_cursor *cursor)
{
    if (cursor->has_express)
        return cursor->express;
    const struct mr_lane *lane = &cursor->lane->shared;
    uint64_t sequence = cursor->tally.sequence;
    struct mr_descriptor message = mr_descriptor_of(lane, sequence);
    struct mr_place place = mr_cursor_place(cursor, false);
    struct mr_entry entry = {
        place.input, place.room, {.status = MR_DROPPED}, message.tag, message.time_ns};
    if (sequence < cursor->abandoned)
        entry.result = lane->results[sequence & lane->entry_mask];
    return entry;
}

static inline bool mr_cursor_follows(const struct mr_cursor *cursor, struct mr_result result)
{
    return !cursor->branch || cursor->branch == result.branch;
}

static inline struct mr_entry mr_cursor_entry(const struct mr_cursor *cursor)
{
    struct mr_entry entry = mr_cursor_whole_entry(cursor);
    if (!mr_cursor_follows(cursor, entry.result))
        entry.result.parts = 0;
    return entry;
}

static inline struct mr_span mr_entry_part(const struct mr_entry *entry, uint32_t index)
{
    return mr_result_part(entry->input, entry->room, entry->result, index);
}

static inline void mr_cursor_count_fate(struct mr_cursor *cursor, const struct mr_result *result)
{
    bool has_passed = result->status == MR_PASSED;
    uint32_t at = has_passed ? result->branch : result->span.at % 32;
    if (at == (has_passed ? 0 : 1) || at >= MR_MAX_HOPS)
        return;
    cursor->fates.at[at].passed += has_passed;
    cursor->fates.at[at].filtered += result->status == MR_FILTERED;
    cursor->fates.at[at].failed += result->status == MR_FAILED;
    cursor->has_new_fates = true;
}

/* Counts the current entry, and moves past it. */
static inline void mr_cursor_advance(struct mr_cursor *cursor, const struct mr_entry *entry)
{
    struct mr_tally *tally = &cursor->tally;
    for (uint32_t i = 0; i < entry->result.parts; i++)
        tally->verdicts[MR_OUTPUT] += (mr_entry_part(entry, i).size & MR_LAST_PART) != 0;
    tally->verdicts[entry->result.status]++;
    tally->sequence++;
    mr_cursor_count_fate(cursor, &entry->result);
    if (cursor->has_express)
        tally->lap = mr_express_next_lap((uint32_t)tally->lap);
    cursor->has_express = false;
    cursor->next_part = 0;
}

#endif
