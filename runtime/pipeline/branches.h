/* What the start has to settle between the branches and their readers. */
#ifndef MILLRACE_RUNTIME_PIPELINE_BRANCHES_H
#define MILLRACE_RUNTIME_PIPELINE_BRANCHES_H

#include "pipeline.h"

/* Checks the tees, and may add one. */
int mr_tees_prepare(mr_pipeline *pipeline);

/* Fails if the results of a branch that has a test would reach no sink. */
int mr_branches_check(const mr_pipeline *pipeline);

#endif
