/* A contest: one of the built-in stages and its peer on the CPU do the same work on the same
 * messages. Both go round and round a corpus, in whole laps. */
#ifndef MILLRACE_BENCH_PEERS_H
#define MILLRACE_BENCH_PEERS_H

#include "common/bench.h"

#define LAP 65536U /* messages in a corpus */

/* Message i is bytes[starts[i], starts[i + 1] - gap). */
struct corpus {
    char *bytes;
    uint32_t gap; /* 1 where a newline follows each */
    uint32_t starts[LAP + 1];
    uint64_t tags[LAP];
};

/* Each thread makes its own state, and shares only the corpus and the tables. */
struct peer {
    const struct corpus *corpus;
    const void *tables;
    void *(*state_make)(const struct peer *peer); /* may be NULL, as may state_free */
    void (*state_free)(void *state);
    /* Sets kept[i] for each message that passes. The others' stay as they were. */
    void (*lap)(const struct peer *peer, void *state, bool *kept);
};

struct contest {
    const char *name, *spec;
    const struct peer *peer;
    /* For a stage that reports at the end: reads the report, and checks it against the peer's
     * state after one lap. */
    void (*check_report)(mr_reader *reader, const void *state, uint64_t laps);
};

struct contest_rates {
    double millrace, one_core, all_cores; /* messages in a nanosecond */
};

/* Records the contest's figures. The program ends if the two sides' results differ. */
struct contest_rates contest_run(const struct contest *contest);
double peer_rate(const struct peer *peer, size_t threads);

/* Zeroed memory, or the end of the program. */
void *peers_allocate(size_t bytes);

/* One lap, in bursts. */
void corpus_write(const struct corpus *corpus, mr_writer *writer);

static inline uint32_t corpus_size(const struct corpus *corpus, uint32_t index)
{
    return corpus->starts[index + 1] - corpus->starts[index] - corpus->gap;
}

static inline uint64_t corpus_time_ns(uint32_t index)
{
    return 1700000000000000000U + 1000 * (uint64_t)index;
}

/* A number below `limit`, from a seeded stream. */
static inline uint32_t draw(uint64_t *seed, uint32_t limit)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((*seed >> 32) * limit >> 32);
}

void contest_match(void);
void contest_packets(void);

#endif
