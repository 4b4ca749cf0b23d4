/* The host's side of a lane: its memory, and how far its messages have come. */
#ifndef MILLRACE_RUNTIME_LANE_H
#define MILLRACE_RUNTIME_LANE_H

#include "memory.h"

#define MR_LANE_CLOSED (UINT64_C(1) << 63)

struct mr_host_lane {
    struct mr_lane shared;
    uint64_t final_head; /* the outbound head, once the pipeline is sealed */
    /* A count, and MR_LANE_CLOSED. The swap that raises the count is what accepts a message, so a
     * commit and a close that race have one winner. */
    _Atomic uint64_t accepted MR_ALIGNED(128);
};

/* All but the device's bells, which the relay makes. */
int mr_lane_allocate(struct mr_host_lane *lane, mr_pipeline *pipeline);

static inline uint64_t mr_lane_accepted(const struct mr_host_lane *lane)
{
    return atomic_load(&lane->accepted) & ~MR_LANE_CLOSED;
}

static inline uint64_t mr_lane_outbound_head(const struct mr_host_lane *lane)
{
    /* [deliver] Results below the head are complete. */
    return mr_load_acquire(&lane->shared.host_bells[1].words[0]);
}

/* Messages whose verdicts are in host memory. */
uint64_t mr_lane_delivered(const struct mr_host_lane *lane);

/* Returns whether it was open. Any thread; safe in a signal handler. */
bool mr_lane_close(struct mr_host_lane *lane, mr_pipeline *pipeline);

#endif
