/* The batch that a worker has on chip: where its messages are, and how it is put aside. */
#ifndef MILLRACE_KERNELS_BATCH_H
#define MILLRACE_KERNELS_BATCH_H

#include "copy.h"
#include "ring.h"

/* How far one hop has come with a message. */
enum mr_message_state { MR_UNTOUCHED, MR_YIELDED, MR_STEPPED, MR_CUT, MR_DONE };

MR_FN struct mr_batch *mr_batch_of(const struct mr_worker *worker)
{
    return &worker->memory->batch;
}

MR_FN const struct mr_queue_view *mr_batch_queue(const struct mr_worker *worker)
{
    return &mr_plan_of(worker)->queues[mr_batch_of(worker)->queue];
}

/* ---- The slot's layout, in vectors ---- */

MR_FN uint32_t mr_batch_inputs_at(const struct mr_batch *batch)
{
    return MR_HEADER_VECTORS + 2U * batch->count;
}

MR_FN uint32_t mr_batch_results_at(const struct mr_batch *batch)
{
    return mr_batch_inputs_at(batch) + (batch->flags & MR_IS_INLINE ? batch->input_bytes / 16 : 0);
}

MR_FN uint32_t mr_batch_outputs_at(const struct mr_batch *batch)
{
    return mr_batch_results_at(batch) + batch->count;
}

MR_FN uint32_t mr_batch_end(const struct mr_batch *batch)
{
    return mr_batch_outputs_at(batch) +
           (batch->flags & MR_IS_INLINE ? batch->output_bytes / 16 : 0);
}

MR_FN struct mr_descriptor *mr_batch_descriptors(const struct mr_worker *worker)
{
    return (struct mr_descriptor *)&worker->memory->slot[MR_HEADER_VECTORS];
}

MR_FN struct mr_result *mr_batch_results(const struct mr_worker *worker)
{
    return (struct mr_result *)&worker->memory->slot[mr_batch_results_at(mr_batch_of(worker))];
}

/* ---- A message's bytes ---- */

struct mr_areas {
    uint8_t *input, *output;
};

/* In one copy of the queue's rings and of the pool. */
MR_FN struct mr_areas mr_areas_in(uint8_t *rings, uint32_t ring_bytes, uint8_t *const *pool,
                                  const struct mr_descriptor *message)
{
    struct mr_areas areas;
    if (message->is_pooled) {
        areas.input =
            pool[MR_POOL_SEGMENT(message->output_at)] + MR_POOL_OFFSET(message->output_at);
        areas.output = areas.input + mr_padded(message->size);
    } else {
        areas.input = rings + (message->at & (ring_bytes - 1));
        areas.output = rings + ring_bytes + (message->output_at & (ring_bytes - 1));
    }
    return areas;
}

MR_FN struct mr_areas mr_host_areas(const struct mr_worker *worker,
                                    const struct mr_descriptor *message)
{
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    return mr_areas_in(queue->host_bytes, queue->ring_bytes, mr_plan_of(worker)->pool.host,
                       message);
}

/* Where the stage finds them: on chip, or in device memory. */
MR_FN struct mr_areas mr_device_areas(const struct mr_worker *worker,
                                      const struct mr_descriptor *message)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    if (!(batch->flags & MR_IS_INLINE))
        return mr_areas_in(queue->device_bytes, queue->ring_bytes, mr_plan_of(worker)->pool.device,
                           message);
    uint8_t *slot = (uint8_t *)worker->memory->slot;
    struct mr_areas areas = {
        slot + (16 * mr_batch_inputs_at(batch) + message->at - batch->input_at),
        slot + (16 * mr_batch_outputs_at(batch) + message->output_at - batch->output_at)};
    return areas;
}

/* Copies `bytes` from the slot to a free-running position of a ring on the device. */
MR_FN void mr_spill(const struct mr_worker *worker, uint8_t *ring, uint32_t at, uint32_t bytes,
                    uint32_t first_vector)
{
    uint32_t mask = mr_batch_queue(worker)->ring_bytes - 1;
    MR_FOR_EACH (worker, i, bytes / 16)
        *(struct mr_vector *)(ring + ((at + 16 * i) & mask)) =
            worker->memory->slot[first_vector + i];
}

/* ---- Putting it aside ---- */

MR_FN struct mr_saved *mr_batch_saved(const struct mr_worker *worker, uint32_t message)
{
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    return &queue->saved[(mr_batch_of(worker)->first + message) & queue->entry_mask];
}

MR_FN void mr_batch_restore(const struct mr_worker *worker)
{
    MR_FOR_EACH (worker, i, mr_batch_of(worker)->count) {
        const struct mr_saved *saved = mr_batch_saved(worker, i);
        mr_batch_descriptors(worker)[i] = saved->descriptor;
        mr_batch_results(worker)[i] = saved->result;
        worker->memory->states[i] = (uint8_t)saved->state;
    }
    mr_worker_sync(worker);
}

/* Moves all but the header to device memory, where any worker can take it up. This worker may go on
 * with it too. It follows a barrier, and ends with one. */
MR_FN void mr_batch_save(const struct mr_worker *worker)
{
    struct mr_batch *batch = mr_batch_of(worker);
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    bool is_inline = batch->flags & MR_IS_INLINE;
    MR_FOR_EACH (worker, i, batch->count) {
        struct mr_saved *saved = mr_batch_saved(worker, i);
        saved->descriptor = mr_batch_descriptors(worker)[i];
        saved->result = mr_batch_results(worker)[i];
        saved->state = worker->memory->states[i];
    }
    if (is_inline) {
        mr_spill(worker, queue->device_bytes, batch->input_at, batch->input_bytes,
                 mr_batch_inputs_at(batch));
        mr_spill(worker, queue->device_bytes + queue->ring_bytes, batch->output_at,
                 batch->output_bytes, mr_batch_outputs_at(batch));
    }
    mr_worker_sync(worker);
    if (worker->lane == 0)
        batch->flags = (batch->flags & MR_HAS_POOLED) | MR_IS_SAVED;
    mr_worker_sync(worker);
    if (is_inline) /* the results lie elsewhere in the slot now */
        mr_batch_restore(worker);
}

/* Gives the batch up, for any worker to go on with in that phase. */
MR_FN void mr_batch_suspend(const struct mr_worker *worker, uint32_t phase)
{
    mr_batch_save(worker);
    if (worker->lane == 0)
        mr_ring_send_back(worker, mr_batch_of(worker), phase);
}

/* Sends the batch on to the next hop. It follows a barrier. */
MR_FN void mr_batch_forward(struct mr_worker *worker, struct mr_ticket ticket, uint32_t vectors,
                            bool must_release)
{
    struct mr_batch *batch = mr_batch_of(worker);
    uint32_t flags = batch->flags;
    if (flags & MR_IS_SAVED) {
        mr_worker_sync(worker);
        if (worker->lane == 0)
            batch->flags = flags & MR_HAS_POOLED;
        mr_worker_sync(worker);
    }
    mr_ring_send(worker, worker->launch.hop + 1, ticket, vectors, MR_FRESH,
                 must_release || !(flags & MR_IS_INLINE));
}

/* Takes it out of the count of those in flight. One thread. */
MR_FN void mr_batch_retire(const struct mr_worker *worker)
{
    mr_atomic_add(&mr_batch_queue(worker)->state->batches, UINT64_MAX);
    mr_atomic_add(&mr_plan_of(worker)->device->batches, UINT64_MAX);
}

#endif
