#include "client.h"

#define LOOK_NS MR_MS            /* between looks at running kernels */
#define RETIRING_NS (50 * MR_US) /* and at leaving ones */
#define PATIENCE_NS (2 * MR_MS)  /* enough for a peer to find room beside other kernels */
#define SERIAL_PATIENCE_NS (50 * MR_US)

void mr_relay_recall(mr_pipeline *pipeline, uint64_t number)
{
    mr_atomic_max(&pipeline->control->retire, number);
}

bool mr_hop_has_answered(const mr_pipeline *pipeline, uint32_t hop)
{
    const struct mr_presence *sides = pipeline->control->presence[hop];
    return mr_load_relaxed(&sides[0].entered) || mr_load_relaxed(&sides[1].entered);
}

bool mr_hop_is_resident(const mr_pipeline *pipeline, uint32_t hop)
{
    const struct mr_presence *sides = pipeline->control->presence[hop];
    for (unsigned side = 0; side < 2; side++)
        /* [leave] A launch that has left has finished its writes. */
        if (mr_load_acquire(&sides[side].left) < mr_load_relaxed(&sides[side].entered))
            return true;
    return false;
}

uint64_t mr_hop_heartbeat(const mr_pipeline *pipeline, uint32_t hop)
{
    const struct mr_presence *sides = pipeline->control->presence[hop];
    return mr_max(mr_load_relaxed(&sides[0].heartbeat), mr_load_relaxed(&sides[1].heartbeat));
}

bool mr_relay_is_resident(const mr_pipeline *pipeline)
{
    for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++)
        if (mr_hop_is_resident(pipeline, hop))
            return true;
    return false;
}

/* A faulted kernel never says that it left, so this says it for all. */
static void give_up(mr_pipeline *pipeline, int rc)
{
    mr_pipeline_fail(pipeline, rc, MR_HALTING);
    for (uint32_t hop = 0; rc == MR_EDEVICE && hop < pipeline->relay.hop_count; hop++)
        for (unsigned side = 0; side < 2; side++)
            mr_store_release(&pipeline->control->presence[hop][side].left, UINT64_MAX);
}

/* Asking also obliges the driver to make progress with what is queued. */
static void reap(mr_pipeline *pipeline)
{
    struct mr_relay *relay = &pipeline->relay;
    for (unsigned side = 0; side < 2; side++) {
        for (uint32_t hop = 0; hop < relay->hop_count; hop++) {
            if (!(relay->running[side] & 1U << hop))
                continue;
            int rc = pipeline->device.ops->is_running(relay->programs[hop], side);
            if (rc < 0)
                give_up(pipeline, rc);
            if (rc <= 0)
                relay->running[side] &= ~(1U << hop);
        }
    }
}

static void launch(mr_pipeline *pipeline)
{
    struct mr_relay *relay = &pipeline->relay;
    uint64_t number = ++relay->number;
    relay->launched_ns = mr_clock_ns();
    for (uint32_t hop = 0; hop < relay->hop_count; hop++) {
        struct mr_launch *next = &relay->launches[hop];
        next->number = number;
        next->patience_ns = relay->is_serial ? SERIAL_PATIENCE_NS : PATIENCE_NS;
        int rc = pipeline->device.ops->launch(relay->programs[hop], next);
        relay->running[number % 2] |= 1U << hop;
        if (rc < 0) {
            mr_pipeline_fail(pipeline, rc, MR_HALTING);
            return;
        }
    }
    reap(pipeline);
    relay->is_serial = relay->running[number % 2] == 0;
}

/* Whether the kernels are wanted. Kernels that only take turns are of no use while idle. */
static bool is_wanted(mr_pipeline *pipeline, uint64_t now)
{
    struct mr_relay *relay = &pipeline->relay;
    struct mr_progress progress = mr_pipeline_progress(pipeline);
    bool has_work = progress.delivered < progress.accepted || relay->number == 0 ||
                    mr_clients_are_attached(pipeline) || mr_clients_are_owed(pipeline);
    if (has_work || progress.accepted != relay->accepted)
        relay->active_ns = now;
    relay->accepted = progress.accepted;
    return has_work || (!relay->is_serial && now - relay->active_ns < pipeline->settings.idle_ns);
}

/* Says that it is parking before the last look, so that a commit either is seen or wakes it. */
static bool settle_parking(mr_pipeline *pipeline, uint64_t now)
{
    bool wanted = is_wanted(pipeline, now);
    if (!wanted) {
        atomic_store(&pipeline->is_parked, true);
        wanted = is_wanted(pipeline, now);
    }
    if (wanted && atomic_load(&pipeline->is_parked))
        atomic_store(&pipeline->is_parked, false);
    return wanted;
}

uint64_t mr_relay_serve(mr_pipeline *pipeline, bool is_held)
{
    struct mr_relay *relay = &pipeline->relay;
    uint64_t now = mr_clock_ns(), number = relay->number;
    uint64_t recalled = mr_load_relaxed(&pipeline->control->retire);
    uint64_t pauses = pipeline->pauses;
    bool must_rest = recalled == UINT64_MAX || (pauses % 2 && pipeline->asked_phase < MR_DRAINING);
    reap(pipeline);
    if (is_held || must_rest || !settle_parking(pipeline, now)) {
        mr_relay_recall(pipeline, number);
        if (mr_relay_is_running(relay))
            return now + (now - relay->launched_ns < MR_SECOND ? RETIRING_NS : LOOK_NS);
        if (must_rest)
            relay->rested_at = pauses;
        return MR_NEVER;
    }

    /* The successor starts half way through the lease, so the stream never waits for a launch. */
    uint64_t lease_ns = relay->launches[0].lease_ns;
    uint64_t due_ns = lease_ns ? relay->launched_ns + lease_ns / 2 : MR_NEVER;
    bool is_whole = relay->running[number % 2] == (1U << relay->hop_count) - 1 && recalled < number;
    if (is_whole && now < due_ns)
        return mr_min(due_ns, now + LOOK_NS);
    /* Nothing is queued behind a resident kernel: streams share a few hardware queues. */
    if (relay->running[(number + 1) % 2])
        return now + RETIRING_NS;
    launch(pipeline);
    return relay->is_serial ? now : now + mr_min(LOOK_NS, lease_ns ? lease_ns / 2 : LOOK_NS);
}
