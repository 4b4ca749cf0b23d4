/* Runs the slices of a batch's messages, on as many workers as are idle. */
#ifndef MILLRACE_KERNELS_SLICES_H
#define MILLRACE_KERNELS_SLICES_H

#include "invoke.h"
#include "pieces.h"

/* A message's refusal is the greatest of its slices'. One is MR_SLICE_REFUSED, plus the reason and
 * its numbers if it has failed. Or it is MR_SLICE_CANCELLED, since a worker of an older launch may
 * come to the join without having heard of a cancel. */
#define MR_SLICE_REFUSED (1ULL << 62)
#define MR_SLICE_CANCELLED UINT64_MAX

MR_FN uint64_t mr_refusal_of(const struct mr_draft *draft)
{
    return MR_SLICE_REFUSED | (uint64_t)draft->failed << 2 * MR_NUMBER_BITS |
           mr_numbers_pack(draft->numbers[0], draft->numbers[1]);
}

MR_FN void mr_draft_refuse(struct mr_draft *draft, uint64_t refusal)
{
    draft->verdict = MR_FILTER;
    draft->failed = refusal >> 2 * MR_NUMBER_BITS & 127;
    draft->numbers[0] = mr_number_value(mr_packed_number(refusal, 0));
    draft->numbers[1] = mr_number_value(mr_packed_number(refusal, 1));
}

/* A slice that has yielded. It travels behind the header, in a vector for each group. */
struct mr_yielded_slice {
    uint64_t piece_after; /* 0: there is none */
    uint64_t progress;
};

/* Before the slot is overwritten by mr_batch_restore(). */
MR_FN struct mr_yielded_slice mr_slice_received(const struct mr_worker *worker)
{
    struct mr_vector vector = worker->memory->slot[MR_HEADER_VECTORS + mr_group_index(worker)];
    struct mr_yielded_slice slice = {vector.low, vector.high};
    mr_worker_sync(worker);
    return slice;
}

/* Returns false if it has yielded, with *progress. */
MR_FN bool mr_slice_run(const struct mr_worker *worker, struct mr_pieces *pieces, uint64_t piece,
                        uint64_t *progress)
{
    uint32_t slice = mr_pieces_find(worker, pieces, piece), message = pieces->entry;
    uint64_t *refusal = &mr_batch_saved(worker, message)->refusal;
    bool is_cancelled = mr_is_cancelled(worker, message);
    struct mr_call call = mr_call_resume(worker, message);
    if (mr_any(&call, is_cancelled || mr_load_relaxed(refusal))) {
        if (call.group.lane == 0) {
            mr_post_max(refusal, is_cancelled ? MR_SLICE_CANCELLED : 0);
            mr_post_max(&mr_batch_saved(worker, 0)->next_piece, pieces->first + call.draft.slices);
        }
        return true;
    }
    mr_call_find_message(&call);
    call.writes = false;
    call.draft.slice = slice;
    call.draft.progress = *progress;
    mr_show_message(worker, mr_batch_of(worker), message);
    int verdict = mr_stage_run(&call);
    mr_sync(&call);
    *progress = call.draft.progress;
    if (verdict == MR_YIELD)
        return false;
    mr_call_judge(&call, verdict);
    if (call.group.lane == 0 && mr_call_is_refused(&call))
        mr_post_max(refusal, mr_refusal_of(&call.draft));
    return true;
}

/* One group's share. Returns the slice that it leaves unfinished. */
MR_FN struct mr_yielded_slice mr_slices_draw(const struct mr_worker *worker,
                                             struct mr_pieces *pieces,
                                             struct mr_yielded_slice slice)
{
    struct mr_group group = mr_stage_group(worker);
    const struct mr_yielded_slice none = {0, 0};
    for (bool is_first = true;; is_first = false, slice = none) {
        uint64_t piece = slice.piece_after - 1;
        if (!slice.piece_after) {
            if (group.lane == 0)
                piece =
                    mr_pieces_draw(worker, pieces, mr_group_count(worker), UINT32_MAX, is_first);
            piece = mr_group_share(group, piece);
        }
        pieces->is_cut_short = piece == MR_TIME_IS_UP;
        if (piece >= pieces->total)
            return none;
        slice.piece_after = piece + 1;
        if (!mr_slice_run(worker, pieces, piece, &slice.progress))
            return slice;
    }
}

/* Leaves each message that was cut ready for its join. */
MR_FN void mr_slices_conclude(const struct mr_worker *worker)
{
    MR_FOR_EACH (worker, i, mr_batch_of(worker)->count) {
        if (worker->memory->states[i] != MR_CUT)
            continue;
        struct mr_saved *saved = mr_batch_saved(worker, i);
        uint64_t refusal = mr_load_relaxed(&saved->refusal);
        worker->memory->states[i] = MR_STEPPED;
        saved->draft.slice = saved->draft.slices;
        if (refusal == MR_SLICE_CANCELLED)
            mr_abandon(worker, i);
        else if (refusal)
            mr_draft_refuse(&saved->draft, refusal);
    }
    mr_worker_sync(worker);
}

/* Returns whether they have all run, and the batch is this worker's to go on with. */
MR_FN bool mr_slices_run(struct mr_worker *worker, struct mr_yielded_slice slice)
{
    bool is_beginning = mr_batch_of(worker)->phase != MR_SLICING;
    MR_FOR_EACH (worker, i, mr_batch_of(worker)->count) {
        struct mr_saved *saved = mr_batch_saved(worker, i);
        worker->memory->pieces[i] = worker->memory->states[i] == MR_CUT ? saved->draft.slices : 0;
        if (is_beginning)
            mr_store_relaxed(&saved->refusal, 0);
    }
    struct mr_pieces pieces = mr_pieces_open(worker, MR_SLICING, mr_batch_of(worker)->count, 0);
    slice = mr_slices_draw(worker, &pieces, slice);
    mr_invoke_batch_end(worker);
    mr_show_in_flight(worker, 0);
    if (mr_worker_any(worker, slice.piece_after || pieces.is_cut_short)) {
        const struct mr_vector vector = {slice.piece_after, slice.progress};
        if (mr_stage_group(worker).lane == 0)
            worker->memory->slot[MR_HEADER_VECTORS + mr_group_index(worker)] = vector;
        mr_worker_sync(worker);
        mr_ring_send(worker, worker->launch.hop, false, MR_HEADER_VECTORS + mr_group_count(worker),
                     MR_SLICING, true);
        return false;
    }
    if (!mr_pieces_close(worker, &pieces))
        return false;
    mr_slices_conclude(worker);
    return true;
}

#endif
