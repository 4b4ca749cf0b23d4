/* The producer kernel. Its workers claim batches from the queues, bring them to the device, and
 * send them to the first stage's ring. It runs no code of the user's. */
#define MR_KERNEL_GROUP MR_WARP
#define MR_KERNEL_THREADS MR_PRODUCER_THREADS
#define MR_TIME_SLICE_NS 50000U /* of a long fetch, while the worker's slot goes unpolled */

#include "fetch.h"

#include "admit.h"
#include "module.h"
#include "poll.h"

/* What the slot holds of a claimed batch so far. Each thread has its own copy. */
struct mr_fetched {
    bool has_descriptors;
    uint32_t at, bytes;      /* of the input ring */
    struct mr_ticket ticket; /* lane 0's, if it has drawn one already */
};

MR_FN void mr_return_ticket(const struct mr_worker *worker, struct mr_fetched *fetched)
{
    if (worker->lane == 0 && fetched->ticket.number != MR_NO_TICKET)
        mr_ring_send_nothing(worker, 1, fetched->ticket, true);
    fetched->ticket.number = MR_NO_TICKET;
}

/* ---- Getting a batch ---- */

/* Tells the other workers of a new doorbell. One thread. */
MR_FN void mr_share_doorbell(const struct mr_worker *worker, const struct mr_poll *poll)
{
    struct mr_queue_state *state = mr_plan_of(worker)->queues[poll->queue].state;
    mr_atomic_max(&state->hint, poll->hint);
    mr_atomic_max(&state->doorbell, poll->doorbell);
}

/* Claims what the poll has found, or else from a backlog. Returns whether it has a batch. */
MR_FN bool mr_claim_batch(struct mr_worker *worker, const struct mr_poll *poll, bool has_news,
                          struct mr_fetched *fetched)
{
    const struct mr_scan *scan = mr_scan_of(worker);
    const struct mr_plan *plan = mr_plan_of(worker);
    struct mr_batch *batch = mr_batch_of(worker);
    uint32_t queue = has_news ? poll->queue : scan->backlog;
    struct mr_queue_sample sample = scan->queues[queue];
    struct mr_inline copy = {0, 0, 0, 0};
    if (has_news) {
        copy = mr_poll_copy(worker, poll);
        sample.doorbell = poll->doorbell;
        sample.hint = poll->hint;
    }
    struct mr_claim claim = {0, 0, 0, 0};
    if (worker->lane == 0) {
        if (copy.count) /* so that both atomics are on their way at once */
            fetched->ticket = mr_ring_draw(worker, 1);
        claim = mr_claim(plan, &plan->queues[queue], sample, scan->batch_limit);
    }
    bool is_lacking =
        worker->lane == 0 && (claim.count != copy.count || (uint32_t)claim.first != copy.first);
    MR_FOR_EACH (worker, i, copy.vectors)
        is_lacking |= mr_has_hole(worker->memory->slot[MR_HEADER_VECTORS + i]);
    fetched->has_descriptors = !mr_worker_any(worker, is_lacking);
    if (worker->lane == 0) {
        const struct mr_batch claimed = {0,
                                         MR_CLAIMED,
                                         0,
                                         (uint8_t)queue,
                                         (uint8_t)claim.count,
                                         0,
                                         claim.first,
                                         claim.at,
                                         claim.bytes,
                                         0,
                                         0,
                                         plan->version,
                                         plan->version,
                                         0};
        *batch = claimed;
    }
    mr_worker_sync(worker);
    if (fetched->has_descriptors) {
        fetched->at = mr_batch_descriptors(worker)->at;
        fetched->bytes = 16U * (copy.vectors - 2U * copy.count);
    }
    return batch->count != 0;
}

/* Takes a batch that has had to wait, or a share of a long fetch. Returns whether it has one. */
MR_FN bool mr_take_from_ring(struct mr_worker *worker)
{
    struct mr_hop *hop = mr_own_hop(worker);
    uint64_t ticket = MR_NO_TICKET;
    if (worker->lane == 0) {
        uint64_t head = mr_load_relaxed(&hop->head), tail = mr_load_relaxed(&hop->tail);
        if (head < tail && mr_atomic_swap_if(&hop->head, head, head + 1))
            ticket = head;
    }
    if ((ticket = mr_worker_share(worker, ticket)) == MR_NO_TICKET)
        return false;
    mr_ring_receive(worker, ticket);
    const struct mr_batch *batch = mr_batch_of(worker);
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    bool is_newer = batch->plan_version > mr_plan_of(worker)->version;
    bool has_lost_queue =
        !is_newer && (!queue->state || queue->since_version > batch->plan_version);
    if (worker->lane == 0 && is_newer)
        mr_ring_send_back(worker, batch, batch->phase);
    if (worker->lane == 0 && has_lost_queue)
        mr_atomic_add(&mr_plan_of(worker)->device->batches, UINT64_MAX);
    return !is_newer && !has_lost_queue;
}

