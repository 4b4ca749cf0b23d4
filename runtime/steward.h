/* The steward: a pipeline's own thread. It wakes readers when their results arrive, and sees a stop
 * through. It makes no CUDA call, so it works even while the keeper is stuck in one. */
#ifndef MILLRACE_RUNTIME_STEWARD_H
#define MILLRACE_RUNTIME_STEWARD_H

#include "pipeline.h"

void *mr_steward_main(void *argument);

#endif
