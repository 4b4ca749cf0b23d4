/* The queue of jobs in device memory. It outlives launches: a block of any launch may take a job
 * that is posted, and a job that yields is simply posted again. */
#ifndef MILLRACE_KERNELS_JOBS_H
#define MILLRACE_KERNELS_JOBS_H

#include "block.h"

enum mr_job_state { MR_POSTED = 1, MR_TAKEN, MR_DONE };

MR_FN uint64_t mr_job_word(uint64_t number, enum mr_job_state state)
{
    return number << 2 | state;
}

MR_FN uint64_t *mr_job_state(const struct mr_block *block, uint64_t number)
{
    return &block->hop->job_states[number % MR_JOB_SLOTS];
}

MR_FN struct mr_turnstile *mr_turnstile(const struct mr_block *block)
{
    return &block->hop->turnstiles[block->launch.number % 2];
}

/* Lane 0 only. */
MR_FN bool mr_job_take(const struct mr_block *block, uint64_t number)
{
    /* [post] The job, and the messages that it names, are complete. */
    if (!mr_atomic_swap_if(mr_job_state(block, number), mr_job_word(number, MR_POSTED),
                           mr_job_word(number, MR_TAKEN)))
        return false;
    block->memory->job = block->hop->jobs[number % MR_JOB_SLOTS];
    block->memory->job_number = number;
    return true;
}

/* Draws tickets until one leads to a job. A worker keeps its ticket until that job is done, even if
 * it yields. Tickets belong to a launch, so one that is abandoned when the launch ends is drawn
 * again by the next. Lane 0 only. */
MR_FN bool mr_job_await(const struct mr_block *block, bool has_yielded)
{
    uint64_t ticket =
        has_yielded ? block->memory->job_number : mr_atomic_add(&mr_turnstile(block)->tickets, 1);
    for (uint32_t spins = 0;; spins++) {
        uint64_t state = mr_load_relaxed(mr_job_state(block, ticket));
        if (mr_load_relaxed(&block->hop->ended) >= block->launch.number)
            return false;
        if (state == mr_job_word(ticket, MR_POSTED) && mr_job_take(block, ticket))
            return true;
        if (state >= mr_job_word(ticket, MR_DONE))
            ticket = mr_atomic_add(&mr_turnstile(block)->tickets, 1);
        else
            mr_pause(spins);
    }
}

/* Lane 0 only. */
MR_FN void mr_job_put_down(const struct mr_block *block, bool finished)
{
    uint64_t number = block->memory->job_number;
    if (!finished)
        block->hop->jobs[number % MR_JOB_SLOTS] = block->memory->job;
    /* [finish] Publishes the job's work to the leader. [post] Or its progress to the next taker. */
    mr_store_release(mr_job_state(block, number),
                     mr_job_word(number, finished ? MR_DONE : MR_POSTED));
}

#endif
