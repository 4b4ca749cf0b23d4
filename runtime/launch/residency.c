#include "launcher.h"
#include "plan.h"

#include <inttypes.h>

#define LOOK_NS MR_MS            /* between looks at running kernels */
#define RETIRING_NS (50 * MR_US) /* and at leaving ones */
#define PATIENCE_NS (2 * MR_MS)  /* enough for a kernel to find room beside others */
#define SERIAL_PATIENCE_NS (50 * MR_US)

/* ---- What the control blocks say ---- */

static bool is_resident(const struct mr_device_context *context, uint32_t hop)
{
    const struct mr_presence *sides = context->control->presence[hop];
    for (unsigned side = 0; side < 2; side++)
        /* [leave] A launch that has left has finished its writes. */
        if (mr_load_acquire(&sides[side].left) < mr_load_relaxed(&sides[side].entered))
            return true;
    return false;
}

bool mr_hop_has_answered(const struct mr_residency *residency, uint32_t hop)
{
    for (uint32_t i = 0; i < residency->context_count; i++) {
        const struct mr_presence *sides = residency->contexts[i].control->presence[hop];
        if (!mr_load_relaxed(&sides[0].entered) && !mr_load_relaxed(&sides[1].entered))
            return false;
    }
    return true;
}

bool mr_hop_is_resident(const struct mr_residency *residency, uint32_t hop)
{
    for (uint32_t i = 0; i < residency->context_count; i++)
        if (is_resident(&residency->contexts[i], hop))
            return true;
    return false;
}

bool mr_any_hop_is_resident(const struct mr_residency *residency)
{
    for (uint32_t hop = 0; hop < residency->hop_count; hop++)
        if (mr_hop_is_resident(residency, hop))
            return true;
    return false;
}

uint64_t mr_hop_heartbeat(const struct mr_residency *residency, uint32_t hop)
{
    uint64_t least = UINT64_MAX;
    for (uint32_t i = 0; i < residency->context_count; i++) {
        const struct mr_presence *sides = residency->contexts[i].control->presence[hop];
        least = mr_min(least, mr_max(mr_load_relaxed(&sides[0].heartbeat),
                                     mr_load_relaxed(&sides[1].heartbeat)));
    }
    return least;
}

/* ---- What other threads ask ---- */

/* Raises the control flag for launches up to `number`. */
static void request_exit(struct mr_device_context *context, uint64_t number)
{
    struct mr_control *control = context->control;
    if (control)
        mr_atomic_max(&control->retire, number);
}

void mr_residency_halt(struct mr_residency *residency)
{
    for (uint32_t i = 0; i < residency->context_count; i++)
        request_exit(&residency->contexts[i], UINT64_MAX);
}

/* [relaunch] The addition orders this read after the caller's stores, and the launcher raises the
 * number before it reads them. */
void mr_relaunch(struct mr_residency *residency)
{
    for (uint32_t i = 0; i < residency->context_count; i++)
        request_exit(&residency->contexts[i], atomic_fetch_add(&residency->contexts[i].number, 0));
    mr_launcher_wake(residency->launcher);
}

bool mr_residency_cancel(struct mr_residency *residency, uint32_t device, uint32_t queue,
                         uint64_t count)
{
    return mr_atomic_max(&residency->contexts[device].cancelled[queue], count) < count;
}

/* ---- One device ---- */

static bool is_running(const struct mr_device_context *context)
{
    return context->running[0] || context->running[1];
}

static void fail(struct mr_residency *residency, const struct mr_device_context *context, int rc)
{
    if (residency->context_count > 1)
        mr_describe_failure("device %u: %s", context->device->index, mr_last_error());
    mr_run_fail(residency->run, rc, MR_HALTING);
}

/* A faulted kernel never says that it left, so this says it for all on its device. */
static void mark_all_as_left(const struct mr_residency *residency,
                             struct mr_device_context *context)
{
    for (uint32_t hop = 0; hop < residency->hop_count; hop++)
        for (unsigned side = 0; side < 2; side++)
            mr_store_release(&context->control->presence[hop][side].left, UINT64_MAX);
}

/* Asking also obliges the driver to make progress with what is queued. */
static void reap(struct mr_residency *residency, struct mr_device_context *context)
{
    for (unsigned side = 0; side < 2; side++) {
        for (uint32_t hop = 0; hop < residency->hop_count; hop++) {
            if (!(context->running[side] & 1U << hop))
                continue;
            int rc = context->device->ops->is_running(context->programs[hop], side);
            if (rc < 0)
                fail(residency, context, rc);
            if (rc == MR_EDEVICE)
                mark_all_as_left(residency, context);
            if (rc <= 0)
                context->running[side] &= ~(1U << hop);
        }
    }
}

