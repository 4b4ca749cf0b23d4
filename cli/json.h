/* What the summary and the status share, over jansson. */
#ifndef MILLRACE_CLI_JSON_H
#define MILLRACE_CLI_JSON_H

#include <millrace/millrace.h>

#include <jansson.h>
#include <stdbool.h>

/* jansson leaves out what it has no memory for, and goes on. Once this has been called,
 * json_lacked_memory() tells whether that has happened in the thread since it last asked. */
void watch_json_memory(void);
bool json_lacked_memory(void);

json_t *json_text(const char *text);

/* jansson's integers are signed, so it holds a count of 2^63 or more as a negative one. */
void put_count(json_t *object, const char *key, uint64_t count);

/* Writes the object and a newline, with every integer as unsigned. `flags` are json_dumps()'s. */
bool dump_json(FILE *to, const json_t *object, size_t flags);

/* Puts what was accepted, and how many got each verdict. */
void put_verdicts(json_t *object, const struct mr_counters *counts);

/* Appends an object that has the spec. The list owns it. NULL if there is no memory. */
json_t *add_entry(json_t *list, const char *spec);

/* The same, but with the spec's kind and argument alone. */
json_t *add_named_entry(json_t *list, const char *spec);

/* Puts a stage's own counters and gauges, if it has any. A gauge that is not finite is null. */
void put_stage_metrics(json_t *entry, const mr_pipeline *pipeline, unsigned index);

/* The caller owns the list. */
json_t *list_losses(mr_pipeline *pipeline);

/* "" and 0 for what is missing. */
const char *text_at(const json_t *object, const char *key);
double number_at(const json_t *object, const char *key);

#endif
