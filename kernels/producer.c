/* The producer kernel. Its workers claim batches from the queues, bring them to the device, and
 * send them to the first stage's ring. It runs no code of the user's. */
#define MR_KERNEL_GROUP MR_WARP
#define MR_KERNEL_THREADS MR_PRODUCER_THREADS
#define MR_KERNEL_METRICS 0
#define MR_TIME_SLICE_NS 50000U /* of a long fetch, while the worker's slot goes unpolled */

#include "module.h"
#include "poll.h"
#include "produce.h"
#include "resident.h"

/* Tells the other workers of a new doorbell. That comes after any claim, or they would take those
 * messages for a backlog. One thread. */
MR_FN void mr_share_doorbell(const struct mr_worker *worker, const struct mr_poll *poll)
{
    struct mr_queue_state *state = mr_plan_of(worker)->queues[poll->queue].state;
    mr_fetch_max(&state->hint, poll->hint);
    mr_fetch_max(&state->doorbell, poll->doorbell);
}

/* Each of the two ways to get a batch fetches its descriptors. It returns one of no messages if it
 * leaves nothing more to do. */

/* Claims what the poll has found, or else from a backlog. An inline copy is made ready while the
 * claim is on its way, in the hope that it is what the claim will give. */
MR_FN struct mr_batch mr_claim_batch(const struct mr_worker *worker, const struct mr_poll *poll,
                                     bool has_news, struct mr_fetched *fetched)
{
    struct mr_scan *scan = mr_scan_of(worker);
    uint32_t queue = has_news ? poll->queue : scan->backlog;
    const struct mr_claim nothing = {0, 0, 0, 0};
    struct mr_claim claim = has_news ? mr_poll_copy(worker, poll) : nothing;
    bool lacks_copy = !claim.count || poll->first_hole < 2 * claim.count + claim.bytes / 16;
    fetched->has_ticket = claim.count;
    if (mr_thread_has_job(worker, 0)) {
        struct mr_queue_sample sample = scan->queues[queue];
        if (has_news) {
            sample.doorbell = poll->doorbell;
            sample.hint = poll->hint;
        }
        mr_await_earlier_claims(&mr_plan_of(worker)->queues[queue], &sample,
                                claim.count ? claim.first : 0);
        struct mr_claim got =
            mr_claim(worker, &mr_plan_of(worker)->queues[queue], sample, scan->batch_limit);
        lacks_copy |= got.count != claim.count || got.first != claim.first;
        scan->claim = got;
        if (has_news)
            mr_share_doorbell(worker, poll);
    }
    if (claim.count && mr_thread_has_job(worker, 1))
        mr_ring_draw(worker, 1);

    /* At most twice: with the copy, and then with what has been fetched in its place. */
    bool is_copy = claim.count, has_hole = false;
    for (;; is_copy = false) {
        struct mr_batch batch = mr_claimed_batch(worker, queue, claim);
        if (!is_copy) {
            mr_worker_sync(worker);
            batch = mr_claimed_batch(worker, queue, claim = scan->claim);
            if (!claim.count)
                return batch;
            bool is_small = claim.bytes <= mr_slot_space(&batch);
            if (is_small && !fetched->has_ticket && mr_thread_has_job(worker, 0))
                mr_ring_draw(worker, 1);
            fetched->has_ticket |= is_small;
            claim.bytes = is_small ? claim.bytes : 0;
            has_hole = mr_fetch_to_slot(worker, &batch, 0, claim.at, claim.bytes);
        }
        fetched->at = claim.at;
        fetched->bytes = claim.bytes;
        if (fetched->has_ticket &&
            mr_produce_at_once(worker, batch, *fetched, is_copy ? lacks_copy : has_hole)) {
            fetched->has_ticket = false;
            batch.count = 0;
            return batch;
        }
        if (!is_copy || !mr_worker_any(worker, lacks_copy))
            return batch;
    }
}

