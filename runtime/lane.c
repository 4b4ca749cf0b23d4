#include "dealer.h"

#include <kernels/room.h>

#define BYTES_PER_ENTRY 256
#define MAX_ENTRIES (1U << 18) /* well inside a head's count */

int mr_lane_allocate(struct mr_host_lane *host_lane, mr_pipeline *pipeline)
{
    struct mr_lane *lane = &host_lane->shared;
    size_t ring_bytes = lane->ring_bytes;
    size_t entries = mr_min(ring_bytes / BYTES_PER_ENTRY, MAX_ENTRIES);
    bool has_rooms = mr_room_bytes(&pipeline->chain, 1, 2) > 0 ||
                     (pipeline->flusher.writer && host_lane == &pipeline->flusher.writer->lane);
    size_t bytes = has_rooms ? 2 * ring_bytes : ring_bytes;
    uint32_t seats = host_lane->seat_count = pipeline->seat_count;
    size_t tables = entries * (sizeof *lane->descriptors + sizeof *lane->results) +
                    MR_LARGE_SLOTS * sizeof *lane->larges + (1 + seats) * sizeof *lane->host_bells +
                    (seats > 1 ? mr_lane_page_count(lane) * sizeof(uint64_t) : 0);
    struct mr_holdings *holdings = &pipeline->holdings;
    int rc =
        mr_holdings_add(holdings, &pipeline->device, MR_MAPPED, bytes + tables, &lane->host_bytes);
    for (uint32_t i = 0; rc == 0 && i < seats; i++)
        rc = mr_holdings_add(holdings, &pipeline->devices[i], MR_ON_DEVICE,
                             bytes + entries * sizeof *lane->items, &host_lane->mirrors[i]);
    if (rc < 0)
        return rc;
    lane->device_bytes = host_lane->mirrors[0];
    lane->items = (struct mr_item *)(lane->device_bytes + bytes);
    lane->host_bells = memset(lane->host_bytes + bytes, 0, tables);
    lane->larges = (struct mr_large *)(lane->host_bells + 1 + seats);
    lane->descriptors = (struct mr_descriptor *)(lane->larges + MR_LARGE_SLOTS);
    lane->results = (struct mr_result *)(lane->descriptors + entries);
    lane->entry_mask = (uint32_t)entries - 1;
    return seats > 1 ? mr_dealer_make(host_lane) : 0;
}

struct mr_lane mr_lane_view(const struct mr_host_lane *lane, uint32_t seat)
{
    struct mr_lane view = lane->shared;
    view.items =
        (struct mr_item *)(lane->mirrors[seat] + ((uint8_t *)view.items - view.device_bytes));
    view.device_bytes = lane->mirrors[seat];
    return view;
}

/* Heads are at most MAX_ENTRIES apart, so one that seems further ahead is behind. */
uint64_t mr_lane_least_head(const struct mr_host_lane *lane)
{
    uint64_t least = mr_lane_seat_head(lane, 0);
    for (uint32_t i = 1; i < lane->seat_count; i++) {
        uint64_t head = mr_lane_seat_head(lane, i);
        if (mr_head_messages_past(head, mr_head_messages_past(least, 0)) > MR_HEAD_MESSAGE_MASK / 2)
            least = head;
    }
    return least;
}

bool mr_lane_close(struct mr_host_lane *lane, mr_pipeline *pipeline)
{
    if (atomic_fetch_or(&lane->accepted, MR_LANE_CLOSED) & MR_LANE_CLOSED)
        return false;
    pipeline->open_lanes--;
    mr_waker_wake(&pipeline->steward_waker);
    return true;
}

uint64_t mr_lane_delivered(const struct mr_host_lane *lane)
{
    uint64_t head = mr_lane_outbound_head(lane);
    return mr_head_count(head, mr_lane_accepted(lane));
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
