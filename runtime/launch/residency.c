#include <runtime/queue/mailbox.h>

#define LOOK_NS MR_MS            /* between looks at running kernels */
#define RETIRING_NS (50 * MR_US) /* and at leaving ones */
#define PATIENCE_NS (2 * MR_MS)  /* enough for a peer to find room beside other kernels */
#define SERIAL_PATIENCE_NS (50 * MR_US)

/* ---- What the control blocks say ---- */

static bool is_resident(const struct mr_seat *seat, uint32_t hop)
{
    const struct mr_presence *sides = seat->control->presence[hop];
    for (unsigned side = 0; side < 2; side++)
        /* [leave] A launch that has left has finished its writes. */
        if (mr_load_acquire(&sides[side].left) < mr_load_relaxed(&sides[side].entered))
            return true;
    return false;
}

bool mr_hop_has_answered(const mr_pipeline *pipeline, uint32_t hop)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++) {
        const struct mr_presence *sides = pipeline->seats[i].control->presence[hop];
        if (!mr_load_relaxed(&sides[0].entered) && !mr_load_relaxed(&sides[1].entered))
            return false;
    }
    return true;
}

bool mr_hop_is_resident(const mr_pipeline *pipeline, uint32_t hop)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        if (is_resident(&pipeline->seats[i], hop))
            return true;
    return false;
}

uint64_t mr_hop_heartbeat(const mr_pipeline *pipeline, uint32_t hop)
{
    uint64_t least = UINT64_MAX;
    for (uint32_t i = 0; i < pipeline->device_count; i++) {
        const struct mr_presence *sides = pipeline->seats[i].control->presence[hop];
        least = mr_min(least, mr_max(mr_load_relaxed(&sides[0].heartbeat),
                                     mr_load_relaxed(&sides[1].heartbeat)));
    }
    return least;
}

bool mr_relay_is_resident(const mr_pipeline *pipeline)
{
    for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++)
        if (mr_hop_is_resident(pipeline, hop))
            return true;
    return false;
}

/* ---- One device ---- */

/* A faulted kernel never says that it left, so this says it for all on its device. */
static void give_up(mr_pipeline *pipeline, struct mr_seat *seat, int rc)
{
    mr_pipeline_fail(pipeline, rc, MR_HALTING);
    for (uint32_t hop = 0; rc == MR_EDEVICE && hop < pipeline->relay.hop_count; hop++)
        for (unsigned side = 0; side < 2; side++)
            mr_store_release(&seat->control->presence[hop][side].left, UINT64_MAX);
}

static int blame(const mr_pipeline *pipeline, const struct mr_seat *seat, int rc)
{
    return pipeline->device_count == 1
               ? rc
               : mr_fail(rc, "device %u: %s", seat->device->index, mr_last_error());
}

/* Asking also obliges the driver to make progress with what is queued. */
static void reap(mr_pipeline *pipeline, struct mr_seat *seat)
{
    for (unsigned side = 0; side < 2; side++) {
        for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++) {
            if (!(seat->running[side] & 1U << hop))
                continue;
            int rc = seat->device->ops->is_running(seat->programs[hop], side);
            if (rc < 0)
                give_up(pipeline, seat, blame(pipeline, seat, rc));
            if (rc <= 0)
                seat->running[side] &= ~(1U << hop);
        }
    }
}

static void launch(mr_pipeline *pipeline, struct mr_seat *seat)
{
    uint64_t number = ++seat->number;
    pipeline->relay.number++;
    seat->launched_ns = mr_clock_ns();
    for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++) {
        struct mr_launch *next = &seat->launches[hop];
        next->number = number;
        next->patience_ns = seat->is_serial ? SERIAL_PATIENCE_NS : PATIENCE_NS;
        int rc = seat->device->ops->launch(seat->programs[hop], next);
        seat->running[number % 2] |= 1U << hop;
        if (rc < 0) {
            mr_pipeline_fail(pipeline, blame(pipeline, seat, rc), MR_HALTING);
            return;
        }
    }
    reap(pipeline, seat);
    seat->is_serial = seat->running[number % 2] == 0;
}

