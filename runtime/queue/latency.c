#include "latency.h"

void mr_probes_set(struct mr_probes *probes, uint64_t end)
{
    uint64_t next = probes->set;
    if (next - probes->taken == MR_PROBE_SLOTS)
        return;
    atomic_store_explicit(&probes->slots[next % MR_PROBE_SLOTS].end, end, memory_order_relaxed);
    atomic_store_explicit(&probes->slots[next % MR_PROBE_SLOTS].set_ns, mr_clock_ns(),
                          memory_order_relaxed);
    /* [probe] Publishes the slot. */
    atomic_store_explicit(&probes->set, next + 1, memory_order_release);
}

static void record(struct mr_probes *probes, uint64_t latency_ns)
{
    unsigned bucket = 0;
    while (bucket < MR_LATENCY_BUCKETS - 1 && latency_ns > MR_US << bucket)
        bucket++;
    probes->sum_ns += latency_ns;
    probes->buckets[bucket]++;
}

void mr_probes_take(struct mr_probes *probes, uint64_t end)
{
    /* [probe] The slots below `set` are complete. One is reused only after the swap would fail. */
    for (uint64_t next = probes->taken; next < probes->set; next = probes->taken) {
        if (probes->slots[next % MR_PROBE_SLOTS].end > end)
            return;
        uint64_t set_ns = probes->slots[next % MR_PROBE_SLOTS].set_ns;
        if (atomic_compare_exchange_strong(&probes->taken, &next, next + 1))
            record(probes, mr_clock_ns() - set_ns);
    }
}
