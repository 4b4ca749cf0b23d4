/* How a consumer's leader cuts a lane into jobs: batches of whole messages, or slices of one. */
#ifndef MILLRACE_KERNELS_CONSUMER_CUT_H
#define MILLRACE_KERNELS_CONSUMER_CUT_H

#include "invoke.h"

#define MR_BATCH_BYTES 65536U
#define MR_BATCH_GROUP_BYTES 32768U
#define MR_SMALL_BATCH_BYTES 8192U
#define MR_QUICK_ROUNDS 16U

enum mr_phase { MR_SLICING, MR_RUNNING, MR_SHIPPING };

MR_FN uint32_t mr_hop_job_limit(const struct mr_block *block)
{
    if (MR_HAS_KEYS && block->launch.is_serial)
        return 1;
    return (uint32_t)mr_min(2 * (uint64_t)mr_worker_count(block) + 2, MR_JOB_SLOTS);
}

/* A message for each group, or several where they take less time than another job would. Cutting
 * one takes the leader 2 us, so with short jobs it is the limit before the workers are. */
MR_FN uint32_t mr_least_batch(const struct mr_block *block)
{
    return mr_group_count(block) * (block->memory->seen[MR_WATCH_QUICK] ? MR_QUICK_ROUNDS : 1);
}

MR_FN bool mr_hop_job_is_small(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    return job->phase == MR_RUNNING && job->bytes <= MR_SMALL_BATCH_BYTES &&
           job->count <= mr_least_batch(block);
}

MR_FN bool mr_item_may_need_step(const struct mr_block *block, const struct mr_item *item)
{
    uint64_t bytes = item->result.parts == 1
                         ? item->result.span.size
                         : (uint64_t)item->size + item->live_to - item->live_from;
    return item->result.parts && item->hop < block->launch.hop && !item->paused &&
           mr_item_is_ours(block, item) && mr_size_needs_step(bytes);
}

/* A batch takes one worker's share of what waits, so batches grow with the load. A message that is
 * large, or needs a step, goes alone. */
MR_FN uint32_t mr_batch_count(const struct mr_block *block, const struct mr_lane *lane,
                              uint64_t first, uint32_t waiting)
{
    uint64_t groups = mr_group_count(block);
    uint64_t share =
        mr_min(mr_max(waiting / mr_worker_count(block), mr_least_batch(block)), MR_BATCH_MESSAGES);
    uint64_t byte_limit =
        mr_min(mr_max(MR_BATCH_BYTES, groups * MR_BATCH_GROUP_BYTES), lane->ring_bytes / 8);
    uint64_t count = mr_min(waiting, share);
    if (count == 1 || (MR_HAS_KEYS && block->launch.is_serial))
        return 1;
    uint32_t start = mr_lane_item(lane, first)->at;
    for (uint32_t i = block->group.lane; i < count; i += block->group.width) {
        const struct mr_item *item = mr_lane_item(lane, first + i);
        if (item->large || item->paused || item->at - start + item->size > byte_limit ||
            mr_item_may_need_step(block, item))
            count = mr_max(i, 1);
    }
    return (uint32_t)mr_group_reduce(block->group, MR_MIN, count);
}

/* Runs the step of the lane's next item, here and so in stream order, and notes its slices. */
MR_FN void mr_cut_step(const struct mr_block *block, uint32_t lane, struct mr_item *item)
{
    struct mr_ledger *ledger = &block->memory->ledger;
    struct mr_track *track = &ledger->tracks[lane];
    struct mr_call call = mr_call_open(block, item, lane, track->cut, block->launch.options);
    uint64_t bytes = mr_call_find_message(&call);
    if (call.part_count < call.result.parts) {
        /* Several messages: their job makes the steps, and the next item's must wait for it. */
        if (call.group.lane == 0 && mr_size_needs_step(0))
            track->barrier = ledger->posted + 1;
        return;
    }
    if (!mr_call_has_input(&call) || !mr_size_needs_step(bytes))
        return;
    mr_sign(block, mr_signature_make(lane, track->cut));
    mr_call_step(&call);
    mr_sign(block, 0);
    mr_call_close(block, &call, item, false);
    if (call.group.lane == 0 && call.draft.slices > 1 && !mr_call_is_refused(&call)) {
        item->jobs_done = item->refusal = 0;
        track->slices = call.draft.slices;
        track->slices_cut = 0;
    }
}