/* ---- Bringing it in ---- */

/* The claim's hint is nearly always right, so small bytes come with their descriptors. */
MR_FN void mr_fetch_descriptors(const struct mr_worker *worker, struct mr_fetched *fetched)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    bool is_small = batch->input_bytes <= mr_slot_space(batch) && !batch->vectors;
    fetched->at = batch->input_at;
    fetched->bytes = is_small ? batch->input_bytes : 0;
    if (worker->lane == 0 && is_small && fetched->ticket.number == MR_NO_TICKET)
        fetched->ticket = mr_ring_draw(worker, 1);
    mr_fetch_to_slot(worker, 0, fetched->at, fetched->bytes);
}

/* Fills in the header from the descriptors, and returns whether they are all in reach. */
MR_FN bool mr_describe_batch(const struct mr_worker *worker)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    struct mr_batch *batch = mr_batch_of(worker);
    const struct mr_descriptor *first = mr_batch_descriptors(worker),
                               *last = first + batch->count - 1;
    uint32_t input_bytes = mr_ring_end(last) - first->at;
    uint32_t output_bytes = last->output_at - first->output_at +
                            (uint32_t)mr_output_bytes(&plan->chain, last->size, last->parts);
    bool is_pooled = false;
    MR_FOR_EACH (worker, i, batch->count)
        is_pooled |= first[i].is_pooled;
    is_pooled = mr_worker_any(worker, is_pooled);
    bool is_inline = !is_pooled && plan->may_inline &&
                     !(mr_batch_queue(worker)->flags & MR_READS_ON_DEVICE) &&
                     (uint64_t)input_bytes + output_bytes <= mr_slot_space(batch);
    if (worker->lane == 0) {
        batch->flags = (is_inline ? MR_IS_INLINE : 0) | (is_pooled ? MR_HAS_POOLED : 0);
        batch->input_at = first->at;
        batch->input_bytes = input_bytes;
        batch->output_at = first->output_at;
        batch->output_bytes = output_bytes;
        batch->plan_version = plan->version;
        if (mr_batch_queue(worker)->flags &
            MR_IS_UNTRUSTED) /* the host knows only of the admitted */
            batch->parameters_version = plan->version;
    }
    bool is_out_of_reach = false;
    MR_FOR_EACH (worker, i, is_pooled ? batch->count : 0U)
        is_out_of_reach |= first[i].is_pooled && !mr_is_in_reach(plan, &first[i]);
    return !mr_worker_any(worker, is_out_of_reach);
}

/* Returns an mr_admittance. A pooled message waits for a launch that has its memory. */
MR_FN uint32_t mr_check_batch(struct mr_worker *worker)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    bool is_in_reach = mr_describe_batch(worker);
    if (!(queue->flags & MR_IS_UNTRUSTED))
        return is_in_reach ? MR_ADMITTED : MR_NOT_YET;
    if (queue->flags & MR_IS_SHUT)
        return MR_BARRED;
    bool is_unsound = false;
    MR_FOR_EACH (worker, i, batch->count)
        is_unsound |= !mr_descriptor_is_sound(worker, i);
    is_unsound = mr_worker_any(worker, is_unsound);
    uint32_t admittance = worker->lane == 0 ? mr_admit(worker, !is_unsound, !batch->vectors) : 0;
    return (uint32_t)mr_worker_share(worker, admittance);
}

MR_FN void mr_begin_results(const struct mr_worker *worker)
{
    MR_FOR_EACH (worker, i, mr_batch_of(worker)->count) {
        const struct mr_descriptor *message = &mr_batch_descriptors(worker)[i];
        uint32_t table_bytes = message->parts * (uint32_t)sizeof(struct mr_span);
        const struct mr_result result = {{0, message->parts > 1 ? table_bytes : message->size},
                                         0,
                                         message->parts,
                                         MR_PASS,
                                         message->parts ? 0 : MR_MARKER_BRANCH(message->tag)};
        mr_batch_results(worker)[i] = result;
    }
    mr_worker_sync(worker);
}

