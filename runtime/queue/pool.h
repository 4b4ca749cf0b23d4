/* Memory for messages too big for a ring. A writer only takes addresses, so it never waits for
 * CUDA. The launcher has them pinned as far as they are used, and the producer holds a message
 * until then.
 *
 * The pool is a few segments of growing size. Each is one range of host addresses, with a twin on
 * each device, and is made at its first use. So a few large messages take little of a device. */
#ifndef MILLRACE_RUNTIME_QUEUE_POOL_H
#define MILLRACE_RUNTIME_QUEUE_POOL_H

#include <runtime/backend/backend.h>

/* It is free as soon as its message is released, with no action by its writer. */
struct mr_pool_extent {
    uint32_t page, pages;
    const mr_writer *writer;
    uint64_t sequence;
};

struct mr_pool_segment {
    uint64_t bytes;
    _Atomic uint64_t wanted_bytes, pinned_bytes; /* from its start */
};

struct mr_pool {
    uint64_t limit_bytes;
    struct mr_pool_segment segments[MR_POOL_SEGMENTS];
    pthread_mutex_t mutex; /* never held across a call to the back end */
    /* A segment's addresses do not change while any message is in the pool. */
    uint8_t *host[MR_POOL_SEGMENTS];
    uint8_t *on_devices[MR_MAX_DEVICES][MR_POOL_SEGMENTS];

    struct mr_pool_extent *extents; /* in order of page */
    size_t extent_count, extent_capacity;
    const mr_writer *_Atomic first_waiter; /* others wait behind it, lest a big message starve */
};

struct mr_path;

/* Sizes the segments, so that the last holds `largest_bytes` if the limit allows. */
void mr_pool_divide(struct mr_pool *pool, uint64_t limit_bytes, uint64_t largest_bytes);

/* That one message can take. */
static inline uint64_t mr_pool_most_bytes(const struct mr_pool *pool)
{
    return pool->segments[MR_POOL_SEGMENTS - 1].bytes;
}

/* Gives the first page for the writer's next message, or MR_EAGAIN while the pool is too full. */
int mr_pool_take(struct mr_path *path, const mr_writer *writer, uint64_t bytes, uint32_t *page);

/* For a message that has not been committed: it gets another number, or is given up. */
void mr_pool_renumber(struct mr_pool *pool, uint32_t page, uint64_t sequence);
void mr_pool_give_back(struct mr_path *path, uint32_t page);

/* Gives up the writer's place in the line, if it has it. */
void mr_pool_stop_waiting(struct mr_path *path, const mr_writer *writer);

/* What is pinned, or is about to be. */
uint64_t mr_pool_wanted_bytes(const struct mr_pool *pool);
bool mr_pool_must_grow(const struct mr_pool *pool);

/* Pins what is wanted, and makes the devices' ranges. It takes milliseconds, and waits for no
 * kernel. One thread at a time. */
int mr_pool_grow(struct mr_path *path);

/* What a launch on that device can reach. */
struct mr_pool_view mr_pool_view(const struct mr_pool *pool, uint32_t device);

bool mr_pool_is_empty(struct mr_pool *pool);

/* Frees all its memory if it is empty, or even if not. Needs the kernels quiesced. */
void mr_pool_free(struct mr_path *path, bool even_if_used);

#endif
