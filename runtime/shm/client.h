/* A pipeline that is attached to a server. It has one queue, whose memory the server lends it, and
 * no device: the kernels are the server's. */
#ifndef MILLRACE_RUNTIME_SHM_CLIENT_H
#define MILLRACE_RUNTIME_SHM_CLIENT_H

#include "wire.h"
#include <runtime/base/region.h>

struct mr_shm_client {
    struct sockaddr_un address;
    int fd, process_fd;
    struct mr_region shared, exported;
    bool has_thread;
    pthread_t thread;
    struct mr_reply reply;
};

/* Sets pipeline->tether, and learns the server's back end, stages and limit. */
int mr_shm_client_open(mr_pipeline *pipeline, const char *spec);

/* Fails if the pipeline is attached, since `what` is the server's business. */
int mr_shm_client_forbid(const mr_pipeline *pipeline, const char *what);

/* Opens the server's GPU in this process, for a reader on the device. */
int mr_shm_client_open_device(mr_pipeline *pipeline);

/* Gets the queue, and starts the thread that listens to the server. */
int mr_shm_client_start(mr_pipeline *pipeline);

/* Any thread; safe in a signal handler. */
void mr_shm_client_tell(const struct mr_shm_client *shm_client, enum mr_notice_kind kind,
                        uint64_t count);

/* Called after a commit. */
static inline void mr_shm_client_rouse(const struct mr_shm_client *shm_client)
{
    struct mr_porch *porch = shm_client->shared.memory;
    if (atomic_load(&porch->is_parked) && atomic_exchange(&porch->is_parked, false))
        mr_shm_client_tell(shm_client, MR_NOTICE_WAKE, 0);
}

/* Once no reader has anything on loan. Takes a pipeline with no tether. */
void mr_shm_client_close(mr_pipeline *pipeline);

#endif
