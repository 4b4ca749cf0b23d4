/* How the producer makes a batch of the messages that it has claimed, and sends it to the first
 * stage. */
#ifndef MILLRACE_KERNELS_PRODUCE_H
#define MILLRACE_KERNELS_PRODUCE_H

#include "admit.h"
#include "claim.h"
#include "fetch.h"

/* What a worker has for a batch besides its descriptors. Each thread has its own copy. */
struct mr_fetched {
    uint32_t at, bytes; /* of the input ring */
    bool has_ticket;
    bool has_waited; /* the batch has been round the producer's own ring */
};

/* A batch of which only the claim is known. */
MR_FN struct mr_batch mr_claimed_batch(const struct mr_worker *worker, uint32_t queue,
                                       struct mr_claim claim)
{
    struct mr_batch batch;
    memset(&batch, 0, sizeof batch);
    batch.phase = MR_CLAIMED;
    batch.queue = (uint16_t)queue;
    batch.count = (uint16_t)claim.count;
    batch.first = claim.first;
    batch.plan_version = batch.parameters_version = mr_plan_of(worker)->version;
    return batch;
}

/* Fills in the header from the descriptors. */
MR_FN void mr_describe_batch(const struct mr_worker *worker, struct mr_batch *batch, bool is_pooled)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    const struct mr_descriptor first = *mr_batch_descriptors(worker);
    const struct mr_descriptor last = mr_batch_descriptors(worker)[batch->count - 1];
    uint32_t flags = plan->queues[batch->queue].flags;
    batch->input_at = first.at;
    batch->input_bytes = mr_ring_end(&last) - first.at;
    batch->output_at = first.output_at;
    batch->output_bytes = last.output_at - first.output_at;
    if (plan->chain.is_plain && last.parts == 1)
        batch->output_bytes +=
            mr_plain_shape_after(&plan->chain, plan->chain.writing, last.size).used;
    else
        batch->output_bytes += (uint32_t)mr_output_bytes_of(&plan->chain, &last);
    bool is_inline = plan->may_inline && !(flags & (MR_READS_ON_DEVICE | MR_IS_REGISTERED)) &&
                     (uint64_t)batch->input_bytes + batch->output_bytes <= mr_slot_space(batch);
    batch->flags = is_pooled ? MR_HAS_POOLED : is_inline ? MR_IS_INLINE : 0;
    batch->plan_version = plan->version;
    if (flags & MR_IS_UNTRUSTED) /* the host knows only of the admitted */
        batch->parameters_version = plan->version;
}

/* Bytes that were fetched on a hint may turn out not to be the batch's. */
MR_FN bool mr_has_its_bytes(const struct mr_worker *worker, const struct mr_batch *batch,
                            struct mr_fetched fetched)
{
    uint32_t mask = mr_plan_of(worker)->queues[batch->queue].ring_bytes - 1;
    return ((fetched.at ^ batch->input_at) & mask) == 0 && fetched.bytes >= batch->input_bytes &&
           !(batch->flags & MR_HAS_POOLED);
}

/* Each message starts as its own result. Returns whether any of this thread's is pooled. */
MR_FN bool mr_begin_results(const struct mr_worker *worker, const struct mr_batch *batch)
{
    struct mr_result *results =
        (struct mr_result *)&worker->memory->slot[mr_batch_results_at(batch)];
    bool is_pooled = false;
    MR_FOR_EACH (worker, i, batch->count) {
        const struct mr_descriptor message = mr_batch_descriptors(worker)[i];
        uint32_t table_bytes = message.parts * (uint32_t)sizeof(struct mr_span);
        const struct mr_span span = {0, message.parts > 1 ? table_bytes : message.size};
        results[i] = mr_result_make(span, message.parts, MR_PASS,
                                    message.parts ? 0 : MR_MARKER_BRANCH(message.tag));
        is_pooled |= message.is_pooled;
    }
    return is_pooled;
}

/* Sends a batch that is inline, whole and trusted, with one barrier. That is nearly every batch
 * while the consumers keep up. Returns false if it is not one, or if any thread `objects`, as one
 * must that has seen the sentinel. No word that is made here can be that. */
MR_FN bool mr_produce_at_once(const struct mr_worker *worker, struct mr_batch batch,
                              struct mr_fetched fetched, bool objects)
{
    if (mr_thread_has_job(worker, 2)) {
        struct mr_batch header = batch;
        mr_describe_batch(worker, &header, false);
        objects |= !(header.flags & MR_IS_INLINE) || !mr_has_its_bytes(worker, &header, fetched) ||
                   mr_plan_of(worker)->queues[batch.queue].flags & MR_IS_UNTRUSTED;
        header.vectors = (uint16_t)mr_batch_outputs_at(&header);
        header.phase = MR_FRESH;
        *mr_batch_of(worker) = header;
    }
    if (worker->lane < batch.count) {
        const struct mr_descriptor *messages = mr_batch_descriptors(worker);
        batch.flags = MR_IS_INLINE;
        batch.input_bytes = mr_ring_end(&messages[batch.count - 1]) - messages->at;
        objects |= batch.input_bytes > mr_slot_space(&batch) || mr_begin_results(worker, &batch);
    }
    if (mr_worker_any(worker, objects))
        return false;
    mr_ring_post(worker, mr_batch_of(worker)->vectors, worker->memory->slot->low);
    return true;
}

