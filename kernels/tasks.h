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

/* The tasks that are worth offering: from the first phase that has several, to the last. */
struct mr_task_range {
    uint32_t first, end, total;
};

MR_FN struct mr_task_range mr_tasks_range(const struct mr_fork *fork)
{
    struct mr_task_range range = {UINT32_MAX, 0, 0};
    MR_ROLLED
    for (uint32_t phase = 0; phase < fork->phases; phase++) {
        if (fork->tasks[phase] > 1) {
            range.first = (uint32_t)mr_min(range.first, range.total);
            range.end = range.total + fork->tasks[phase];
        }
        range.total += fork->tasks[phase];
    }
    return range;
}

MR_FN void mr_fork_copy(struct mr_group block, struct mr_fork *to, const struct mr_fork *from)
{
    mr_copy(block.lane, block.width, (uint8_t *)to, (const uint8_t *)from, sizeof *to);
    mr_group_sync(block);
}

/* Tells idle blocks, if tasks are left after this draw. The clock makes it differ from the last
 * notice. One thread. */
MR_FN void mr_tasks_give_notice(const struct mr_fork_site *site, uint64_t draw)
{
    if (MR_DRAW_NEXT(draw) + 1 < MR_DRAW_END(draw))
        mr_post_word(site->notice, (uint64_t)mr_ticks() << 32 | site->own_number);
}

/* Puts the range on offer, and returns the draw of its first task. */
MR_FN uint64_t mr_tasks_offer(const struct mr_fork_site *site, struct mr_group block,
                              struct mr_task_range range)
{
    uint64_t draw = (uint64_t)range.end << 32 | range.first;
    mr_fork_copy(block, &site->own->fork, &site->fork);
    if (block.lane == 0) {
        mr_store_relaxed(&site->own->finished, range.first);
        /* [fork] Publishes the fork, and all that this block has written. */
        mr_store_release(&site->own->draw, draw + 1);
        mr_tasks_give_notice(site, draw);
    }
    return draw;
}

/* The one copy of the stage's task. It ends with a barrier. */
MR_NOINLINE_FN void mr_task_run(struct mr_fork_site *site, struct mr_group block,
                                struct mr_shared_fork *shared, uint32_t number, bool is_shared)
{
    struct mr_call call = mr_empty_call(block);
    call.group.kind = MR_BLOCK; /* which the compiler cannot see through the call */
    call.options = site->fork.options;
    call.source_state = site->fork.source_state;
    call.shared_state = site->shared_state;
    call.workspace = site->workspace;
    call.ended = site->ended;
    call.launch = site->launch;
    call.reporter = site->reporter;
    call.fork_site = site;
    call.task.fork = shared;
    call.task.index = number;
    while (call.task.index >= site->fork.tasks[call.task.phase])
        call.task.index -= site->fork.tasks[call.task.phase++];
    call.task.awaited = is_shared ? number - call.task.index : 0;
    mr_stage_task(&call);
    mr_barrier(&call); /* or it would count as one of an earlier phase */
    mr_sync(&call);
}

/* Runs the task that the block has drawn, and draws more while there are any. A helper gives the
 * first word of its slot, and stops once that has come. */
MR_FN void mr_tasks_drain(struct mr_fork_site *site, struct mr_group block,
                          struct mr_shared_fork *shared, uint64_t draw, const uint64_t *slot_word)
{
    while (MR_DRAW_NEXT(draw) < MR_DRAW_END(draw)) {
        bool goes_on = block.lane == 0 && !(slot_word && mr_poll_word(slot_word));
        mr_task_run(site, block, shared, MR_DRAW_NEXT(draw), true);
        /* The fork cannot end while this task counts as unfinished, so the draw is still its. */
        draw = goes_on ? mr_fetch_add(&shared->draw, 1) : 0;
        if (block.lane == 0) /* [task] Publishes the task's writes. */
            mr_atomic_arrive(&shared->finished);
        if (goes_on && !slot_word)
            mr_tasks_give_notice(site, draw);
        draw = mr_group_share(block, draw);
    }
}

MR_FN void mr_tasks_run_own(struct mr_fork_site *site, struct mr_group block)
{
    const struct mr_task_range range = mr_tasks_range(&site->fork);
    MR_ROLLED
    for (uint32_t number = 0; number < range.total; number++) {
        if (number != range.first) {
            mr_task_run(site, block, site->own, number, false);
            continue;
        }
        mr_tasks_drain(site, block, site->own, mr_tasks_offer(site, block, range), NULL);
        mr_tasks_await(block, site->own, range.end);
        number = range.end - 1;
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
        uint64_t draw = mr_atomic_arrive(&mr_fork_of_block(worker, MR_NOTICE_BLOCK(notice))->draw);
        if (MR_DRAW_NEXT(draw) < MR_DRAW_END(draw))
            return draw;
    }
}

MR_FN void mr_tasks_help_while_idle(struct mr_worker *worker, uint64_t ticket)
{
    struct mr_fork_site *site = &worker->shared->fork_site;
    const uint64_t *slot_word = &mr_ring_slot(worker, worker->launch.hop, ticket)->low;
    for (;;) {
        uint64_t draw = worker->lane == 0 ? mr_tasks_find(worker, slot_word) : 0;
        if (!(draw = mr_worker_share(worker, draw)))
            return;
        struct mr_shared_fork *shared =
            mr_fork_of_block(worker, MR_NOTICE_BLOCK(site->seen_notice));
        mr_fork_copy(worker->block, &site->fork, &shared->fork);
        mr_tasks_drain(site, worker->block, shared, draw, slot_word);
    }
}

#else

#define mr_tasks_prepare(worker) ((void)0)
#define mr_tasks_help_while_idle(worker, ticket) ((void)0)

#endif

#endif
