/* The two ways that the load group has of carrying messages: a pipeline, and batches. */
#ifndef MILLRACE_BENCH_CARRIER_H
#define MILLRACE_BENCH_CARRIER_H

#include "baselines/flipper.h"
#include "common/bench.h"
#include "traffic.h"

#define MOST_SLOTS 8
#define MOST_RECEIVED 64 /* in one call */

_Static_assert(MOST_TRAFFIC_BYTES <= sizeof message_pattern,
               "a message is one copy of the pattern");

/* A copy of a constant size is inlined, which counts at the highest rates. */
static inline void make_message(char *data, size_t size, uint64_t number)
{
    if (size == 64)
        memcpy(data, message_pattern, 64);
    else
        memcpy(data, message_pattern, size);
    message_stamp(data, size, number);
}

/* One thread sends while another receives, and neither call waits. Messages are numbered on from
 * `next`, and no number is used twice. */
struct carrier {
    /* Readies it for a run of messages of `bytes`, which may be IMIX. */
    void (*begin)(struct carrier *self, uint32_t bytes);
    /* Takes some of the `due` messages from `first` on, and returns how many. */
    size_t (*send)(struct carrier *self, uint64_t first, size_t due);
    /* Checks some of the answers from `first` on, whole, and returns how many. */
    size_t (*receive)(struct carrier *self, uint64_t first);
    void (*close)(struct carrier *self);
    uint64_t next;
};

/* A chain of that many stages, each of which inverts every byte. */
struct carrier *pipeline_carrier(unsigned stages);
/* From now on its writer makes each message in the ring, or else copies it in, as it does at first.
 */
void pipeline_carrier_make_in_place(struct carrier *carrier, bool is_in_place);
/* Takes its kernels off the device until its next run, lest their polls slow another carrier. */
void pipeline_carrier_pause(struct carrier *carrier);

/* Each slot has a stream and holds one batch. All that is due leaves as soon as a slot is free. */
struct carrier *batch_carrier(struct technique technique);
void batch_carrier_set_slots(struct carrier *carrier, unsigned slots);

#endif
