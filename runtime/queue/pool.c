#include "writer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

static uint64_t round_up(uint64_t bytes, uint64_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

static uint64_t range_bytes(const struct mr_pool *pool)
{
    return round_up(pool->limit_bytes, MR_POOL_PAGE_BYTES);
}

/* ---- Taking. All of these but the calls need the mutex. ---- */

static void forget_released(struct mr_pool *pool)
{
    size_t kept = 0;
    for (size_t i = 0; i < pool->extent_count; i++)
        if (mr_writer_released(pool->extents[i].writer) <= pool->extents[i].sequence)
            pool->extents[kept++] = pool->extents[i];
    pool->extent_count = kept;
}

/* Only addresses are taken here. The system finds memory for them as they are used. */
static int map_range(struct mr_pool *pool)
{
    void *host = mmap(NULL, range_bytes(pool), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (host == MAP_FAILED)
        return mr_fail(MR_ENOMEM, "cannot map a pool of %" PRIu64 " bytes: %s", pool->limit_bytes,
                       mr_strerror(errno));
    madvise(host, range_bytes(pool), MADV_DONTFORK);
    madvise(host, range_bytes(pool), MADV_HUGEPAGE);
    pool->host = host;
    return 0;
}

static int make_room_for_extent(struct mr_pool *pool)
{
    if (pool->extent_count < pool->extent_capacity)
        return 0;
    size_t capacity = 2 * pool->extent_capacity + 16;
    struct mr_pool_extent *extents = reallocarray(pool->extents, capacity, sizeof *extents);
    if (!extents)
        return mr_fail(MR_ENOMEM, "no memory for a large message");
    pool->extents = extents;
    pool->extent_capacity = capacity;
    return 0;
}

/* The first gap that fits, so that no more is pinned than has to be. */
static int add_extent(struct mr_pool *pool, struct mr_pool_extent *extent)
{
    int rc = pool->host ? 0 : map_range(pool);
    if (rc == 0)
        rc = make_room_for_extent(pool);
    if (rc < 0)
        return rc;
    forget_released(pool);
    struct mr_pool_extent *next = pool->extents, *end = next + pool->extent_count;
    for (; next < end && next->offset - extent->offset < extent->bytes; next++)
        extent->offset = next->offset + next->bytes;
    if (extent->offset + extent->bytes > range_bytes(pool))
        return MR_EAGAIN;
    memmove(next + 1, next, (size_t)(end - next) * sizeof *next);
    *next = *extent;
    pool->extent_count++;
    uint64_t wanted = round_up(extent->offset + extent->bytes, MR_POOL_CHUNK_BYTES);
    pool->wanted_bytes = mr_max(pool->wanted_bytes, mr_min(wanted, range_bytes(pool)));
    return 0;
}

int mr_pool_take(struct mr_path *path, const mr_writer *writer, uint64_t bytes, uint64_t *offset)
{
    struct mr_pool *pool = &path->pool;
    struct mr_pool_extent extent = {0, round_up(bytes, MR_POOL_PAGE_BYTES), writer,
                                    writer->claimed};
    int rc = MR_EAGAIN;
    pthread_mutex_lock(&pool->mutex);
    const mr_writer *first = pool->first_waiter;
    if (!first || first == writer || first->is_closed) {
        rc = add_extent(pool, &extent);
        if (rc == MR_EAGAIN)
            pool->first_waiter = writer;
    }
    pthread_mutex_unlock(&pool->mutex);
    if (rc < 0)
        return rc;
    mr_pool_stop_waiting(path, writer);
    if (pool->wanted_bytes > pool->pinned_bytes)
        path->wake_kernels(path->wake_context);
    *offset = extent.offset;
    return 0;
}

void mr_pool_stop_waiting(struct mr_path *path, const mr_writer *writer)
{
    const mr_writer *first = writer;
    if (path->pool.first_waiter != writer ||
        !atomic_compare_exchange_strong(&path->pool.first_waiter, &first, NULL))
        return;
    for (uint32_t i = 0; i < path->writer_count; i++)
        if (path->writers[i] != writer)
            mr_waker_wake(&path->writers[i]->waker);
}

/* ---- Its memory ---- */

static struct mr_region chunk_at(const struct mr_pool *pool, uint8_t *host, uint64_t offset)
{
    return (struct mr_region){host + offset,
                              mr_min(MR_POOL_CHUNK_BYTES, range_bytes(pool) - offset)};
}

/* A chunk at a time, since the driver makes no launch meanwhile. */
int mr_pool_grow(struct mr_path *path)
{
    struct mr_pool *pool = &path->pool;
    const struct mr_device *devices = path->devices->list;
    for (uint32_t i = 0; i < path->devices->count && !pool->pinned_bytes; i++) {
        void *range;
        int rc = devices[i].ops->allocate(&devices[i], MR_ON_DEVICE, range_bytes(pool), &range);
        if (rc < 0)
            return rc;
        pool->on_devices[i] = range;
    }
    while (pool->pinned_bytes < pool->wanted_bytes) {
        struct mr_region chunk = chunk_at(pool, pool->host, pool->pinned_bytes);
        int rc = devices->ops->pin(devices, &chunk);
        if (rc < 0)
            return rc;
        pool->pinned_bytes += chunk.bytes;
    }
    return 0;
}

bool mr_pool_is_empty(struct mr_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    forget_released(pool);
    bool is_empty = pool->extent_count == 0;
    pthread_mutex_unlock(&pool->mutex);
    return is_empty;
}

void mr_pool_free(struct mr_path *path, bool even_if_used)
{
    struct mr_pool *pool = &path->pool;
    const struct mr_device *devices = path->devices->list;
    pthread_mutex_lock(&pool->mutex);
    forget_released(pool);
    uint8_t *host = even_if_used || !pool->extent_count ? pool->host : NULL;
    uint64_t pinned_bytes = pool->pinned_bytes;
    if (host) {
        pool->host = NULL;
        pool->wanted_bytes = pool->pinned_bytes = 0;
    }
    pthread_mutex_unlock(&pool->mutex);
    if (!host)
        return;
    for (uint64_t offset = 0; offset < pinned_bytes; offset += MR_POOL_CHUNK_BYTES) {
        struct mr_region chunk = chunk_at(pool, host, offset);
        devices->ops->unpin(devices, &chunk);
    }
    munmap(host, range_bytes(pool));
    for (uint32_t i = 0; i < path->devices->count; i++) {
        void *range = atomic_exchange(&pool->on_devices[i], NULL);
        if (range)
            devices[i].ops->release(&devices[i], MR_ON_DEVICE, range);
    }
}
