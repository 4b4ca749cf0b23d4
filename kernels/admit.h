/* How the producer admits the batches of an untrusted queue, whose writer may put anything into its
 * memory at any time. All is checked in the device's own copy, and a batch gets in only where it
 * overlaps none that is unfinished. So the consumers can trust every queue. */
#ifndef MILLRACE_KERNELS_ADMIT_H
#define MILLRACE_KERNELS_ADMIT_H

#include "bound.h"
#include "pieces.h"

#define MR_ADMIT_PATIENCE_NS 20000U /* for the batch before, which another worker is fetching */

enum mr_admittance { MR_ADMITTED, MR_NOT_YET, MR_BARRED };

/* Whether `bytes` at `at` lie in the ring unbroken, after `first` and up to `next`. */
MR_FN bool mr_extent_is_sound(uint32_t ring_bytes, uint32_t first, uint32_t at, uint64_t bytes,
                              uint64_t next)
{
    return at % 16 == 0 && (at & (ring_bytes - 1)) + bytes <= ring_bytes &&
           (at - first) + bytes <= mr_min(next, ring_bytes);
}

MR_FN bool mr_descriptor_is_sound(const struct mr_worker *worker, uint32_t message)
{
    const struct mr_descriptor *first = mr_batch_descriptors(worker), *own = first + message;
    uint32_t ring_bytes = mr_batch_queue(worker)->ring_bytes;
    if (own->is_pooled || own->parts - 1U >= MR_MAX_PARTS ||
        (own->parts > 1 && own->size / sizeof(struct mr_span) < own->parts))
        return false;
    /* With no output ring, any place but its start would lie in other memory. */
    if (!mr_batch_queue(worker)->eager_bytes && own->output_at)
        return false;
    bool is_last = message + 1 == mr_batch_of(worker)->count;
    uint64_t output_bytes = mr_output_bytes_of(&mr_plan_of(worker)->chain, own);
    return mr_extent_is_sound(ring_bytes, first->at, own->at, mr_padded(own->size),
                              is_last ? ring_bytes : own[1].at - first->at) &&
           mr_extent_is_sound(ring_bytes, first->output_at, own->output_at, output_bytes,
                              is_last ? ring_bytes : own[1].output_at - first->output_at) &&
           (!own->eager_at || (16ULL * own->eager_at + output_bytes <= MR_EAGER_RING_BYTES &&
                               output_bytes <= MR_PIECE_BYTES));
}

/* Adds an extent to the end of a window of the ring, if it fits there. */
MR_FN bool mr_window_extend(uint32_t ring_bytes, uint32_t start, uint32_t *used, uint32_t at,
                            uint32_t bytes)
{
    uint64_t offset = at - start;
    bool fits = offset >= *used && offset + bytes <= ring_bytes;
    *used = (uint32_t)(offset + bytes);
    return fits;
}

/* The unfinished batches lie in order within one lap of each ring. The window starts afresh
 * whenever there are none. One thread, once the batch before has been admitted. */
MR_FN bool mr_window_take(const struct mr_queue_view *queue, const struct mr_batch *batch)
{
    struct mr_admission window = queue->state->window;
    /* [finish] No worker has the memory of an earlier batch. */
    if (mr_load_acquire(&queue->state->finished) == batch->first) {
        const struct mr_admission fresh = {batch->first, batch->input_at, batch->output_at, 0, 0};
        window = fresh;
    }
    if (batch->first + batch->count - window.first > queue->entry_mask + 1ULL ||
        !mr_window_extend(queue->ring_bytes, window.input_at, &window.input_bytes, batch->input_at,
                          batch->input_bytes) ||
        !mr_window_extend(queue->ring_bytes, window.output_at, &window.output_bytes,
                          batch->output_at, batch->output_bytes))
        return false;
    queue->state->window = window;
    return true;
}

/* Returns an mr_admittance. One thread. */
MR_FN uint32_t mr_admit(const struct mr_worker *worker, bool is_sound, bool may_wait)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    struct mr_session_counts *counts = &mr_plan_of(worker)->control->sessions[batch->queue];
    if (!is_sound) {
        mr_store_relaxed(&queue->state->is_barred, true);
        mr_store_relaxed_sys(&counts->is_barred, true);
        return MR_BARRED;
    }
    uint64_t until_ns = may_wait ? mr_clock_ns() + MR_ADMIT_PATIENCE_NS : 0;
    /* [admit] The window is as the batch before left it. */
    for (uint32_t spins = 0; mr_load_acquire(&queue->state->admitted) != batch->first; spins++) {
        if (mr_clock_ns() > until_ns)
            return mr_load_relaxed(&queue->state->is_barred) ? MR_BARRED : MR_NOT_YET;
        mr_pause(spins);
    }
    if (!mr_window_take(queue, batch))
        return MR_NOT_YET;
    mr_store_relaxed_sys(&counts->admitted, batch->first + batch->count);
    /* [admit] */
    mr_store_release(&queue->state->admitted, batch->first + batch->count);
    return MR_ADMITTED;
}

/* Once the bytes are on the device: fails each message whose table of parts points outside it. */
MR_FN void mr_check_tables(const struct mr_worker *worker)
{
    MR_ROLLED
    for (uint32_t i = 0; i < mr_batch_of(worker)->count; i++) {
        const struct mr_descriptor *message = &mr_batch_descriptors(worker)[i];
        if (message->parts == 1)
            continue;
        const struct mr_span *table = (struct mr_span *)mr_device_areas(worker, message).input;
        bool is_unsound = false;
        MR_FOR_EACH (worker, k, message->parts) {
            uint64_t from =
                k ? (uint64_t)table[k - 1].at + table[k - 1].size : message->parts * sizeof *table;
            is_unsound |= table[k].at % 16 || table[k].at < from ||
                          (uint64_t)table[k].at + mr_span_size(table[k]) > message->size ||
                          (table[k].size >= MR_LAST_PART) != (k + 1 == message->parts);
        }
        const struct mr_result failed = mr_result_ended(MR_FAIL, 0, MR_UNSOUND, 0);
        if (mr_worker_any(worker, is_unsound) && worker->lane == 0)
            mr_batch_results(worker)[i] = failed;
    }
    mr_worker_sync(worker);
}

#endif
