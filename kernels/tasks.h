/* Runs the tasks of a fork, on the block that owns it and on blocks that wait for a batch.
 *
 * Tasks are drawn in order from a counter, and run to their end. So one that waits for an earlier
 * phase waits only for blocks that are running, and the owner alone is enough to finish them all.
 * A helper keeps its ticket in the ring meanwhile, and stops drawing once its batch has come. */
#ifndef MILLRACE_KERNELS_TASKS_H
#define MILLRACE_KERNELS_TASKS_H

#include "call.h"

#ifdef MR_STAGE_TASKS

#define MR_DRAW_NEXT(draw) ((uint32_t)(draw))
#define MR_DRAW_END(draw) ((uint32_t)((draw) >> 32))
#define MR_NOTICE_BLOCK(notice) ((uint32_t)(notice))

/* A block clears its cells after this many forks, so that no old one can pass for new. */
#define MR_MOST_LAPS 4096U

/* A fork's tasks are worth offering as far as the last phase that has several. */
struct mr_offer {
    uint32_t phases, end;
    uint32_t total; /* with the tasks that this block runs after those */
};

/* Each of these has one half of mr_atomic_arrive(), which on a GPU takes half the time. */
#ifdef __CUDACC__
MR_FN uint64_t mr_count_acquire(uint64_t *word)
{
    uint64_t old;
    asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(word) : "memory");
    return old;
}

MR_FN void mr_count_release(uint64_t *word)
{
    asm volatile("red.release.gpu.global.add.u64 [%0], 1;" : : "l"(word) : "memory");
}
#else
#define mr_count_acquire mr_atomic_arrive
#define mr_count_release mr_atomic_arrive
#endif

/* It ends with a barrier. */
MR_FN void mr_fork_copy(struct mr_group block, struct mr_fork *to, const struct mr_fork *from)
{
    MR_ROLLED
    for (uint32_t i = block.lane; i < sizeof *to / sizeof(struct mr_vector); i += block.width)
        ((struct mr_vector *)to)[i] = ((const struct mr_vector *)from)[i];
    mr_group_sync(block);
}

/* Tells idle blocks, if tasks are left after this draw. The clock makes it differ from the last
 * notice. One thread. */
MR_FN void mr_tasks_give_notice(const struct mr_fork_site *site, uint64_t draw)
{
    if (MR_DRAW_NEXT(draw) + 1 < MR_DRAW_END(draw))
        mr_post_word(site->notice, (uint64_t)mr_ticks() << 32 | site->own_number);
}

/* Offers the block's own fork, but for the first task. */
MR_FN struct mr_offer mr_tasks_offer(const struct mr_fork_site *site, struct mr_group block)
{
    struct mr_offer offer = {0, 0, 0};
    MR_ROLLED
    for (uint32_t phase = 0; phase < site->fork.phases; phase++) {
        offer.total += site->fork.tasks[phase];
        if (site->fork.tasks[phase] > 1) {
            offer.phases = phase + 1;
            offer.end = offer.total;
        }
    }
    if (!offer.end)
        return offer;
    MR_ROLLED
    for (uint32_t phase = block.lane; phase < offer.phases; phase += block.width)
        mr_post_word(&site->own->finished[phase], 0);
    mr_fork_copy(block, &site->own->fork, &site->fork);
    if (block.lane == block.width - 1) {
        uint64_t draw = (uint64_t)offer.end << 32;
        /* [fork] Publishes the fork, and all that this block has written. */
        mr_store_release(&site->own->draw, draw + 1);
        mr_tasks_give_notice(site, draw);
    }
    return offer;
}

