/* What the trials of the built-in stages share: several writers, and one reader. */
#ifndef MILLRACE_BENCH_CROWD_H
#define MILLRACE_BENCH_CROWD_H

#include "common/bench.h"

#define MOST_WRITERS 8

/* The blocks are named, so that a figure can say what it used. */
struct mr_options crowd_options(void);

/* Runs `read` on the trial and `write` on each of `count` feeds, until all have returned. */
void crowd_run(void *(*read)(void *), void *trial, void *(*write)(void *), void *feeds,
               size_t feed_bytes, size_t count);

#endif
