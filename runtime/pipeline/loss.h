/* What a run knows of its losses: those that its endpoints report, and those that its counters
 * show. */
#ifndef MILLRACE_RUNTIME_PIPELINE_LOSS_H
#define MILLRACE_RUNTIME_PIPELINE_LOSS_H

#include <millrace/millrace.h>

/* The control thread's look, which finds out whether the losses still go on. */
void mr_losses_look(mr_pipeline *pipeline, uint64_t now);

/* Marks `health` as degraded while an endpoint has a problem, or a loss is recent. Any thread. */
void mr_losses_judge(mr_pipeline *pipeline, struct mr_health *health);

/* Returns MR_ELOST, which names the first loss, or 0. Any thread. */
int mr_losses_result(mr_pipeline *pipeline);

#endif
