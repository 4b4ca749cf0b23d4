/* How a consumer's block runs a job: its slices, then its messages, then, in the last hop, the
 * shipping of results to the host. Each phase can yield. */
#ifndef MILLRACE_KERNELS_CONSUMER_RUN_H
#define MILLRACE_KERNELS_CONSUMER_RUN_H

#include "consumer_cut.h"

#define MR_SLICE_DONE UINT64_MAX
#define MR_SLICE_SKIPPED UINT64_MAX /* as a refusal */
#define MR_SHIP_BYTES (1U << 20)    /* of a large result, between looks at the lease */

MR_FN const struct mr_lane *mr_job_lane(const struct mr_block *block)
{
    return &block->memory->plan.lanes[block->memory->job.lane];
}

/* Each group takes one slice. Returns false if it yielded. */
MR_FN bool mr_run_slice(const struct mr_block *block, struct mr_item *item)
{
    const struct mr_job *job = &block->memory->job;
    uint64_t slot = block->memory->job_number % MR_JOB_SLOTS;
    uint32_t index = mr_group_index(block);
    uint64_t *saved = &block->launch.slice_progress[slot * mr_group_count(block) + index];
    uint64_t progress = job->resumed ? *saved : 0;
    if (index >= job->slices || progress == MR_SLICE_DONE)
        return true;
    /* A block of an older launch may come to the join without having heard of the cancel. */
    if (mr_is_cancelled(block, job->lane, job->first)) {
        mr_atomic_max(&item->refusal, MR_SLICE_SKIPPED);
        return true;
    }
    struct mr_call call = mr_call_open(block, item, job->lane, job->first, job->options);
    mr_call_resume(&call, item);
    mr_call_find_message(&call);
    call.writes = false;
    call.draft.slice = job->first_slice + index;
    call.draft.progress = progress;
    mr_sign(block, mr_signature_make(job->lane, job->first));
    int verdict = mr_stage_run(&call);
    if (verdict != MR_YIELD)
        mr_call_judge(&call, verdict);
    mr_sync(&call);
    mr_sign(block, 0);
    if (call.group.lane == 0 && mr_call_is_refused(&call))
        mr_atomic_max(&item->refusal, 8 * call.draft.failed + MR_FILTER);
    if (call.group.lane == 0)
        *saved = verdict == MR_YIELD ? call.draft.progress : MR_SLICE_DONE;
    return verdict != MR_YIELD;
}

/* The job that finishes an item's last slices goes on to its join. Lane 0 only. */
MR_FN bool mr_slices_are_last(const struct mr_block *block, struct mr_item *item)
{
    uint32_t groups = mr_group_count(block);
    uint64_t jobs = ((uint64_t)item->draft.slices + groups - 1) / groups;
    /* [join] The last to arrive sees the work of all slices. */
    if (mr_atomic_arrive(&item->jobs_done) + 1 != jobs)
        return false;
    uint64_t refusal = mr_load_relaxed(&item->refusal);
    item->draft.slice = item->draft.slices;
    if (refusal == MR_SLICE_SKIPPED) {
        uint64_t *cancelled = &block->memory->cancelled[block->memory->job.lane];
        *cancelled = mr_max(*cancelled, block->memory->job.first + 1);
    } else if (refusal) {
        item->draft.verdict = MR_FILTER;
        item->draft.failed = refusal / 8 & 127;
    }
    block->memory->job.phase = MR_RUNNING;
    return true;
}

/* Returns false if it yielded. */
MR_FN bool mr_run_item(const struct mr_block *block, struct mr_call *call, struct mr_item *item)
{
    if (!mr_key_await_turn(block, call, item))
        return false;
    if (mr_is_cancelled(block, block->memory->job.lane, call->sequence) && call->result.parts) {
        mr_call_abandon(block, call, item);
        return true;
    }
    if (mr_call_is_plain(call) && !item->paused)
        return mr_call_close(block, call, item, mr_call_run_plain(call));
    mr_call_resume(call, item);
    return mr_call_close(block, call, item,
                         mr_call_run(block, call, MR_HAS_KEYS ? item->key_cell : 0));
}

/* Returns false if some group yielded. */
MR_FN bool mr_run_messages(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    uint32_t groups = mr_group_count(block);
    bool yielded = false;
    for (uint32_t i = mr_group_index(block); i < job->count && !yielded; i += groups) {
        struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first + i);
        if (item->hop >= block->launch.hop) /* done before a yield, or elsewhere */
            continue;
        struct mr_call call = mr_call_open(block, item, job->lane, job->first + i, job->options);
        mr_sign(block, mr_signature_make(job->lane, job->first + i));
        bool finished = mr_run_item(block, &call, item);
        yielded = !finished || (i + groups < job->count && mr_should_yield(&call));
    }
    mr_sign(block, 0);
    return !mr_group_any(block->group, yielded);
}

