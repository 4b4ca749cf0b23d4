/* The life of a resident kernel's block. Nothing depends on a block's index, so the stream moves as
 * long as any one block of the grid is on the device. The including file defines mr_work(). */
#ifndef MILLRACE_KERNELS_RESIDENT_H
#define MILLRACE_KERNELS_RESIDENT_H

#include "copy.h"
#include "worker.h"

MR_FN void mr_work(struct mr_worker *worker);

MR_FN struct mr_block_counts *mr_own_counts(const struct mr_worker *worker)
{
    return &mr_own_hop(worker)->block_counts[worker->launch.number % 2];
}

MR_FN uint8_t *mr_plan_on_device(const struct mr_launch *launch)
{
    return (uint8_t *)&launch->device->plans[launch->hop][launch->number % 2];
}

/* The first block reads the plan and the control flag for all. Reads of one line of host memory
 * cross the link one after another, and meanwhile they hold up the kernels that are running. */
MR_FN void mr_launch_open(const struct mr_worker *worker)
{
    const struct mr_launch *launch = &worker->launch;
    const struct mr_group block = worker->block;
    uint8_t *plan = (uint8_t *)&worker->shared->plan;
    mr_copy_from_host(block.lane, block.width, plan, (const uint8_t *)launch->plan,
                      launch->plan_bytes);
    mr_group_sync(block);
    mr_copy(block.lane, block.width, mr_plan_on_device(launch), plan, launch->plan_bytes);
    mr_group_sync(block);
    if (block.lane != 0)
        return;
    mr_store_fence_sys(&mr_own_presence(worker)->entered, launch->number);
    mr_post_max(&mr_own_hop(worker)->ended,
                mr_load_relaxed_sys(&mr_plan_of(worker)->control->retire));
    /* [open] Publishes the plan and the flag. */
    mr_store_release(&mr_own_counts(worker)->opened, launch->number);
}

/* The first block is on the device already, so this wait is short. */
MR_FN void mr_launch_join(const struct mr_worker *worker)
{
    const struct mr_launch *launch = &worker->launch;
    const struct mr_group block = worker->block;
    const uint64_t *opened = &mr_own_counts(worker)->opened;
    /* [open] */
    for (uint32_t spins = 0; block.lane == 0 && mr_load_acquire(opened) != launch->number; spins++)
        mr_pause(spins);
    mr_group_sync(block);
    mr_copy(block.lane, block.width, (uint8_t *)&worker->shared->plan, mr_plan_on_device(launch),
            launch->plan_bytes);
}

/* One thread. Returns whether the block is the first of its launch. */
MR_FN bool mr_block_arrive(const struct mr_worker *worker)
{
    worker->shared->arrival = (uint32_t)mr_fetch_add(&mr_own_counts(worker)->arrivals, 1);
    mr_post_add(&mr_own_hop(worker)->resident, 1);
    return worker->shared->arrival == 0;
}

/* One thread. Returns false if the launch is over already. */
MR_FN bool mr_block_enter(const struct mr_worker *worker)
{
    const struct mr_launch *launch = &worker->launch;
    uint64_t now = mr_clock_ns();
    worker->shared->deadline_ns = launch->lease_ns ? now + launch->lease_ns : UINT64_MAX;
    worker->memory->all_resident_ns = now;
    worker->memory->looked_ns = worker->memory->heartbeat_ns = 0;
    /* The hand-over: both launches take from the same rings, so the old one can simply go. */
    return mr_fetch_max(&mr_own_hop(worker)->ended, launch->number - 1) < launch->number;
}

/* One thread. */
MR_FN void mr_block_leave(const struct mr_worker *worker)
{
    struct mr_block_counts *counts = mr_own_counts(worker);
    mr_post_decrement(&mr_own_hop(worker)->resident);
    if (mr_atomic_arrive(&counts->departures) + 1 != worker->launch.blocks)
        return;
    mr_store_relaxed(&counts->arrivals, 0);
    mr_store_relaxed(&counts->departures, 0);
    if (worker->launch.report)
        mr_launch_report(worker);
    /* [leave] Acknowledges the control flag: this launch writes nothing more. */
    mr_store_release_sys(&mr_own_presence(worker)->left, worker->launch.number);
}

MR_FN void mr_block_live(const struct mr_launch *launch, struct mr_group block,
                         struct mr_block_memory *shared, uint8_t *workspace)
{
    if (!launch->plan)
        return;
    uint32_t width = block.width / MR_WORKERS, index = block.lane / width;
    struct mr_worker worker = {block.lane % width,      width,     index, 0, block, *launch, shared,
                               &shared->workers[index], workspace, NULL,  0};
    if (mr_group_any(block, block.lane == 0 && mr_block_arrive(&worker)))
        mr_launch_open(&worker);
    else
        mr_launch_join(&worker);
    mr_group_sync(block);
    if (mr_group_any(block, block.lane == 0 && mr_block_enter(&worker)))
        mr_work(&worker);
    mr_group_sync(block);
    if (block.lane == 0)
        mr_block_leave(&worker);
}

#ifdef __CUDACC__
/* Hides where an address on chip comes from, or the compiler would work it out from a slow register
 * at every use. */
MR_FN void *mr_on_chip(void *memory)
{
    uint32_t address = (uint32_t)__cvta_generic_to_shared(memory);
    asm volatile("" : "+r"(address));
    return __cvta_shared_to_generic(address);
}

extern "C" __global__ void __launch_bounds__(MR_KERNEL_THREADS, 1)
    mr_kernel_main(struct mr_launch launch)
{
    __shared__ struct mr_block_memory shared;
    extern __shared__ struct mr_vector workspace[];
    const struct mr_group block = {MR_BLOCK, threadIdx.x, MR_KERNEL_THREADS, NULL};
    /* This is 0. If the compiler knew that all of a warp has the same address, it would merge the
     * warp's atomic additions there, and wait for each at once. */
    launch.device += threadIdx.y;
    mr_block_live(&launch, block, (struct mr_block_memory *)mr_on_chip(&shared),
                  (uint8_t *)mr_on_chip(workspace));
}
#else
static void mr_kernel_main(const struct mr_launch *launch, struct mr_group block, void *memory)
{
    struct mr_block_memory *shared = memory;
    mr_block_live(launch, block, shared, (uint8_t *)(shared + 1));
}
#endif

#endif
