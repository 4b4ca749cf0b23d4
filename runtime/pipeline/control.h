/* The control thread: a pipeline's own thread. It wakes readers when their results arrive, and sees
 * a stop through. It makes no CUDA call, so it works even while the launcher is stuck in one. */
#ifndef MILLRACE_RUNTIME_PIPELINE_CONTROL_H
#define MILLRACE_RUNTIME_PIPELINE_CONTROL_H

#include "pipeline.h"

void *mr_control_main(void *argument);

#endif
