/* The life of a resident kernel's block. Roles go by order of arrival, never by block index, so the
 * stream moves as long as any one block of the grid is on the device. */
#ifndef MILLRACE_KERNELS_RESIDENT_H
#define MILLRACE_KERNELS_RESIDENT_H

#include "leader.h"

/* Returns whether this block is the first of its launch. Lane 0 only. */
MR_FN bool mr_block_enter(const struct mr_block *block)
{
    struct mr_turnstile *turnstile = mr_turnstile(block);
    mr_atomic_max(&turnstile->tickets, mr_load_relaxed(&block->hop->retired));
    uint32_t arrival = (uint32_t)mr_atomic_add(&turnstile->arrivals, 1);
    block->memory->place = 2 * arrival + block->launch.number % 2;
    if (arrival != 0)
        return false;
    mr_store_relaxed_sys(&mr_presence(block)->entered, block->launch.number);
    return true;
}

/* Lane 0 only. */
MR_FN void mr_block_leave(const struct mr_block *block)
{
    struct mr_turnstile *turnstile = mr_turnstile(block);
    if (mr_atomic_arrive(&turnstile->departures) + 1 != block->launch.blocks)
        return;
    mr_store_relaxed(&turnstile->arrivals, 0);
    mr_store_relaxed(&turnstile->departures, 0);
    mr_store_relaxed(&turnstile->tickets, 0);
    /* [leave] Acknowledges the control flag: this launch writes nothing more. */
    mr_store_release_sys(&mr_presence(block)->left, block->launch.number);
}

MR_FN void mr_block_work(struct mr_block *block, bool leads, struct mr_leader *leader)
{
    struct mr_group group = block->group;
    bool finished = true;
    while (leads ? mr_leader_next(block, leader)
                 : mr_group_any(group, group.lane == 0 && mr_job_await(block, !finished))) {
        block->until_ns = leads ? mr_clock_ns() + MR_OWN_JOB_NS : 0;
        finished = mr_hop_run(block);
        mr_group_sync(group);
        if (group.lane == 0 && leads)
            mr_leader_put_down(block, finished);
        else if (group.lane == 0)
            mr_job_put_down(block, finished);
        mr_group_sync(group);
    }
}

MR_FN void mr_block_live(struct mr_block *block)
{
    struct mr_group group = block->group;
    const struct mr_plan *plan = block->launch.plan;
    if (!plan) /* a warm-up */
        return;
    uint64_t unused_bytes = (MR_MAX_QUEUES - plan->lane_count) * sizeof(struct mr_lane);
    for (uint32_t i = group.lane; i < plan->lane_count; i += group.width)
        block->memory->cancelled[i] = mr_load_relaxed_sys(&plan->control->cancelled[i]);
    if (group.lane == group.width - 1)
        block->memory->shut_lanes = mr_load_relaxed_sys(&plan->control->shut_lanes);
    mr_copy_words(group, &block->memory->plan, plan, sizeof *plan - unused_bytes);
    block->hop = &block->memory->plan.hops[block->launch.hop];

    struct mr_leader leader = {0, 0, 0, 0, 0, false, false, false, false};
    bool leads = mr_group_any(group, group.lane == 0 && mr_block_enter(block));
    bool has_baton = leads && mr_leader_begin(block, &leader);
    if (has_baton || !leads)
        mr_block_work(block, leads, &leader);
    if (leads && group.lane == 0)
        mr_atomic_max(&block->hop->ended, block->launch.number);
    if (has_baton)
        mr_leader_end(block);
    if (group.lane == 0)
        mr_block_leave(block);
}

/* The including file sets MR_KERNEL_THREADS, a power of two. */
#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(MR_KERNEL_THREADS, 1)
    mr_kernel_main(struct mr_launch launch)
{
    __shared__ struct mr_block_memory memory;
    extern __shared__ struct mr_vector workspace[];
    struct mr_block block = {{MR_BLOCK, threadIdx.x, MR_KERNEL_THREADS, NULL},
                             launch,
                             NULL,
                             &memory,
                             (uint8_t *)workspace,
                             0};
    mr_block_live(&block);
}
#else
static void mr_kernel_main(const struct mr_launch *launch, struct mr_group group, void *memory)
{
    struct mr_block_memory *own = memory;
    struct mr_block block = {group, *launch, NULL, own, (uint8_t *)(own + 1), 0};
    mr_block_live(&block);
}
#endif

#endif
