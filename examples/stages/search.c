/* Searches for 64 bits with a low autocorrelation, as a radar code needs. A job {start, tries}
 * tries that many variations of the start, and becomes {best, its energy}; all are uint64.
 * It may take hours, so it is cut into slices, which yield. ../search.c drives it. */
#define MR_STAGE_STEP
#define MR_STAGE_JOIN
#define MR_STAGE_REASONS "a job is a start and from 1 to 2^40 tries"

#include <millrace/stage.h>

#ifdef __CUDACC__
#define count_ones __popcll
#else
#define count_ones __builtin_popcountll
#endif

#define MOST_TRIES (1ull << 40)
#define MOST_SLICES (1 << 18)
#define BATCH 256 /* tries between two looks at mr_should_yield */

struct job {
    uint64_t start, tries;
};

MR_FN struct job job_of(const struct mr_call *call)
{
    struct job job = {0, 0};
    if (mr_input(call).size == sizeof job)
        memcpy(&job, mr_input(call).data, sizeof job);
    return job;
}

/* The sum of the squared correlations of the code with each shift of itself. */
MR_FN uint64_t energy(uint64_t code)
{
    int sum = 0;
    for (int shift = 1; shift < 64; shift++) {
        int correlation = 64 - shift - 2 * count_ones((code ^ code >> shift) << shift);
        sum += correlation * correlation;
    }
    return sum;
}

/* Flips up to six bits, picked by a hash of n. Variation 0 is the code itself. */
MR_FN uint64_t variation(uint64_t code, uint64_t n)
{
    uint64_t hash = n * 0x9e3779b97f4a7c15;
    for (int i = 0; i < 6; i++, hash <<= 6)
        code ^= 1ull << (hash >> 58);
    return code;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    struct job job = job_of(call);
    if (job.tries == 0 || job.tries > MOST_TRIES)
        return mr_fail_for(call, 0);
    mr_rewrite(call, 2 * sizeof(uint64_t));
    mr_cut(call, (uint32_t)mr_min(job.tries / BATCH + 1, MOST_SLICES));
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct job job = job_of(call);
    uint64_t n = mr_progress(call) ? mr_progress(call) : mr_slice(call);
    for (;;) {
        /* Energy above n in one word, inverted: the tally's maximum is then the best try. */
        uint64_t best = UINT64_MAX;
        for (int i = 0; i < BATCH && n < job.tries; i++, n += mr_slice_count(call))
            best = mr_min(best, energy(variation(job.start, n)) * MOST_TRIES + n);
        mr_atomic_max(mr_tally(call), ~best);
        if (n >= job.tries)
            return MR_PASS;
        if (mr_should_yield(call))
            return mr_yield(call, n);
    }
}

MR_FN int mr_stage_join(struct mr_call *call)
{
    uint64_t best = ~mr_load_relaxed(mr_tally(call));
    uint64_t result[2] = {variation(job_of(call).start, best % MOST_TRIES), best / MOST_TRIES};
    struct mr_buffer out = mr_rewritten(call, 0);
    memcpy(out.data, result, out.size);
    return MR_PASS;
}