/* Gives each message of a batch its key's cell, and its turn there. */
MR_FN void mr_cut_keys(const struct mr_block *block, uint32_t index, uint32_t count)
{
    struct mr_group group = block->group;
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    uint64_t first = block->memory->ledger.tracks[index].cut;
    uint32_t *cells = block->memory->key_cells;
    for (uint32_t i = group.lane; i < count; i += group.width) {
        struct mr_item *item = mr_lane_item(lane, first + i);
        struct mr_call call = mr_call_open(block, item, index, first + i, block->launch.options);
        mr_call_find_message(&call);
        item->key_cell = cells[i] =
            mr_call_has_input(&call) ? mr_key_find(block, call) : MR_NO_CELL;
    }
    mr_group_sync(group);
    for (uint32_t i = group.lane; i < count; i += group.width) {
        uint32_t turn = 0;
        for (uint32_t j = 0; j < i; j++)
            turn += cells[j] == cells[i];
        if (cells[i] != MR_NO_CELL)
            mr_lane_item(lane, first + i)->key_turn =
                turn + (uint32_t)mr_load_relaxed(&mr_key_cell(block, cells[i])->issued);
    }
    mr_group_sync(group);
    for (uint32_t i = group.lane; i < count; i += group.width)
        if (cells[i] != MR_NO_CELL)
            mr_atomic_add(&mr_key_cell(block, cells[i])->issued, 1);
}

/* Lane 0 only. */
MR_FN void mr_cut_job(const struct mr_block *block, uint32_t lane, uint32_t count, uint32_t bytes)
{
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    uint32_t slices = (uint32_t)mr_min(track->slices - track->slices_cut, mr_group_count(block));
    struct mr_job job = {track->cut,
                         count,
                         lane,
                         NULL,
                         NULL,
                         bytes,
                         (uint32_t)(slices ? MR_SLICING : MR_RUNNING),
                         track->options,
                         track->slices_cut,
                         slices,
                         0,
                         false};
    block->memory->job = job;
    track->slices_cut += slices;
    if (track->slices_cut == track->slices)
        track->cut += count;
    mr_ledger_add(block, track->cut > job.first ? track->cut : 0);
}

/* An ordinary job drops a cancelled message, once the slices that are out have left it alone. */
MR_FN void mr_cut_no_more_slices(const struct mr_block *block, struct mr_track *track)
{
    mr_group_sync(block->group);
    if (block->group.lane == 0) {
        track->slices = track->slices_cut;
        track->barrier = block->memory->ledger.posted;
    }
    mr_group_sync(block->group);
}

MR_FN bool mr_hop_cut(const struct mr_block *block, uint32_t index)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    struct mr_track *track = &block->memory->ledger.tracks[index];
    uint32_t waiting = mr_head_messages_past(mr_seen_bell(block, index)[0], track->cut);
    if (!waiting || mr_has_express(block, index) || track->barrier > block->memory->ledger.retired)
        return false;
    bool is_slicing = track->slices_cut < track->slices;
    bool is_cancelled = mr_is_cancelled(block, index, track->cut);
    if (is_slicing && is_cancelled) {
        mr_cut_no_more_slices(block, track);
        return false;
    }
    uint32_t count = is_slicing ? 1 : mr_batch_count(block, lane, track->cut, waiting);
    struct mr_item *first = mr_lane_item(lane, track->cut);
    const struct mr_item *last = mr_lane_item(lane, track->cut + count - 1);
    uint32_t bytes = last->at - first->at + last->size;
    bool needs_step = !is_slicing && !is_cancelled && mr_item_may_need_step(block, first);
    bool has_begun = is_slicing || first->paused;
    mr_group_sync(block->group);
    if (needs_step && mr_group_index(block) == 0)
        mr_cut_step(block, index, first);
    if (MR_HAS_KEYS && !block->launch.is_serial)
        mr_cut_keys(block, index, count);
    if (needs_step || MR_HAS_KEYS)
        mr_group_sync(block->group);
    if (block->group.lane == 0) {
        track->options = has_begun ? track->options : block->launch.options;
        mr_cut_job(block, index, count, bytes);
    }
    mr_group_sync(block->group);
    return true;
}

#endif
