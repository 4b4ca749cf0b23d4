/* What the trials of the built-in stages share: several writers, and one reader. */
#ifndef MILLRACE_BENCH_CROWD_H
#define MILLRACE_BENCH_CROWD_H

#include "common/bench.h"

#define MOST_WRITERS 8

/* The blocks are named, so that a figure can say what it used. */
struct mr_options crowd_options(void);

/* What feeds a stage, and what runs it. */
struct crowd {
    size_t writers;
    uint32_t blocks;
};

struct crowd_rates {
    double best, one_writer;
    struct crowd of_best;
};

/* Finds the writers that pay with the most blocks, and then tries fewer blocks, unless the command
 * line names them. It records each trial as a point of NAME_trials, and the blocks of the best as
 * NAME_stage_blocks. `rate` is in a nanosecond. */
struct crowd_rates crowd_find_best(const char *name, double (*rate)(const void *, struct crowd),
                                   const void *subject);

/* Runs `read` on the trial and `write` on each of `count` feeds, until all have returned. */
void crowd_run(void *(*read)(void *), void *trial, void *(*write)(void *), void *feeds,
               size_t feed_bytes, size_t count);

#endif
