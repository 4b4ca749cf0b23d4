#include "dealer.h"
#include "mailbox.h"

#include <kernels/room.h>

#define BYTES_PER_ENTRY 256
#define MAX_ENTRIES (1U << 18) /* well inside a head's count */

_Static_assert(MR_LEAST_RING_BYTES / BYTES_PER_ENTRY >= MR_SHEAF_MESSAGES,
               "writers and readers step a sheaf at a time, and never look for the last entry");

struct mr_lane_sizes mr_lane_measure(size_t ring_bytes, const struct mr_chain *chain, bool flushes,
                                     uint32_t seats)
{
    const struct mr_lane lane = {.ring_bytes = (uint32_t)ring_bytes};
    struct mr_lane_sizes sizes = {
        .ring_bytes = flushes || mr_room_bytes(chain, 1, 2) ? 2 * ring_bytes : ring_bytes,
        .entries = mr_min(ring_bytes / BYTES_PER_ENTRY, MAX_ENTRIES),
        .bells = 1 + seats + MR_ECHOES,
    };
    sizes.host_bytes = sizes.ring_bytes + sizes.bells * sizeof *lane.host_bells +
                       MR_LARGE_SLOTS * sizeof *lane.larges +
                       sizes.entries * (sizeof *lane.descriptors + sizeof *lane.results) +
                       (seats > 1 ? mr_lane_page_count(&lane) * sizeof(uint64_t) : 0);
    sizes.device_bytes = sizes.ring_bytes + sizes.entries * sizeof *lane.items;
    return sizes;
}

void mr_lane_lay_out(struct mr_lane *lane, struct mr_lane_sizes sizes, uint8_t *host,
                     uint8_t *device)
{
    lane->host_bytes = host;
    lane->host_bells = (struct mr_bell *)(host + sizes.ring_bytes);
    lane->echoes = lane->host_bells + sizes.bells - MR_ECHOES;
    lane->larges = (struct mr_large *)(lane->host_bells + sizes.bells);
    lane->descriptors = (struct mr_descriptor *)(lane->larges + MR_LARGE_SLOTS);
    lane->results = (struct mr_result *)(lane->descriptors + sizes.entries);
    lane->device_bytes = device;
    lane->items = device ? (struct mr_item *)(device + sizes.ring_bytes) : NULL;
    lane->entry_mask = (uint32_t)sizes.entries - 1;
}

int mr_lane_allocate(struct mr_host_lane *lane, mr_pipeline *pipeline)
{
    bool flushes = pipeline->flusher.writer && lane == &pipeline->flusher.writer->lane;
    uint32_t seats = lane->device_count = pipeline->device_count;
    struct mr_lane_sizes sizes =
        mr_lane_measure(lane->shared.ring_bytes, &pipeline->chain, flushes, seats);
    struct mr_arena *arena = &pipeline->arena;
    uint8_t *host;
    size_t sheaves = seats > 1 ? 0 : sizes.entries / MR_SHEAF_MESSAGES;
    size_t host_bytes = sizes.host_bytes + sheaves * sizeof(struct mr_sheaf);
    int rc = mr_arena_add(arena, &pipeline->device, MR_MAPPED, host_bytes, &host);
    for (uint32_t i = 0; rc == 0 && i < seats; i++)
        rc = mr_arena_add(arena, &pipeline->devices[i], MR_ON_DEVICE, sizes.device_bytes,
                          &lane->mirrors[i]);
    if (rc < 0)
        return rc;
    memset(host + sizes.ring_bytes, 0, host_bytes - sizes.ring_bytes);
    mr_lane_lay_out(&lane->shared, sizes, host, lane->mirrors[0]);
    lane->shared.sheaves = sheaves ? (struct mr_sheaf *)(host + sizes.host_bytes) : NULL;
    lane->most_bytes = lane->shared.ring_bytes / 4;
    return seats > 1 ? mr_dealer_make(lane) : 0;
}

struct mr_lane mr_lane_view(const struct mr_host_lane *lane, uint32_t seat)
{
    struct mr_lane view = lane->shared;
    view.items =
        (struct mr_item *)(lane->mirrors[seat] + ((uint8_t *)view.items - view.device_bytes));
    view.device_bytes = lane->mirrors[seat];
    return view;
}

uint64_t mr_lane_least_head(const struct mr_host_lane *lane)
{
    uint64_t least = mr_lane_seat_head(lane, 0);
    for (uint32_t i = 1; i < lane->device_count; i++) {
        uint64_t head = mr_lane_seat_head(lane, i);
        if (mr_head_is_past(least, mr_head_messages_past(head, 0)))
            least = head;
    }
    return least;
}

bool mr_lane_close(struct mr_host_lane *lane, mr_pipeline *pipeline)
{
    bool was_closed = atomic_exchange(&lane->is_closed, true);
    atomic_fetch_or(lane->accepted, MR_LANE_CLOSED);
    if (was_closed)
        return false;
    pipeline->open_sources--;
    mr_waker_wake(&pipeline->control_waker);
    return true;
}

uint64_t mr_lane_delivered(const struct mr_host_lane *lane)
{
    uint64_t head = mr_lane_outbound_head(lane);
    return mr_head_count(head, mr_lane_accepted(lane));
}

struct mr_progress mr_lane_progress(const mr_pipeline *pipeline, uint32_t lane)
{
    struct mr_progress progress;
    if (lane < pipeline->writer_count) {
        progress.delivered = mr_lane_delivered(&pipeline->writers[lane]->lane);
        progress.accepted = mr_lane_accepted(&pipeline->writers[lane]->lane);
    } else if (lane - pipeline->writer_count < pipeline->client_count) {
        progress.delivered = mr_client_delivered(pipeline->clients[lane - pipeline->writer_count]);
        progress.accepted = mr_client_accepted(pipeline->clients[lane - pipeline->writer_count]);
    } else {
        progress.delivered = mr_session_finished(pipeline, lane);
        progress.accepted = mr_session_tally(pipeline, lane).sequence;
    }
    return progress;
}

struct mr_progress mr_pipeline_progress(const mr_pipeline *pipeline)
{
    struct mr_progress progress = {0, 0};
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        progress.delivered += mr_lane_delivered(&pipeline->writers[i]->lane);
        progress.accepted += mr_lane_accepted(&pipeline->writers[i]->lane);
    }
    return progress;
}
