/* Lets a stage take several short messages at once, in place of their steps.
 *
 * Steps run one after another while the batch has its source's turn, so what each costs beyond its
 * work limits the stream. A stage whose steps mostly just put the input aside can define
 * MR_STAGE_ABSORB, and
 *
 *     MR_FN uint32_t mr_stage_absorb(const struct mr_call *call, const struct mr_bytes *inputs);
 *
 * Those are the source's next messages, of one part each, up to one whose data is NULL. It returns
 * how many of the first it has taken, which pass with no output. The call has the source's state
 * and the options, but no message. Any message may come to the step instead, so the two must leave
 * the same state. */
#ifndef MILLRACE_KERNELS_ABSORB_H
#define MILLRACE_KERNELS_ABSORB_H

#include "call.h"

#define MR_ABSORB_REFUSALS 2 /* in a row, after which the rest of the batch has steps */

/* Its data is NULL if the message cannot be offered. */
MR_FN struct mr_bytes mr_absorb_input(const struct mr_worker *worker, uint32_t message)
{
    struct mr_bytes input = {NULL, 0};
    if (message >= mr_batch_of(worker)->count)
        return input;
    const struct mr_descriptor *descriptor = &mr_batch_descriptors(worker)[message];
    struct mr_result result = mr_batch_results(worker)[message];
    if (worker->memory->states[message] != MR_UNTOUCHED || !descriptor->parts ||
        result.parts != 1 || !mr_is_ours(worker, result) || mr_is_cancelled(worker, message))
        return input;
    struct mr_areas areas = mr_device_areas(worker, descriptor);
    input.data = mr_span_data(areas.input, areas.output, result.span);
    input.size = mr_span_size(result.span);
    return input;
}

/* Offers the messages from `first` on, and returns how many the stage has finished. In turn. */
MR_FN uint32_t mr_absorb(const struct mr_worker *worker, uint32_t first)
{
    struct mr_result *results = mr_batch_results(worker);
    struct mr_bytes *inputs = worker->memory->offered;
    uint32_t count = (uint32_t)mr_min(mr_batch_of(worker)->count - first, MR_MOST_OFFERED);
    if (count < 2 || (worker->launch.part != 0 && worker->launch.part != -1))
        return 0;
    MR_FOR_EACH (worker, i, count + 1)
        inputs[i] = mr_absorb_input(worker, i < count ? first + i : UINT32_MAX);
    mr_show_message(worker, mr_batch_of(worker), first);
    struct mr_call call = mr_call_without_message(worker, mr_batch_options(worker));
    call.source = mr_batch_of(worker)->queue;
    call.source_state =
        (uint8_t *)(mr_batch_queue(worker)->state + 1) + worker->launch.source_state_at;
    call.left_over = worker->launch.left_over;
    mr_worker_sync(worker);
    uint32_t taken = inputs->data ? mr_stage_absorb(&call, inputs) : 0;
    mr_worker_sync(worker);
    MR_FOR_EACH (worker, i, taken) {
        struct mr_result result = mr_result_ended(MR_PASS, 0, 0, worker->launch.branch);
        result.word = results[first + i].word;
        results[first + i] = result;
        worker->memory->states[first + i] = MR_DONE;
    }
    return taken;
}

#endif
