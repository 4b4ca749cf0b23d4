/* All that a running pipeline tells of itself, as the JSON of /status. Prometheus' text and the
 * screen of top are both made from it. */
#ifndef MILLRACE_CLI_STATUS_H
#define MILLRACE_CLI_STATUS_H

#include "json.h"

#include <stdio.h>

#define STATUS_VERSION 1

extern const char *const state_names[]; /* by mr_state, and ended by NULL */

/* The caller owns it. NULL if there is no memory. */
json_t *take_status(mr_pipeline *pipeline);

void write_prometheus(FILE *to, const json_t *status);

/* Rates are those between the two. */
void write_screen(FILE *to, const json_t *before, const json_t *now, unsigned columns);

/* The upper limit of a bucket of struct mr_latency. */
static inline double bucket_seconds(size_t bucket)
{
    return (double)(UINT64_C(1) << bucket % 64) / 1e6;
}

#endif
