#include "keeper.h"
#include "step.h"

#include <inttypes.h>
#include <stdio.h>

#define LOOK_NS (50 * MR_US)
#define PATIENCE_NS (200 * MR_MS)

static size_t roster_bytes(const struct mr_relay *relay)
{
    return relay->roster.ends[relay->hop_count - 1] * sizeof(uint64_t);
}

int mr_roster_prepare(mr_pipeline *pipeline)
{
    struct mr_relay *relay = &pipeline->relay;
    struct mr_roster *roster = &relay->roster;
    for (uint32_t hop = 1; hop < relay->hop_count; hop++) {
        const struct mr_stage_info *info = pipeline->steps[hop - 1]->stage->info;
        size_t groups = mr_groups_in_block(info->group, info->threads);
        roster->ends[hop] = roster->ends[hop - 1] + 2 * groups * relay->launches[hop].blocks;
    }
    int rc = mr_holdings_upload(&pipeline->holdings, &pipeline->device, NULL, roster_bytes(relay),
                                &roster->on_device);
    if (rc == 0)
        rc = mr_holdings_add(&pipeline->holdings, &pipeline->device, MR_MAPPED, roster_bytes(relay),
                             &roster->copy);
    for (uint32_t hop = 1; rc == 0 && hop < relay->hop_count; hop++)
        relay->launches[hop].roster = roster->on_device + roster->ends[hop - 1];
    return rc;
}

uint64_t mr_roster_serve(mr_pipeline *pipeline)
{
    struct mr_roster *roster = &pipeline->relay.roster;
    const struct mr_backend_ops *ops = pipeline->device.ops;
    while (roster->answered < roster->asked) {
        uint64_t asked = roster->asked;
        if (roster->begun == roster->answered) {
            if (ops->peek(roster->copy, roster->on_device, roster_bytes(&pipeline->relay),
                          &roster->mark) < 0)
                return MR_NEVER;
            roster->begun = asked;
        }
        if (!ops->has_passed(roster->mark))
            return mr_clock_ns() + LOOK_NS;
        roster->answered = roster->begun;
    }
    return MR_NEVER;
}

static struct mr_held find_held(const uint64_t *words, size_t count)
{
    struct mr_held held = {.lane = MR_MAX_LANES};
    for (const uint64_t *word = words; word < words + count; word++) {
        uint32_t lane = MR_SIGNATURE_LANE(*word);
        uint64_t sequence = MR_SIGNATURE_SEQUENCE(*word);
        if (!*word || lane > held.lane)
            continue;
        if (lane < held.lane)
            held = (struct mr_held){lane, 0, sequence, sequence};
        held.first = mr_min(held.first, sequence);
        held.last = mr_max(held.last, sequence);
        held.count++;
    }
    return held;
}

bool mr_roster_call(mr_pipeline *pipeline, struct mr_held held[MR_MAX_HOPS])
{
    struct mr_roster *roster = &pipeline->relay.roster;
    pthread_mutex_lock(&roster->mutex);
    uint64_t request = ++roster->asked, deadline_ns = mr_clock_ns() + PATIENCE_NS;
    mr_keeper_wake(pipeline->keeper);
    for (uint32_t spins = 0; roster->answered < request && mr_clock_ns() < deadline_ns; spins++)
        mr_pause(spins);
    bool is_answered = roster->answered == request;
    for (uint32_t hop = 1; is_answered && hop < pipeline->relay.hop_count; hop++)
        held[hop] = find_held(roster->copy + roster->ends[hop - 1],
                              roster->ends[hop] - roster->ends[hop - 1]);
    pthread_mutex_unlock(&roster->mutex);
    return is_answered;
}

void mr_held_describe(const mr_pipeline *pipeline, struct mr_held held, char *text, size_t size)
{
    if (held.lane >= pipeline->writer_count)
        snprintf(text, size, "a client's request");
    else if (held.lane == pipeline->source_count)
        snprintf(text, size, "a flush");
    else if (held.first == held.last)
        snprintf(text, size, "message number %" PRIu64 " of source %u", held.first, held.lane);
    else
        snprintf(text, size, "messages from number %" PRIu64 " to %" PRIu64 " of source %u",
                 held.first, held.last, held.lane);
}
