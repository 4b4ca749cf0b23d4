/* Several blocks on one piece of work, in phases with a barrier between them. Part of stage.h.
 *
 * A stage whose group is a block defines MR_STAGE_TASKS, and
 *
 *     MR_FN void mr_stage_task(struct mr_call *call);
 *
 * A task has no message. It has the options, the shared state, the workspace of the block that runs
 * it, and the source's state if a step has forked it. */
#ifndef MILLRACE_TASKS_H
#define MILLRACE_TASKS_H

#include "detail/call.h"

/* Runs `tasks[p]` tasks for each of up to MR_MAX_PHASES phases, and returns when all have finished.
 * This block runs them in order, and blocks that are idle join in. It begins and ends with a
 * barrier. Nothing interrupts it, so keep it well under a lease, and yield between forks.
 * A task cannot fork. */
MR_FN void mr_fork(const struct mr_call *call, uint32_t phases, const uint32_t *tasks,
                   uint64_t argument)
{
    struct mr_fork *fork = &call->fork_site->fork;
    mr_group_sync(call->group);
    phases = (uint32_t)mr_min(phases, MR_MAX_PHASES);
    for (uint32_t phase = call->group.lane; phase < phases; phase += call->group.width)
        fork->tasks[phase] = tasks[phase];
    if (call->group.lane == 0) {
        fork->options = call->options;
        fork->source_state = call->source_state;
        fork->argument = argument;
        fork->phases = phases;
    }
    mr_group_sync(call->group);
    mr_tasks_run_own(call->fork_site, call->group);
}

/* About how many blocks have no batch, and so would join a fork. Costs a barrier and a read of
 * device memory. */
MR_FN uint32_t mr_idle_blocks(const struct mr_call *call)
{
    uint64_t idle = 0;
    if (call->group.lane == 0) {
        uint64_t head = mr_load_relaxed(call->fork_site->head);
        idle = head - mr_min(head, mr_load_relaxed(call->fork_site->tail));
    }
    return (uint32_t)mr_group_share(call->group, idle);
}

/* MR_STAGE_TASK_MEMORY_BYTES that the block which forks shares with its tasks. It is not cleared,
 * and lasts until the hook that forks has returned. A message's own bytes may be on that block's
 * chip, out of a task's reach, so they go through here. */
MR_FN void *mr_task_memory(const struct mr_call *call)
{
    return call->task.fork + 1;
}

/* ---- In a task ---- */

MR_FN uint32_t mr_phase(const struct mr_call *call)
{
    return call->task.phase;
}

/* Its number within its phase. */
MR_FN uint32_t mr_task(const struct mr_call *call)
{
    return call->task.index;
}

MR_FN uint64_t mr_fork_argument(const struct mr_call *call)
{
    return call->fork_site->fork.argument;
}

/* Waits until every task of the earlier phases has finished, and makes their writes visible. Before
 * it, a task may read what no task writes, such as weights. A second call costs nothing. */
MR_FN void mr_barrier(struct mr_call *call)
{
    if (call->task.awaited)
        mr_tasks_await(call->group, call->task.fork, call->task.awaited);
    call->task.awaited = 0;
}

#endif
