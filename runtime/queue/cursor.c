#include "cursor.h"

_Static_assert((int)MR_PASS == MR_PASSED && (int)MR_FILTER == MR_FILTERED &&
                   (int)MR_FAIL == MR_FAILED,
               "a result's status is read as an mr_status");

void mr_cursor_start(struct mr_cursor *cursor, const struct mr_host_lane *lane,
                     struct mr_tally tally, uint32_t branch)
{
    *cursor = (struct mr_cursor){.lane = lane,
                                 .tally = tally,
                                 .end = tally.sequence,
                                 .abandoned = UINT64_MAX,
                                 .branch = branch};
}

static bool take_express(struct mr_cursor *cursor, uint64_t head)
{
    const uint64_t *bell = cursor->lane->shared.host_bells[1].words;
    uint64_t header[MR_EXPRESS_FIRST_PAYLOAD] = {head}, torn = 0;
    for (uint32_t i = 1; i < MR_EXPRESS_FIRST_PAYLOAD; i++)
        torn |= (header[i] = mr_load_relaxed(&bell[i])) ^ head;
    struct mr_express express = mr_express_read_header(header);
    uint8_t *to = (uint8_t *)cursor->payload;
    const uint8_t *end = to + mr_min(express.result.span.size, MR_EXPRESS_MAX_BYTES);
    for (bell += MR_EXPRESS_FIRST_PAYLOAD; to < end; to += 7) {
        uint64_t word = mr_load_relaxed(bell++), bytes = word >> 8;
        torn |= word ^ head;
        memcpy(to, &bytes, sizeof bytes);
    }
    if (mr_head_lap(torn))
        return false;
    if (express.result.parts)
        express.result.span.at = 0;
    cursor->express = (struct mr_entry){(uint8_t *)cursor->payload, NULL, express.result,
                                        express.tag, express.time_ns};
    cursor->has_express = true;
    return true;
}

bool mr_cursor_find(struct mr_cursor *cursor, bool is_sealed)
{
    const struct mr_host_lane *lane = cursor->lane;
    uint64_t sequence = cursor->tally.sequence;
    if (sequence < cursor->end || cursor->abandoned != UINT64_MAX)
        return sequence < cursor->end;
    __builtin_prefetch(&lane->shared.host_bells[1].words[8]); /* an express payload's next line */
    uint64_t head = is_sealed ? lane->final_head : mr_lane_outbound_head(lane);
#ifdef __SANITIZE_THREAD__ /* it cannot see the order that another process's kernels give */
    mr_lane_accepted(lane);
#endif
    uint32_t count = mr_head_messages_past(head, sequence);
    /* A kernel that overstayed a stop can have moved the live head past the final one. */
    if (count > lane->shared.entry_mask + 1)
        count = 0;
    if (count && mr_head_lap(head) != cursor->tally.lap && !take_express(cursor, head))
        count = 0;
    cursor->end = sequence + count;
    if (is_sealed) {
        cursor->abandoned = cursor->end;
        cursor->end = mr_lane_accepted(lane);
    }
    return sequence < cursor->end;
}
