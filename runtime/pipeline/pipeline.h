/* A pipeline: the parts of the runtime, put together. */
#ifndef MILLRACE_RUNTIME_PIPELINE_PIPELINE_H
#define MILLRACE_RUNTIME_PIPELINE_PIPELINE_H

#include <runtime/endpoint/endpoint.h>
#include <runtime/launch/launcher.h>
#include <runtime/shm/client.h>
#include <runtime/shm/session.h>

struct mr_flusher {
    mr_writer *writer;     /* NULL if no stage flushes */
    struct mr_waker ender; /* rung once every source has ended and all else is delivered */
    atomic_bool is_due;
    bool has_thread;
    pthread_t thread;
};

/* The verdicts on all sources' messages. */
struct mr_outcome {
    struct mr_counts counts;
    struct mr_stage_counts by_stage;
};

struct mr_pulse {
    uint64_t heartbeat;
    _Atomic uint64_t age_ns;
};

/* What a pipeline keeps so that it can be watched. */
struct mr_monitor {
    struct mr_log_budget log_budget;
    struct mr_pulse pulses[MR_MAX_HOPS];
    struct mr_outcome final_outcome; /* once the pipeline has ended */
    _Atomic uint64_t logging_ns;     /* since when the control thread has been in the log, or 0 */
    _Atomic uint64_t degraded_until_ns;
    const char *_Atomic loser; /* the name of what had the latest loss */
    uint64_t seen_failures;    /* the control thread's */
    pthread_mutex_t mutex;
    struct mr_health health; /* under the mutex; its state is only running or stalled */
    struct mr_watch *watch;  /* the control thread's alone */
};

struct mr_pipeline {
    struct mr_run run; /* first, so that its callback can find the rest */
    struct mr_devices devices;
    struct mr_stages stages;
    struct mr_path path;
    struct mr_residency residency;
    struct mr_arena arena;
    struct mr_endpoints endpoints;
    struct mr_sessions sessions;
    struct mr_shm_client *shm_client; /* or NULL */
    struct mr_flusher flusher;
    struct mr_monitor *monitor;
    pthread_t control;
    struct mr_counts final_requests; /* of the mailboxes, once it is sealed */
};

/* ---- flush.c ---- */

/* Adds the queue if a stage flushes, and fixes source_count. */
int mr_flush_prepare(mr_pipeline *pipeline);
int mr_flush_start(mr_pipeline *pipeline);

/* Whether only the last flush keeps the stream open. Has it sent when it is due. The control
 * thread's. */
bool mr_flush_is_awaited(mr_pipeline *pipeline);

/* Once the pipeline is halting. */
void mr_flush_join(mr_pipeline *pipeline);

/* ---- monitor.c ---- */

/* Sets pipeline->monitor, once the settings are known. The close takes a pipeline without one. */
int mr_monitor_open(mr_pipeline *pipeline);
void mr_monitor_close(mr_pipeline *pipeline);

/* The control thread's. Returns when the next look is due. */
uint64_t mr_monitor_look(mr_pipeline *pipeline, uint64_t now);

/* ---- loss.c ---- */

/* The control thread's look, which finds out whether the losses still go on. */
void mr_losses_look(mr_pipeline *pipeline, uint64_t now);

/* Marks `health` as degraded while an endpoint has a problem, or a loss is recent. Any thread. */
void mr_losses_judge(mr_pipeline *pipeline, struct mr_health *health);

/* Returns MR_ELOST, which names the first loss, or 0. Any thread. */
int mr_losses_result(mr_pipeline *pipeline);

#endif
