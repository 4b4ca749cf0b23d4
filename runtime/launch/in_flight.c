#include "launcher.h"

#include <runtime/queue/writer.h>

#include <inttypes.h>
#include <stdio.h>

#define LOOK_NS (50 * MR_US)

static size_t table_bytes(const struct mr_residency *residency,
                          const struct mr_in_flight_table *table)
{
    return table->ends[residency->hop_count - 1] * sizeof(uint64_t);
}

int mr_in_flight_prepare(struct mr_residency *residency, struct mr_device_context *context,
                         struct mr_arena *arena)
{
    struct mr_in_flight_table *table = &context->in_flight;
    for (uint32_t hop = 1; hop < residency->hop_count; hop++) {
        const struct mr_stage_info *info = residency->path->stages->instances[hop - 1]->stage->info;
        size_t groups = mr_groups_in_block(info->group, info->threads);
        table->ends[hop] = table->ends[hop - 1] + 2 * groups * context->launches[hop].blocks;
    }
    size_t bytes = table_bytes(residency, table);
    int rc = mr_arena_upload(arena, context->device, NULL, bytes, &table->on_device);
    if (rc == 0)
        rc = mr_arena_add(arena, context->device, MR_MAPPED, bytes, &table->copy);
    for (uint32_t hop = 1; rc == 0 && hop < residency->hop_count; hop++)
        context->launches[hop].in_flight = table->on_device + table->ends[hop - 1];
    return rc;
}

/* ---- The launcher's part ---- */

static int begin_copies(struct mr_residency *residency)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < residency->context_count; i++) {
        const struct mr_device *device = residency->contexts[i].device;
        struct mr_in_flight_table *table = &residency->contexts[i].in_flight;
        rc = device->ops->peek(device, table->copy, table->on_device, table_bytes(residency, table),
                               &table->mark);
    }
    return rc;
}

uint64_t mr_in_flight_serve(struct mr_residency *residency)
{
    struct mr_in_flight_requests *requests = &residency->in_flight;
    uint64_t asked = requests->asked;
    if (requests->answered == asked || (requests->begun != asked && begin_copies(residency) < 0))
        return MR_NEVER;
    requests->begun = asked;
    for (uint32_t i = 0; i < residency->context_count; i++) {
        const struct mr_device_context *context = &residency->contexts[i];
        if (!context->device->ops->has_passed(context->in_flight.mark))
            return mr_clock_ns() + LOOK_NS;
    }
    requests->answered = asked;
    return MR_NEVER;
}

/* ---- The asker's ---- */

void mr_in_flight_ask(struct mr_residency *residency)
{
    struct mr_in_flight_requests *requests = &residency->in_flight;
    if (requests->answered == requests->asked)
        requests->taken = requests->asked++;
    mr_launcher_wake(residency->launcher);
}

static uint64_t sequence_of(const struct mr_path *path, uint32_t device, uint32_t queue,
                            uint64_t index)
{
    if (queue >= path->writer_count || !path->writers[queue]->placements)
        return index;
    const struct mr_queue_view *view = &path->writers[queue]->queues[device].view;
    return mr_load_relaxed(&view->sequences[index & view->entry_mask]);
}

static void add_held(struct mr_held *held, uint32_t queue, uint64_t sequence)
{
    if (queue > held->queue)
        return;
    if (queue < held->queue)
        *held = (struct mr_held){queue, 0, sequence, sequence};
    held->first = mr_min(held->first, sequence);
    held->last = mr_max(held->last, sequence);
    held->count++;
}

static struct mr_held find_held(const struct mr_residency *residency, uint32_t hop)
{
    struct mr_held held = {.queue = MR_MAX_QUEUES};
    for (uint32_t i = 0; i < residency->context_count; i++) {
        const struct mr_in_flight_table *table = &residency->contexts[i].in_flight;
        for (size_t at = table->ends[hop - 1]; at < table->ends[hop]; at++) {
            uint64_t word = table->copy[at];
            uint32_t queue = MR_IN_FLIGHT_QUEUE(word);
            if (word)
                add_held(&held, queue,
                         sequence_of(residency->path, i, queue, MR_IN_FLIGHT_INDEX(word)));
        }
    }
    return held;
}

bool mr_in_flight_take(struct mr_residency *residency, struct mr_held held[MR_MAX_HOPS])
{
    struct mr_in_flight_requests *requests = &residency->in_flight;
    if (requests->answered != requests->asked || requests->taken == requests->asked)
        return false;
    requests->taken = requests->asked;
    for (uint32_t hop = 1; hop < residency->hop_count; hop++)
        held[hop] = find_held(residency, hop);
    return true;
}

void mr_held_describe(const struct mr_path *path, struct mr_held held, char *text, size_t size)
{
    if (held.queue - path->writer_count < path->mailbox_count)
        snprintf(text, size, "a client's request");
    else if (held.queue == path->source_count && held.queue < path->writer_count)
        snprintf(text, size, "a flush");
    else if (held.first == held.last)
        snprintf(text, size, "message number %" PRIu64 " of source %u", held.first, held.queue);
    else
        snprintf(text, size, "messages from number %" PRIu64 " to %" PRIu64 " of source %u",
                 held.first, held.last, held.queue);
}
