/* An open loop: messages fall due on a schedule, whether or not the carrier keeps up. */
#ifndef MILLRACE_BENCH_OFFER_H
#define MILLRACE_BENCH_OFFER_H

#include "carrier.h"

struct offer {
    double rate; /* messages a second */
    double seconds;
    size_t gather; /* nothing is sent until this many are due */
};

/* Times count from when a message was due. A percentile is NAN if there are too few samples. */
struct outcome {
    double p50_us, p99_us, p999_us;
    double mean_batch;
    bool kept_up;
};

struct outcome offer_load(struct carrier *carrier, struct offer offer);

/* Sends all that the carrier takes, and returns the messages a second. */
double offer_flood(struct carrier *carrier, double seconds);

#endif
