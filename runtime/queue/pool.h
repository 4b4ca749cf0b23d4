/* Memory for messages too big for a ring: one range of host addresses, and one of the same size on
 * each device. A writer only takes a part of that range, so it never waits for CUDA. The launcher
 * has the range pinned as far as it is used, and the producer holds a message until then. */
#ifndef MILLRACE_RUNTIME_QUEUE_POOL_H
#define MILLRACE_RUNTIME_QUEUE_POOL_H

#include <runtime/backend/backend.h>

#define MR_POOL_CHUNK_BYTES (UINT64_C(8) << 20) /* that are pinned at a time */

/* It is free as soon as its message is released, with no action by its writer. */
struct mr_pool_extent {
    uint64_t offset, bytes;
    const mr_writer *writer;
    uint64_t sequence;
};

struct mr_pool {
    uint64_t limit_bytes;
    pthread_mutex_t mutex; /* never held across a call to the back end */
    /* These do not change while any message is in the pool: */
    uint8_t *host;
    uint8_t *_Atomic on_devices[MR_MAX_DEVICES];

    struct mr_pool_extent *extents; /* in order of offset */
    size_t extent_count, extent_capacity;
    _Atomic uint64_t wanted_bytes, pinned_bytes; /* from the start of the range */
    const mr_writer *_Atomic first_waiter; /* others wait behind it, lest a big message starve */
};

struct mr_path;

/* Gives the offset of `bytes` for the writer's next message, or MR_EAGAIN while it is too full. */
int mr_pool_take(struct mr_path *path, const mr_writer *writer, uint64_t bytes, uint64_t *offset);

/* Gives up the writer's place in the line, if it has it. */
void mr_pool_stop_waiting(struct mr_path *path, const mr_writer *writer);

/* Pins what is wanted, and makes the devices' ranges. It takes milliseconds, and waits for no
 * kernel. One thread at a time. */
int mr_pool_grow(struct mr_path *path);

bool mr_pool_is_empty(struct mr_pool *pool);

/* Frees all its memory if it is empty, or even if not. Needs the kernels quiesced. */
void mr_pool_free(struct mr_path *path, bool even_if_used);

#endif