/* These two return when the device next needs a look. */
static uint64_t keep_away(struct mr_seat *seat, uint64_t now)
{
    mr_seat_recall(seat, seat->number);
    if (!mr_seat_is_running(seat))
        return MR_NEVER;
    return now + (now - seat->launched_ns < MR_SECOND ? RETIRING_NS : LOOK_NS);
}

static uint64_t keep_resident(mr_pipeline *pipeline, struct mr_seat *seat, uint64_t now)
{
    /* The successor starts half way through the lease, so the stream never waits for a launch. */
    uint64_t number = seat->number, lease_ns = seat->launches[0].lease_ns;
    uint64_t due_ns = lease_ns ? seat->launched_ns + lease_ns / 2 : MR_NEVER;
    uint64_t recalled = mr_load_relaxed(&seat->control->retire);
    bool is_whole =
        seat->running[number % 2] == (1U << pipeline->relay.hop_count) - 1 && recalled < number;
    if (is_whole && now < due_ns)
        return mr_min(due_ns, now + LOOK_NS);
    /* Nothing is queued behind a resident kernel: streams share a few hardware queues. */
    if (seat->running[(number + 1) % 2] || recalled == UINT64_MAX)
        return now + RETIRING_NS;
    launch(pipeline, seat);
    return seat->is_serial ? now : now + mr_min(LOOK_NS, lease_ns ? lease_ns / 2 : LOOK_NS);
}

/* ---- All devices. Each has to pass every message, so they come and go together. ---- */

void mr_relay_halt(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        mr_seat_recall(&pipeline->seats[i], UINT64_MAX);
}

bool mr_relay_is_running(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        if (mr_seat_is_running(&pipeline->seats[i]))
            return true;
    return false;
}

static bool is_serial(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        if (!pipeline->seats[i].is_serial)
            return false;
    return true;
}

/* Whether the kernels are wanted. Kernels that only take turns are of no use while idle. */
static bool is_wanted(mr_pipeline *pipeline, uint64_t now)
{
    struct mr_relay *relay = &pipeline->relay;
    struct mr_progress progress = mr_pipeline_progress(pipeline);
    bool has_work = progress.delivered < progress.accepted || relay->number == 0 ||
                    mr_clients_are_attached(pipeline) || mr_clients_are_owed(pipeline);
    has_work |= mr_sessions_are_owed(pipeline, &progress.accepted);
    if (has_work || progress.accepted != relay->accepted)
        relay->active_ns = now;
    relay->accepted = progress.accepted;
    return has_work ||
           (!is_serial(pipeline) && now - relay->active_ns < pipeline->settings.idle_ns);
}

/* Says that it is parking before the last look, so that a commit either is seen or wakes it. */
static bool settle_parking(mr_pipeline *pipeline, uint64_t now)
{
    bool wanted = is_wanted(pipeline, now);
    if (!wanted) {
        atomic_store(&pipeline->is_parked, true);
        mr_sessions_tell_parking(pipeline, true);
        wanted = is_wanted(pipeline, now);
    }
    if (wanted && atomic_load(&pipeline->is_parked)) {
        atomic_store(&pipeline->is_parked, false);
        mr_sessions_tell_parking(pipeline, false);
    }
    return wanted;
}

uint64_t mr_relay_serve(mr_pipeline *pipeline, bool is_held)
{
    struct mr_seat *seats = pipeline->seats;
    if (!pipeline->device_count) /* the kernels are a server's */
        return MR_NEVER;
    uint64_t now = mr_clock_ns(), next_ns = MR_NEVER;
    bool is_halted = mr_load_relaxed(&seats->control->retire) == UINT64_MAX;
    uint64_t pauses = pipeline->pauses;
    bool must_rest = is_halted || (pauses % 2 && pipeline->asked_phase < MR_DRAINING);
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        reap(pipeline, &seats[i]);
    bool wanted = !is_held && !must_rest && settle_parking(pipeline, now);
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        next_ns = mr_min(next_ns, wanted ? keep_resident(pipeline, &seats[i], now)
                                         : keep_away(&seats[i], now));
    if (must_rest && !mr_relay_is_running(pipeline))
        pipeline->relay.rested_at = pauses;
    return next_ns;
}
