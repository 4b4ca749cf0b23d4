/* What each further stage of a chain adds to the latency of a steady stream. */
#include "offer.h"

#define MOST_STAGES 3

static const struct traffic stream = {64, 1e6};

/* Each run has a pipeline of its own, so that no other chain's kernels share the device. */
static struct outcome run_chain(unsigned stages)
{
    struct carrier *carrier = pipeline_carrier(stages);
    warm_up(carrier);
    struct outcome outcome = offer(carrier, stream);
    carrier->close(carrier);
    return outcome;
}

void measure_chain(void)
{
    struct outcome runs[MOST_STAGES][MOST_RUNS], medians[MOST_STAGES];
    size_t count = (size_t)runs_or(RUNS);
    for (size_t run = 0; run < count; run++)
        for (unsigned i = 0; i < MOST_STAGES; i++)
            runs[i][run] = run_chain(i + 1);
    for (unsigned i = 0; i < MOST_STAGES; i++) {
        medians[i] = median_outcome(runs[i], count);
        RECORD_POINT("chain", {"stages", i + 1}, {"p50_us", medians[i].p50_us},
                     {"p99_us", medians[i].p99_us}, {"fell_behind", medians[i].fell_behind});
    }
    headline("chain_step_us",
             (medians[MOST_STAGES - 1].p50_us - medians[0].p50_us) / (MOST_STAGES - 1));
}