/* Takes a batch that has had to wait, or a share of a long fetch. */
MR_FN struct mr_batch mr_take_from_ring(struct mr_worker *worker, struct mr_fetched *fetched)
{
    const struct mr_claim nothing = {0, 0, 0, 0};
    struct mr_hop *hop = mr_own_hop(worker);
    uint64_t ticket = MR_NO_TICKET;
    if (worker->lane == 0) {
        uint64_t head = mr_load_relaxed(&hop->head), tail = mr_load_relaxed(&hop->tail);
        if (head < tail && mr_atomic_swap_if(&hop->head, head, head + 1))
            ticket = head;
    }
    if ((ticket = mr_worker_share(worker, ticket)) == MR_NO_TICKET)
        return mr_claimed_batch(worker, 0, nothing);
    mr_ring_recycle(worker, ticket);
    mr_ring_receive(worker, ticket);
    struct mr_batch batch = *mr_batch_of(worker);
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    bool is_newer = batch.plan_version > mr_plan_of(worker)->version;
    bool has_lost_queue = !is_newer && (!queue->state || queue->since_version > batch.plan_version);
    if (worker->lane == 0 && is_newer)
        mr_ring_send_back(worker, mr_batch_of(worker), batch.phase);
    if (worker->lane == 0 && has_lost_queue)
        mr_fetch_add(&worker->launch.device->batches, UINT64_MAX);
    if (is_newer || has_lost_queue)
        batch.count = 0;
    else if (batch.phase == MR_CLAIMED)
        mr_fetch_to_slot(worker, &batch, 0, 0, 0);
    fetched->has_waited = true;
    return batch;
}

/* Does what one round has found to do, and returns whether there was any. */
MR_FN bool mr_serve_round(struct mr_worker *worker, const struct mr_poll *poll, uint32_t round)
{
    const struct mr_scan *scan = mr_scan_of(worker);
    const struct mr_queue_sample *sample = &scan->queues[poll->vectors ? poll->queue : 0];
    bool has_news = poll->vectors && mr_doorbell_count(poll->doorbell) > sample->claimed;
    bool may_claim = (has_news && sample->may_claim) || scan->backlog != MR_MAX_QUEUES;
    if (!has_news && !may_claim && !scan->has_ring_work)
        return false;
    bool takes_from_ring = scan->has_ring_work && (!may_claim || round % 2);
    if (has_news && (takes_from_ring || !sample->may_claim)) {
        if (worker->lane == 0)
            mr_share_doorbell(worker, poll);
        has_news = false;
    }
    if (!may_claim && !takes_from_ring)
        return false;
    struct mr_fetched fetched = {0, 0, false, false};
    struct mr_batch batch = takes_from_ring ? mr_take_from_ring(worker, &fetched)
                                            : mr_claim_batch(worker, poll, has_news, &fetched);
    if (batch.count)
        mr_produce(worker, batch, &fetched);
    mr_return_ticket(worker, &fetched);
    return true;
}

MR_FN void mr_work(struct mr_worker *worker)
{
    struct mr_scan *scan = mr_scan_of(worker);
    struct mr_poll poll = {0, 0, NULL, 0, 0, 0, 0};
    /* Short launches must not all begin with the same queues. */
    uint32_t round = (uint32_t)worker->launch.number, idle_rounds = 0;
    if (worker->lane == 0)
        scan->assignment.workers = 0;
    for (bool is_first = true;; is_first = false, round++) {
        mr_poll_round(worker, &poll, round);
        idle_rounds = mr_serve_round(worker, &poll, round) ? 0 : idle_rounds + 1;
        if (scan->must_leave && !is_first)
            return;
        if (idle_rounds && idle_rounds % mr_max(mr_plan_of(worker)->open_count, 1) == 0)
            mr_pause(idle_rounds);
        mr_poll_aim(worker, &poll);
    }
}

#ifndef __CUDACC__
_Static_assert(sizeof(struct mr_scan) <= MR_PRODUCER_WORKSPACE_BYTES, "a worker's scan must fit");

const struct mr_kernel mr_producer_kernel = {mr_kernel_main, sizeof(struct mr_block_memory),
                                             MR_IMAGE};
#endif
