/* Keyed state. The leader, in stream order, gives each message its key's cell and a turn; a group
 * then waits for that turn. So equal keys run in order, and other keys run anywhere at once. */
#ifndef MILLRACE_KERNELS_KEYS_H
#define MILLRACE_KERNELS_KEYS_H

#include "block.h"

#ifdef MR_STAGE_KEYS
#define MR_HAS_KEYS true
#else
#define MR_HAS_KEYS false
#define MR_STAGE_KEYS 0
enum { mr_stage_key }; /* this hook needs MR_STAGE_KEYS */
#define mr_stage_key(call) ((void)(call), 0)
#endif

#define MR_NO_CELL UINT32_MAX

/* Half the cells stay empty. The next is for key 0, and the last counts the keys. */
#define MR_KEY_CELLS (2 * (uint64_t)(MR_STAGE_KEYS) + 1)
#define MR_KEY_CELL_BYTES (sizeof(struct mr_key_cell) + ((MR_STAGE_KEY_STATE_BYTES) + 15) / 16 * 16)

/* The key's state follows. */
struct MR_ALIGNED(16) mr_key_cell {
    uint64_t key;
    uint64_t issued, served; /* turns */
};

MR_FN struct mr_key_cell *mr_key_cell(const struct mr_block *block, uint64_t index)
{
    return (struct mr_key_cell *)(block->launch.keys + index * MR_KEY_CELL_BYTES);
}

/* Finds or makes the cell for the call's current message. Any one thread. */
MR_FN uint32_t mr_key_find(const struct mr_block *block, struct mr_call call)
{
    call.group = mr_group_within(block->group, MR_THREAD);
    call.writes = false;
    uint64_t key = mr_stage_key(&call), *count = &mr_key_cell(block, MR_KEY_CELLS + 1)->issued;
    if (key == 0)
        return MR_KEY_CELLS;
    uint64_t index = ((key ^ key >> 32) * 0x9e3779b97f4a7c15 >> 32) * MR_KEY_CELLS >> 32;
    for (uint64_t probes = 0; probes < MR_KEY_CELLS; probes++) {
        uint64_t *held = &mr_key_cell(block, index)->key;
        if (mr_load_relaxed(held) == 0) {
            bool is_full = mr_load_acquire(count) >= mr_max(MR_STAGE_KEYS, 1);
            if (!is_full && mr_atomic_swap_if(held, 0, key))
                mr_atomic_arrive(count);
        }
        uint64_t found = mr_load_relaxed(held);
        if (found == key || found == 0)
            return found ? (uint32_t)index : MR_NO_CELL;
        index = index + 1 == MR_KEY_CELLS ? 0 : index + 1;
    }
    return MR_NO_CELL;
}

/* Returns false if it has to yield first. */
MR_FN bool mr_key_await_turn(const struct mr_block *block, const struct mr_call *call,
                             const struct mr_item *item)
{
    if (!MR_HAS_KEYS || block->launch.is_serial || !call->result.parts ||
        item->key_cell == MR_NO_CELL)
        return true;
    const uint64_t *served = &mr_key_cell(block, item->key_cell)->served;
    /* [turn] The key's state is as the message before left it. */
    for (uint32_t spins = 0; mr_any(call, (uint32_t)mr_load_acquire(served) != item->key_turn);
         spins++) {
        if (spins % 16 == 15 && mr_should_yield(call))
            return false;
        mr_pause(spins);
    }
    return true;
}

/* After a barrier. Lane 0 only. */
MR_FN void mr_key_pass_turn(const struct mr_block *block, const struct mr_call *call,
                            const struct mr_item *item)
{
    /* [turn] Publishes the key's state to its next message. */
    if (MR_HAS_KEYS && !block->launch.is_serial && call->result.parts &&
        item->key_cell != MR_NO_CELL)
        mr_store_release(&mr_key_cell(block, item->key_cell)->served, item->key_turn + 1U);
}

/* Points the call at its current message's state, or fails it. */
MR_FN void mr_key_attach(const struct mr_block *block, struct mr_call *call, uint32_t cell)
{
    if (block->launch.is_serial)
        cell = (uint32_t)mr_group_share(call->group,
                                        call->group.lane == 0 ? mr_key_find(block, *call) : 0);
    if (cell == MR_NO_CELL)
        call->draft.failed = MR_TOO_MANY_KEYS;
    else
        call->key_state = mr_key_cell(block, cell) + 1;
}

#endif
