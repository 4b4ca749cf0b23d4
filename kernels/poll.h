/* How the producer's workers find new messages.
 *
 * Each of the next few submission slots of a queue has a worker that polls it across the link.
 * While that read is on its way, the worker scans what the others have found. */
#ifndef MILLRACE_KERNELS_POLL_H
#define MILLRACE_KERNELS_POLL_H

#include "claim.h"

#define MR_POLL_VECTORS 1024U /* that all pollers read in one round; more crowd the link */

/* What a worker is to poll: of `stripes` slots in a row, the one numbered `stripe` modulo that. */
struct mr_assignment {
    uint32_t queue; /* or MR_MAX_QUEUES */
    uint32_t stripe, stripes;
    uint32_t most_vectors[2]; /* of the slot that will be rung next, and of a later one */
    uint32_t workers;         /* that shared the queues when it was made */
};

/* All that a worker learns in one round. */
struct mr_scan {
    struct mr_vector header[2]; /* of the slot that it has polled */
    struct mr_queue_sample queues[MR_MAX_QUEUES];
    struct mr_assignment assignment;
    struct mr_claim claim;
    uint32_t batch_limit;
    uint32_t backlog; /* a queue that has one, or MR_MAX_QUEUES */
    bool has_ring_work, must_leave;
};

MR_FN struct mr_scan *mr_scan_of(const struct mr_worker *worker)
{
    return (struct mr_scan *)worker->workspace + worker->index;
}

/* ---- Scanning the device ---- */

/* Shares the open queues among the workers that have arrived. With too few, each goes round. */
MR_FN struct mr_assignment mr_assign(const struct mr_worker *worker, uint32_t workers,
                                     uint32_t round)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    struct mr_assignment assignment = {MR_MAX_QUEUES, 0, 1, {0, 0}, workers};
    uint32_t queues = plan->open_count, role = workers - 1 - mr_worker_place(worker);
    if (queues == 0)
        return assignment;
    uint32_t queue = plan->open[(role + (workers < queues ? round * workers : 0)) % queues];
    uint32_t stripes = (uint32_t)mr_min(MR_POLLED_SLOTS, plan->queues[queue].slot_mask + 1U);
    while (stripes > 1 && stripes * queues > workers)
        stripes /= 2;
    assignment.stripe = role / queues;
    assignment.stripes = stripes;
    assignment.most_vectors[0] = MR_POLL_VECTORS / (uint32_t)mr_min(workers, queues);
    assignment.most_vectors[1] = assignment.most_vectors[0] / stripes;
    if (assignment.stripe < stripes)
        assignment.queue = queue;
    return assignment;
}

/* One warp. */
MR_FN void mr_scan_hops(const struct mr_worker *worker, struct mr_group warp, uint32_t round)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    struct mr_scan *scan = mr_scan_of(worker);
    struct mr_hop *hop = mr_own_hop(worker);
    uint64_t blocks = mr_poll_word(&hop->block_counts[worker->launch.number % 2].arrivals);
    uint64_t head = mr_poll_word(&hop->head), tail = mr_poll_word(&hop->tail);
    uint64_t limit = MR_BATCH_MESSAGES;
    MR_ROLLED
    for (uint32_t i = warp.lane + 1; i < plan->hop_count; i += warp.width)
        limit = mr_min(limit, mr_poll_word(&mr_hop_at(worker, i)->batch_limit));
    limit = mr_group_reduce(warp, MR_MIN, (uint32_t)limit);
    if (warp.lane != 0)
        return;
    uint32_t workers = (uint32_t)blocks * MR_WORKERS;
    scan->batch_limit = (uint32_t)mr_max(limit, 1);
    scan->has_ring_work = head < tail;
    if (workers != scan->assignment.workers || workers < plan->open_count)
        scan->assignment = mr_assign(worker, workers, round);
}

/* One warp. Each round, each worker starts its search for a backlog at another queue. */
MR_FN void mr_scan_queues(const struct mr_worker *worker, struct mr_group warp, uint32_t round)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    struct mr_scan *scan = mr_scan_of(worker);
    uint32_t scattered = (mr_worker_place(worker) + round) * 0x9e3779b9U;
    uint32_t start = (uint32_t)((uint64_t)scattered * plan->open_count >> 32), nearest = UINT32_MAX;
    MR_ROLLED
    for (uint32_t i = warp.lane; i < plan->open_count; i += warp.width) {
        uint32_t queue = plan->open[i];
        if (mr_queue_sample(worker, &plan->queues[queue], &scan->queues[queue]))
            nearest = (uint32_t)mr_min(nearest, (i - start) % MR_MAX_QUEUES << 8 | queue);
    }
    if (mr_group_any(warp, nearest != UINT32_MAX))
        nearest = (uint32_t)mr_group_reduce(warp, MR_MIN, nearest);
    if (warp.lane == 0)
        scan->backlog = (uint32_t)mr_min(nearest & 255, MR_MAX_QUEUES);
}

