#include "counts.h"

_Static_assert((int)MR_PASS == MR_PASSED && (int)MR_FILTER == MR_FILTERED &&
                   (int)MR_FAIL == MR_FAILED && (int)MR_CANCELLED == MR_DROPPED,
               "a result's status is read as an mr_status");

typedef uint64_t __attribute__((may_alias)) word_t;

struct mr_counts mr_counts_of_session(const struct mr_session_counts *session)
{
    struct mr_counts counts = {0};
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        counts.verdicts[i] = mr_load_acquire(&session->verdicts[i]);
    /* Two kernels write these, and the first one's word may come last. */
    counts.sequence = mr_max(mr_load_relaxed(&session->admitted), mr_verdict_count(&counts));
    return counts;
}

static inline void store_words(uint64_t *to, const void *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        mr_store_release(&to[i], ((const word_t *)from)[i]);
}

static inline void load_words(void *to, const uint64_t *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((word_t *)to)[i] = mr_load_acquire(&from[i]);
}

void mr_post_write(struct mr_post *post, const struct mr_counts *counts,
                   const struct mr_stage_counts *by_stage)
{
    uint64_t version = mr_load_relaxed(&post->version);
    mr_store_relaxed(&post->version, version + 1);
    store_words(post->counts, counts, MR_COUNTS_WORDS);
    if (by_stage)
        store_words(post->by_stage, by_stage, MR_STAGE_COUNTS_WORDS);
    mr_store_release(&post->version, version + 2);
}

struct mr_counts mr_post_read(const struct mr_post *post, struct mr_stage_counts *by_stage)
{
    struct mr_counts counts;
    for (uint32_t spins = 0;; spins++) {
        uint64_t version = mr_load_acquire(&post->version);
        load_words(&counts, post->counts, MR_COUNTS_WORDS);
        if (by_stage)
            load_words(by_stage, post->by_stage, MR_STAGE_COUNTS_WORDS);
        if (version % 2 == 0 && version == mr_load_acquire(&post->version))
            return counts;
        mr_pause(spins);
    }
}