/* Returns whether the batch is admitted, and whether its bytes are in place by *has_bytes. */
MR_FN bool mr_take_in(struct mr_worker *worker, struct mr_fetched *fetched, bool *has_bytes)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    if (!fetched->has_descriptors)
        mr_fetch_descriptors(worker, fetched);
    uint32_t admittance = mr_check_batch(worker);
    if (admittance != MR_ADMITTED) {
        if (worker->lane == 0 && admittance == MR_NOT_YET)
            mr_ring_send_back(worker, batch, MR_CLAIMED);
        else if (worker->lane == 0)
            mr_batch_retire(worker);
        mr_pause(0);
        return false;
    }
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    *has_bytes = ((fetched->at ^ batch->input_at) & (queue->ring_bytes - 1)) == 0 &&
                 fetched->bytes >= batch->input_bytes && !(batch->flags & MR_HAS_POOLED);
    if (batch->flags & MR_IS_INLINE && !*has_bytes) {
        mr_fetch_to_slot(worker, 2U * batch->count, batch->input_at, batch->input_bytes);
        *has_bytes = true;
    } else if (!(batch->flags & MR_IS_INLINE) && *has_bytes) {
        mr_spill(worker, queue->device_bytes, batch->input_at, batch->input_bytes,
                 mr_batch_inputs_at(batch));
        mr_worker_sync(worker);
    }
    mr_begin_results(worker);
    return true;
}

MR_FN void mr_produce(struct mr_worker *worker, struct mr_fetched *fetched)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    bool has_bytes = false;
    if (batch->phase == MR_FETCHING)
        mr_batch_restore(worker);
    else if (!mr_take_in(worker, fetched, &has_bytes))
        return;
    if (!has_bytes) {
        mr_return_ticket(worker, fetched);
        if (!mr_fetch_to_device(worker))
            return;
    }
    if (mr_batch_queue(worker)->flags & MR_IS_UNTRUSTED)
        mr_check_tables(worker);
    if (worker->lane == 0 && fetched->ticket.number == MR_NO_TICKET)
        fetched->ticket = mr_ring_draw(worker, 1);
    mr_batch_forward(worker, fetched->ticket, mr_batch_outputs_at(batch), false);
    fetched->ticket.number = MR_NO_TICKET;
}

MR_FN void mr_work(struct mr_worker *worker)
{
    const struct mr_scan *scan = mr_scan_of(worker);
    struct mr_poll poll = {0, 0, NULL, 0, 0, 0};
    /* Short launches must not all begin with the same queues. */
    uint32_t round = (uint32_t)worker->launch.number, idle_rounds = 0;
    for (bool is_first = true;; is_first = false, round++) {
        mr_poll_round(worker, &poll, round);
        const struct mr_queue_sample *sample = &scan->queues[poll.vectors ? poll.queue : 0];
        bool is_new = poll.vectors && poll.doorbell > sample->doorbell;
        bool has_news =
            poll.vectors && sample->may_claim && mr_doorbell_count(poll.doorbell) > sample->claimed;
        bool may_claim = has_news || scan->backlog != MR_MAX_QUEUES;
        struct mr_fetched fetched = {false, 0, 0, {MR_NO_TICKET, 0}};
        bool has_batch = false;
        if (scan->has_ring_work && (!may_claim || round % 2))
            has_batch = mr_take_from_ring(worker);
        else if (may_claim)
            has_batch = mr_claim_batch(worker, &poll, has_news, &fetched);
        if (is_new && worker->lane == worker->width - 1)
            mr_share_doorbell(worker, &poll);
        if (has_batch)
            mr_produce(worker, &fetched);
        mr_return_ticket(worker, &fetched);
        if (scan->must_leave && !is_first)
            return;
        idle_rounds = has_batch ? 0 : idle_rounds + 1;
        if (idle_rounds && idle_rounds % mr_max(mr_plan_of(worker)->open_count, 1) == 0)
            mr_pause(idle_rounds);
        mr_poll_aim(worker, &poll);
    }
}

#include "resident.h"

#ifndef __CUDACC__
_Static_assert(sizeof(struct mr_scan) <= MR_PRODUCER_WORKSPACE_BYTES, "a worker's scan must fit");

const struct mr_kernel mr_producer_kernel = {mr_kernel_main, sizeof(struct mr_block_memory),
                                             MR_IMAGE};
#endif