MR_FN uint32_t mr_live_start(const struct mr_item *item)
{
    return item->live_from & ~15U;
}

MR_FN uint32_t mr_live_bytes(const struct mr_item *item)
{
    return (uint32_t)mr_padded(item->live_to) - mr_live_start(item);
}

/* Returns false if it yielded. */
MR_FN bool mr_ship_large(const struct mr_block *block, const struct mr_item *item)
{
    struct mr_group group = block->group;
    uint32_t shipped = block->memory->job.shipped, total = mr_live_bytes(item);
    for (bool is_due = false; shipped < total && !is_due;) {
        uint32_t at = mr_live_start(item) + shipped;
        uint32_t bytes = (uint32_t)mr_min(total - shipped, MR_SHIP_BYTES);
        mr_copy(group.lane, group.width, item->host_room + at, item->room + at, bytes, false);
        shipped += bytes;
        is_due = mr_is_due(group, &block->hop->ended, block->launch.number, block->until_ns);
    }
    mr_group_sync(group);
    if (group.lane == 0) {
        block->memory->job.shipped = shipped;
        block->memory->job.phase = MR_SHIPPING;
    }
    return shipped == total;
}

/* Gives each message as many threads as the average one needs. Neighbours in the room then leave
 * from neighbouring threads, and the link sees whole lines. */
MR_FN void mr_ship_batch(const struct mr_block *block)
{
    struct mr_group group = block->group;
    const struct mr_job *job = &block->memory->job;
    uint64_t total = job->count == 1 ? (uint64_t)16 * group.width : 0;
    if (job->count > 1) {
        for (uint32_t i = group.lane; i < job->count; i += group.width)
            total += mr_live_bytes(mr_lane_item(mr_job_lane(block), job->first + i));
        total = mr_group_reduce(group, MR_SUM, total);
    }
    uint32_t team = 1;
    while (team < group.width && (uint64_t)16 * team * job->count < total)
        team *= 2;
    for (uint32_t i = group.lane / team; total && i < job->count; i += group.width / team) {
        const struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first + i);
        uint32_t at = mr_live_start(item);
        mr_copy(group.lane & (team - 1), team, item->host_room + at, item->room + at,
                mr_live_bytes(item), false);
    }
}

/* The host needs a table of parts even where it leaves their bytes on the device. */
MR_FN void mr_ship_tables_only(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    for (uint32_t i = block->group.lane; i < job->count; i += block->group.width) {
        struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first + i);
        struct mr_span span = item->result.span;
        bool has_table = item->result.parts > 1 && span.at & MR_IN_ROOM;
        item->live_from = has_table ? span.at & ~MR_IN_ROOM : 0;
        item->live_to = has_table ? item->live_from + span.size : 0;
    }
    mr_group_sync(block->group);
}

MR_FN bool mr_ship(const struct mr_block *block)
{
    const struct mr_lane *lane = mr_job_lane(block);
    const struct mr_job *job = &block->memory->job;
    for (uint32_t i = block->group.lane; i < job->count; i += block->group.width) {
        struct mr_result result = mr_lane_item(lane, job->first + i)->result;
        if (result.status)
            lane->results[(job->first + i) & lane->entry_mask] = result;
    }
    if (block->launch.keeps_outputs)
        mr_ship_tables_only(block);
    const struct mr_item *first = mr_lane_item(lane, job->first);
    if (first->large)
        return mr_ship_large(block, first);
    mr_ship_batch(block);
    return true;
}

MR_FN bool mr_hop_run(const struct mr_block *block)
{
    struct mr_job *job = &block->memory->job;
    bool is_first = block->group.lane == 0;
    if (job->phase == MR_SLICING && mr_size_needs_step(UINT64_MAX)) {
        struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first);
        if (mr_group_any(block->group, !mr_run_slice(block, item))) {
            if (is_first)
                job->resumed = true;
            return false;
        }
        if (!mr_group_any(block->group, is_first && mr_slices_are_last(block, item)))
            return true;
    }
    if (job->phase == MR_RUNNING && !mr_run_messages(block))
        return false;
    return !mr_is_last_hop(block) || mr_ship(block);
}

#endif
