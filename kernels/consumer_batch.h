/* How a consumer's block runs a batch of messages.
 *
 * A group takes its messages one after another, and a GPU's thread is slow. So whatever can be done
 * by a thread for each message is done first, and a short loop is left for the plain ones. */
#ifndef MILLRACE_KERNELS_CONSUMER_BATCH_H
#define MILLRACE_KERNELS_CONSUMER_BATCH_H

#include "invoke.h"

#define MR_NOT_PLAIN UINT32_MAX /* as a brief's scratch_at */
#define MR_WARM_BYTES 256U
#define MR_SECTOR_BYTES 32U
#define MR_ASKING_GAP_NS 10000U
#define MR_QUICK_NS 1500U /* for a group to run a message */

MR_FN struct mr_item *mr_batch_item(const struct mr_block *block, uint32_t index)
{
    return mr_lane_item(mr_job_lane(block), block->memory->job.first + index);
}

MR_FN struct mr_call mr_batch_call(const struct mr_block *block, uint32_t index)
{
    const struct mr_job *job = &block->memory->job;
    return mr_call_open(block, mr_batch_item(block, index), job->lane, job->first + index,
                        job->options);
}

/* Brings the front of a plain message into the nearest cache. A GPU has no prefetch that reaches so
 * near, and its compiler drops a read that goes unused, so the caller has to use the result. */
MR_FN uint32_t mr_call_warm(const struct mr_call *call)
{
    uint32_t rubbish = 0;
#ifdef __CUDACC__
    struct mr_span span = call->result.span;
    const uint8_t *data = mr_span_data(call->input, call->room, span);
    for (uint32_t at = 0; MR_STAGE_GROUP != MR_THREAD && at < MR_WARM_BYTES; at += MR_SECTOR_BYTES)
        if (at < span.size)
            rubbish |= data[at];
#endif
    (void)call;
    return rubbish;
}

/* Writes a message's brief, and passes it if it holds nothing for this stage. Returns whether it
 * needs the general way. Any one thread. */
MR_FN bool mr_batch_brief(const struct mr_block *block, uint32_t index, uint32_t *rubbish)
{
    struct mr_item *item = mr_batch_item(block, index);
    struct mr_call call = mr_batch_call(block, index);
    bool is_open = item->hop < block->launch.hop; /* and not done before a yield, or elsewhere */
    bool is_empty = !call.result.parts && !call.flushes;
    bool is_plain = is_open && mr_call_is_plain(&call) && item->parts && !item->paused &&
                    !mr_is_cancelled(block, block->memory->job.lane, call.sequence);
    struct mr_brief brief = {is_plain ? call.share.scratch_at : MR_NOT_PLAIN, call.share.bytes};
    block->memory->briefs[index] = brief;
    if (is_plain && block->memory->job.count > mr_group_count(block))
        *rubbish |= mr_call_warm(&call);
    if (is_open && is_empty)
        item->hop = (uint8_t)block->launch.hop;
    return is_open && !is_empty && !is_plain;
}

/* Asking costs a read of memory, which is more than a small message does. */
MR_FN bool mr_batch_should_yield(const struct mr_call *call, uint64_t *ask_ns)
{
    uint64_t now = mr_clock_ns();
    if (__builtin_expect(!mr_any(call, now > *ask_ns), true))
        return false;
    *ask_ns = now + MR_ASKING_GAP_NS;
    return mr_should_yield(call);
}

/* Returns false if it yielded. */
MR_FN bool mr_batch_run_plain(const struct mr_block *block, uint64_t *ask_ns)
{
    const struct mr_job job = block->memory->job;
    const struct mr_lane lane = *mr_job_lane(block);
    uint64_t *signature = mr_signature_place(block);
    uint32_t groups = mr_group_count(block);
    for (uint32_t i = mr_group_index(block); i < job.count; i += groups) {
        struct mr_item *item = mr_lane_item(&lane, job.first + i);
        struct mr_brief brief = block->memory->briefs[i];
        if (brief.scratch_at == MR_NOT_PLAIN)
            continue;
        struct mr_call call =
            mr_call_open_plain(block, item, job.lane, job.first + i, job.options, brief);
        if (call.group.lane == 0)
            mr_store_relaxed(signature, mr_signature_make(job.lane, job.first + i));
        if (!mr_call_close(block, &call, item, mr_call_run_plain(&call)) ||
            (i + groups < job.count && mr_batch_should_yield(&call, ask_ns)))
            return false;
    }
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
    mr_call_resume(call, item);
    return mr_call_close(block, call, item,
                         mr_call_run(block, call, MR_HAS_KEYS ? item->key_cell : 0));
}

/* Returns false if it yielded. */
MR_FN bool mr_batch_run_rest(const struct mr_block *block, uint64_t *ask_ns)
{
    const struct mr_job *job = &block->memory->job;
    uint32_t groups = mr_group_count(block);
    for (uint32_t i = mr_group_index(block); i < job->count; i += groups) {
        struct mr_item *item = mr_batch_item(block, i);
        if (block->memory->briefs[i].scratch_at != MR_NOT_PLAIN || item->hop >= block->launch.hop)
            continue;
        struct mr_call call = mr_batch_call(block, i);
        mr_sign(block, mr_signature_make(job->lane, job->first + i));
        if (!mr_run_item(block, &call, item) ||
            (i + groups < job->count && mr_batch_should_yield(&call, ask_ns)))
            return false;
    }
    return true;
}

/* Tells the leader whether such messages are quick. Lane 0 only. */
MR_FN void mr_batch_note_pace(const struct mr_block *block, uint64_t began_ns)
{
    uint32_t rounds = (block->memory->job.count - 1) / mr_group_count(block) + 1;
    mr_store_relaxed(&block->hop->is_quick,
                     mr_clock_ns() - began_ns < (uint64_t)rounds * MR_QUICK_NS);
}

/* Returns false if some group yielded. */
MR_FN bool mr_run_batch(const struct mr_block *block)
{
    struct mr_group group = block->group;
    uint64_t came_ns = mr_clock_ns();
    uint32_t rubbish = 0;
    bool has_rest = false;
    for (uint32_t i = group.lane; i < block->memory->job.count; i += group.width)
        has_rest |= mr_batch_brief(block, i, &rubbish);
    if (group.lane == 0) /* the briefs lie where an express message's room does */
        block->memory->express_lane = MR_MAX_QUEUES;
    has_rest = mr_group_any(group, has_rest);
    /* A batch is briefed again after each yield, so it runs for longer than that took. */
    uint64_t began_ns = mr_clock_ns();
    uint64_t ask_ns = began_ns + 2 * (began_ns - came_ns) + MR_ASKING_GAP_NS - rubbish;
    bool has_plain = !MR_HAS_KEYS && !mr_size_needs_step(0);
    bool finished = (!has_plain || mr_batch_run_plain(block, &ask_ns)) &&
                    (!has_rest || mr_batch_run_rest(block, &ask_ns));
    mr_sign(block, 0);
    finished = !mr_group_any(group, !finished);
    if (group.lane == 0)
        mr_batch_note_pace(block, began_ns);
    return finished;
}

#endif
