/* Puts a pipeline on its devices: the kernels, their state, and the plan that each launch follows.
 */
#ifndef MILLRACE_RUNTIME_LAUNCH_PLAN_H
#define MILLRACE_RUNTIME_LAUNCH_PLAN_H

#include "residency.h"

/* On every device, loads the kernels and makes the queues. Both need the kernels quiesced. */
int mr_plans_make(struct mr_residency *residency, struct mr_arena *arena);
void mr_plans_unload(struct mr_residency *residency);

/* Gives a session's queue to the launches that follow, or with NULL takes it away. Any thread. */
void mr_plan_set_session(struct mr_residency *residency, uint32_t queue,
                         const struct mr_queue_view *view);

/* Admits no more of a session's messages, from the next launch on. Any thread. */
void mr_plan_shut_session(struct mr_residency *residency, uint32_t queue);

/* Puts uploaded parameters in force for the messages that have not been claimed. Needs the kernels
 * quiesced. */
int mr_plans_update(struct mr_residency *residency, uint32_t stage,
                    struct mr_parameters *parameters);

/* The launcher's. The first takes in what the pool has gained, and returns the plan's version. The
 * second makes a launch's copy, and returns the bytes that matter. */
uint32_t mr_plan_refresh(struct mr_residency *residency, struct mr_device_context *context);
uint32_t mr_plan_publish(struct mr_residency *residency, struct mr_device_context *context,
                         struct mr_plan *copy);

#endif
