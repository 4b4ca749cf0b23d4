/* All that a running pipeline tells of itself, as the JSON of /status. Prometheus' text and the
 * screen of top are both made from it. */
#ifndef MILLRACE_CLI_STATUS_H
#define MILLRACE_CLI_STATUS_H

#include <millrace/millrace.h>

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#define STATUS_VERSION 1

extern const char *const state_names[]; /* by mr_state, and ended by NULL */

/* jansson leaves out what it has no memory for, and goes on. Once this has been called,
 * json_lacked_memory() tells whether that has happened in the thread since it last asked. */
void watch_json_memory(void);
bool json_lacked_memory(void);

/* The caller owns it. NULL if there is no memory. */
json_t *take_status(mr_pipeline *pipeline);

void write_prometheus(FILE *to, const json_t *status);

/* Rates are those between the two. */
void write_screen(FILE *to, const json_t *before, const json_t *now);

json_t *json_text(const char *text);
void put_count(json_t *object, const char *key, uint64_t count);

/* "" and 0 for what is missing. */
const char *text_at(const json_t *object, const char *key);
double number_at(const json_t *object, const char *key);

/* The upper limit of a bucket of struct mr_latency. */
static inline double bucket_seconds(size_t bucket)
{
    return (double)(UINT64_C(1) << bucket % 64) / 1e6;
}

#endif
