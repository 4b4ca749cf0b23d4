/* The two ways that the load group has of carrying small messages: a pipeline, and batches. */
#ifndef MILLRACE_BENCH_CARRIER_H
#define MILLRACE_BENCH_CARRIER_H

#include "bench.h"
#include "flipper.h"

#define CARRIED_BYTES 64
#define MOST_SLOTS 8
#define MOST_BATCH 16384

/* One thread sends while another receives, and neither call waits. Messages are numbered on from
 * `next`, and no number is used twice. */
struct carrier {
    /* Takes some of the `due` messages from `first` on, and returns how many. */
    size_t (*send)(struct carrier *self, uint64_t first, size_t due);
    /* Checks some of the answers from `first` on, and returns how many. If there are any, it sets
     * `*seen_ns` to when it had them. */
    size_t (*receive)(struct carrier *self, uint64_t first, double *seen_ns);
    void (*close)(struct carrier *self);
    uint64_t next;
};

struct carrier *pipeline_carrier(void);

/* Each of `slots` has a stream and holds one batch, of up to `limit` messages. */
struct carrier *batch_carrier(struct technique technique);
void batch_carrier_tune(struct carrier *carrier, unsigned slots, size_t limit);

#endif
