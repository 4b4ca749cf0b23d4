/* What the runtime itself needs of the counters. */
#ifndef MILLRACE_RUNTIME_PIPELINE_COUNTERS_H
#define MILLRACE_RUNTIME_PIPELINE_COUNTERS_H

#include "pipeline.h"

/* That of the reader that has come furthest in a queue. `fates` may be NULL. Any thread. */
struct mr_tally mr_furthest_tally(const mr_pipeline *pipeline, uint32_t lane,
                                  struct mr_fates *fates);

/* The failed requests of servers, or else the failed inputs of other sources and of writers. Any
 * thread, after the start. */
uint64_t mr_failed_inputs(const mr_pipeline *pipeline, bool of_servers);

/* The writer's messages that some sink or reader of results has yet to borrow. Any thread. */
uint64_t mr_unborrowed(const mr_writer *writer);

/* Fixes the final counts, once the pipeline is sealed and its endpoints have ended. */
void mr_counters_settle(mr_pipeline *pipeline);

#endif
