#include "writer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#define CHUNK_BYTES (UINT64_C(8) << 20) /* that are pinned at a time */
#define FIRST_SEGMENT_BYTES (UINT64_C(32) << 20)
#define MOST_SEGMENT_BYTES (((UINT64_C(1) << MR_POOL_PAGE_BITS) - 1) * MR_POOL_PAGE_BYTES)

static uint64_t round_up(uint64_t bytes, uint64_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

void mr_pool_divide(struct mr_pool *pool, uint64_t limit_bytes, uint64_t largest_bytes)
{
    uint64_t left = mr_min(limit_bytes, MOST_SEGMENT_BYTES), bytes = FIRST_SEGMENT_BYTES;
    for (uint32_t i = 0; i + 1 < MR_POOL_SEGMENTS && left >= bytes + largest_bytes; i++) {
        pool->segments[i].bytes = bytes;
        left -= bytes;
        bytes *= 4;
    }
    pool->segments[MR_POOL_SEGMENTS - 1].bytes = round_up(left, MR_POOL_PAGE_BYTES);
    pool->limit_bytes = limit_bytes;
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
static int map_segment(struct mr_pool *pool, uint32_t segment)
{
    uint64_t bytes = pool->segments[segment].bytes;
    void *host = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (host == MAP_FAILED)
        return mr_fail(MR_ENOMEM, "cannot map %" PRIu64 " bytes for large messages: %s", bytes,
                       mr_strerror(errno));
    madvise(host, bytes, MADV_DONTFORK);
    madvise(host, bytes, MADV_HUGEPAGE);
    pool->host[segment] = host;
    return 0;
}

static int reserve_extent(struct mr_pool *pool)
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

static uint64_t extent_end(const struct mr_pool_extent *extent)
{
    return MR_POOL_OFFSET(extent->page) + (uint64_t)extent->pages * MR_POOL_PAGE_BYTES;
}

/* Moves the extent to the first gap that fits, so that no more is pinned than has to be. Returns
 * its place among the others, or NULL. */
static struct mr_pool_extent *find_gap(const struct mr_pool *pool, struct mr_pool_extent *extent)
{
    struct mr_pool_extent *next = pool->extents, *end = next + pool->extent_count;
    for (uint32_t segment = 0; segment < MR_POOL_SEGMENTS; segment++) {
        extent->page = segment << MR_POOL_PAGE_BITS;
        for (; next < end && next->page < extent->page + extent->pages; next++)
            extent->page = (uint32_t)mr_max(extent->page, next->page + next->pages);
        if (extent_end(extent) <= pool->segments[segment].bytes)
            return next;
    }
    return NULL;
}

static int add_extent(struct mr_pool *pool, struct mr_pool_extent *extent)
{
    int rc = reserve_extent(pool);
    if (rc < 0)
        return rc;
    forget_released(pool);
    struct mr_pool_extent *place = find_gap(pool, extent);
    if (!place)
        return MR_EAGAIN;
    uint32_t number = MR_POOL_SEGMENT(extent->page);
    if (!pool->host[number] && (rc = map_segment(pool, number)) < 0)
        return rc;
    memmove(place + 1, place,
            (size_t)(pool->extents + pool->extent_count++ - place) * sizeof *place);
    *place = *extent;
    struct mr_pool_segment *segment = &pool->segments[number];
    uint64_t wanted = mr_min(round_up(extent_end(extent), CHUNK_BYTES), segment->bytes);
    segment->wanted_bytes = mr_max(segment->wanted_bytes, wanted);
    return 0;
}

int mr_pool_take(struct mr_path *path, const mr_writer *writer, uint64_t bytes, uint32_t *page)
{
    struct mr_pool *pool = &path->pool;
    struct mr_pool_extent extent = {
        .pages = (uint32_t)(round_up(bytes, MR_POOL_PAGE_BYTES) / MR_POOL_PAGE_BYTES),
        .writer = writer,
        .sequence = writer->reserved,
    };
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
    if (mr_pool_must_grow(pool))
        path->wake_kernels(path->wake_context);
    *page = extent.page;
    return 0;
}

static struct mr_pool_extent *extent_at(const struct mr_pool *pool, uint32_t page)
{
    struct mr_pool_extent *extent = pool->extents;
    while (extent->page != page)
        extent++;
    return extent;
}

void mr_pool_renumber(struct mr_pool *pool, uint32_t page, uint64_t sequence)
{
    pthread_mutex_lock(&pool->mutex);
    extent_at(pool, page)->sequence = sequence;
    pthread_mutex_unlock(&pool->mutex);
}

void mr_pool_give_back(struct mr_path *path, uint32_t page)
{
    struct mr_pool *pool = &path->pool;
    pthread_mutex_lock(&pool->mutex);
    struct mr_pool_extent *extent = extent_at(pool, page);
    memmove(extent, extent + 1,
            (size_t)(pool->extents + --pool->extent_count - extent) * sizeof *extent);
    pthread_mutex_unlock(&pool->mutex);
    for (uint32_t i = 0; i < path->writer_count; i++)
        mr_waker_wake(&path->writers[i]->waker);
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

uint64_t mr_pool_wanted_bytes(const struct mr_pool *pool)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < MR_POOL_SEGMENTS; i++)
        bytes += pool->segments[i].wanted_bytes;
    return bytes;
}

bool mr_pool_must_grow(const struct mr_pool *pool)
{
    for (uint32_t i = 0; i < MR_POOL_SEGMENTS; i++)
        if (pool->segments[i].pinned_bytes < pool->segments[i].wanted_bytes)
            return true;
    return false;
}

static struct mr_region chunk_at(const struct mr_pool_segment *segment, uint8_t *host,
                                 uint64_t offset)
{
    return (struct mr_region){host + offset, mr_min(CHUNK_BYTES, segment->bytes - offset)};
}

/* A chunk at a time, since the driver makes no launch meanwhile. */
static int grow_segment(struct mr_path *path, uint32_t number)
{
    struct mr_pool *pool = &path->pool;
    struct mr_pool_segment *segment = &pool->segments[number];
    const struct mr_device *devices = path->devices->list;
    for (uint32_t i = 0; i < path->devices->count && !segment->pinned_bytes; i++) {
        void *range;
        int rc = devices[i].ops->allocate(&devices[i], MR_ON_DEVICE, segment->bytes, &range);
        if (rc < 0)
            return rc;
        pool->on_devices[i][number] = range;
    }
    while (segment->pinned_bytes < segment->wanted_bytes) {
        struct mr_region chunk = chunk_at(segment, pool->host[number], segment->pinned_bytes);
        int rc = devices->ops->pin(devices, &chunk);
        if (rc < 0)
            return rc;
        segment->pinned_bytes += chunk.bytes;
    }
    return 0;
}

int mr_pool_grow(struct mr_path *path)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < MR_POOL_SEGMENTS; i++)
        if (path->pool.segments[i].wanted_bytes)
            rc = grow_segment(path, i);
    return rc;
}

