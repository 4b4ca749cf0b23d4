/* Flushes: at the end of the stream, and at a period for stages that ask. They travel in a queue of
 * their own, as markers, and a thread of their own writes them, since they may wait for space. */
#ifndef MILLRACE_RUNTIME_PIPELINE_FLUSH_H
#define MILLRACE_RUNTIME_PIPELINE_FLUSH_H

#include <runtime/base/thread.h>

#include <millrace/millrace.h>

struct mr_flusher {
    mr_writer *writer;     /* NULL if no stage flushes */
    struct mr_waker ender; /* rung once every source has ended and all else is delivered */
    atomic_bool is_due;
    bool has_thread;
    pthread_t thread;
};

/* Adds the queue if a stage flushes, and fixes source_count. */
int mr_flush_prepare(mr_pipeline *pipeline);
int mr_flush_start(mr_pipeline *pipeline);

/* Whether only the last flush keeps the stream open. Has it sent when it is due. The control
 * thread's. */
bool mr_flush_is_awaited(mr_pipeline *pipeline);

/* Once the pipeline is halting. */
void mr_flush_join(mr_pipeline *pipeline);

#endif
