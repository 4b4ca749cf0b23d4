/* How the last hop keeps the books of a guest's lane. The server cannot count from the results, as
 * it does elsewhere, since the guest could change those. */
#ifndef MILLRACE_KERNELS_ACCOUNT_H
#define MILLRACE_KERNELS_ACCOUNT_H

#include "block.h"

MR_FN bool mr_keeps_account(const struct mr_block *block, uint32_t lane)
{
    return block->memory->plan.lanes[lane].account && mr_is_last_hop(block);
}

MR_FN struct mr_receipt *mr_receipt(const struct mr_block *block, uint32_t lane)
{
    return &block->memory->plan.control->receipts[lane];
}

/* Lane 0 only. */
MR_FN void mr_account_add(const struct mr_block *block, uint32_t lane, uint32_t status,
                          uint64_t count)
{
    uint64_t *total = status == MR_PASS
                          ? &block->memory->ledger.tracks[lane].passed
                          : &block->memory->plan.lanes[lane].account->verdicts[status];
    mr_store_relaxed_sys(&mr_receipt(block, lane)->verdicts[status], *total += count);
}

/* Counts the lane's messages that are done and not yet announced. */
MR_FN void mr_account_settle(const struct mr_block *block, uint32_t index)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    const struct mr_track *track = &block->memory->ledger.tracks[index];
    uint64_t counts = 0; /* 20 bits for each status from MR_FILTER on */
    for (uint64_t n = track->published + block->group.lane; n < track->done;
         n += block->group.width)
        counts += (uint64_t)1 << 20 * (mr_lane_item(lane, n)->result.status - MR_PASS) >> 20;
    counts = mr_group_reduce(block->group, MR_SUM, counts);
    if (block->group.lane != 0)
        return;
    /* [vacate] The device has finished with these messages' places. */
    mr_store_release(&lane->account->finished, track->done);
    uint64_t passed = track->done - track->published;
    for (uint32_t status = MR_FILTER; counts; status++, counts >>= 20) {
        mr_account_add(block, index, status, counts & 0xfffff);
        passed -= counts & 0xfffff;
    }
    mr_account_add(block, index, MR_PASS, passed);
}

MR_FN void mr_accounts_settle(const struct mr_block *block)
{
    const struct mr_block_memory *memory = block->memory;
    if (!memory->plan.has_guests)
        return;
    MR_ROLLED
    for (uint32_t lane = 0; lane < memory->plan.lane_count; lane++)
        if (mr_keeps_account(block, lane) &&
            memory->ledger.tracks[lane].published < memory->ledger.tracks[lane].done)
            mr_account_settle(block, lane);
    mr_group_sync(block->group);
}

#endif
