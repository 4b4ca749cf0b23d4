/* A queue's latency, from samples. Now and then a commit sets a probe on its last message, and the
 * first reader to pass that message takes it. A message's own time may be the user's, and is not
 * used. Several probes can be out, or a slow spell would give just one sample. */
#ifndef MILLRACE_RUNTIME_QUEUE_LATENCY_H
#define MILLRACE_RUNTIME_QUEUE_LATENCY_H

#include <runtime/base/thread.h>

#include <millrace/millrace.h>

#define MR_PROBE_GAP_NS MR_MS
#define MR_PROBE_SLOTS 256

struct mr_probes {
    _Atomic uint64_t set MR_ALIGNED(128);
    _Atomic uint64_t taken;
    struct {
        _Atomic uint64_t end, set_ns;
    } slots[MR_PROBE_SLOTS];
    _Atomic uint64_t sum_ns, buckets[MR_LATENCY_BUCKETS];
};

/* The writer's, before it rings for the messages below `end`. */
void mr_probes_set(struct mr_probes *probes, uint64_t end);

void mr_probes_take(struct mr_probes *probes, uint64_t end);

/* Any reader's, once it has passed the messages below `end`. */
static inline void mr_probes_reach(struct mr_probes *probes, uint64_t end)
{
    if (probes->taken != probes->set)
        mr_probes_take(probes, end);
}

#endif
