/* How the producer's workers find new messages, and claim them.
 *
 * Each of the next few slots of a queue has a worker that polls it across the link. A worker that
 * finds a doorbell there claims the messages below it with one atomic maximum. What is too much for
 * one batch is a backlog, which any worker claims from without crossing the link. */
#ifndef MILLRACE_KERNELS_POLL_H
#define MILLRACE_KERNELS_POLL_H

#include "batch.h"

#define MR_POLL_VECTORS 1024U      /* that all pollers read in one round; more crowd the link */
#define MR_BATCH_BYTES (64U << 10) /* unless the backlog is long */
#define MR_BACKLOG_BATCHES 32U

/* One queue's state on the device, as a worker last saw it. */
struct mr_queue_sample {
    uint64_t doorbell, hint;
    uint64_t claimed, claimed_position;
    bool may_claim;
};

/* All that a worker learns from the device in one round. */
struct mr_scan {
    struct mr_queue_sample queues[MR_MAX_QUEUES];
    uint32_t batch_limit;
    uint32_t backlog; /* a queue that has one, or MR_MAX_QUEUES */
    bool has_ring_work, must_leave;

    /* What to poll next: of `stripes` slots in a row, the one whose number is `stripe` modulo it.
     */
    uint32_t polled; /* a queue, or MR_MAX_QUEUES */
    uint32_t stripe, stripes;
    uint32_t most_vectors[2]; /* of the slot that will be rung next, and of a later one */
};

MR_FN struct mr_scan *mr_scan_of(const struct mr_worker *worker)
{
    return (struct mr_scan *)worker->workspace + worker->index;
}

/* ---- Scanning the device ---- */

/* Shares the open queues among the workers that have arrived. With too few, each goes round. */
MR_FN void mr_scan_assign(const struct mr_worker *worker, struct mr_scan *scan, uint32_t workers,
                          uint32_t round)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    uint32_t queues = plan->open_count, role = workers - 1 - mr_worker_place(worker);
    scan->polled = MR_MAX_QUEUES;
    if (queues == 0)
        return;
    uint32_t queue = plan->open[(role + (workers < queues ? round * workers : 0)) % queues];
    uint32_t stripes = (uint32_t)mr_min(MR_POLLED_SLOTS, plan->queues[queue].slot_mask + 1U);
    while (stripes > 1 && stripes * queues > workers)
        stripes /= 2;
    scan->stripe = role / queues;
    scan->stripes = stripes;
    scan->most_vectors[0] = MR_POLL_VECTORS / (uint32_t)mr_min(workers, queues);
    scan->most_vectors[1] = scan->most_vectors[0] / stripes;
    if (scan->stripe < stripes)
        scan->polled = queue;
}

/* Returns whether the queue has a backlog. One thread. */
MR_FN bool mr_queue_sample(const struct mr_plan *plan, const struct mr_queue_view *queue,
                           struct mr_queue_sample *sample)
{
    const struct mr_vector *state = (const struct mr_vector *)queue->state;
    struct mr_vector rung = mr_poll_vector(&state[0]), claimed = mr_poll_vector(&state[1]);
    struct mr_vector flow = mr_poll_vector(&state[2]);
    uint64_t is_barred = mr_poll_word(&queue->state->is_barred);
    uint64_t all_batches = mr_poll_word(&plan->device->batches);
    uint64_t batches = flow.low, admitted = flow.high;
    bool is_held_back = queue->flags & MR_IS_UNTRUSTED &&
                        (is_barred || claimed.low > admitted + 2ULL * MR_BATCH_MESSAGES);
    const struct mr_queue_sample seen = {rung.low, rung.high, claimed.low, claimed.high,
                                         !is_held_back && batches < plan->most_queue_batches &&
                                             all_batches < plan->most_batches};
    *sample = seen;
    return seen.may_claim && mr_doorbell_count(seen.doorbell) > seen.claimed;
}

