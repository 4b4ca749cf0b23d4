#include "post.h"

static inline void store_words(uint64_t *to, const void *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        mr_store_release(&to[i], ((const mr_word_t *)from)[i]);
}

static inline void load_words(void *to, const uint64_t *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((mr_word_t *)to)[i] = mr_load_acquire(&from[i]);
}

void mr_post_write(struct mr_post *post, struct mr_cursor *cursor)
{
    uint64_t version = mr_load_relaxed(&post->version);
    mr_store_relaxed(&post->version, version + 1);
    store_words(post->tally, &cursor->tally, MR_TALLY_WORDS);
    if (cursor->has_new_fates)
        store_words(post->fates, &cursor->fates, MR_FATE_WORDS);
    mr_store_release(&post->version, version + 2);
    cursor->has_new_fates = false;
}

struct mr_tally mr_post_read(const struct mr_post *post, struct mr_fates *fates)
{
    struct mr_tally tally;
    for (uint32_t spins = 0;; spins++) {
        uint64_t version = mr_load_acquire(&post->version);
        load_words(&tally, post->tally, MR_TALLY_WORDS);
        if (fates)
            load_words(fates, post->fates, MR_FATE_WORDS);
        if (version % 2 == 0 && version == mr_load_acquire(&post->version))
            return tally;
        mr_pause(spins);
    }
}