/* CUDA may make the pinning of the pool wait for running kernels, so those must then end. */
static uint64_t next_lease_ns(const struct mr_residency *residency,
                              const struct mr_device_context *context)
{
    bool is_growing = residency->pinner.is_started || mr_pool_must_grow(&residency->path->pool);
    return !context->lease_ns && is_growing ? MR_DEFAULT_LEASE_NS : context->lease_ns;
}

static void launch(struct mr_residency *residency, struct mr_device_context *context)
{
    uint64_t number = ++context->number; /* [relaunch] */
    struct mr_plan *plan = &context->plans[number % 2];
    uint32_t plan_bytes = mr_plan_publish(residency, context, plan);
    uint64_t lease_ns = next_lease_ns(residency, context);
    residency->launches++;
    context->has_new_plan = context->launched_version != plan->version;
    context->launched_version = plan->version;
    context->launched_ns = mr_clock_ns();
    for (uint32_t hop = 0; hop < residency->hop_count; hop++) {
        struct mr_launch *next = &context->launches[hop];
        next->plan = plan;
        next->plan_bytes = plan_bytes;
        next->number = number;
        next->lease_ns = lease_ns;
        next->patience_ns = context->is_serial ? SERIAL_PATIENCE_NS : PATIENCE_NS;
        int rc = context->device->ops->launch(context->programs[hop], next);
        context->running[number % 2] |= 1U << hop;
        if (rc < 0) {
            fail(residency, context, rc);
            return;
        }
    }
    reap(residency, context);
    context->is_serial = context->running[number % 2] == 0;
}

/* These two return when the device next needs a look. */
static uint64_t keep_away(struct mr_device_context *context, uint64_t now)
{
    request_exit(context, context->number);
    if (!is_running(context))
        return MR_NEVER;
    return now + (now - context->launched_ns < MR_SECOND ? RETIRING_NS : LOOK_NS);
}

/* The successor starts half way through the lease, or as soon as the plan changes, so the stream
 * never waits for a launch. */
static uint64_t keep_resident(struct mr_residency *residency, struct mr_device_context *context,
                              uint64_t now)
{
    uint64_t number = context->number, lease_ns = context->launches[0].lease_ns;
    uint64_t due_ns = lease_ns ? context->launched_ns + lease_ns / 2 : MR_NEVER;
    uint64_t retired = mr_load_relaxed(&context->control->retire);
    bool has_predecessor = context->running[(number + 1) % 2];
    if (has_predecessor && context->has_new_plan && now - context->launched_ns > PATIENCE_NS)
        request_exit(context, number - 1);
    bool is_current = context->running[number % 2] == (1U << residency->hop_count) - 1 &&
                      retired < number && (lease_ns || !next_lease_ns(residency, context)) &&
                      mr_plan_refresh(residency, context) == context->launched_version;
    if (is_current && now < due_ns)
        return mr_min(due_ns, now + LOOK_NS);
    if (has_predecessor && !is_current && now - context->launched_ns > PATIENCE_NS)
        request_exit(context, number);
    /* Nothing is queued behind a resident kernel: streams share a few hardware queues. */
    if ((has_predecessor && context->running[number % 2]) || retired == UINT64_MAX)
        return now + RETIRING_NS;
    /* A stage that does not yield keeps its side. Skipping a number uses the other side again. */
    if (has_predecessor)
        context->number++;
    launch(residency, context);
    if (context->is_serial)
        return now;
    return now + mr_min(LOOK_NS, lease_ns ? lease_ns / 2 : LOOK_NS);
}

/* ---- The pool ---- */

static void *pinner_main(void *argument)
{
    struct mr_residency *residency = argument;
    int rc = mr_pool_grow(residency->path);
    if (rc < 0)
        mr_run_fail(residency->run, mr_fail_in(rc, "the pool for large messages"), MR_HALTING);
    residency->pinner.is_done = true;
    mr_launcher_wake(residency->launcher);
    return NULL;
}

/* Returns false if a launch with no lease has yet to get its successor. */
static bool retire_launches_with_no_lease(struct mr_residency *residency)
{
    for (uint32_t i = 0; i < residency->context_count; i++) {
        struct mr_device_context *context = &residency->contexts[i];
        if (context->lease_ns || !is_running(context))
            continue;
        if (!context->launches[0].lease_ns)
            return false;
        request_exit(context, context->number - 1);
    }
    return true;
}

