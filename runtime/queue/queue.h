/* The host's side of a queue: its memory, and how far its messages have come. */
#ifndef MILLRACE_RUNTIME_QUEUE_QUEUE_H
#define MILLRACE_RUNTIME_QUEUE_QUEUE_H

#include <runtime/backend/arena.h>

#include <kernels/sheaf.h>

#define MR_LANE_CLOSED (UINT64_C(1) << 63)

struct mr_host_lane {
    struct mr_lane shared;    /* as the first device sees it */
    struct mr_dealer *dealer; /* NULL with a single device */
    uint32_t device_count;
    uint64_t final_head;              /* the outbound head, once the pipeline is sealed */
    uint8_t *mirrors[MR_MAX_DEVICES]; /* each device's device_bytes */
    uint32_t most_bytes;              /* of a message or a room in the ring */
    /* A count, and MR_LANE_CLOSED. The swap that raises the count is what accepts a message, so a
     * commit and a close that race have one winner. A server shares this word with its session. */
    _Atomic uint64_t *_Atomic accepted;
    atomic_bool is_closed; /* by this process */
    _Atomic uint64_t own_accepted MR_ALIGNED(128);
};

struct mr_lane_sizes {
    size_t ring_bytes; /* with the ring of rooms, if there is one */
    size_t entries, bells;
    size_t host_bytes, device_bytes;
};

struct mr_lane_sizes mr_lane_measure(size_t ring_bytes, const struct mr_chain *chain, bool flushes,
                                     uint32_t seats);

/* Points the queue at its memory. `device` may be NULL. */
void mr_lane_lay_out(struct mr_lane *lane, struct mr_lane_sizes sizes, uint8_t *host,
                     uint8_t *device);

/* All but the device's bells, which come with the plan. */
int mr_lane_allocate(struct mr_host_lane *lane, mr_pipeline *pipeline);

/* The queue for one device's plan. */
struct mr_lane mr_lane_view(const struct mr_host_lane *lane, uint32_t seat);

/* These two are for a message that is claimed, and not yet released. The first may give NULL. */
__attribute__((always_inline)) static inline const struct mr_sheaf *
mr_sheaf_of(const struct mr_lane *lane, uint64_t sequence)
{
    const struct mr_sheaf *sheaf = lane->sheaves ? mr_lane_sheaf(lane, sequence) : NULL;
    return sheaf && sheaf->band.end == mr_sheaf_end(sequence) ? sheaf : NULL;
}

__attribute__((always_inline)) static inline struct mr_descriptor
mr_descriptor_of(const struct mr_lane *lane, uint64_t sequence)
{
    const struct mr_sheaf *sheaf = mr_sheaf_of(lane, sequence);
    if (!sheaf)
        return lane->descriptors[sequence & lane->entry_mask];
    struct mr_descriptor message = sheaf->first;
    mr_sheaf_step(&message, sheaf->band, sequence);
    return message;
}

static inline uint64_t mr_lane_accepted(const struct mr_host_lane *lane)
{
    return atomic_load(lane->accepted) & ~MR_LANE_CLOSED;
}

static inline uint64_t mr_lane_seat_head(const struct mr_host_lane *lane, uint32_t seat)
{
    /* [deliver] The device's results below its head are complete. */
    return mr_load_acquire(&lane->shared.host_bells[1 + seat].words[0]);
}

uint64_t mr_lane_least_head(const struct mr_host_lane *lane);

/* Every device passes every message, so all results below the least of their heads are complete. */
static inline uint64_t mr_lane_outbound_head(const struct mr_host_lane *lane)
{
    return lane->dealer ? mr_lane_least_head(lane) : mr_lane_seat_head(lane, 0);
}

/* The count that an outbound head stands for. `accepted` is not below it. */
static inline uint64_t mr_head_count(uint64_t head, uint64_t accepted)
{
    return accepted - (-mr_head_messages_past(head, accepted) & MR_HEAD_MESSAGE_MASK);
}

/* Messages whose verdicts are in host memory. */
uint64_t mr_lane_delivered(const struct mr_host_lane *lane);

/* Returns whether it was open. Any thread; safe in a signal handler. */
bool mr_lane_close(struct mr_host_lane *lane, mr_pipeline *pipeline);

#endif
