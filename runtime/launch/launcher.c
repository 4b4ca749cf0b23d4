#include "launcher.h"

#include <runtime/queue/mailbox.h>
#include <runtime/queue/reader.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define MARK_LOOK_NS (100 * MR_US) /* between looks at the application's streams */
#define TRIM_LOOK_NS (100 * MR_MS) /* between looks at a parked pipeline's pool */
#define TRIM_WAIT_NS (100 * MR_MS) /* for other pipelines to retire for a trim */
#define TRIM_RETRY_NS (10 * MR_SECOND)

struct mr_launcher {
    struct mr_launcher *next;
    const struct mr_backend_ops *ops;
    unsigned members; /* under keepers_mutex */
    pthread_t thread;
    struct mr_waker waker;
    atomic_uint holds; /* wanted or granted; raised before the mutex, which then comes free */
    atomic_bool is_dismissed, has_abandoned;

    pthread_mutex_t mutex; /* the thread has it while it works, and a holder while it holds */
    pthread_cond_t cleared;
    mr_pipeline *pipelines;
    uint64_t trim_since_ns, next_trim_ns;
};

static pthread_mutex_t launchers_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct mr_launcher *launchers;
static atomic_bool is_exiting;

static bool is_clear(const struct mr_launcher *launcher)
{
    for (const mr_pipeline *p = launcher->pipelines; p; p = p->relay.next)
        if (mr_relay_is_running(p))
            return false;
    return true;
}

/* A free would wait for the client's kernel, and that for the kernels which the free retires. */
static bool has_attached_client(const struct mr_launcher *launcher)
{
    for (const mr_pipeline *p = launcher->pipelines; p; p = p->relay.next)
        if (mr_clients_are_attached(p))
            return true;
    return false;
}

/* Unpins what parked pipelines no longer use. Returns when to look again. */
static uint64_t trim_pools(struct mr_launcher *launcher)
{
    uint64_t now = mr_clock_ns(), next_ns = MR_NEVER;
    bool is_due = false, can_trim = is_clear(launcher);
    for (mr_pipeline *p = launcher->pipelines; p; p = p->relay.next) {
        if (!p->pool.bytes || !p->is_parked)
            continue;
        next_ns = now + TRIM_LOOK_NS;
        if (now < launcher->next_trim_ns || now - p->relay.active_ns < p->settings.idle_ns ||
            !mr_pool_has_spare(&p->pool) || has_attached_client(launcher))
            continue;
        if (can_trim)
            mr_pool_trim(p, false);
        is_due = !can_trim;
    }
    if (is_due && launcher->trim_since_ns && now - launcher->trim_since_ns > TRIM_WAIT_NS) {
        launcher->next_trim_ns = now + TRIM_RETRY_NS;
        is_due = false;
    }
    if (is_due == (launcher->trim_since_ns != 0))
        return next_ns;
    launcher->trim_since_ns = is_due ? now : 0;
    return now;
}

/* Returns when to look again. */
static uint64_t collect_loans(mr_pipeline *pipeline)
{
    bool is_waiting = false;
    for (uint32_t i = 0; pipeline->has_device_reader && i < pipeline->reader_count; i++)
        is_waiting |= mr_loans_collect(pipeline->readers[i]);
    return is_waiting ? mr_clock_ns() + MARK_LOOK_NS : MR_NEVER;
}

static uint64_t serve(struct mr_launcher *launcher)
{
    uint64_t next_ns = MR_NEVER;
    pthread_mutex_lock(&launcher->mutex);
    bool must_abandon = is_exiting;
    bool is_held = launcher->holds || launcher->trim_since_ns;
    for (mr_pipeline *p = launcher->pipelines; p; p = p->relay.next) {
        if (must_abandon && p->asked_phase < MR_HALTING)
            mr_pipeline_fail(p, mr_fail(MR_ESTATE, "the process is exiting"), MR_HALTING);
        next_ns = mr_min(next_ns, mr_relay_serve(p, is_held));
        if (!must_abandon)
            next_ns = mr_min(next_ns, mr_min(collect_loans(p), mr_roster_serve(p)));
    }
    next_ns = must_abandon ? next_ns : mr_min(next_ns, trim_pools(launcher));
    if (is_held && is_clear(launcher))
        pthread_cond_broadcast(&launcher->cleared);
    if (must_abandon && is_clear(launcher))
        launcher->has_abandoned = true;
    pthread_mutex_unlock(&launcher->mutex);
    return next_ns;
}

static void *launcher_main(void *argument)
{
    struct mr_launcher *launcher = argument;
    for (;;) {
        mr_waker_arm(&launcher->waker);
        if (launcher->is_dismissed)
            return NULL;
        mr_waker_sleep(&launcher->waker, serve(launcher));
    }
}

void mr_launcher_wake(struct mr_launcher *launcher)
{
    mr_waker_wake(&launcher->waker);
}