/* One warp does this while the poll crosses the link. */
MR_FN void mr_scan_device(const struct mr_worker *worker, struct mr_group warp, uint32_t round)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    struct mr_scan *scan = mr_scan_of(worker);
    struct mr_hop *hop = mr_own_hop(worker);
    uint64_t blocks = mr_poll_word(&hop->turnstiles[worker->launch.number % 2].arrivals);
    uint64_t head = mr_poll_word(&hop->head), tail = mr_poll_word(&hop->tail);
    uint64_t limit = MR_BATCH_MESSAGES;
    for (uint32_t i = warp.lane + 1; i < plan->hop_count; i += warp.width)
        limit = mr_min(limit, mr_poll_word(&mr_hop_at(worker, i)->batch_limit));
    /* Each worker starts its search for a backlog at another queue, and moves on each round. */
    uint32_t start = (mr_worker_place(worker) + round) % (uint32_t)mr_max(plan->open_count, 1);
    uint64_t backlog = UINT64_MAX;
    MR_ROLLED
    for (uint32_t i = warp.lane; i < plan->open_count; i += warp.width) {
        uint32_t queue = plan->open[i];
        if (mr_queue_sample(plan, &plan->queues[queue], &scan->queues[queue]))
            backlog = mr_min(backlog, (i - start) % MR_MAX_QUEUES << 8 | queue);
    }
    limit = mr_group_reduce(warp, MR_MIN, limit);
    backlog = mr_group_reduce(warp, MR_MIN, backlog);
    if (warp.lane != 0)
        return;
    scan->batch_limit = (uint32_t)mr_max(limit, 1);
    scan->backlog = (uint32_t)mr_min(backlog & 255, MR_MAX_QUEUES);
    scan->has_ring_work = head < tail;
    mr_scan_assign(worker, scan, (uint32_t)blocks * MR_WORKERS, round);
}

/* ---- Polling the host ---- */

/* One read of a slot. */
struct mr_poll {
    uint32_t queue, vectors; /* 0 vectors: there is none */
    const struct mr_vector *slot;
    uint64_t known;          /* the messages known of before the read */
    uint64_t doorbell, hint; /* that it found */
};

/* Aims the next poll. The last may have found a newer doorbell than the scan did. */
MR_FN void mr_poll_aim(const struct mr_worker *worker, struct mr_poll *poll)
{
    const struct mr_scan *scan = mr_scan_of(worker);
    bool is_same_queue = poll->vectors && poll->queue == scan->polled;
    poll->queue = scan->polled;
    poll->vectors = 0;
    if (poll->queue == MR_MAX_QUEUES)
        return;
    const struct mr_queue_sample *sample = &scan->queues[poll->queue];
    const struct mr_queue_view *queue = &mr_plan_of(worker)->queues[poll->queue];
    bool is_newer = is_same_queue && poll->doorbell > sample->doorbell;
    uint64_t doorbell = is_newer ? poll->doorbell : sample->doorbell;
    uint32_t wanted = MR_HINT_VECTORS(is_newer ? poll->hint : sample->hint);
    uint32_t next = mr_doorbell_next_slot(doorbell);
    uint32_t ahead = (scan->stripe - next) & (scan->stripes - 1);
    uint32_t most = (uint32_t)mr_min(scan->most_vectors[ahead != 0], 2 + MR_INLINE_VECTORS);
    poll->slot = (const struct mr_vector *)&queue->slots[(next + ahead) & queue->slot_mask];
    poll->vectors = (uint32_t)mr_max(mr_min(wanted, most), 1);
    poll->known = mr_doorbell_count(doorbell);
}

