/* What a pipeline keeps so that it can be watched. The control thread takes a look now and then,
 * and mr_pipeline_health() gives out what it found. */
#ifndef MILLRACE_RUNTIME_PIPELINE_MONITOR_H
#define MILLRACE_RUNTIME_PIPELINE_MONITOR_H

#include <runtime/base/log.h>
#include <runtime/base/thread.h>
#include <runtime/queue/counts.h>

/* The verdicts on all sources' messages. */
struct mr_outcome {
    struct mr_counts counts;
    struct mr_stage_counts by_stage;
};

struct mr_pulse {
    uint64_t heartbeat;
    _Atomic uint64_t age_ns;
};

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

/* Sets pipeline->monitor, once the settings are known. The close takes a pipeline without one. */
int mr_monitor_open(mr_pipeline *pipeline);
void mr_monitor_close(mr_pipeline *pipeline);

/* The control thread's. Returns when the next look is due. */
uint64_t mr_monitor_look(mr_pipeline *pipeline, uint64_t now);

#endif