struct mr_pool_view mr_pool_view(const struct mr_pool *pool, uint32_t device)
{
    struct mr_pool_view view = {0};
    for (uint32_t i = 0; i < MR_POOL_SEGMENTS; i++) {
        view.pinned_bytes[i] = pool->segments[i].pinned_bytes;
        if (!view.pinned_bytes[i])
            continue;
        view.host[i] = pool->host[i];
        view.device[i] = pool->on_devices[device][i];
    }
    return view;
}

bool mr_pool_is_empty(struct mr_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    forget_released(pool);
    bool is_empty = pool->extent_count == 0;
    pthread_mutex_unlock(&pool->mutex);
    return is_empty;
}

static void free_segment(struct mr_path *path, uint32_t number, bool even_if_used)
{
    struct mr_pool *pool = &path->pool;
    struct mr_pool_segment *segment = &pool->segments[number];
    const struct mr_device *devices = path->devices->list;
    pthread_mutex_lock(&pool->mutex);
    forget_released(pool);
    uint8_t *host = even_if_used || !pool->extent_count ? pool->host[number] : NULL;
    uint64_t pinned_bytes = segment->pinned_bytes;
    if (host) {
        pool->host[number] = NULL;
        segment->wanted_bytes = segment->pinned_bytes = 0;
    }
    pthread_mutex_unlock(&pool->mutex);
    if (!host)
        return;
    for (uint64_t offset = 0; offset < pinned_bytes; offset += CHUNK_BYTES) {
        struct mr_region chunk = chunk_at(segment, host, offset);
        devices->ops->unpin(devices, &chunk);
    }
    munmap(host, segment->bytes);
    for (uint32_t i = 0; i < path->devices->count; i++) {
        if (pool->on_devices[i][number])
            devices[i].ops->release(&devices[i], MR_ON_DEVICE, pool->on_devices[i][number]);
        pool->on_devices[i][number] = NULL;
    }
}

void mr_pool_free(struct mr_path *path, bool even_if_used)
{
    for (uint32_t i = 0; i < MR_POOL_SEGMENTS; i++)
        free_segment(path, i, even_if_used);
}
