/* Reads a regular file on several threads. Each reads a chunk into a buffer of its own, prepares
 * it while the others do the same, and then takes it in its turn. So the chunks are taken one at a
 * time and in order, each on the core that has it in its cache. */
#ifndef MILLRACE_TRANSPORT_CHUNKS_H
#define MILLRACE_TRANSPORT_CHUNKS_H

#include <runtime/base/thread.h>

#define MR_MAX_CHUNK_THREADS 16

struct mr_chunks {
    int fd;
    uint64_t offset, count; /* of the first chunk, and of chunks */
    size_t chunk_bytes;
    size_t headroom_bytes; /* before each chunk, for take() to use */
    size_t scratch_bytes;  /* for each thread, which are zero at first and then kept */
    uint32_t threads;      /* the caller's is one of them */
    const cpu_set_t *cpus;
    void *context;
    void (*prepare)(void *context, const uint8_t *bytes, void *scratch);
    /* Returns 1 if it took the chunk, 0 to stop short of it, or a failure. */
    int (*take)(void *context, uint8_t *bytes, void *scratch);
};

/* Blocks, and returns how many chunks were taken, or the failure of take(). It stops short of a
 * chunk that it cannot read whole, and leaves the caller to find out why. Short of memory or
 * threads it makes do with fewer. */
int64_t mr_chunks_read(const struct mr_chunks *chunks);

#endif
