/* Keyed state. While a batch has its source's turn, each of its messages draws a turn of its key.
 * So equal keys run in order, and other keys run anywhere at once. */
#ifndef MILLRACE_KERNELS_KEYS_H
#define MILLRACE_KERNELS_KEYS_H

#include "call.h"

#define MR_NO_CELL UINT32_MAX        /* it has no key, or one too many */
#define MR_NEW_CELL (UINT32_MAX - 1) /* its key is not in the table yet */
#define MR_KEY_PATIENCE_NS 30000U

/* Half the cells stay empty. The next is for key 0, and the last counts the keys. */
#define MR_KEY_CELLS (2 * (uint64_t)(MR_STAGE_KEYS) + 1)
#define MR_KEY_CELL_BYTES (sizeof(struct mr_key_cell) + ((MR_STAGE_KEY_STATE_BYTES) + 15) / 16 * 16)

/* The key's state follows. */
struct MR_ALIGNED(16) mr_key_cell {
    uint64_t key;
    uint64_t drawn, served; /* turns */
};

MR_FN struct mr_key_cell *mr_key_cell(const struct mr_worker *worker, uint64_t index)
{
    return (struct mr_key_cell *)(worker->launch.keys + index * MR_KEY_CELL_BYTES);
}

/* Returns the key's cell, or MR_NO_CELL. One thread. */
MR_FN uint32_t mr_key_find(const struct mr_worker *worker, uint64_t key, bool may_add)
{
    uint64_t *count = &mr_key_cell(worker, MR_KEY_CELLS + 1)->drawn;
    if (key == 0)
        return MR_KEY_CELLS;
    uint64_t index = ((key ^ key >> 32) * 0x9e3779b97f4a7c15 >> 32) * MR_KEY_CELLS >> 32;
    for (uint64_t probes = 0; probes < MR_KEY_CELLS; probes++) {
        uint64_t *held = &mr_key_cell(worker, index)->key, found = mr_load_relaxed(held);
        if (found == 0 && may_add) {
            bool is_full = mr_load_acquire(count) >= mr_max(MR_STAGE_KEYS, 1);
            if (!is_full && mr_atomic_swap_if(held, 0, key))
                mr_atomic_arrive(count);
            found = mr_load_relaxed(held);
        }
        if (found == key)
            return (uint32_t)index;
        if (found == 0)
            break;
        index = index + 1 == MR_KEY_CELLS ? 0 : index + 1;
    }
    return MR_NO_CELL;
}

/* The key of the call's current message. One thread. */
MR_FN uint64_t mr_key_of(const struct mr_worker *worker, struct mr_call call)
{
    call.group = mr_group_within(worker->block, MR_THREAD);
    call.writes = false;
    return mr_stage_key(&call);
}

/* Needs no turn, so batches do this side by side. A new key waits in the tally. */
MR_FN void mr_keys_look_up(const struct mr_worker *worker)
{
    MR_FOR_EACH (worker, i, mr_batch_of(worker)->count) {
        struct mr_saved *saved = mr_batch_saved(worker, i);
        saved->key_cell = MR_NO_CELL;
        if (!mr_has_input(worker, i))
            continue;
        if (worker->launch.has_several_keys) {
            saved->key_cell = MR_KEY_CELLS;
            continue;
        }
        struct mr_call call = mr_call_resume(worker, i);
        mr_call_find_message(&call);
        if (mr_input_index(&call) >= call.part_count)
            continue;
        saved->tally = mr_key_of(worker, call);
        uint32_t cell = mr_key_find(worker, saved->tally, false);
        saved->key_cell = cell == MR_NO_CELL ? MR_NEW_CELL : cell;
    }
}

/* The first message of each key draws the turns of them all. */
MR_FN void mr_keys_draw_turns(const struct mr_worker *worker)
{
    uint32_t *cells = worker->memory->key_cells, *turns = worker->memory->key_turns;
    uint32_t count = mr_batch_of(worker)->count;
    MR_FOR_EACH (worker, i, count) {
        struct mr_saved *saved = mr_batch_saved(worker, i);
        if (saved->key_cell == MR_NEW_CELL)
            saved->key_cell = mr_key_find(worker, saved->tally, true);
        cells[i] = saved->key_cell;
    }
    mr_worker_sync(worker);
    MR_FOR_EACH (worker, i, count) {
        uint32_t before = 0, equals = 0;
        for (uint32_t k = 0; k < count; k++) {
            equals += cells[k] == cells[i];
            before += cells[k] == cells[i] && k < i;
        }
        if (before || cells[i] == MR_NO_CELL)
            continue;
        uint32_t turn = (uint32_t)mr_fetch_add(&mr_key_cell(worker, cells[i])->drawn, equals);
        for (uint32_t k = i; equals; k++) {
            if (cells[k] != cells[i])
                continue;
            mr_batch_saved(worker, k)->key_turn = turns[k] = turn++;
            equals--;
        }
    }
    mr_worker_sync(worker);
}

/* For a batch that drew its turns in another worker. */
MR_FN void mr_keys_restore(const struct mr_worker *worker)
{
    MR_FOR_EACH (worker, i, mr_batch_of(worker)->count) {
        worker->memory->key_cells[i] = mr_batch_saved(worker, i)->key_cell;
        worker->memory->key_turns[i] = mr_batch_saved(worker, i)->key_turn;
    }
    mr_worker_sync(worker);
}

/* Returns false if the turn has not come in time. The message that has it may be in the ring. */
MR_FN bool mr_key_await_turn(const struct mr_worker *worker, uint32_t message, bool may_wait)
{
    uint32_t cell = worker->memory->key_cells[message];
    if (cell == MR_NO_CELL)
        return true;
    struct mr_group group = mr_stage_group(worker);
    const uint64_t *served = &mr_key_cell(worker, cell)->served;
    uint64_t until_ns = may_wait ? mr_clock_ns() + MR_KEY_PATIENCE_NS : 0;
    for (uint32_t spins = 0;; spins++) {
        /* [key] The key's state is as the message before left it. */
        if (mr_group_any(group, group.lane == 0 && (uint32_t)mr_load_acquire(served) ==
                                                       worker->memory->key_turns[message]))
            return true;
        if (mr_group_any(group, mr_clock_ns() > until_ns))
            return false;
        mr_pause(spins);
    }
}

/* After the group's barrier. One thread. */
MR_FN void mr_key_pass_turn(const struct mr_worker *worker, uint32_t message)
{
    uint32_t cell = worker->memory->key_cells[message];
    /* [key] Publishes the key's state to its next message. */
    if (cell != MR_NO_CELL)
        mr_store_release(&mr_key_cell(worker, cell)->served,
                         worker->memory->key_turns[message] + 1U);
}

/* Points the call at its current message's state, or fails it. */
MR_FN void mr_key_attach(const struct mr_worker *worker, uint32_t message, struct mr_call *call)
{
    uint32_t cell = worker->memory->key_cells[message];
    if (worker->launch.has_several_keys) {
        if (call->group.lane == 0)
            cell = mr_key_find(worker, mr_key_of(worker, *call), true);
        cell = (uint32_t)mr_group_share(call->group, cell);
    }
    if (cell == MR_NO_CELL)
        call->draft.failed = MR_TOO_MANY_KEYS;
    else
        call->key_state = mr_key_cell(worker, cell) + 1;
}

#endif
