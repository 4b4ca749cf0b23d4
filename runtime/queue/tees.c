#include "tees.h"

static uint32_t ring_count(const struct mr_stages *stages)
{
    return (uint32_t)__builtin_popcount(stages->chain.tees) + 1;
}

static struct mr_vector poll_ring(struct mr_place place, uint32_t ring)
{
    const struct mr_queue_view *view = &place.queue->view;
    const struct mr_vector *completions = view->completions + ring * (view->entry_mask + 1ULL);
    /* [complete] */
    return mr_poll_vector(&completions[place.index & view->entry_mask]);
}

bool mr_tees_read(const struct mr_stages *stages, struct mr_place place, uint32_t ring,
                  struct mr_completion *out)
{
    static const uint8_t rank[8] = {
        [MR_FILTERED] = 0, [MR_PASSED] = 1, [MR_DROPPED] = 2, [MR_FAILED] = 3};
    uint32_t verdict = MR_FILTERED;
    for (uint32_t each = 0; each < ring_count(stages); each++) {
        struct mr_vector words = poll_ring(place, each);
        if (!mr_completion_has_arrived(words, place.index, place.queue->view.entry_mask))
            return false;
        struct mr_completion completion = mr_completion_of(words);
        if (rank[completion.status] > rank[verdict])
            verdict = completion.status;
        if (each == ring)
            *out = completion;
    }
    out->status = verdict & 7;
    return true;
}

uint16_t mr_tees_verdict_in(struct mr_place place, uint32_t ring)
{
    return mr_completion_of(poll_ring(place, ring)).status;
}

static uint32_t tee_of(const struct mr_stages *stages, uint32_t ring)
{
    uint32_t branch = stages->branch_count;
    while (stages->branches[branch].completion_ring != ring ||
           !stages->branches[branch].stage_count)
        branch--;
    return branch;
}

void mr_tees_count(const struct mr_stages *stages, struct mr_place place,
                   struct mr_stage_counts *counts)
{
    for (uint32_t ring = 0; ring < ring_count(stages); ring++) {
        struct mr_completion completion = mr_completion_of(poll_ring(place, ring));
        uint32_t hop = MR_ENDING_HOP(completion.at);
        if (completion.status == MR_PASSED) {
            counts->at[completion.branch ? completion.branch : tee_of(stages, ring)].passed++;
        } else if (ring == 0 || hop > stages->branches[0].stage_count) {
            /* What has ended in the trunk is in every ring. */
            counts->at[hop].filtered += completion.status == MR_FILTERED;
            counts->at[hop].failed += completion.status == MR_FAILED;
        }
    }
}

void mr_tees_explain(const struct mr_stages *stages, struct mr_place place, uint32_t source,
                     uint64_t sequence)
{
    for (uint32_t ring = 0; ring < ring_count(stages); ring++) {
        struct mr_completion completion = mr_completion_of(poll_ring(place, ring));
        if (completion.status == MR_FAILED)
            mr_stages_explain(stages, source, sequence, mr_completion_result(completion));
    }
}
