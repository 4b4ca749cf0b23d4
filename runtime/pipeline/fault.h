/* What a fault of the device has cost. */
#ifndef MILLRACE_RUNTIME_PIPELINE_FAULT_H
#define MILLRACE_RUNTIME_PIPELINE_FAULT_H

#include "pipeline.h"

/* If the device has failed the run, adds the stages and the messages in flight to that failure.
 * It is exact, since it comes once the queues are closed and their final heads are fixed. */
void mr_fault_explain(mr_pipeline *pipeline);

#endif
