/* Keeps what the groups measure. A figure that several runs have given becomes their median. */
#ifndef MILLRACE_BENCH_FIGURES_H
#define MILLRACE_BENCH_FIGURES_H

#include <jansson.h>

/* Adds "figures", "headline", "curves" and "runs" to the report, which it then keeps up to date. */
void figures_begin(json_t *report);

/* Follows each run of a group. Its curves replace those of an earlier run. */
void figures_end_run(void);

/* Prints the median and the range of each headline that came from several runs. */
void figures_print_ranges(void);

#endif
