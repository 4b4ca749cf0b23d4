#include "keeper.h"

#include "client.h"
#include "reader.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define MARK_LOOK_NS (100 * MR_US) /* between looks at the application's streams */
#define TRIM_LOOK_NS (100 * MR_MS) /* between looks at a parked pipeline's pool */
#define TRIM_WAIT_NS (100 * MR_MS) /* for other pipelines to retire for a trim */
#define TRIM_RETRY_NS (10 * MR_SECOND)

struct mr_keeper {
    struct mr_keeper *next;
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

static pthread_mutex_t keepers_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct mr_keeper *keepers;
static atomic_bool is_exiting;

static bool is_clear(const struct mr_keeper *keeper)
{
    for (const mr_pipeline *p = keeper->pipelines; p; p = p->relay.next)
        if (mr_relay_is_running(p))
            return false;
    return true;
}

/* A free would wait for the client's kernel, and that for the kernels which the free retires. */
static bool has_attached_client(const struct mr_keeper *keeper)
{
    for (const mr_pipeline *p = keeper->pipelines; p; p = p->relay.next)
        if (mr_clients_are_attached(p))
            return true;
    return false;
}

/* Unpins what parked pipelines no longer use. Returns when to look again. */
static uint64_t trim_pools(struct mr_keeper *keeper)
{
    uint64_t now = mr_clock_ns(), next_ns = MR_NEVER;
    bool is_due = false, can_trim = is_clear(keeper);
    for (mr_pipeline *p = keeper->pipelines; p; p = p->relay.next) {
        if (!p->pool.bytes || !p->is_parked)
            continue;
        next_ns = now + TRIM_LOOK_NS;
        if (now < keeper->next_trim_ns || now - p->relay.active_ns < p->settings.idle_ns ||
            !mr_pool_has_spare(&p->pool) || has_attached_client(keeper))
            continue;
        if (can_trim)
            mr_pool_trim(p, false);
        is_due = !can_trim;
    }
    if (is_due && keeper->trim_since_ns && now - keeper->trim_since_ns > TRIM_WAIT_NS) {
        keeper->next_trim_ns = now + TRIM_RETRY_NS;
        is_due = false;
    }
    if (is_due == (keeper->trim_since_ns != 0))
        return next_ns;
    keeper->trim_since_ns = is_due ? now : 0;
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

static uint64_t serve(struct mr_keeper *keeper)
{
    uint64_t next_ns = MR_NEVER;
    pthread_mutex_lock(&keeper->mutex);
    bool must_abandon = is_exiting;
    bool is_held = keeper->holds || keeper->trim_since_ns;
    for (mr_pipeline *p = keeper->pipelines; p; p = p->relay.next) {
        if (must_abandon && p->asked_phase < MR_HALTING)
            mr_pipeline_fail(p, mr_fail(MR_ESTATE, "the process is exiting"), MR_HALTING);
        next_ns = mr_min(next_ns, mr_relay_serve(p, is_held));
        if (!must_abandon)
            next_ns = mr_min(next_ns, mr_min(collect_loans(p), mr_roster_serve(p)));
    }
    next_ns = must_abandon ? next_ns : mr_min(next_ns, trim_pools(keeper));
    if (is_held && is_clear(keeper))
        pthread_cond_broadcast(&keeper->cleared);
    if (must_abandon && is_clear(keeper))
        keeper->has_abandoned = true;
    pthread_mutex_unlock(&keeper->mutex);
    return next_ns;
}

static void *keeper_main(void *argument)
{
    struct mr_keeper *keeper = argument;
    for (;;) {
        mr_waker_arm(&keeper->waker);
        if (keeper->is_dismissed)
            return NULL;
        mr_waker_sleep(&keeper->waker, serve(keeper));
    }
}

void mr_keeper_wake(struct mr_keeper *keeper)
{
    mr_waker_wake(&keeper->waker);
}

void mr_keeper_renew(mr_pipeline *pipeline)
{
    /* The addition orders this read after the caller's stores. */
    for (uint32_t i = 0; i < pipeline->seat_count; i++)
        mr_seat_recall(&pipeline->seats[i], atomic_fetch_add(&pipeline->seats[i].number, 0));
    mr_keeper_wake(pipeline->keeper);
}

static void free_keeper(struct mr_keeper *keeper)
{
    mr_waker_close(&keeper->waker);
    pthread_cond_destroy(&keeper->cleared);
    pthread_mutex_destroy(&keeper->mutex);
    free(keeper);
}

static int start_keeper(const mr_pipeline *pipeline, struct mr_keeper **out)
{
    struct mr_keeper *keeper = calloc(1, sizeof *keeper);
    if (!keeper)
        return mr_fail(MR_ENOMEM, "no memory for the keeper");
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&keeper->cleared, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&keeper->mutex, NULL);
    keeper->ops = pipeline->device.ops;
    int rc = mr_waker_open(&keeper->waker);
    if (rc == 0)
        rc = mr_thread_start(&keeper->thread, "mr-keeper", &pipeline->settings.cpus, keeper_main,
                             keeper);
    if (rc < 0) {
        free_keeper(keeper);
        return rc;
    }
    keeper->next = keepers;
    *out = keepers = keeper;
    return 0;
}

int mr_keeper_join(mr_pipeline *pipeline)
{
    pthread_mutex_lock(&keepers_mutex);
    struct mr_keeper *keeper = keepers;
    while (keeper && keeper->ops != pipeline->device.ops)
        keeper = keeper->next;
    int rc = keeper ? 0 : start_keeper(pipeline, &keeper);
    if (rc == 0) {
        keeper->members++;
        pipeline->keeper = keeper;
    }
    pthread_mutex_unlock(&keepers_mutex);
    return rc;
}

void mr_keeper_leave(mr_pipeline *pipeline)
{
    struct mr_keeper *keeper = pipeline->keeper, **link = &keepers;
    pthread_mutex_lock(&keepers_mutex);
    bool is_last = --keeper->members == 0;
    while (*link != keeper)
        link = &(*link)->next;
    if (is_last)
        *link = keeper->next;
    pthread_mutex_unlock(&keepers_mutex);
    if (!is_last)
        return;
    keeper->is_dismissed = true;
    mr_keeper_wake(keeper);
    pthread_join(keeper->thread, NULL);
    free_keeper(keeper);
}

void mr_keepers_abandon(void)
{
    is_exiting = true;
    uint64_t deadline_ns = mr_clock_ns() + MR_SECOND;
    uint32_t spins = 0;
    /* The exit may have come from a signal handler, on a thread that has the mutex. */
    while (pthread_mutex_trylock(&keepers_mutex) != 0) {
        if (mr_clock_ns() > deadline_ns)
            return;
        mr_pause(spins++);
    }
    for (struct mr_keeper *keeper = keepers; keeper; keeper = keeper->next) {
        mr_keeper_wake(keeper);
        while (!keeper->has_abandoned && mr_clock_ns() < deadline_ns)
            mr_pause(spins++);
    }
    pthread_mutex_unlock(&keepers_mutex);
}

void mr_keepers_forget(void)
{
    pthread_mutex_init(&keepers_mutex, NULL);
    keepers = NULL;
}

int mr_keeper_hold(mr_pipeline *pipeline)
{
    struct mr_keeper *keeper = pipeline->keeper;
    keeper->holds++;
    mr_keeper_wake(keeper);
    pthread_mutex_lock(&keeper->mutex);
    uint64_t timeout_ns = mr_max(pipeline->settings.stop_timeout_ns, MR_SECOND);
    uint64_t deadline_ns = mr_clock_ns() + timeout_ns;
    struct timespec deadline = {(time_t)(deadline_ns / MR_SECOND), (long)(deadline_ns % MR_SECOND)};
    while (!is_clear(keeper)) {
        if (pthread_cond_timedwait(&keeper->cleared, &keeper->mutex, &deadline) == ETIMEDOUT) {
            mr_keeper_resume(pipeline);
            return mr_fail(MR_EDEADLINE, "a stage has not left the device after %" PRIu64 " ms",
                           timeout_ns / MR_MS);
        }
    }
    return 0;
}

void mr_keeper_resume(mr_pipeline *pipeline)
{
    struct mr_keeper *keeper = pipeline->keeper;
    keeper->holds--;
    pthread_mutex_unlock(&keeper->mutex);
    mr_keeper_wake(keeper);
}

void mr_keeper_attach(mr_pipeline *pipeline)
{
    pipeline->relay.next = pipeline->keeper->pipelines;
    pipeline->keeper->pipelines = pipeline;
}

void mr_keeper_detach(mr_pipeline *pipeline)
{
    mr_pipeline **link = &pipeline->keeper->pipelines;
    while (*link && *link != pipeline)
        link = &(*link)->relay.next;
    if (*link)
        *link = pipeline->relay.next;
}