/* ---- Polling the host ---- */

/* One read of a submission slot. Each thread has its own copy. */
struct mr_poll {
    uint32_t queue, vectors; /* 0 vectors: there is none */
    const struct mr_vector *slot;
    uint64_t known;          /* the messages known of before the read */
    uint64_t doorbell, hint; /* that it found */
    uint32_t first_hole;     /* in the inline copy, of the vectors that this thread has read */
};

/* Aims the next poll. The last may have found a newer doorbell than the scan did. */
MR_FN void mr_poll_aim(const struct mr_worker *worker, struct mr_poll *poll)
{
    const struct mr_scan *scan = mr_scan_of(worker);
    const struct mr_assignment *assignment = &scan->assignment;
    bool is_same_queue = poll->vectors && poll->queue == assignment->queue;
    poll->queue = assignment->queue;
    poll->vectors = 0;
    if (poll->queue == MR_MAX_QUEUES)
        return;
    const struct mr_queue_sample *sample = &scan->queues[poll->queue];
    const struct mr_queue_view *queue = &mr_plan_of(worker)->queues[poll->queue];
    bool is_newer = is_same_queue && poll->doorbell > sample->doorbell;
    uint64_t doorbell = is_newer ? poll->doorbell : sample->doorbell;
    uint32_t wanted = MR_HINT_VECTORS(is_newer ? poll->hint : sample->hint);
    uint32_t next = mr_doorbell_next_slot(doorbell);
    uint32_t ahead = (assignment->stripe - next) & (assignment->stripes - 1);
    uint32_t most = (uint32_t)mr_min(assignment->most_vectors[ahead != 0], 2 + MR_INLINE_VECTORS);
    poll->slot = (const struct mr_vector *)&queue->slots[(next + ahead) & queue->slot_mask];
    poll->vectors = (uint32_t)mr_max(mr_min(wanted, most), 1);
    poll->known = mr_doorbell_count(doorbell);
}

/* The slot's descriptors and bytes land where a batch has them. */
MR_FN void mr_poll_land(const struct mr_worker *worker, struct mr_poll *poll, uint32_t i,
                        struct mr_vector vector)
{
    *(i < 2 ? &mr_scan_of(worker)->header[i] : &worker->memory->slot[MR_HEADER_VECTORS + i - 2]) =
        vector;
    if (i >= 2 && mr_has_hole(vector))
        poll->first_hole = (uint32_t)mr_min(poll->first_hole, i - 2);
}

/* Polls and scans at once. */
MR_FN void mr_poll_round(const struct mr_worker *worker, struct mr_poll *poll, uint32_t round)
{
    struct mr_scan *scan = mr_scan_of(worker);
    struct mr_group warp = mr_group_within(worker->block, MR_WARP);
    struct mr_vector first = {0, 0};
    if (worker->lane < poll->vectors)
        first = mr_poll_vector_sys(&poll->slot[worker->lane]);
    mr_worker_sync(worker);
    if (mr_warp_has_job(worker, 0))
        mr_scan_queues(worker, warp, round);
    if (mr_warp_has_job(worker, 1))
        mr_scan_hops(worker, warp, round);
    if (mr_thread_has_job(worker, 2))
        scan->must_leave = mr_worker_must_leave(worker);
    poll->first_hole = UINT32_MAX;
    mr_poll_land(worker, poll, worker->lane, first);
    MR_ROLLED
    for (uint32_t i = worker->lane + worker->width; i < poll->vectors; i += worker->width)
        mr_poll_land(worker, poll, i, mr_poll_vector_sys(&poll->slot[i]));
    mr_worker_sync(worker);
    /* [submit] The messages below the doorbell are whole in the rings. */
    poll->doorbell = scan->header->low;
    poll->hint = scan->header->high;
}

/* The messages of the inline copy that the poll brought, if any. A stale word could pass for part
 * of it, unless the slot was cleared before a doorbell that was known when the poll began. */
MR_FN struct mr_claim mr_poll_copy(const struct mr_worker *worker, const struct mr_poll *poll)
{
    struct mr_inline copy = *(const struct mr_inline *)&mr_scan_of(worker)->header[1];
    struct mr_claim claim = {mr_doorbell_count(poll->doorbell) - copy.count, copy.count,
                             mr_batch_descriptors(worker)->at,
                             16U * (copy.vectors - 2U * copy.count)};
    bool is_whole = 2U + copy.vectors <= poll->vectors && 2U * copy.count <= copy.vectors;
    if (!is_whole || copy.first != (uint32_t)claim.first || poll->known + copy.age < claim.first)
        claim.count = 0;
    return claim;
}

#endif
