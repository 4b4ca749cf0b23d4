/* The counts of a source's verdicts. Each reader keeps its own as it passes them, and posts them
 * for other threads under a sequence lock, so that reading them never holds up the stream. */
#ifndef MILLRACE_RUNTIME_QUEUE_COUNTS_H
#define MILLRACE_RUNTIME_QUEUE_COUNTS_H

#include <kernels/layout.h>

#include <millrace/millrace.h>

#include <stdatomic.h>

/* A place in a source, and the counts of all before it. */
struct mr_counts {
    uint64_t sequence;
    uint64_t verdicts[MR_DROPPED + 1]; /* by mr_status; MR_OUTPUT counts output messages */
};

/* Where in the chain those inputs ended. The commonest ends cost nothing to count, since they are
 * what is left of the totals: hop 1 has no counts here, and nor has the trunk. With
 * tees an input has several ends, and all are counted. */
struct mr_stage_counts {
    struct {
        uint64_t filtered, failed; /* by the hop of this number */
        uint64_t passed;           /* in the branch of this number */
    } at[MR_MAX_HOPS];
};

static inline uint64_t mr_verdict_count(const struct mr_counts *counts)
{
    uint64_t count = 0;
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        count += counts->verdicts[i];
    return count;
}

static inline void mr_counts_add_verdicts(struct mr_counts *sum, struct mr_counts counts)
{
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        sum->verdicts[i] += counts.verdicts[i];
}

/* What the kernels have counted of a session. Its sequence is what they have admitted. Any thread;
 * safe in a signal handler. */
struct mr_counts mr_counts_of_session(const struct mr_session_counts *session);

#define MR_COUNTS_WORDS (sizeof(struct mr_counts) / sizeof(uint64_t))
#define MR_STAGE_COUNTS_WORDS (sizeof(struct mr_stage_counts) / sizeof(uint64_t))

/* What a reader tells other threads of one source. */
struct mr_post {
    _Atomic uint64_t released MR_ALIGNED(128);
    _Atomic uint32_t eager_at;        /* of the latest of those that had one */
    uint64_t version MR_ALIGNED(128); /* odd while the counts are being written */
    uint64_t counts[MR_COUNTS_WORDS];
    uint64_t by_stage[MR_STAGE_COUNTS_WORDS];
};

/* In both, `by_stage` may be NULL. The first is the reader's, and the second any thread's. */
void mr_post_write(struct mr_post *post, const struct mr_counts *counts,
                   const struct mr_stage_counts *by_stage);
struct mr_counts mr_post_read(const struct mr_post *post, struct mr_stage_counts *by_stage);

#endif