/* Polls and scans at once. The slot's descriptors and bytes land where a batch has them. */
MR_FN void mr_poll_round(const struct mr_worker *worker, struct mr_poll *poll, uint32_t round)
{
    struct mr_vector *to = &worker->memory->slot[MR_HEADER_VECTORS - 2], first = {0, 0};
    struct mr_group warp = mr_group_within(worker->block, MR_WARP);
    if (worker->lane < poll->vectors)
        first = mr_poll_vector_sys(&poll->slot[worker->lane]);
    mr_worker_sync(worker);
    if (worker->lane >= worker->width - warp.width)
        mr_scan_device(worker, warp, round);
    if (worker->lane == (worker->width > 2 * warp.width ? 2 * warp.width : 0))
        mr_scan_of(worker)->must_leave = mr_worker_must_leave(worker);
    to[worker->lane] = first;
    for (uint32_t i = worker->lane + worker->width; i < poll->vectors; i += worker->width)
        to[i] = mr_poll_vector_sys(&poll->slot[i]);
    mr_worker_sync(worker);
    /* [submit] The messages below the doorbell are whole in the rings. */
    poll->doorbell = to->low;
    poll->hint = to->high;
}

/* The inline copy that the poll brought, or one of no messages. A stale word could pass for part of
 * it, unless the slot was cleared before a doorbell that was known when the poll began. */
MR_FN struct mr_inline mr_poll_copy(const struct mr_worker *worker, const struct mr_poll *poll)
{
    const struct mr_inline none = {0, 0, 0, 0};
    struct mr_inline copy = *(const struct mr_inline *)&worker->memory->slot[MR_HEADER_VECTORS - 1];
    uint64_t first = mr_doorbell_count(poll->doorbell) - copy.count;
    bool is_whole = 2U + copy.vectors <= poll->vectors && 2U * copy.count <= copy.vectors;
    return is_whole && copy.first == (uint32_t)first && poll->known + copy.age >= first ? copy
                                                                                        : none;
}

/* ---- Claiming ---- */

/* Messages that are this worker's, and about where their bytes lie. */
struct mr_claim {
    uint64_t first;
    uint32_t count, at, bytes;
};

/* How many of a backlog to take at once. */
MR_FN uint64_t mr_claim_size(uint64_t backlog, uint64_t bytes, uint32_t limit)
{
    uint64_t count = mr_min(backlog, limit);
    if (bytes <= MR_BATCH_BYTES)
        return count;
    uint64_t by_bytes = mr_max(MR_BATCH_BYTES * backlog / bytes, backlog / MR_BACKLOG_BATCHES);
    return mr_min(count, mr_max(by_bytes, 1));
}

/* Its count is 0 if others have claimed them all. One thread. */
MR_FN struct mr_claim mr_claim(const struct mr_plan *plan, const struct mr_queue_view *queue,
                               struct mr_queue_sample sample, uint32_t limit)
{
    struct mr_claim claim = {0, 0, 0, 0};
    uint64_t rung = mr_doorbell_count(sample.doorbell), position = MR_HINT_POSITION(sample.hint);
    while (sample.claimed < rung && !claim.count) {
        uint64_t backlog = rung - sample.claimed;
        uint64_t bytes = position - mr_min(position, sample.claimed_position);
        uint64_t count = mr_claim_size(backlog, bytes, queue->flags & MR_HAS_FLUSHES ? 1 : limit);
        uint64_t end = sample.claimed + count, end_position = position;
        if (count < backlog)
            end_position = sample.claimed_position + bytes * count / backlog / 16 * 16;
        sample.claimed = mr_atomic_max(&queue->state->claimed, end);
        sample.claimed_position = mr_atomic_max(&queue->state->claimed_position, end_position);
        claim.first = sample.claimed;
        claim.count = (uint32_t)(end - mr_min(end, claim.first));
        claim.at = (uint32_t)sample.claimed_position;
        claim.bytes = (uint32_t)mr_min(end_position - sample.claimed_position, UINT32_MAX);
    }
    if (claim.count) {
        mr_atomic_add(&queue->state->batches, 1);
        mr_atomic_add(&plan->device->batches, 1);
    }
    return claim;
}

#endif
