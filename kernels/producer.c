/* The producer kernel: fetches messages across the link and checks them.
 *
 * The device ring mirrors the inbound ring offset for offset, so fetching is a plain copy of the
 * bytes below the head, which any number of blocks can share. Where several devices share a
 * lane, each goes through all of it, but leaves out the pages and messages of the others. */
#define MR_KERNEL_THREADS 512

#include "module.h"
#include "producer_express.h"
#include "producer_fetch.h"
#include "resident.h"

#define FETCH_BYTES (256U << 10)
#define GOAL_BYTES (512U << 10)
#define LEAST_WAYPOINTS 4
#define SMALL_BYTES 32768U /* one crossing of the link */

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

/* ---- Cutting: lane 0 only, unless a function says otherwise ---- */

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
    job->count = (uint32_t)mr_min(track->goal - track->cut,
                                  MR_FETCH_MESSAGES - track->cut % MR_SHEAF_MESSAGES);
    job->bytes =
        (uint32_t)mr_min(mr_min(track->bytes_left, FETCH_BYTES), lane->ring_bytes - offset);
    job->from = lane->host_bytes + offset;
    job->to = lane->device_bytes + offset;
    /* A few bytes cost less to fetch than to ask whose they are. */
    if (plan->seat_count > 1 && job->bytes > MR_PAGE_BYTES)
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

/* The band of the message's sheaf. Its end is 0 if there is none. */
MR_FN struct mr_band fetch_band(const struct mr_lane *lane, uint64_t sequence)
{
    struct mr_band band = {0, 0};
    if (!lane->sheaves)
        return band;
    struct mr_vector read =
        mr_load_fresh((const struct mr_vector *)&mr_lane_sheaf(lane, sequence)->band);
    if (read.low == mr_sheaf_end(sequence))
        memcpy(&band, &read, sizeof band);
    return band;
}

/* Where a message's padded bytes lie in the ring. */
MR_FN struct mr_extent fetch_extent(const struct mr_lane *lane, uint64_t sequence,
                                    struct mr_band band)
{
    struct mr_descriptor message;
    mr_fetch_half(band.end ? &mr_lane_sheaf(lane, sequence)->first
                           : &lane->descriptors[sequence & lane->entry_mask],
                  true, &message);
    if (band.end)
        mr_sheaf_step(&message, band, sequence);
    struct mr_extent extent = {message.at, message.at + (uint32_t)mr_padded(message.size)};
    return extent;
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
    if (block->group.lane == 0)
        track->bytes_cut = fetch_extent(lane, track->cut, fetch_band(lane, track->cut)).at;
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
        struct mr_waypoint *waypoint = &memory->waypoints[i];
        uint64_t end = track->cut + messages * (i + 1) / count;
        struct mr_band band = fetch_band(lane, end - 1);
        waypoint->messages = band.end ? band.end : end;
        waypoint->at = fetch_extent(lane, waypoint->messages - 1, band).end;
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

#ifndef __CUDACC__
const struct mr_kernel mr_producer_kernel = {mr_kernel_main, sizeof(struct mr_block_memory),
                                             MR_IMAGE};
#endif
