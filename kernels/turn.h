/* A source's turn, for a stage whose steps or keys go in order. Each batch gets it from the one
 * before, through a word that belongs to its first message.
 *
 * Batches reach a hop in any order, so the one before may be behind in the ring, with no worker
 * left to take it. A batch that has waited a while is therefore saved, and whoever passes it the
 * turn sends it back to the ring. */
#ifndef MILLRACE_KERNELS_TURN_H
#define MILLRACE_KERNELS_TURN_H

#include "call.h"

#define MR_TURN_PATIENCE_NS 40000U

MR_FN uint64_t *mr_turn_word(const struct mr_worker *worker, uint64_t first)
{
    const struct mr_queue_view *queue = mr_batch_queue(worker);
    uint64_t entries = queue->entry_mask + 1ULL;
    return &queue->turns[worker->launch.turns * entries + (first & queue->entry_mask)];
}

/* Zeroed memory gives the first batch its turn. */
MR_FN uint64_t mr_turn_given(uint64_t first)
{
    return 2 * first;
}

MR_FN uint64_t mr_turn_awaited(uint64_t first)
{
    return 2 * first + 1;
}

/* One thread. */
MR_FN bool mr_turn_comes_soon(const struct mr_worker *worker)
{
    uint64_t first = mr_batch_of(worker)->first, until_ns = mr_clock_ns() + MR_TURN_PATIENCE_NS;
    /* [turn] The source's state is as the batch before left it. */
    for (uint32_t spins = 0; mr_load_acquire(mr_turn_word(worker, first)) != mr_turn_given(first);
         spins++) {
        if (mr_clock_ns() > until_ns)
            return false;
        mr_pause(spins);
    }
    return true;
}

/* Returns false if it has given the batch up instead. */
MR_FN bool mr_turn_take(const struct mr_worker *worker)
{
    if (mr_worker_any(worker, worker->lane == 0 && mr_turn_comes_soon(worker)))
        return true;
    mr_batch_save(worker);
    uint64_t first = mr_batch_of(worker)->first, before = 0;
    if (worker->lane == 0) {
        mr_batch_saved(worker, 0)->batch = *mr_batch_of(worker);
        /* [turn] Of the two swaps on this word, the second sees the first. */
        before = mr_atomic_swap(mr_turn_word(worker, first), mr_turn_awaited(first));
    }
    return mr_worker_any(worker, worker->lane == 0 && before == mr_turn_given(first));
}

/* After the worker's barrier. One thread. */
MR_FN void mr_turn_pass(const struct mr_worker *worker)
{
    uint32_t count = mr_batch_of(worker)->count;
    uint64_t next = mr_batch_of(worker)->first + count;
    /* [turn] */
    if (mr_atomic_swap(mr_turn_word(worker, next), mr_turn_given(next)) == mr_turn_awaited(next))
        mr_ring_send_back(worker, &mr_batch_saved(worker, count)->batch, MR_HAS_TURN);
}

/* What a periodic flush makes travels in the flushes' own queue, one to a batch, and so has no
 * turn among its source's messages. Where it can reach a step, this lock keeps them apart. */
MR_FN uint64_t *mr_source_lock(const struct mr_worker *worker)
{
    uint32_t source = mr_source_of(worker, mr_batch_descriptors(worker));
    return &mr_plan_of(worker)->queues[source].state->source_locks[worker->launch.hop];
}

#endif
