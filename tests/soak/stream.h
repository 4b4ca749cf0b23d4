/* A pipeline of the mask stage, with threads that feed it and that check all that comes out. */
#ifndef MILLRACE_TESTS_SOAK_STREAM_H
#define MILLRACE_TESTS_SOAK_STREAM_H

#include "content.h"

#include <pthread.h>

#define LINE _Alignas(128) /* keeps what one thread writes away from the others */

struct writer {
    struct stream *stream;
    mr_writer *handle;
    pthread_t thread;
    _Atomic uint64_t stall_us; /* taken and cleared by the writer */
    _Atomic uint64_t trickle; /* likewise: messages to send one at a time, each into a quiet ring */
    LINE uint64_t written;
    LINE _Atomic uint64_t checked;
};

struct stream {
    struct writer writers[WRITERS];
    mr_pipeline *pipeline;
    mr_reader *reader;
    pthread_t thread;
    unsigned writer_count; /* with none, it runs from the sender to the receiver */
    uint64_t ring_bytes;   /* all that is pinned when the pool is empty */
    atomic_bool should_end;
    _Atomic uint64_t offered, installed; /* versions: as an update begins, and once it returns */
    _Atomic uint64_t mark; /* as an id: a version, and the first of the peers' messages to see it */
    _Atomic uint64_t stall_us; /* taken and cleared by the reader */
    LINE _Atomic uint64_t passed, filtered, bytes;
};

/* Returns false if the back end is missing and the caller allows a skip. */
bool stream_start(struct stream *stream, unsigned writer_count);

struct mr_counters stream_counters(const struct stream *stream);

/* Drains, checks the library's counts against those of the threads, and destroys. */
void stream_end(struct stream *stream);

#endif
