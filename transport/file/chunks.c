#include "chunks.h"

#include <runtime/base/error.h>

#include <stdlib.h>
#include <unistd.h>

#define PAGE_BYTES 4096
#define STOPPED UINT64_MAX

struct reading {
    const struct mr_chunks *chunks;
    _Atomic uint64_t claimed;
    _Atomic uint64_t turn MR_ALIGNED(128); /* the chunk that is to be taken, or STOPPED */
    _Atomic uint32_t sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t has_turned;
    /* Whoever has the turn owns these: */
    int64_t result MR_ALIGNED(128);
    char reason[MR_ERROR_BYTES];
};

/* ---- Turns ---- */

static void sleep_through_turn(struct reading *reading, uint64_t turn)
{
    pthread_mutex_lock(&reading->mutex);
    reading->sleepers++;
    while (reading->turn == turn)
        pthread_cond_wait(&reading->has_turned, &reading->mutex);
    reading->sleepers--;
    pthread_mutex_unlock(&reading->mutex);
}

/* Waking a thread can take longer than a turn. So all are woken by every turn, and most are
 * spinning again by the time that their own comes. Returns false once the reading has stopped. */
static bool await_turn(struct reading *reading, uint64_t index)
{
    /* [chunk] All that the earlier turns wrote can be seen. */
    for (uint64_t turn; (turn = reading->turn) != index;) {
        if (turn == STOPPED)
            return false;
        struct mr_spin spin = {0};
        while (reading->turn == turn)
            if (!mr_spin(&spin))
                sleep_through_turn(reading, turn);
    }
    return true;
}

static void pass_turn(struct reading *reading, uint64_t turn)
{
    /* [chunk] Either this thread sees a sleeper, or the sleeper sees the new turn. */
    reading->turn = turn;
    if (!reading->sleepers)
        return;
    pthread_mutex_lock(&reading->mutex);
    pthread_cond_broadcast(&reading->has_turned);
    pthread_mutex_unlock(&reading->mutex);
}

/* ---- A thread ---- */

static void read_chunk(struct reading *reading, uint64_t index, uint8_t *bytes, void *scratch)
{
    const struct mr_chunks *chunks = reading->chunks;
    off_t offset = (off_t)(chunks->offset + index * chunks->chunk_bytes);
    bool is_whole =
        pread(chunks->fd, bytes, chunks->chunk_bytes, offset) == (ssize_t)chunks->chunk_bytes;
    if (is_whole)
        chunks->prepare(chunks->context, bytes, scratch);
    if (!await_turn(reading, index))
        return;
    int rc = is_whole ? chunks->take(chunks->context, bytes, scratch) : 0;
    if (rc < 0)
        snprintf(reading->reason, sizeof reading->reason, "%s", mr_last_error());
    reading->result = rc < 0 ? rc : reading->result + rc;
    pass_turn(reading, rc > 0 ? index + 1 : STOPPED);
}

static void *read_chunks(void *argument)
{
    struct reading *reading = argument;
    const struct mr_chunks *chunks = reading->chunks;
    uint8_t *buffer = malloc(chunks->headroom_bytes + PAGE_BYTES + chunks->chunk_bytes);
    void *scratch = calloc(1, chunks->scratch_bytes);
    if (!buffer || !scratch)
        goto out;
    uint8_t *bytes = buffer + chunks->headroom_bytes;
    bytes += (chunks->offset - (uintptr_t)bytes) % PAGE_BYTES; /* as the page cache has them */
    for (uint64_t index; reading->turn != STOPPED && (index = reading->claimed++) < chunks->count;)
        read_chunk(reading, index, bytes, scratch);
out:
    free(scratch);
    free(buffer);
    return NULL;
}

int64_t mr_chunks_read(const struct mr_chunks *chunks)
{
    struct reading reading = {.chunks = chunks,
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .has_turned = PTHREAD_COND_INITIALIZER};
    pthread_t others[MR_MAX_CHUNK_THREADS];
    uint32_t count = 0;
    while (count + 1 < mr_min(chunks->threads, chunks->count) &&
           mr_thread_start(&others[count], "mr-read", chunks->cpus, read_chunks, &reading) == 0)
        count++;
    read_chunks(&reading);
    while (count)
        pthread_join(others[--count], NULL);
    pthread_cond_destroy(&reading.has_turned);
    pthread_mutex_destroy(&reading.mutex);
    if (reading.result < 0)
        return mr_fail(reading.result, "%s", reading.reason);
    return reading.result;
}