/* ---- Any batch ---- */

MR_FN void mr_return_ticket(const struct mr_worker *worker, struct mr_fetched *fetched)
{
    if (fetched->has_ticket && worker->lane == 0)
        mr_ring_send_nothing(worker, worker->memory->target, true);
    fetched->has_ticket = false;
}

/* Puts the header on chip, and returns an mr_admittance. A pooled message waits for a launch that
 * has its memory. */
MR_FN uint32_t mr_check_batch(struct mr_worker *worker, struct mr_batch batch, bool may_wait)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    const struct mr_descriptor *messages = mr_batch_descriptors(worker);
    uint32_t flags = plan->queues[batch.queue].flags;
    bool is_pooled = false, is_amiss = false;
    MR_FOR_EACH (worker, i, batch.count)
        is_pooled |= messages[i].is_pooled;
    is_pooled = mr_worker_any(worker, is_pooled);
    if (worker->lane == 0) {
        mr_describe_batch(worker, &batch, is_pooled);
        *mr_batch_of(worker) = batch;
    }
    mr_worker_sync(worker);
    if (!(flags & MR_IS_UNTRUSTED) && !is_pooled)
        return MR_ADMITTED;
    if (flags & MR_IS_SHUT)
        return MR_BARRED;
    MR_FOR_EACH (worker, i, batch.count)
        is_amiss |= flags & MR_IS_UNTRUSTED
                        ? !mr_descriptor_is_sound(worker, i)
                        : messages[i].is_pooled && !mr_is_in_reach(plan, &messages[i]);
    is_amiss = mr_worker_any(worker, is_amiss);
    if (!(flags & MR_IS_UNTRUSTED))
        return is_amiss ? MR_NOT_YET : MR_ADMITTED;
    uint32_t admittance = worker->lane == 0 ? mr_admit(worker, !is_amiss, may_wait) : 0;
    return (uint32_t)mr_worker_share(worker, admittance);
}

/* Puts the bytes where they belong if they are at hand or inline, and returns whether it has. */
MR_FN bool mr_place_bytes(const struct mr_worker *worker, struct mr_fetched fetched)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    bool has_bytes = mr_has_its_bytes(worker, batch, fetched);
    if (batch->flags & MR_IS_INLINE && !has_bytes)
        mr_fetch_to_slot(worker, batch, 2U * batch->count, batch->input_at, batch->input_bytes);
    if (batch->flags & MR_IS_INLINE || !has_bytes)
        return batch->flags & MR_IS_INLINE;
    mr_spill(worker, mr_batch_queue(worker)->device_bytes, batch->input_at, batch->input_bytes,
             mr_batch_inputs_at(batch));
    mr_worker_sync(worker);
    return true;
}

/* Takes a batch on from its descriptors, or from where its fetch has come to. */
MR_FN void mr_produce(struct mr_worker *worker, struct mr_batch claimed, struct mr_fetched *fetched)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    bool has_bytes = false;
    if (claimed.phase == MR_FETCHING) {
        mr_batch_restore(worker);
    } else {
        uint32_t admittance = mr_check_batch(worker, claimed, !fetched->has_waited);
        if (admittance != MR_ADMITTED) {
            if (worker->lane == 0 && admittance == MR_NOT_YET)
                mr_ring_send_back(worker, batch, MR_CLAIMED);
            else if (worker->lane == 0)
                mr_batch_retire(worker);
            mr_pause(0);
            return;
        }
        if (mr_batch_queue(worker)->flags & MR_IS_REGISTERED) {
            mr_fetch_addresses(worker);
        } else {
            has_bytes = mr_place_bytes(worker, *fetched);
            mr_begin_results(worker, batch);
        }
        mr_worker_sync(worker);
    }
    if (!has_bytes) {
        mr_return_ticket(worker, fetched);
        if (!mr_fetch_to_device(worker))
            return;
    }
    if (mr_batch_queue(worker)->flags & MR_IS_REGISTERED) {
        mr_begin_results(worker, batch);
        mr_worker_sync(worker);
    }
    if (mr_batch_queue(worker)->flags & MR_IS_UNTRUSTED)
        mr_check_tables(worker);
    mr_batch_forward(worker, fetched->has_ticket, mr_batch_outputs_at(batch), false);
    fetched->has_ticket = false;
}

#endif
