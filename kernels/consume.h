/* A consumer's worker: it takes a batch from its ring, runs the stage over it, and hands it on. */
#ifndef MILLRACE_KERNELS_CONSUME_H
#define MILLRACE_KERNELS_CONSUME_H

#include "complete.h"
#include "slices.h"
#include "turn.h"

/* How long a batch should run. Longer ones leave workers idle, and shorter ones are all overhead,
 * the more so where they take turns. */
#define MR_BATCH_NS (MR_KEEPS_ORDER ? 100000U : 16000U)

/* One group's pass over its messages. In turn, the first group has them all, and stops at the first
 * that yields. Returns a bit for each mr_message_state in which it left one unfinished. */
MR_FN uint32_t mr_run_messages(const struct mr_worker *worker, bool is_in_turn)
{
    struct mr_group group = mr_stage_group(worker);
    uint32_t count = mr_batch_of(worker)->count, left = 0;
    uint32_t stride = is_in_turn ? 1 : mr_group_count(worker);
    bool has_run = false;
    if (is_in_turn && mr_group_index(worker) != 0)
        return 0;
    MR_ROLLED
    for (uint32_t i = mr_group_index(worker); i < count; i += stride) {
        uint32_t state = worker->memory->states[i];
        bool is_due = state <= (is_in_turn ? MR_YIELDED : MR_STEPPED) &&
                      (mr_has_input(worker, i) || mr_asks_for_flush(worker, i));
        if (state == MR_CUT)
            left |= 1U << MR_CUT;
        if (!is_due)
            continue;
        if (has_run && mr_group_any(group, mr_time_slice_is_over(worker)))
            return left | 1U << MR_YIELDED;
        if (MR_HAS_KEYS && !mr_key_await_turn(worker, i, !left)) {
            left |= 1U << MR_YIELDED;
            continue;
        }
        has_run = true;
        state = mr_invoke(worker, i, is_in_turn);
        if (MR_HAS_KEYS && state == MR_DONE && group.lane == 0)
            mr_key_pass_turn(worker, i);
        if (state != MR_DONE)
            left |= 1U << state;
        if (is_in_turn && state == MR_YIELDED)
            break;
    }
    return left;
}

/* Takes the source's turn, and then does what keys need it for. Returns the batch's phase, or
 * MR_NO_BATCH if it has given the batch up. */
MR_FN uint32_t mr_keep_order(const struct mr_worker *worker, uint32_t phase)
{
    if (MR_HAS_KEYS && phase == MR_FRESH)
        mr_keys_look_up(worker);
    if (MR_HAS_KEYS && phase == MR_RUNNING)
        mr_keys_restore(worker);
    if (phase > MR_HAS_TURN)
        return phase;
    if (phase == MR_FRESH && !mr_turn_take(worker))
        return MR_NO_BATCH;
    if (MR_HAS_KEYS) {
        mr_keys_draw_turns(worker);
        if (worker->lane == 0)
            mr_turn_pass(worker);
        return MR_RUNNING;
    }
    if (worker->launch.locks_source_state &&
        mr_worker_any(worker,
                      worker->lane == 0 && !mr_atomic_swap_if(mr_source_lock(worker), 0, 1))) {
        mr_batch_suspend(worker, MR_HAS_TURN);
        return MR_NO_BATCH;
    }
    return MR_IN_TURN;
}

/* One thread. */
MR_FN void mr_end_steps(const struct mr_worker *worker)
{
    if (worker->launch.locks_source_state)
        mr_store_release(mr_source_lock(worker), 0);
    mr_turn_pass(worker);
}

