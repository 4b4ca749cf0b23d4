#include "writer.h"
#include <runtime/launch/launcher.h>

#include <stdlib.h>

#define LEAST_BLOCK_BYTES 65536

struct mr_pool_block {
    struct mr_pool_block *next;
    void *host;
    void *halves[MR_MAX_DEVICES]; /* on the devices that have been dealt a message in it */
    uint64_t bytes;
    const mr_writer *writer; /* of the latest message to use it, or NULL */
    uint64_t sequence;
};

static bool is_spare(const struct mr_pool_block *block)
{
    return !block->writer || mr_writer_released(block->writer) > block->sequence;
}

/* Eight sizes to an octave, so that a stream of varying sizes reuses its blocks. */
static uint64_t block_size(const struct mr_pool *pool, uint64_t bytes)
{
    uint64_t step = LEAST_BLOCK_BYTES;
    while (step * 16 < bytes)
        step *= 2;
    return mr_min((bytes + step - 1) / step * step, pool->limit_bytes);
}

static struct mr_pool_block *smallest_spare(const struct mr_pool *pool, uint64_t bytes)
{
    struct mr_pool_block *best = NULL;
    for (struct mr_pool_block *block = pool->blocks; block; block = block->next)
        if (block->bytes >= bytes && (!best || block->bytes < best->bytes) && is_spare(block))
            best = block;
    return best;
}

static uint64_t spare_bytes(const struct mr_pool *pool)
{
    uint64_t bytes = 0;
    for (const struct mr_pool_block *block = pool->blocks; block; block = block->next)
        bytes += is_spare(block) ? block->bytes : 0;
    return bytes;
}

static void free_block(const mr_pipeline *pipeline, struct mr_pool_block *block)
{
    const struct mr_device *devices = pipeline->devices;
    devices->ops->release(devices, MR_MAPPED, block->host);
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        if (block->halves[i])
            devices[i].ops->release(&devices[i], MR_ON_DEVICE, block->halves[i]);
    free(block);
}

void mr_pool_trim(mr_pipeline *pipeline, bool all)
{
    struct mr_pool *pool = &pipeline->pool;
    struct mr_pool_block *unwanted = NULL, *block;
    pthread_mutex_lock(&pool->mutex);
    for (struct mr_pool_block **link = &pool->blocks; (block = *link);) {
        if (!all && !is_spare(block)) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        pool->bytes -= block->bytes;
        block->next = unwanted;
        unwanted = block;
    }
    pthread_mutex_unlock(&pool->mutex);
    while ((block = unwanted)) {
        unwanted = block->next;
        free_block(pipeline, block);
    }
}

bool mr_pool_has_spare(struct mr_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    bool has_spare = spare_bytes(pool) > 0;
    pthread_mutex_unlock(&pool->mutex);
    return has_spare;
}

/* Gives the message a block that is its writer's already, or takes the block back. */
static int lend(mr_pipeline *pipeline, struct mr_pool_block *block, struct mr_large *large)
{
    const struct mr_device *device = &pipeline->devices[large->seat];
    void *half = block->halves[large->seat];
    int rc = half ? 0 : device->ops->allocate(device, MR_ON_DEVICE, block->bytes, &half);
    if (rc < 0) {
        pthread_mutex_lock(&pipeline->pool.mutex);
        block->writer = NULL;
        pthread_mutex_unlock(&pipeline->pool.mutex);
        return rc;
    }
    /* compute-sanitizer shows a kernel only the memory that there was at its launch. */
    if (!block->halves[large->seat])
        mr_relaunch(pipeline);
    large->host = block->host;
    large->device = block->halves[large->seat] = half;
    return 0;
}

/* The caller has already counted `bytes` in the pool. */
static int grow(mr_pipeline *pipeline, const mr_writer *writer, uint64_t bytes,
                struct mr_large *large)
{
    struct mr_pool *pool = &pipeline->pool;
    const struct mr_device *device = &pipeline->device;
    struct mr_pool_block *block = calloc(1, sizeof *block);
    int rc = block ? device->ops->allocate(device, MR_MAPPED, bytes, &block->host)
                   : mr_fail(MR_ENOMEM, "no memory for a large message");
    if (rc < 0) {
        pool->bytes -= bytes;
        free(block);
        return rc;
    }
    block->bytes = bytes;
    block->writer = writer;
    block->sequence = large->sequence;
    pthread_mutex_lock(&pool->mutex);
    block->next = pool->blocks;
    pool->blocks = block;
    pthread_mutex_unlock(&pool->mutex);
    return lend(pipeline, block, large);
}

enum outcome { FOUND, MAY_GROW, MUST_TRIM, FULL };

static enum outcome look_for_block(struct mr_pool *pool, uint64_t bytes, struct mr_pool_block **out)
{
    uint64_t size = block_size(pool, bytes);
    bool may_grow = pool->bytes + size <= pool->limit_bytes;
    struct mr_pool_block *block = *out = smallest_spare(pool, bytes);
    if (block && (block->bytes <= 2 * size || !may_grow))
        return FOUND;
    if (may_grow) {
        pool->bytes += size;
        return MAY_GROW;
    }
    return pool->bytes - spare_bytes(pool) + size <= pool->limit_bytes ? MUST_TRIM : FULL;
}

void mr_pool_stop_waiting(mr_pipeline *pipeline, const mr_writer *writer)
{
    const mr_writer *first = writer;
    if (pipeline->pool.first_waiter != writer ||
        !atomic_compare_exchange_strong(&pipeline->pool.first_waiter, &first, NULL))
        return;
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        if (pipeline->writers[i] != writer)
            mr_waker_wake(&pipeline->writers[i]->waker);
}

int mr_pool_take(mr_pipeline *pipeline, const mr_writer *writer, uint64_t bytes,
                 struct mr_large *large)
{
    struct mr_pool *pool = &pipeline->pool;
    for (;;) {
        struct mr_pool_block *block = NULL;
        pthread_mutex_lock(&pool->mutex);
        const mr_writer *first = pool->first_waiter;
        bool must_queue = first && first != writer && !first->lane.is_closed;
        enum outcome outcome = must_queue ? FULL : look_for_block(pool, bytes, &block);
        if (outcome == FOUND) {
            block->writer = writer;
            block->sequence = large->sequence;
        }
        if (!must_queue && outcome == FULL)
            pool->first_waiter = writer;
        pthread_mutex_unlock(&pool->mutex);
        if (outcome == FOUND || outcome == MAY_GROW)
            mr_pool_stop_waiting(pipeline, writer);
        if (outcome == MAY_GROW)
            return grow(pipeline, writer, block_size(pool, bytes), large);
        if (outcome != MUST_TRIM)
            return outcome == FOUND ? lend(pipeline, block, large) : MR_EAGAIN;
        int rc = mr_launcher_quiesce(pipeline);
        if (rc < 0)
            return rc;
        mr_pool_trim(pipeline, false);
        mr_launcher_resume(pipeline);
    }
}
