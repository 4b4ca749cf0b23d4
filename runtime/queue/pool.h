/* Memory for messages too big for a ring: pinned on demand, bounded in bytes, and reused.
 * A block is free as soon as its message is released, with no action by its writer. */
#ifndef MILLRACE_RUNTIME_QUEUE_POOL_H
#define MILLRACE_RUNTIME_QUEUE_POOL_H

#include <runtime/backend/backend.h>

struct mr_pool {
    pthread_mutex_t mutex; /* never held across a call to the back end */
    struct mr_pool_block *blocks;
    uint64_t limit_bytes;
    _Atomic uint64_t bytes;
    const mr_writer *_Atomic first_waiter; /* others wait behind it, lest a big message starve */
};

/* Sets large->host and large->device for the writer's message large->sequence, on large->device.
 * Returns MR_EAGAIN while the pool is too full. */
int mr_pool_take(mr_pipeline *pipeline, const mr_writer *writer, uint64_t bytes,
                 struct mr_large *large);

/* Gives up the writer's place in the queue, if it has it. */
void mr_pool_stop_waiting(mr_pipeline *pipeline, const mr_writer *writer);

bool mr_pool_has_spare(struct mr_pool *pool);

/* Frees the spare blocks, or all. Needs the kernels quiesced. */
void mr_pool_trim(mr_pipeline *pipeline, bool all);

#endif
