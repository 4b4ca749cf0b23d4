/* What the runtime itself needs of the counters. */
#ifndef MILLRACE_RUNTIME_PIPELINE_COUNTERS_H
#define MILLRACE_RUNTIME_PIPELINE_COUNTERS_H

#include "pipeline.h"

/* The failed requests of servers, or else the failed inputs of other sources and of writers. Any
 * thread, after the start. */
uint64_t mr_failed_inputs(const mr_pipeline *pipeline, bool of_servers);

/* Fixes the final counts, once the pipeline is sealed and its endpoints have ended. */
void mr_counters_settle(mr_pipeline *pipeline);

#endif
