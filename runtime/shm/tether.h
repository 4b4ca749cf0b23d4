/* A pipeline that is attached to a server. It has one lane, whose memory the server lends it, and
 * no seat: the kernels are the server's. */
#ifndef MILLRACE_RUNTIME_SHM_TETHER_H
#define MILLRACE_RUNTIME_SHM_TETHER_H

#include "region.h"
#include "wire.h"

struct mr_tether {
    struct sockaddr_un address;
    int fd, process_fd;
    struct mr_region shared, exported;
    bool has_thread;
    pthread_t thread;
    struct mr_welcome welcome;
};

/* Sets pipeline->tether, and learns the server's back end, stages and limit. */
int mr_tether_open(mr_pipeline *pipeline, const char *spec);

/* Fails if the pipeline is attached, since `what` is the server's business. */
int mr_tether_forbid(const mr_pipeline *pipeline, const char *what);

/* Opens the server's GPU in this process, for a reader on the device. */
int mr_tether_open_device(mr_pipeline *pipeline);

/* Gets the lane, and starts the thread that listens to the server. */
int mr_tether_start(mr_pipeline *pipeline);

/* Any thread; safe in a signal handler. */
void mr_tether_tell(const struct mr_tether *tether, enum mr_notice_kind kind, uint64_t count);

/* Called after a commit. */
static inline void mr_tether_rouse(const struct mr_tether *tether)
{
    struct mr_porch *porch = tether->shared.memory;
    if (atomic_load(&porch->is_parked) && atomic_exchange(&porch->is_parked, false))
        mr_tether_tell(tether, MR_NOTICE_WAKE, 0);
}

/* Once no reader has anything on loan. Takes a pipeline with no tether. */
void mr_tether_close(mr_pipeline *pipeline);

#endif
