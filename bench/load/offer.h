/* An open loop: messages fall due on a schedule, whether or not the carrier keeps up. */
#ifndef MILLRACE_BENCH_OFFER_H
#define MILLRACE_BENCH_OFFER_H

#include "carrier.h"

/* Times run from when a message was due until its answer has been checked. A flood has none, and a
 * percentile that rests on too few samples is NAN too. */
struct outcome {
    double p50_us, p99_us, p999_us;
    double msg_per_s;
    double mean_batch;
    /* The sender gave up. What it had not sent counts as answered at the end of the run, so the
     * times are lower bounds. */
    bool fell_behind;
};

/* Makes one run, as long as the command line says, or else long enough for a p99. */
struct outcome offer(struct carrier *carrier, struct traffic traffic);

/* Floods it untimed, so that no run is the first to touch a page of its rings. */
void warm_up(struct carrier *carrier);

/* The median of each figure. It fell behind if half of the runs did. */
struct outcome median_outcome(const struct outcome *runs, size_t count);

#endif