/* Returns whether the stage has finished the batch. If not, this worker has given it up. */
MR_FN bool mr_run_batch(struct mr_worker *worker, uint32_t phase, struct mr_yielded_slice slice)
{
    while (phase != MR_WRITING_BACK) {
        if (MR_HAS_STEP && phase == MR_SLICING) {
            if (!mr_slices_run(worker, slice))
                return false;
            phase = MR_RUNNING;
        }
        bool is_in_turn = MR_STEPS_IN_ORDER && phase == MR_IN_TURN;
        uint32_t left = mr_run_messages(worker, is_in_turn);
        mr_show_in_flight(worker, 0);
        if (mr_worker_any(worker, left & 1U << MR_YIELDED)) {
            mr_batch_suspend(worker, is_in_turn ? MR_IN_TURN : MR_RUNNING);
            return false;
        }
        if (is_in_turn && worker->lane == 0)
            mr_end_steps(worker);
        if (is_in_turn)
            phase = MR_RUNNING;
        else if (MR_HAS_STEP && mr_worker_any(worker, left))
            phase = MR_SLICING;
        else
            phase = MR_WRITING_BACK;
    }
    return true;
}

/* Tells the producer how many messages a batch should have. One thread. */
MR_FN void mr_suggest_batch_limit(const struct mr_worker *worker, uint32_t count, uint64_t took_ns)
{
    uint32_t groups = mr_group_count(worker), rounds = (count + groups - 1) / groups;
    uint32_t wanted = MR_BATCH_NS * rounds / (uint32_t)mr_min(took_ns + 1, UINT32_MAX);
    mr_store_relaxed(&mr_own_hop(worker)->batch_limit, mr_max(wanted, 1) * groups);
}

MR_FN void mr_consume(struct mr_worker *worker)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    uint32_t phase = batch->phase, count = batch->count;
    bool is_fresh = phase <= MR_HAS_TURN;
    struct mr_yielded_slice slice = {0, 0};
    if (MR_HAS_STEP && phase == MR_SLICING)
        slice = mr_slice_received(worker);
    if (batch->flags & MR_IS_SAVED)
        mr_batch_restore(worker);
    if (MR_KEEPS_ORDER && (phase = mr_keep_order(worker, phase)) == MR_NO_BATCH)
        return;
    uint64_t began_ns = mr_time_slice_begin(worker);
    bool is_finished = mr_run_batch(worker, phase, slice);
    uint64_t ended_ns = mr_clock_ns();

    uint32_t next = worker->launch.hop + 1;
    if (is_finished && next == mr_plan_of(worker)->hop_count) {
        mr_batch_complete(worker);
    } else if (is_finished) {
        struct mr_ticket ticket = {0, 0};
        if (worker->lane == 0)
            ticket = mr_ring_draw(worker, next);
        mr_batch_forward(worker, ticket, mr_batch_end(batch), mr_stage_stores(worker));
    }
    if (is_fresh && worker->lane == 0)
        mr_suggest_batch_limit(worker, count, ended_ns - began_ns);
}

/* The batch's queue or its pool came after this launch, so its successor is on the way. */
MR_FN void mr_leave_to_successor(struct mr_worker *worker)
{
    const struct mr_batch *batch = mr_batch_of(worker);
    struct mr_ticket ticket = {0, 0};
    if (worker->lane == 0) {
        mr_launch_end(worker);
        ticket = mr_ring_draw(worker, worker->launch.hop);
    }
    mr_ring_send(worker, worker->launch.hop, ticket, batch->vectors, batch->phase, true);
}

MR_FN void mr_work(struct mr_worker *worker)
{
    struct mr_hop *hop = mr_own_hop(worker);
    uint64_t ticket = 0;
    if (worker->lane == 0) {
        mr_atomic_max(&hop->batch_limit, mr_group_count(worker));
        ticket = mr_atomic_add(&hop->head, 1);
    }
    while ((ticket = mr_worker_share(worker, ticket)) != MR_NO_TICKET) {
        mr_ring_receive(worker, ticket);
        const struct mr_batch *batch = mr_batch_of(worker);
        if (batch->phase != MR_NO_BATCH && batch->plan_version > mr_plan_of(worker)->version)
            mr_leave_to_successor(worker);
        else if (batch->phase != MR_NO_BATCH)
            mr_consume(worker);
        else if (batch->count && worker->lane == 0)
            mr_atomic_add(&mr_plan_of(worker)->device->batches, UINT64_MAX);
        if (worker->lane == 0)
            ticket = mr_worker_must_leave(worker) ? MR_NO_TICKET : mr_atomic_add(&hop->head, 1);
    }
}

#endif