static void serve_pool(struct mr_residency *residency, bool may_pin)
{
    struct mr_pinner *pinner = &residency->pinner;
    const struct mr_pool *pool = &residency->path->pool;
    if (pinner->is_started && pinner->is_done) {
        pthread_join(pinner->thread, NULL);
        pinner->is_started = false;
        pinner->is_done = false;
    }
    if (pinner->is_started || !may_pin || !mr_pool_must_grow(pool) ||
        residency->run->asked_phase >= MR_HALTING || !retire_launches_with_no_lease(residency))
        return;
    int rc = mr_thread_start(&pinner->thread, "mr-pinner", &residency->run->settings.cpus,
                             pinner_main, residency);
    pinner->is_started = rc == 0;
    if (rc < 0)
        mr_run_fail(residency->run, rc, MR_HALTING);
}

/* ---- All devices. They come and go together. ---- */

static bool has_launch(const struct mr_residency *residency)
{
    for (uint32_t i = 0; i < residency->context_count; i++)
        if (is_running(&residency->contexts[i]))
            return true;
    return false;
}

bool mr_residency_is_active(const struct mr_residency *residency)
{
    return has_launch(residency) || residency->pinner.is_started;
}

static bool is_serial(const struct mr_residency *residency)
{
    for (uint32_t i = 0; i < residency->context_count; i++)
        if (!residency->contexts[i].is_serial)
            return false;
    return true;
}

/* Whether the kernels are wanted. Kernels that only take turns are of no use while idle. */
static bool is_wanted(struct mr_residency *residency, uint64_t now)
{
    bool has_work;
    bool is_busy = mr_path_is_busy(residency->path, &residency->accepted, &has_work);
    if (is_busy || residency->launches == 0)
        residency->active_ns = now;
    if (has_work || residency->launches == 0)
        return true;
    return !is_serial(residency) && now - residency->active_ns < residency->run->settings.idle_ns;
}

/* [park] Says that it is parking before the last look, so that a commit is seen or wakes it. */
static bool settle_parking(struct mr_residency *residency, uint64_t now)
{
    bool wanted = is_wanted(residency, now);
    if (!wanted) {
        residency->is_parked = true;
        mr_path_tell_parked(residency->path, true);
        wanted = is_wanted(residency, now);
    }
    if (wanted && residency->is_parked) {
        residency->is_parked = false;
        mr_path_tell_parked(residency->path, false);
    }
    return wanted;
}

uint64_t mr_residency_serve(struct mr_residency *residency, bool is_quiesced)
{
    struct mr_device_context *contexts = residency->contexts;
    if (!residency->context_count || !contexts->control) /* a server has them, or a start failed */
        return MR_NEVER;
    uint64_t now = mr_clock_ns(), next_ns = MR_NEVER, pauses = residency->run->pauses;
    uint32_t asked = residency->run->asked_phase;
    bool is_paused =
        pauses % 2 && (asked < MR_DRAINING || asked >= MR_HALTING); /* a drain resumes */
    bool must_rest = is_paused || mr_load_relaxed(&contexts->control->retire) == UINT64_MAX;
    for (uint32_t i = 0; i < residency->context_count; i++)
        reap(residency, &contexts[i]);
    bool wanted = !is_quiesced && !must_rest && settle_parking(residency, now);
    for (uint32_t i = 0; i < residency->context_count; i++)
        next_ns = mr_min(next_ns, wanted ? keep_resident(residency, &contexts[i], now)
                                         : keep_away(&contexts[i], now));
    serve_pool(residency, !is_quiesced);
    if (must_rest && !has_launch(residency))
        residency->rested_at = pauses;
    return next_ns;
}

/* ---- Pausing ---- */

/* A count rises with each pause and resume, and is odd while a pipeline is paused. The launcher
 * answers with the count at which it last found the kernels gone. A second pause needs an answer of
 * its own: a drain may have brought the kernels back. */
static uint64_t request_pause(struct mr_residency *residency)
{
    uint64_t count = residency->run->pauses;
    while (!atomic_compare_exchange_weak(&residency->run->pauses, &count, (count + 1) | 1))
        ;
    mr_launcher_wake(residency->launcher);
    return (count + 1) | 1;
}

int mr_residency_pause(struct mr_residency *residency)
{
    uint64_t count = request_pause(residency);
    /* A drain is not paused, and its kernels leave only after its own deadline. */
    uint64_t timeout_ns = residency->run->settings.stop_timeout_ns + MR_SECOND;
    uint64_t deadline_ns = mr_clock_ns() + timeout_ns;
    for (uint32_t spins = 0; residency->rested_at < count && residency->run->pauses % 2; spins++) {
        if (mr_clock_ns() > deadline_ns)
            return mr_fail(MR_EDEADLINE, "a stage has not left the device after %" PRIu64 " ms",
                           timeout_ns / MR_MS);
        mr_pause(spins);
    }
    return 0;
}

void mr_residency_resume(struct mr_residency *residency)
{
    uint64_t count = residency->run->pauses;
    if (count % 2 && atomic_compare_exchange_strong(&residency->run->pauses, &count, count + 1))
        mr_launcher_wake(residency->launcher);
}