/* It ends with a barrier. */
MR_FN void mr_task_run(struct mr_fork_site *site, struct mr_group block, struct mr_task task)
{
    struct mr_call call = mr_empty_call(block);
    call.options = site->fork.options;
    call.source_state = site->fork.source_state;
    call.shared_state = site->shared_state;
    call.workspace = site->workspace;
    call.ended = site->ended;
    call.launch = site->launch;
    call.reporter = site->reporter;
    call.fork_site = site;
    call.task = task;
#ifdef __CUDACC__
    __builtin_assume(task.lap != 0);
#endif
    mr_stage_task(&call);
    mr_sync(&call);
}

/* Counts a task as finished, and returns the next draw if the block `goes_on`. */
MR_FN uint64_t mr_task_finish(const struct mr_fork_site *site, struct mr_group block,
                              struct mr_task task, bool goes_on)
{
    /* The fork cannot end while this task counts as unfinished, so the draw is still its. */
    uint64_t draw = block.lane == 0 && goes_on ? mr_fetch_add(&task.fork->draw, 1) : UINT32_MAX;
    draw = mr_group_share(block, draw);
    if (block.lane != block.width - 1) /* so only one warp waits for the fence */
        return draw;
    /* [task] Publishes the task's writes. */
    mr_count_release(&task.fork->finished[task.phase]);
    if (task.fork == site->own)
        mr_tasks_give_notice(site, draw);
    return draw;
}

/* The one copy of the stage's task. The owner runs its whole fork here. A helper gives its first
 * draw and the first word of its slot, and stops once that has come. */
MR_NOINLINE_FN void mr_tasks_run(struct mr_fork_site *site, struct mr_group block,
                                 struct mr_shared_fork *shared, uint64_t draw,
                                 const uint64_t *slot_word)
{
    struct mr_offer offer = {MR_MAX_PHASES, MR_DRAW_END(draw), MR_DRAW_END(draw)};
    block.kind = MR_BLOCK; /* the compiler cannot see these through the call */
#ifdef __CUDACC__
    block.width = MR_STAGE_THREADS;
    __builtin_assume(block.lane < MR_STAGE_THREADS);
    __builtin_assume(__isShared(site));
    __builtin_assume(__isGlobal(shared));
#endif
    if (slot_word)
        mr_fork_copy(block, &site->fork, &shared->fork);
    else
        offer = mr_tasks_offer(site, block);
    for (uint32_t number = MR_DRAW_NEXT(draw), phase = 0, first = 0; number < offer.total;) {
        while (number - first >= site->fork.tasks[phase])
            first += site->fork.tasks[phase++];
        const struct mr_task task = {shared, phase, number - first,
                                     (uint32_t)mr_min(phase, offer.phases), site->fork.lap};
        uint64_t has_batch = slot_word && block.lane == 0 ? mr_poll_word(slot_word) : 0;
        mr_task_run(site, block, task);
        if (number++ >= offer.end)
            continue;
        draw = mr_task_finish(site, block, task, !has_batch);
        number = (uint32_t)mr_min(MR_DRAW_NEXT(draw), offer.end);
    }
    if (!slot_word && offer.end)
        mr_tasks_await(site, block, shared, offer.phases);
}

MR_FN void mr_tasks_run_own(struct mr_fork_site *site, struct mr_group block)
{
    mr_tasks_run(site, block, site->own, 0, NULL);
}

/* Between forks. The next offer publishes the cleared cells. */
MR_FN void mr_tasks_limit_laps(struct mr_fork_site *site, struct mr_group block)
{
    if (site->lap < MR_MOST_LAPS)
        return;
    MR_ROLLED
    for (uint32_t i = block.lane; i < MR_FORK_CELLS; i += block.width)
        mr_post_word(&site->own->cells[i], 0);
    mr_group_sync(block);
    if (block.lane == 0) {
        site->lap = 0;
        mr_post_word(&site->own->lap, 0);
    }
}

/* ---- Helping ---- */

MR_FN struct mr_shared_fork *mr_fork_of_block(const struct mr_worker *worker, uint32_t number)
{
    return (struct mr_shared_fork *)(worker->launch.forks + number * worker->launch.fork_bytes);
}

