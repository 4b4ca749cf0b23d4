/* How a worker of the producer makes messages its own: it claims those below a doorbell with one
 * atomic maximum. What is too much for one batch is a backlog, which any worker claims from without
 * crossing the link. */
#ifndef MILLRACE_KERNELS_CLAIM_H
#define MILLRACE_KERNELS_CLAIM_H

#include "batch.h"

#define MR_BATCH_BYTES (64U << 10)         /* unless the backlog is long */
#define MR_ABSORBED_BATCH_BYTES (1U << 20) /* where a stage takes a batch at once */
#define MR_BACKLOG_BATCHES 32U
#define MR_BACKLOG_GROWTH 8ULL
#define MR_CLAIM_LOOKS 8 /* take as long as a poll */

/* One queue's state on the device, as a worker last saw it. */
struct mr_queue_sample {
    uint64_t doorbell, hint;
    uint64_t claimed, claimed_position;
    bool may_claim;
};

/* Consecutive messages, and about where their bytes lie. */
struct mr_claim {
    uint64_t first;
    uint32_t count, at, bytes;
};

/* Returns whether the queue has a backlog. One thread. */
MR_FN bool mr_queue_sample(const struct mr_worker *worker, const struct mr_queue_view *queue,
                           struct mr_queue_sample *sample)
{
    const struct mr_plan *plan = mr_plan_of(worker);
    const struct mr_queue_state *state = queue->state;
    struct mr_vector rung = mr_poll_vector((const struct mr_vector *)&state->doorbell);
    struct mr_vector claimed = mr_poll_vector((const struct mr_vector *)&state->claimed);
    struct mr_vector flow = mr_poll_vector((const struct mr_vector *)&state->batches);
    uint64_t is_barred = mr_poll_word(&state->is_barred);
    uint64_t all_batches = mr_poll_word(&worker->launch.device->batches);
    uint64_t batches = flow.low, admitted = flow.high;
    bool is_held_back = queue->flags & MR_IS_UNTRUSTED &&
                        (is_barred || claimed.low > admitted + 2ULL * MR_BATCH_MESSAGES);
    const struct mr_queue_sample seen = {rung.low, rung.high, claimed.low, claimed.high,
                                         !is_held_back && batches < plan->most_queue_batches &&
                                             all_batches < plan->most_batches};
    *sample = seen;
    return seen.may_claim && mr_doorbell_count(seen.doorbell) > seen.claimed;
}

/* How many of a backlog to take at once. One that is long enough for every worker gets longer
 * batches, in which less time goes on overhead and on waiting for the slowest message. */
MR_FN uint64_t mr_claim_size(uint64_t backlog, uint64_t bytes, uint32_t limit, bool has_absorb)
{
    uint64_t most_bytes = has_absorb ? MR_ABSORBED_BATCH_BYTES : MR_BATCH_BYTES;
    uint64_t share = mr_max(backlog / MR_BACKLOG_BATCHES, 1);
    uint64_t longer = mr_min(share, mr_min(MR_BACKLOG_GROWTH * limit, MR_BATCH_MESSAGES));
    uint64_t count = mr_min(backlog, mr_max(limit, longer));
    if (bytes <= most_bytes)
        return count;
    return mr_min(count, mr_max(most_bytes * backlog / bytes, share));
}

/* Takes just the messages of an inline copy, and returns whether it has. The workers that poll
 * neighbouring slots are out of step. So this gives the messages before them a moment to be
 * claimed, since it would have to fetch them all, and no reader can pass them anyway. */
MR_FN bool mr_claim_copy(struct mr_queue_state *state, struct mr_queue_sample *sample,
                         struct mr_claim copy)
{
    uint32_t looks = 0;
    MR_ROLLED
    do
        sample->claimed = mr_fetch_swap_if(&state->claimed, copy.first, copy.first + copy.count);
    while (sample->claimed < copy.first && ++looks < MR_CLAIM_LOOKS);
    if (sample->claimed != copy.first)
        return false;
    mr_post_max(&state->claimed_position, MR_HINT_POSITION(sample->hint));
    return true;
}

/* Takes what nobody has of the messages below `end`, and brings the sample up to date. */
MR_FN struct mr_claim mr_claim_below(struct mr_queue_state *state, struct mr_queue_sample *sample,
                                     uint64_t end, uint64_t end_position)
{
    sample->claimed = mr_fetch_max(&state->claimed, end);
    sample->claimed_position = mr_fetch_max(&state->claimed_position, end_position);
    const struct mr_claim claim = {
        sample->claimed, (uint32_t)(end - mr_min(end, sample->claimed)),
        (uint32_t)sample->claimed_position,
        (uint32_t)mr_min(end_position - sample->claimed_position, UINT32_MAX)};
    return claim;
}

/* Takes the next batch of a backlog. Where its bytes end is a guess, unless it is the last. */
MR_FN struct mr_claim mr_claim_of_backlog(const struct mr_plan *plan, struct mr_queue_state *state,
                                          struct mr_queue_sample sample, uint32_t limit)
{
    uint64_t rung = mr_doorbell_count(sample.doorbell), position = MR_HINT_POSITION(sample.hint);
    struct mr_claim claim = {0, 0, 0, 0};
    MR_ROLLED
    while (sample.claimed < rung && !claim.count) {
        uint64_t backlog = rung - sample.claimed;
        uint64_t bytes = position - mr_min(position, sample.claimed_position);
        uint64_t count = limit ? mr_claim_size(backlog, bytes, limit, plan->has_absorb) : 1;
        claim = mr_claim_below(state, &sample, sample.claimed + count,
                               sample.claimed_position + bytes * count / backlog / 16 * 16);
    }
    return claim;
}

/* Its count is 0 if others have claimed them all. A `limit` of 0 means one message, however long
 * the backlog. One thread. */
MR_FN struct mr_claim mr_claim(const struct mr_plan *plan, struct mr_queue_state *state,
                               struct mr_queue_sample sample, struct mr_claim copy, uint32_t limit)
{
    uint64_t rung = mr_doorbell_count(sample.doorbell), position = MR_HINT_POSITION(sample.hint);
    if (copy.count && mr_claim_copy(state, &sample, copy))
        return copy;
    if ((rung <= sample.claimed + limit) & (position <= sample.claimed_position + MR_BATCH_BYTES))
        return mr_claim_below(state, &sample, rung, position);
    return mr_claim_of_backlog(plan, state, sample, limit);
}

/* Counts a claim's batches as in flight. One thread. */
MR_FN void mr_claim_count(const struct mr_worker *worker, uint32_t queue, uint32_t batches)
{
    mr_post_add(&mr_plan_of(worker)->queues[queue].state->batches, batches);
    mr_post_add(&worker->launch.device->batches, batches);
}

#endif
