/* The producer kernel: fetches messages across the link and checks them.
 *
 * The device ring mirrors the inbound ring offset for offset, so fetching is a plain copy of the
 * bytes below the head, which any number of blocks can share. Where several devices share a
 * lane, each goes through all of it, but leaves out the pages and messages of the others. */
#define MR_KERNEL_THREADS 512

#include "module.h"
#include "producer_express.h"
#include "resident.h"

#define FETCH_BYTES (256U << 10)
#define GOAL_BYTES (512U << 10)
#define LEAST_WAYPOINTS 4
#define FETCH_MESSAGES 512U
#define SMALL_BYTES 8192U

#if FETCH_BYTES / MR_PAGE_BYTES > 62
#error "a word must have a bit for each page of a job"
#endif

MR_FN uint32_t mr_hop_job_limit(const struct mr_block *block)
{
    return (uint32_t)mr_min(4 * (uint64_t)mr_worker_count(block), MR_JOB_SLOTS);
}

MR_FN bool mr_hop_job_is_small(const struct mr_block *block)
{
    return block->memory->job.bytes <= SMALL_BYTES && !block->memory->job.phase;
}

/* ---- Cutting: lane 0 only ---- */

MR_FN bool has_goal(const struct mr_track *track)
{
    return track->cut < track->goal || track->bytes_left || track->larges_left || track->unchecked;
}

/* The next waypoint of this lane, or NULL. */
MR_FN const struct mr_waypoint *next_waypoint(const struct mr_block *block, uint32_t lane)
{
    const struct mr_block_memory *memory = block->memory;
    bool has_one = memory->waypoint_lane == lane && memory->waypoints_used < memory->waypoint_count;
    return has_one ? &memory->waypoints[memory->waypoints_used] : NULL;
}

MR_FN void set_goal(const struct mr_block *block, uint32_t lane, uint64_t head)
{
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    const struct mr_waypoint *waypoint = next_waypoint(block, lane);
    track->goal = track->cut + mr_head_messages_past(head, track->cut);
    track->bytes_left = mr_head_bytes_past(head, track->bytes_cut);
    track->larges_left = waypoint ? 0 : mr_head_larges_past(head, track->larges_cut);
    if (waypoint) {
        track->goal = waypoint->messages;
        track->bytes_left = (uint32_t)mr_min(waypoint->at - track->bytes_cut, track->bytes_left);
    }
    /* Several may have moved to the end of one sheaf. */
    for (; waypoint && waypoint->messages == track->goal; waypoint = next_waypoint(block, lane))
        block->memory->waypoints_used++;
}

MR_FN void cut_ring(const struct mr_plan *plan, const struct mr_lane *lane, struct mr_track *track,
                    struct mr_job *job)
{
    uint32_t offset = track->bytes_cut & (lane->ring_bytes - 1);
    job->count =
        (uint32_t)mr_min(track->goal - track->cut, FETCH_MESSAGES - track->cut % MR_SHEAF_MESSAGES);
    job->bytes =
        (uint32_t)mr_min(mr_min(track->bytes_left, FETCH_BYTES), lane->ring_bytes - offset);
    job->from = lane->host_bytes + offset;
    job->to = lane->device_bytes + offset;
    /* A few bytes cost less to fetch than to ask whose they are. */
    if (plan->seat_count > 1 && job->bytes > SMALL_BYTES)
        job->options = mr_lane_page(lane, track->bytes_cut);
    track->cut += job->count;
    track->bytes_cut += job->bytes;
    track->bytes_left -= job->bytes;
}

/* Returns how many messages are whole once the job has retired, if it ends a large one. */
MR_FN uint64_t cut_large(const struct mr_plan *plan, const struct mr_lane *lane,
                         struct mr_track *track, struct mr_job *job)
{
    struct mr_large large;
    mr_fetch_pair(&large, &lane->larges[track->larges_cut % MR_LARGE_SLOTS]);
    uint32_t left =
        large.seat == plan->seat ? (uint32_t)mr_padded(large.size) - track->large_bytes_cut : 0;
    job->count = 0;
    job->bytes = (uint32_t)mr_min(left, FETCH_BYTES);
    job->from = large.host + track->large_bytes_cut;
    job->to = large.device + track->large_bytes_cut;
    track->large_bytes_cut += job->bytes;
    if (job->bytes < left)
        return 0;
    track->large_bytes_cut = 0;
    track->larges_cut++;
    track->larges_left--;
    return large.sequence + 1;
}

