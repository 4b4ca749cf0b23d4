/* The HTTP server of --metrics. */
#ifndef MILLRACE_CLI_METRICS_H
#define MILLRACE_CLI_METRICS_H

#include <millrace/millrace.h>

#include <stdbool.h>

/* Listens on `address`, unless that is NULL. It comes first, so that a wrong address is found
 * before any output is touched. Until the beginning, every answer is 503. */
bool metrics_open(const char *address);
void metrics_begin(mr_pipeline *pipeline);

/* Before the pipeline is destroyed. */
void metrics_close(void);

#endif