void mr_relaunch(mr_pipeline *pipeline)
{
    /* The addition orders this read after the caller's stores. */
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        mr_seat_recall(&pipeline->seats[i], atomic_fetch_add(&pipeline->seats[i].number, 0));
    mr_launcher_wake(pipeline->launcher);
}

static void free_launcher(struct mr_launcher *launcher)
{
    mr_waker_close(&launcher->waker);
    pthread_cond_destroy(&launcher->cleared);
    pthread_mutex_destroy(&launcher->mutex);
    free(launcher);
}

static int start_launcher(const mr_pipeline *pipeline, struct mr_launcher **out)
{
    struct mr_launcher *launcher = calloc(1, sizeof *launcher);
    if (!launcher)
        return mr_fail(MR_ENOMEM, "no memory for the launcher");
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&launcher->cleared, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&launcher->mutex, NULL);
    launcher->ops = pipeline->device.ops;
    int rc = mr_waker_open(&launcher->waker);
    if (rc == 0)
        rc = mr_thread_start(&launcher->thread, "mr-launcher", &pipeline->settings.cpus,
                             launcher_main, launcher);
    if (rc < 0) {
        free_launcher(launcher);
        return rc;
    }
    launcher->next = launchers;
    *out = launchers = launcher;
    return 0;
}

int mr_launcher_join(mr_pipeline *pipeline)
{
    pthread_mutex_lock(&launchers_mutex);
    struct mr_launcher *launcher = launchers;
    while (launcher && launcher->ops != pipeline->device.ops)
        launcher = launcher->next;
    int rc = launcher ? 0 : start_launcher(pipeline, &launcher);
    if (rc == 0) {
        launcher->members++;
        pipeline->launcher = launcher;
    }
    pthread_mutex_unlock(&launchers_mutex);
    return rc;
}

void mr_launcher_leave(mr_pipeline *pipeline)
{
    struct mr_launcher *launcher = pipeline->launcher, **link = &launchers;
    pthread_mutex_lock(&launchers_mutex);
    bool is_last = --launcher->members == 0;
    while (*link != launcher)
        link = &(*link)->next;
    if (is_last)
        *link = launcher->next;
    pthread_mutex_unlock(&launchers_mutex);
    if (!is_last)
        return;
    launcher->is_dismissed = true;
    mr_launcher_wake(launcher);
    pthread_join(launcher->thread, NULL);
    free_launcher(launcher);
}

void mr_launchers_abandon(void)
{
    is_exiting = true;
    uint64_t deadline_ns = mr_clock_ns() + MR_SECOND;
    uint32_t spins = 0;
    /* The exit may have come from a signal handler, on a thread that has the mutex. */
    while (pthread_mutex_trylock(&launchers_mutex) != 0) {
        if (mr_clock_ns() > deadline_ns)
            return;
        mr_pause(spins++);
    }
    for (struct mr_launcher *launcher = launchers; launcher; launcher = launcher->next) {
        mr_launcher_wake(launcher);
        while (!launcher->has_abandoned && mr_clock_ns() < deadline_ns)
            mr_pause(spins++);
    }
    pthread_mutex_unlock(&launchers_mutex);
}

void mr_launchers_forget(void)
{
    pthread_mutex_init(&launchers_mutex, NULL);
    launchers = NULL;
}

int mr_launcher_quiesce(mr_pipeline *pipeline)
{
    struct mr_launcher *launcher = pipeline->launcher;
    launcher->holds++;
    mr_launcher_wake(launcher);
    pthread_mutex_lock(&launcher->mutex);
    uint64_t timeout_ns = mr_max(pipeline->settings.stop_timeout_ns, MR_SECOND);
    uint64_t deadline_ns = mr_clock_ns() + timeout_ns;
    struct timespec deadline = {(time_t)(deadline_ns / MR_SECOND), (long)(deadline_ns % MR_SECOND)};
    while (!is_clear(launcher)) {
        if (pthread_cond_timedwait(&launcher->cleared, &launcher->mutex, &deadline) == ETIMEDOUT) {
            mr_launcher_resume(pipeline);
            return mr_fail(MR_EDEADLINE, "a stage has not left the device after %" PRIu64 " ms",
                           timeout_ns / MR_MS);
        }
    }
    return 0;
}

void mr_launcher_resume(mr_pipeline *pipeline)
{
    struct mr_launcher *launcher = pipeline->launcher;
    launcher->holds--;
    pthread_mutex_unlock(&launcher->mutex);
    mr_launcher_wake(launcher);
}

void mr_launcher_attach(mr_pipeline *pipeline)
{
    pipeline->relay.next = pipeline->launcher->pipelines;
    pipeline->launcher->pipelines = pipeline;
}

void mr_launcher_detach(mr_pipeline *pipeline)
{
    mr_pipeline **link = &pipeline->launcher->pipelines;
    while (*link && *link != pipeline)
        link = &(*link)->relay.next;
    if (*link)
        *link = pipeline->relay.next;
}
