/* A pipeline: the parts of the runtime, put together. */
#ifndef MILLRACE_RUNTIME_PIPELINE_PIPELINE_H
#define MILLRACE_RUNTIME_PIPELINE_PIPELINE_H

#include "flush.h"
#include "monitor.h"

#include <runtime/endpoint/endpoint.h>
#include <runtime/launch/launcher.h>
#include <runtime/shm/client.h>
#include <runtime/shm/session.h>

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

#endif
