/* How the last hop ships a job's results to the host. */
#ifndef MILLRACE_KERNELS_CONSUMER_SHIP_H
#define MILLRACE_KERNELS_CONSUMER_SHIP_H

#include "consumer_cut.h"

#define MR_BULK_BYTES (48U << 10) /* one block fills the link with messages of this size, */
#define MR_BULK_THREADS 512U      /* if it has this many threads */
#define MR_SHIP_BYTES (1U << 20)  /* of a large result, between looks at the lease */

MR_FN uint32_t mr_live_start(const struct mr_item *item)
{
    return item->live_from & ~15U;
}

MR_FN uint32_t mr_live_bytes(const struct mr_item *item)
{
    return (uint32_t)mr_padded(item->live_to) - mr_live_start(item);
}

/* Returns false if it yielded. */
MR_FN bool mr_ship_large(const struct mr_block *block, const struct mr_item *item)
{
    struct mr_group group = block->group;
    uint32_t shipped = block->memory->job.shipped, total = mr_live_bytes(item);
    for (bool is_due = false; shipped < total && !is_due;) {
        uint32_t at = mr_live_start(item) + shipped;
        uint32_t bytes = (uint32_t)mr_min(total - shipped, MR_SHIP_BYTES);
        mr_copy(group.lane, group.width, item->host_room + at, item->room + at, bytes, false);
        shipped += bytes;
        is_due = mr_is_due(group, &block->hop->ended, block->launch.number, block->until_ns);
    }
    mr_group_sync(group);
    if (group.lane == 0) {
        block->memory->job.shipped = shipped;
        block->memory->job.phase = MR_SHIPPING;
    }
    return shipped == total;
}

/* One block fills the link. Several at once hold up the producer's requests, which go the same way,
 * and then the two directions take turns. The next block starts during this one's last message. */
MR_FN void mr_ship_in_turn(const struct mr_block *block)
{
    struct mr_group group = block->group;
    const struct mr_job *job = &block->memory->job;
    if (group.lane == 0) {
        uint64_t turn = mr_atomic_add(&block->hop->turns_asked, 1);
        for (uint32_t spins = 0; mr_load_relaxed(&block->hop->turns_ended) != turn; spins++)
            mr_pause(spins);
    }
    mr_group_sync(group);
    for (uint32_t i = 0; i < job->count; i++) {
        const struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first + i);
        uint32_t at = mr_live_start(item);
        if (group.lane == 0 && i + 1 == job->count)
            mr_atomic_add(&block->hop->turns_ended, 1);
        mr_copy(group.lane, group.width, item->host_room + at, item->room + at, mr_live_bytes(item),
                false);
    }
}

/* Gives each message as many threads as the average one needs. Neighbours in the room then leave
 * from neighbouring threads, and the link sees whole lines. */
MR_FN void mr_ship_batch(const struct mr_block *block)
{
    struct mr_group group = block->group;
    const struct mr_job *job = &block->memory->job;
    uint64_t total = job->count == 1 ? (uint64_t)16 * group.width : 0;
    if (job->count > 1) {
        for (uint32_t i = group.lane; i < job->count; i += group.width)
            total += mr_live_bytes(mr_lane_item(mr_job_lane(block), job->first + i));
        total = mr_group_reduce(group, MR_SUM, total);
    }
    if (block->launch.ships_in_turn && group.width >= MR_BULK_THREADS &&
        total >= (uint64_t)MR_BULK_BYTES * job->count) {
        mr_ship_in_turn(block);
        return;
    }
    uint32_t team = 1;
    while (team < group.width && (uint64_t)16 * team * job->count < total)
        team *= 2;
    for (uint32_t i = group.lane / team; total && i < job->count; i += group.width / team) {
        const struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first + i);
        uint32_t at = mr_live_start(item);
        mr_copy(group.lane & (team - 1), team, item->host_room + at, item->room + at,
                mr_live_bytes(item), false);
    }
}

/* The host needs a table of parts even where it leaves their bytes on the device. */
MR_FN void mr_ship_tables_only(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    for (uint32_t i = block->group.lane; i < job->count; i += block->group.width) {
        struct mr_item *item = mr_lane_item(mr_job_lane(block), job->first + i);
        struct mr_span span = item->result.span;
        bool has_table = item->result.parts > 1 && span.at & MR_IN_ROOM;
        item->live_from = has_table ? span.at & ~MR_IN_ROOM : 0;
        item->live_to = has_table ? item->live_from + span.size : 0;
    }
    mr_group_sync(block->group);
}

/* A guest that borrows on the device gets a copy, since it could change what it can map. */
MR_FN void mr_ship_to_guest(const struct mr_block *block, uint8_t *exported)
{
    const struct mr_lane *lane = mr_job_lane(block);
    const struct mr_job *job = &block->memory->job;
    struct mr_group team = mr_group_within(block->group, job->count == 1 ? MR_BLOCK : MR_WARP);
    for (uint32_t i = block->group.lane / team.width; i < job->count;
         i += block->group.width / team.width) {
        const struct mr_item *item = mr_lane_item(lane, job->first + i);
        bool uses_input = item->result.parts > !!(item->result.span.at & MR_IN_ROOM);
        MR_ROLLED
        for (uint32_t is_room = !uses_input; is_room < 2; is_room++) {
            const uint8_t *from = is_room ? item->room + mr_live_start(item) : item->input;
            mr_copy(team.lane, team.width, exported + (from - lane->device_bytes), from,
                    is_room ? mr_live_bytes(item) : (uint32_t)mr_padded(item->size), false);
        }
    }
    mr_group_sync(block->group);
}

MR_FN bool mr_ship(const struct mr_block *block)
{
    const struct mr_lane *lane = mr_job_lane(block);
    const struct mr_job *job = &block->memory->job;
    for (uint32_t i = block->group.lane; i < job->count; i += block->group.width) {
        struct mr_result result = mr_lane_item(lane, job->first + i)->result;
        if (result.status)
            lane->results[(job->first + i) & lane->entry_mask] = result;
    }
    if (lane->account && lane->account->exported)
        mr_ship_to_guest(block, lane->account->exported);
    if (lane->account ? lane->account->keeps_outputs : block->launch.keeps_outputs)
        mr_ship_tables_only(block);
    const struct mr_item *first = mr_lane_item(lane, job->first);
    if (first->large)
        return mr_ship_large(block, first);
    mr_ship_batch(block);
    return true;
}

#endif