/* A barrier must follow. */
MR_FN void mr_tasks_prepare(const struct mr_worker *worker)
{
    struct mr_fork_site *site = &worker->shared->fork_site;
    struct mr_hop *hop = mr_own_hop(worker);
    if (worker->lane != 0)
        return;
    site->own_number = mr_block_number(worker);
    site->own = mr_fork_of_block(worker, mr_block_number(worker));
    site->lap = (uint32_t)mr_poll_word(&site->own->lap);
    site->blocks = worker->launch.blocks;
    site->notice = &hop->notice;
    /* Launch after launch would add to a finished fork's draw, until that carried into its end. */
    uint64_t notice = mr_poll_word(&hop->notice);
    uint64_t draw = mr_poll_word(&mr_fork_of_block(worker, MR_NOTICE_BLOCK(notice))->draw);
    site->seen_notice = MR_DRAW_NEXT(draw) < MR_DRAW_END(draw) ? 0 : notice;
    site->head = &hop->head;
    site->tail = &hop->tail;
    site->ended = &hop->ended;
    site->launch = worker->launch.number;
    site->shared_state = worker->launch.shared_state;
    site->workspace = mr_group_workspace(worker);
    site->reporter = mr_reporter_of(worker);
}

/* Returns the draw of a task of the fork that site->seen_notice names, or 0 once the slot's first
 * word has come or the worker must leave. One thread. */
MR_FN uint64_t mr_tasks_find(const struct mr_worker *worker, const uint64_t *slot_word)
{
    struct mr_fork_site *site = &worker->shared->fork_site;
    for (uint32_t spins = 0;; spins++) {
        uint64_t control = mr_poll_word(slot_word), notice = mr_poll_word(site->notice);
        if (control || (spins % MR_SPINS_PER_LOOK == 0 && mr_worker_must_leave(worker)))
            return 0;
        if (notice == site->seen_notice) {
            mr_pause(spins);
            continue;
        }
        site->seen_notice = notice;
        /* [fork] A notice may be old, or early. Only the draw counts. */
        uint64_t draw = mr_count_acquire(&mr_fork_of_block(worker, MR_NOTICE_BLOCK(notice))->draw);
        if (MR_DRAW_NEXT(draw) < MR_DRAW_END(draw))
            return draw;
    }
}

/* Has the compiler take these for new values. It would work much out from them once for the whole
 * launch, and then have to spill it, since a task needs the registers. */
MR_FN void mr_worker_refresh(struct mr_worker *worker)
{
#ifdef __CUDACC__
    uint32_t address = (uint32_t)__cvta_generic_to_shared(worker->shared);
    asm volatile("" : "+r"(worker->lane), "+r"(worker->block.lane), "+r"(address));
    worker->shared = (struct mr_block_memory *)__cvta_shared_to_generic(address);
    worker->memory = worker->shared->workers;
#else
    (void)worker;
#endif
}

MR_FN void mr_tasks_help_while_idle(struct mr_worker *worker, uint64_t ticket)
{
    struct mr_fork_site *site = &worker->shared->fork_site;
    const uint64_t *slot_word = &mr_ring_slot(worker, worker->launch.hop, ticket)->low;
    mr_tasks_limit_laps(site, worker->block);
    for (;;) {
        uint64_t draw = worker->lane == 0 ? mr_tasks_find(worker, slot_word) : 0;
        mr_worker_refresh(worker);
        if (!(draw = mr_worker_share(worker, draw)))
            return;
        struct mr_shared_fork *shared =
            mr_fork_of_block(worker, MR_NOTICE_BLOCK(site->seen_notice));
        mr_tasks_run(site, worker->block, shared, draw, slot_word);
    }
}

#else

#define mr_tasks_prepare(worker) ((void)0)
#define mr_tasks_help_while_idle(worker, ticket) ((void)0)

#endif

#endif
