/* The host's side of the data path: a run's writers, readers and other queues, and its pool. */
#ifndef MILLRACE_RUNTIME_QUEUE_PATH_H
#define MILLRACE_RUNTIME_QUEUE_PATH_H

#include "pool.h"

#include <runtime/base/run.h>
#include <runtime/stage/stages.h>

#define MR_MAX_READERS 64
#define MR_CLOSED (UINT64_C(1) << 63)

/* What a writer shares with those who may close it, or park its kernels. */
struct mr_source_header {
    /* A count, and MR_CLOSED. The swap that raises the count is what accepts a message, so a commit
     * and a close that race have one winner. */
    _Atomic uint64_t accepted MR_ALIGNED(128);
    atomic_bool is_parked MR_ALIGNED(128); /* a commit has to wake the kernels */
};

/* Queues are numbered as stages see them: the writers', the mailboxes', and then the sessions'. */
struct mr_path {
    /* Fixed once it has started: */
    struct mr_run *run;
    struct mr_stages *stages;
    const struct mr_devices *devices;
    bool shares_cores;
    bool has_device_reader, has_region;
    uint32_t writer_count, reader_count, mailbox_count, session_capacity;
    uint32_t source_count; /* writers but that of the flushes, which is the last if there is one */
    mr_writer *writers[MR_MAX_QUEUES];
    mr_reader *readers[MR_MAX_READERS];
    mr_client *mailboxes[MR_MAX_QUEUES];
    struct mr_session_counts *session_counts; /* for each queue, from the kernels */
    struct mr_waker *launcher_waker; /* of this process's, which also watches readers' streams */
    /* Has whoever launches the kernels take a look. Any thread. */
    void (*wake_kernels)(void *context);
    void *wake_context;

    pthread_mutex_t sessions_mutex;
    struct mr_source_header *sessions[MR_MAX_QUEUES]; /* in memory that their clients can write */
    struct mr_pool pool;
};

struct mr_progress {
    uint64_t accepted, delivered; /* delivered: it and all before it have verdicts */
};

/* `path` is zeroed. */
void mr_path_open(struct mr_path *path, struct mr_run *run, struct mr_stages *stages,
                  const struct mr_devices *devices);

/* Frees its writers, readers and mailboxes. */
void mr_path_close(struct mr_path *path);

static inline uint32_t mr_first_session(const struct mr_path *path)
{
    return path->writer_count + path->mailbox_count;
}

static inline uint32_t mr_queue_count(const struct mr_path *path)
{
    return mr_first_session(path) + path->session_capacity;
}

/* Any thread; safe in a signal handler. */
struct mr_progress mr_queue_progress(const struct mr_path *path, uint32_t queue);

/* Of the writers together. */
struct mr_progress mr_path_progress(const struct mr_path *path);

/* Whether the kernels have work, or have had since the call that left *accepted. */
bool mr_path_is_busy(struct mr_path *path, uint64_t *accepted, bool *has_work);

/* Tells every writer, of any process, whether a commit has to wake the kernels. */
void mr_path_tell_parked(struct mr_path *path, bool is_parked);

/* The one part of each output that the host's readers of that ring take, from 1. It is 0 if they
 * take more, and past every part if there is no such reader. */
uint32_t mr_path_only_part(const struct mr_path *path, uint32_t completion_ring);

/* The MR_SKIPS_WRITE_BACK and MR_READS_ON_DEVICE that suit its readers. */
uint32_t mr_path_output_flags(const struct mr_path *path);

#endif
