/* A pipeline that is fed as fast as it goes, by a thread for each source, with one reader. */
#ifndef MILLRACE_BENCH_FLOOD_H
#define MILLRACE_BENCH_FLOOD_H

#include "bench.h"

#define MOST_FEEDS 8

struct flood_plan {
    size_t size; /* a power of two from 16 */
    unsigned feeds;
    uint32_t blocks;  /* 0: as the options say */
    bool over_zeromq; /* each feed is a PUSH socket, not a writer */
    bool is_sliced;   /* the stage is flip_sliced, not flip */
};

enum filling { COPIED, PREFILLED };

/* Starts the pipeline, and makes two untimed passes that check every byte. The first fills the
 * rings in place, and the second copies into them. */
struct flood *flood_open(struct flood_plan plan);
void flood_close(struct flood *flood);

/* The pipeline, its reader and its first writer, for use between runs. */
struct rig flood_rig(const struct flood *flood);

/* One run. The end waits for the last answer, and returns the messages a second. */
void flood_begin(struct flood *flood, enum filling filling);
double flood_end(struct flood *flood);

double flood_median_rate(struct flood *flood, enum filling filling, double run_seconds);

#endif
