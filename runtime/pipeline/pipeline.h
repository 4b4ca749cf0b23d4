/* A pipeline, as the parts of the runtime share it. */
#ifndef MILLRACE_RUNTIME_PIPELINE_PIPELINE_H
#define MILLRACE_RUNTIME_PIPELINE_PIPELINE_H

#include "flush.h"
#include "monitor.h"
#include <runtime/backend/arena.h>
#include <runtime/launch/residency.h>
#include <runtime/queue/cursor.h>
#include <runtime/queue/pool.h>
#include <runtime/shm/client.h>
#include <runtime/shm/session.h>

#define MR_MAX_READERS 64

/* A pipeline only ever moves down this list. Draining and closing are only ever asked for. */
enum mr_run_phase {
    MR_CONFIGURING,
    MR_STREAMING,
    MR_DRAINING, /* sources read until they are quiet */
    MR_CLOSING,  /* sources read no more, but what was accepted is finished */
    MR_HALTING,  /* the control flag is up */
    MR_SEALED,   /* the kernels have left, and the queues' final heads are fixed */
    MR_ENDED,    /* so are the counters */
};

struct mr_pipeline {
    /* Fixed once it has started: */
    uint32_t forks; /* mr_forks when it was made */
    struct mr_settings settings;
    union {
        struct mr_device devices[MR_MAX_DEVICES];
        struct mr_device device; /* the first, which speaks for the back end */
    };
    uint32_t device_count;
    char device_detail[512];
    struct mr_writer *writers[MR_MAX_QUEUES];
    struct mr_reader *readers[MR_MAX_READERS];
    struct mr_client *clients[MR_MAX_QUEUES];
    struct mr_instance *instances[MR_MAX_STAGES];
    struct mr_chain chain;
    uint32_t writer_count, reader_count, client_count, branch_count;
    uint32_t source_count; /* queues but the flush queue, which is the last if there is one */
    struct mr_endpoint *endpoints; /* a list of sources and sinks */
    struct mr_registration *registrations;
    struct mr_launcher *launcher;
    struct mr_shm_client *shm_client; /* or NULL */
    struct mr_monitor *monitor;
    struct mr_arena arena;
    struct mr_format input_format;                      /* of all sources together */
    struct mr_format result_formats[MR_MAX_STAGES + 1]; /* of all branches, and then of each */
    uint32_t
        sample_type;    /* the mr_element that a stage takes the sources' bytes for, if any does */
    bool skips_headers; /* that stage does */
    bool has_device_reader, has_control;
    pthread_t control;

    /* Seldom written: */
    _Atomic uint32_t phase;
    _Atomic uint32_t asked_phase; /* by a stop, which may come before the start */
    _Atomic uint32_t open_sources, busy_sinks;
    _Atomic uint64_t pauses; /* and resumes */
    atomic_bool is_parked;   /* a commit has to wake the launcher */
    struct mr_waker control_waker;
    struct mr_waker stopping, halting, ended; /* each is rung once, and stays readable */

    pthread_mutex_t failure_mutex MR_ALIGNED(128);
    int failure;
    char failure_text[MR_ERROR_BYTES];
    struct mr_tally final_tally;
    uint64_t final_requests; /* those of all clients that were accepted */
    pthread_mutex_t gate;    /* held while the threads are started */
    struct mr_flusher flusher;
    struct mr_pool pool;
    struct mr_sessions sessions;
    struct mr_relay relay;
    struct mr_roll_call roll_call;
    struct mr_seat seats[MR_MAX_DEVICES];
};

struct mr_progress {
    uint64_t accepted, delivered; /* delivered: its verdict is in host memory */
};

/* Of the writers' queues together. */
struct mr_progress mr_pipeline_progress(const mr_pipeline *pipeline);

/* The queues are the writers', then the clients', then those kept for sessions. */
static inline uint32_t mr_lane_count(const mr_pipeline *pipeline)
{
    return pipeline->writer_count + pipeline->client_count + pipeline->sessions.capacity;
}

/* Any thread; safe in a signal handler. */
struct mr_progress mr_lane_progress(const mr_pipeline *pipeline, uint32_t lane);

/* Whether its shm server may yet take messages. */
static inline bool mr_has_open_door(const mr_pipeline *pipeline)
{
    return pipeline->sessions.capacity && !pipeline->sessions.are_drained;
}

/* Both also refuse a forked child. */
int mr_pipeline_require_unstarted(const mr_pipeline *pipeline, const char *what);
int mr_pipeline_require_started(const mr_pipeline *pipeline, const char *doing);

/* Refuses a stage or a client that was compiled for another layout. */
int mr_check_layout(const char *what, uint32_t version, uint32_t ours);

/* Holds a new thread until the start is settled. Returns whether it succeeded. */
bool mr_pipeline_pass_gate(mr_pipeline *pipeline);

/* Asks the control thread to move on to a later phase. Any thread; safe in a signal handler. */
void mr_pipeline_ask(mr_pipeline *pipeline, enum mr_run_phase phase);

/* Keeps the calling thread's latest error if it is the run's first, and asks for `phase`. */
void mr_pipeline_fail(mr_pipeline *pipeline, int code, enum mr_run_phase phase);

/* Returns the run's failure as the calling thread's, or 0. */
int mr_pipeline_failure(mr_pipeline *pipeline);

#endif
