/* The private side of a fork: what its owner and its helpers share. */
#ifndef MILLRACE_DETAIL_FORK_H
#define MILLRACE_DETAIL_FORK_H

#include "report.h"

#define MR_MAX_PHASES 32
#define MR_FORK_CELLS 8192U

/* What a task needs to know. Tasks are numbered through all phases, in order. */
struct MR_ALIGNED(16) mr_fork {
    const void *options;
    void *source_state;
    uint64_t argument;
    uint32_t phases;
    uint32_t lap;                  /* counts its owner's forks */
    uint32_t tasks[MR_MAX_PHASES]; /* of each */
};

/* Each block owns one of these in device memory. Its memory for tasks follows. */
struct MR_ALIGNED(128) mr_shared_fork {
    uint64_t draw; /* the end of the tasks on offer, in the high half; and the next of them */
    uint64_t finished[MR_MAX_PHASES] MR_ALIGNED(128); /* tasks of each phase */
    struct mr_fork fork MR_ALIGNED(128);
    uint64_t lap; /* of the owner's last fork, for the next launch */
    /* Each has a value, and above it the lap that it was written for. A word arrives whole, so it
     * needs no fence. */
    uint64_t cells[MR_FORK_CELLS] MR_ALIGNED(128);
};

/* What a block keeps on chip. */
struct mr_fork_site {
    struct mr_fork fork; /* the one that it is working on */
    struct mr_shared_fork *own;
    uint64_t *notice; /* its hop's */
    uint64_t own_number, seen_notice;
    uint32_t lap;                /* of its own last fork */
    uint32_t blocks;             /* of its launch */
    const uint64_t *head, *tail; /* of its hop's ring */
    const uint64_t *ended;
    uint64_t launch;
    void *shared_state, *workspace;
    struct mr_reporter reporter;
};

/* Each thread has its own copy. Outside a task, only `fork` is set. */
struct mr_task {
    struct mr_shared_fork *fork;
    uint32_t phase, index;
    uint32_t awaited; /* the earlier phases, until they are known to have finished */
    uint32_t lap;
};

#ifdef MR_STAGE_TASKS
MR_FN void mr_tasks_run_own(struct mr_fork_site *site, struct mr_group block); /* the consumer's */
#endif

/* Waits for the first phases of the fork that the block is working on. */
MR_FN void mr_tasks_await(const struct mr_fork_site *site, struct mr_group block,
                          const struct mr_shared_fork *shared, uint32_t phases)
{
    MR_ROLLED
    for (uint32_t phase = block.lane; phase < phases; phase += block.width) {
        /* [task] Their writes are visible. */
        for (uint32_t spins = 0;
             mr_load_acquire(&shared->finished[phase]) < site->fork.tasks[phase]; spins++)
            mr_pause(spins);
    }
    mr_group_sync(block);
}

#endif