/* What looks like a long backlog may begin with bytes that the writer skipped. All threads. */
MR_FN void pass_gap(const struct mr_block *block, uint32_t index, uint64_t head)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    struct mr_track *track = &block->memory->ledger.tracks[index];
    if (mr_head_bytes_past(head, track->bytes_cut) < MR_LEAST_GAP_BYTES ||
        next_waypoint(block, index))
        return;
    mr_group_sync(block->group);
    if (block->group.lane == 0) {
        struct mr_descriptor first;
        mr_fetch_half(lane, track->cut, mr_fetch_band(lane, track->cut, true), true, &first);
        track->bytes_cut = first.at;
    }
    mr_group_sync(block->group);
}

/* Nothing is announced before its goal is reached, so a long backlog as one goal would have the two
 * directions of the link take turns. One read of a few descriptors divides it. All threads. */
MR_FN void find_waypoints(const struct mr_block *block, uint32_t index, uint64_t head)
{
    struct mr_block_memory *memory = block->memory;
    const struct mr_lane *lane = &memory->plan.lanes[index];
    const struct mr_track *track = &memory->ledger.tracks[index];
    uint32_t messages = mr_head_messages_past(head, track->cut);
    uint32_t count = (uint32_t)mr_min(mr_head_bytes_past(head, track->bytes_cut) / GOAL_BYTES,
                                      mr_min(messages, MR_MAX_WAYPOINTS));
    if (count < LEAST_WAYPOINTS || next_waypoint(block, index) ||
        mr_head_larges_past(head, track->larges_cut))
        return;
    mr_group_sync(block->group);
    MR_FOR_EACH (block->group, i, count) {
        struct mr_descriptor last;
        struct mr_waypoint *waypoint = &memory->waypoints[i];
        uint64_t end = track->cut + messages * (i + 1) / count;
        struct mr_band band = mr_fetch_band(lane, end - 1, true);
        waypoint->messages = band.end ? band.end : end;
        mr_fetch_half(lane, waypoint->messages - 1, band, true, &last);
        waypoint->at = last.at + (uint32_t)mr_padded(last.size);
    }
    if (block->group.lane == 0) {
        memory->waypoint_lane = index;
        memory->waypoint_count = count;
        memory->waypoints_used = 0;
    }
}

/* The leader has made the items. Tables of parts are checked last, once they are on the device. */
MR_FN void cut_for_guest(const struct mr_block *block, uint32_t index)
{
    const struct mr_plan *plan = &block->memory->plan;
    struct mr_track *track = &block->memory->ledger.tracks[index];
    struct mr_job *job = &block->memory->job;
    job->phase = track->unchecked && !track->bytes_left;
    cut_ring(plan, &plan->lanes[index], track, job);
    if (job->phase) {
        job->first -= track->unchecked;
        job->count = track->unchecked;
        track->unchecked = 0;
    } else if (track->unchecked && !track->bytes_left) {
        track->barrier = block->memory->ledger.posted + 1;
    }
}

/* Returns whether the lane has a job to be cut. All threads. */
MR_FN bool find_work(const struct mr_block *block, uint32_t index)
{
    const struct mr_track *track = &block->memory->ledger.tracks[index];
    uint64_t head = mr_seen_bell(block, index)[0];
    if (has_goal(track))
        return track->barrier <= block->memory->ledger.retired;
    if (mr_has_express(block, index) || !mr_head_messages_past(head, track->cut))
        return false;
    if (block->memory->plan.lanes[index].account)
        return mr_admit(block, index);
    pass_gap(block, index, head);
    find_waypoints(block, index, head);
    return true;
}

MR_FN bool mr_hop_cut(const struct mr_block *block, uint32_t index)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    struct mr_track *track = &block->memory->ledger.tracks[index];
    struct mr_job *job = &block->memory->job;
    uint64_t done = 0;
    if (!find_work(block, index))
        return false;
    mr_group_sync(block->group);
    if (block->group.lane == 0) {
        if (!has_goal(track) && !lane->account)
            set_goal(block, index, mr_seen_bell(block, index)[0]);
        job->lane = index;
        job->first = track->cut;
        job->options = NULL;
        job->phase = false;
        if (lane->account)
            cut_for_guest(block, index);
        else if (track->cut < track->goal || track->bytes_left)
            cut_ring(&block->memory->plan, lane, track, job);
        else
            done = cut_large(&block->memory->plan, lane, track, job);
        mr_ledger_add(block, has_goal(track) ? done : track->goal);
    }
    mr_group_sync(block->group);
    return true;
}

/* ---- Fetching ---- */

MR_FN bool is_sound(const struct mr_plan *plan, const struct mr_lane *lane,
                    const struct mr_descriptor *message)
{
    uint32_t mask = lane->ring_bytes - 1, parts = message->parts;
    if ((parts == 0 && MR_MARKER_SOURCE(message->tag) >= plan->lane_count) ||
        parts > MR_MAX_PARTS || (parts > 1 && message->size < parts * sizeof(struct mr_span)))
        return false;
    if (message->large)
        return true;
    return (message->at | message->room_at) % 16 == 0 &&
           message->size <= lane->ring_bytes - (message->at & mask) &&
           mr_room_bytes(&plan->chain, message->size, parts) <=
               lane->ring_bytes - (message->room_at & mask);
}

