/* How a consumer's block runs a job: its slices, then its messages, then, in the last hop, the
 * shipping of results to the host. Each phase can yield. */
#ifndef MILLRACE_KERNELS_CONSUMER_RUN_H
#define MILLRACE_KERNELS_CONSUMER_RUN_H

#include "consumer_batch.h"
#include "consumer_ship.h"

#define MR_SLICE_DONE UINT64_MAX
#define MR_SLICE_SKIPPED UINT64_MAX /* as a refusal */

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
    if (job->phase == MR_RUNNING && !mr_run_batch(block))
        return false;
    return !mr_is_last_hop(block) || mr_ship(block);
}

#endif
