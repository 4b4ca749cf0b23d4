#include "launcher.h"
#include <runtime/stage/instance.h>

#include <inttypes.h>
#include <stdio.h>

#define LOOK_NS (50 * MR_US)
#define PATIENCE_NS (200 * MR_MS)

static size_t roster_bytes(const mr_pipeline *pipeline, const struct mr_roster *roster)
{
    return roster->ends[pipeline->relay.hop_count - 1] * sizeof(uint64_t);
}

int mr_roster_prepare(mr_pipeline *pipeline, struct mr_seat *seat)
{
    struct mr_roster *roster = &seat->roster;
    for (uint32_t hop = 1; hop < pipeline->relay.hop_count; hop++) {
        const struct mr_stage_info *info = pipeline->instances[hop - 1]->stage->info;
        size_t groups = mr_groups_in_block(info->group, info->threads);
        roster->ends[hop] = roster->ends[hop - 1] + 2 * groups * seat->launches[hop].blocks;
    }
    size_t bytes = roster_bytes(pipeline, roster);
    int rc = mr_arena_upload(&pipeline->arena, seat->device, NULL, bytes, &roster->on_device);
    if (rc == 0)
        rc = mr_arena_add(&pipeline->arena, seat->device, MR_MAPPED, bytes, &roster->copy);
    for (uint32_t hop = 1; rc == 0 && hop < pipeline->relay.hop_count; hop++)
        seat->launches[hop].roster = roster->on_device + roster->ends[hop - 1];
    return rc;
}

static int begin_copies(mr_pipeline *pipeline)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->device_count; i++) {
        const struct mr_device *device = pipeline->seats[i].device;
        struct mr_roster *roster = &pipeline->seats[i].roster;
        rc = device->ops->peek(device, roster->copy, roster->on_device,
                               roster_bytes(pipeline, roster), &roster->mark);
    }
    return rc;
}

uint64_t mr_roster_serve(mr_pipeline *pipeline)
{
    struct mr_roll_call *call = &pipeline->roll_call;
    while (call->answered < call->asked) {
        uint64_t asked = call->asked;
        if (call->begun == call->answered) {
            if (begin_copies(pipeline) < 0)
                return MR_NEVER;
            call->begun = asked;
        }
        for (uint32_t i = 0; i < pipeline->device_count; i++)
            if (!pipeline->devices[i].ops->has_passed(pipeline->seats[i].roster.mark))
                return mr_clock_ns() + LOOK_NS;
        call->answered = call->begun;
    }
    return MR_NEVER;
}

static void add_held(struct mr_held *held, uint64_t signature)
{
    uint32_t lane = MR_SIGNATURE_LANE(signature);
    uint64_t sequence = MR_SIGNATURE_SEQUENCE(signature);
    if (!signature || lane > held->lane)
        return;
    if (lane < held->lane)
        *held = (struct mr_held){lane, 0, sequence, sequence};
    held->first = mr_min(held->first, sequence);
    held->last = mr_max(held->last, sequence);
    held->count++;
}

static struct mr_held find_held(const mr_pipeline *pipeline, uint32_t hop)
{
    struct mr_held held = {.lane = MR_MAX_QUEUES};
    for (uint32_t i = 0; i < pipeline->device_count; i++) {
        const struct mr_roster *roster = &pipeline->seats[i].roster;
        for (size_t at = roster->ends[hop - 1]; at < roster->ends[hop]; at++)
            add_held(&held, roster->copy[at]);
    }
    return held;
}

bool mr_roster_call(mr_pipeline *pipeline, struct mr_held held[MR_MAX_HOPS])
{
    struct mr_roll_call *call = &pipeline->roll_call;
    pthread_mutex_lock(&call->mutex);
    uint64_t request = ++call->asked, deadline_ns = mr_clock_ns() + PATIENCE_NS;
    mr_launcher_wake(pipeline->launcher);
    for (uint32_t spins = 0; call->answered < request && mr_clock_ns() < deadline_ns; spins++)
        mr_pause(spins);
    bool is_answered = call->answered == request;
    for (uint32_t hop = 1; is_answered && hop < pipeline->relay.hop_count; hop++)
        held[hop] = find_held(pipeline, hop);
    pthread_mutex_unlock(&call->mutex);
    return is_answered;
}

void mr_held_describe(const mr_pipeline *pipeline, struct mr_held held, char *text, size_t size)
{
    if (held.lane - pipeline->writer_count < pipeline->client_count)
        snprintf(text, size, "a client's request");
    else if (held.lane == pipeline->source_count && held.lane < pipeline->writer_count)
        snprintf(text, size, "a flush");
    else if (held.first == held.last)
        snprintf(text, size, "message number %" PRIu64 " of source %u", held.first, held.lane);
    else
        snprintf(text, size, "messages from number %" PRIu64 " to %" PRIu64 " of source %u",
                 held.first, held.last, held.lane);
}