MR_FN void fail_as_unsound(struct mr_item *item)
{
    struct mr_result unsound = {{32 * MR_UNSOUND, 0}, 0, 0, MR_FAIL, 0};
    item->result = unsound;
}

MR_FN void check_tables(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    for (uint32_t i = block->group.lane; i < job->count; i += block->group.width) {
        struct mr_item *item = mr_lane_item(&block->memory->plan.lanes[job->lane], job->first + i);
        if (item->parts > 1 && !mr_table_is_sound(item))
            fail_as_unsound(item);
    }
}

/* Consumers pass such an item untouched, and ship nothing for it. */
MR_FN void leave_to_another(struct mr_item *item)
{
    struct mr_result none = {{0, 0}, 0, 0, 0, 0};
    item->result = none;
    item->size = 0;
    item->hop = MR_ELSEWHERE;
}

/* `half` lacks its tag and time. */
MR_FN void accept_message(const struct mr_plan *plan, const struct mr_lane *lane, uint64_t sequence,
                          const struct mr_descriptor *half)
{
    struct mr_descriptor message = *half;
    struct mr_item *item = mr_lane_item(lane, sequence);
    if (message.parts == 0) /* its tag is a marker */
        mr_fetch_pair(&message, &lane->descriptors[sequence & lane->entry_mask]);
    mr_item_accept(item, lane, &message);
    if (!is_sound(plan, lane, &message))
        fail_as_unsound(item);
    if (message.seat != plan->seat && plan->seat_count > 1) {
        leave_to_another(item);
    } else if (message.large) {
        struct mr_large large;
        mr_fetch_pair(&large, &lane->larges[message.room_at % MR_LARGE_SLOTS]);
        item->input = large.device;
        item->room = large.device + mr_padded(message.size);
        item->host_room = large.host + mr_padded(message.size);
        item->large = true;
    }
}

/* Returns a bit for each of the job's pages that holds bytes for this device. */
MR_FN uint64_t find_own_pages(const struct mr_block *block, uint32_t count)
{
    const uint64_t *pages = (const uint64_t *)block->memory->job.options;
    uint64_t own = 0;
    for (uint32_t i = block->group.lane; i < count; i += block->group.width)
        own |= (mr_load_relaxed_sys(&pages[i]) >> block->memory->plan.seat & 1) << i;
    return mr_group_reduce(block->group, MR_SUM, own);
}

MR_FN void fetch_own_pages(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    const struct mr_lane *lane = &block->memory->plan.lanes[job->lane];
    uint32_t skipped = (uint32_t)(job->from - lane->host_bytes) % MR_PAGE_BYTES;
    uint64_t own = find_own_pages(block, (skipped + job->bytes - 1) / MR_PAGE_BYTES + 1);
    for (uint32_t page = 0; own; page++, own >>= 1) {
        if (!(own & 1))
            continue;
        uint32_t at = page ? page * MR_PAGE_BYTES - skipped : 0;
        for (; own & 2; own >>= 1)
            page++;
        uint32_t end = (uint32_t)mr_min((page + 1) * MR_PAGE_BYTES - skipped, job->bytes);
        mr_copy(block->group.lane, block->group.width, job->to + at, job->from + at, end - at,
                true);
    }
}

MR_FN bool mr_hop_run(const struct mr_block *block)
{
    struct mr_group group = block->group;
    const struct mr_plan *plan = &block->memory->plan;
    const struct mr_job *job = &block->memory->job;
    const struct mr_lane *lane = mr_job_lane(block);
    if (job->phase) {
        check_tables(block);
        return true;
    }
    /* The last threads take the descriptors, so a small job crosses the link once, not twice. No
     * job begins or ends within a sheaf, so such a job has none. */
    for (uint32_t i = group.width - 1 - group.lane; i < 2 * job->count; i += group.width) {
        struct mr_descriptor message;
        uint64_t sequence = job->first + i / 2;
        struct mr_band band = mr_fetch_band(lane, sequence, job->count >= MR_SHEAF_MESSAGES);
        if (mr_fetch_half(lane, sequence, band, i % 2, &message))
            accept_message(plan, lane, sequence, &message);
    }
    if (job->options) {
        fetch_own_pages(block);
        return true;
    }
    mr_copy(group.lane, group.width, job->to, job->from, job->bytes, true);
    return true;
}

#ifndef __CUDACC__
const struct mr_kernel mr_producer_kernel = {mr_kernel_main, sizeof(struct mr_block_memory),
                                             MR_IMAGE};
#endif
