/* The life cycle of a pipeline. */
#include "client.h"
#include "keeper.h"
#include "port.h"
#include "process.h"
#include "reader.h"
#include "step.h"
#include "steward.h"
#include "writer.h"

#include <kernels/room.h>

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_POOL_BYTES (UINT64_C(512) << 20)
#define ANSWER_NS (60 * MR_SECOND) /* the application's own kernels may hold the device a while */

int mr_pipeline_create(mr_pipeline **out, const struct mr_options *options)
{
    *out = NULL;
    mr_pipeline *pipeline = mr_allocate_lines(sizeof *pipeline);
    if (!pipeline)
        return mr_fail(MR_ENOMEM, "no memory for a pipeline");
    pthread_mutex_init(&pipeline->gate, NULL);
    pthread_mutex_init(&pipeline->failure_mutex, NULL);
    pthread_mutex_init(&pipeline->pool.mutex, NULL);
    pthread_mutex_init(&pipeline->guests.mutex, NULL);
    pthread_mutex_init(&pipeline->roll_call.mutex, NULL);
    pipeline->flusher.ender.fd = -1;
    pipeline->stopping.fd = pipeline->halting.fd = pipeline->ended.fd = -1;
    pipeline->forks = mr_forks;
    int rc = mr_waker_open(&pipeline->steward_waker);
    rc = rc < 0 ? rc : mr_waker_open(&pipeline->stopping);
    rc = rc < 0 ? rc : mr_waker_open(&pipeline->halting);
    rc = rc < 0 ? rc : mr_waker_open(&pipeline->ended);
    rc = rc < 0 ? rc : mr_settings_from(options, &pipeline->settings);
    rc = rc < 0 ? rc : mr_monitor_open(pipeline);
    if (rc == 0)
        rc = pipeline->settings.attach ? mr_tether_open(pipeline, pipeline->settings.attach)
                                       : mr_choice_open(pipeline);
    rc = rc < 0 ? rc : mr_process_watch(pipeline);
    if (rc < 0) {
        mr_pipeline_destroy(pipeline);
        return rc;
    }
    *out = pipeline;
    return 0;
}

const char *mr_pipeline_backend(const mr_pipeline *pipeline)
{
    return pipeline->device.ops->name;
}

const char *mr_pipeline_backend_detail(const mr_pipeline *pipeline)
{
    return pipeline->device_detail;
}

int mr_pipeline_device(const mr_pipeline *pipeline, unsigned nth)
{
    uint32_t count = pipeline->tether ? pipeline->has_device_reader : pipeline->seat_count;
    if (nth >= count)
        return mr_fail(MR_EINVAL, "there is no device %u; the pipeline has %u", nth, count);
    return (int)pipeline->devices[nth].index;
}

int mr_pipeline_require_unstarted(const mr_pipeline *pipeline, const char *what)
{
    int rc = mr_require_own(pipeline);
    if (rc == 0 && pipeline->keeper)
        return mr_fail(MR_ESTATE, "%s cannot follow the pipeline's start", what);
    return rc;
}

int mr_pipeline_require_started(const mr_pipeline *pipeline, const char *doing)
{
    int rc = mr_require_own(pipeline);
    if (rc == 0 && pipeline->phase == MR_CONFIGURING)
        return mr_fail(MR_ESTATE, "start the pipeline before %s", doing);
    return rc;
}

int mr_check_layout(const char *what, uint32_t version, uint32_t ours)
{
    if (version == ours)
        return 0;
    return mr_fail(MR_EINVAL,
                   "the %s was compiled for layout %u, and Millrace " MR_VERSION
                   " has layout %u; rebuild it",
                   what, version, ours);
}

/* ---- Starting ---- */

static uint64_t pool_limit(const mr_pipeline *pipeline)
{
    const struct mr_settings *settings = &pipeline->settings;
    uint64_t largest = settings->max_message_bytes + (uint64_t)MR_MAX_PARTS * 32;
    uint64_t room = mr_max(mr_room_bytes(&pipeline->chain, (uint32_t)largest, 16),
                           mr_room_bytes(&pipeline->chain, 0, 0));
    return settings->memory_bytes
               ? settings->memory_bytes
               : mr_max(DEFAULT_POOL_BYTES, largest + mr_min(room, MR_MAX_ROOM_BYTES));
}

static int allocate_control(mr_pipeline *pipeline, struct mr_seat *seat)
{
    struct mr_control *control;
    int rc =
        mr_holdings_add(&pipeline->holdings, seat->device, MR_MAPPED, sizeof *control, &control);
    if (rc == 0)
        seat->control = memset(control, 0, sizeof *control);
    return rc;
}

static int allocate(mr_pipeline *pipeline)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->seat_count; i++)
        rc = allocate_control(pipeline, &pipeline->seats[i]);
    if (rc < 0)
        return rc;
    pipeline->relay.hop_count = pipeline->chain.count + 1;
    pipeline->pool.limit_bytes = pool_limit(pipeline);
    for (uint32_t i = 0; rc == 0 && i < pipeline->writer_count; i++)
        rc = mr_lane_allocate(&pipeline->writers[i]->lane, pipeline);
    return rc;
}

static int load(mr_pipeline *pipeline)
{
    int rc = mr_keeper_hold(pipeline);
    if (rc < 0)
        return rc;
    rc = mr_clients_prepare(pipeline);
    rc = rc < 0 || pipeline->tether ? rc : mr_seats_prepare(pipeline);
    if (rc == 0)
        mr_keeper_attach(pipeline);
    mr_keeper_resume(pipeline);
    return rc;
}

static int await_kernels(mr_pipeline *pipeline)
{
    uint64_t deadline_ns = mr_clock_ns() + ANSWER_NS;
    for (uint32_t hop = 0, spins = 0; hop < pipeline->relay.hop_count; spins++) {
        if (pipeline->asked_phase >= MR_HALTING)
            return mr_pipeline_failure(pipeline);
        if (mr_clock_ns() > deadline_ns)
            return mr_fail(MR_EDEVICE, "the kernels found no room on %s within a minute",
                           pipeline->device.name);
        if (mr_hop_has_answered(pipeline, hop))
            hop++;
        else
            mr_pause(spins);
    }
    return 0;
}

bool mr_pipeline_pass_gate(mr_pipeline *pipeline)
{
    pthread_mutex_lock(&pipeline->gate);
    bool may_run = pipeline->has_steward;
    pthread_mutex_unlock(&pipeline->gate);
    return may_run;
}

static void *steward_main(void *pipeline)
{
    return mr_pipeline_pass_gate(pipeline) ? mr_steward_main(pipeline) : NULL;
}

/* Files are emptied last, so that a start that fails has touched none. */
static int start_threads(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        mr_reader_attach(pipeline->readers[i]);
    pipeline->phase = MR_STREAMING;
    pthread_mutex_lock(&pipeline->gate);
    int rc = mr_ports_start(pipeline);
    rc = rc < 0 ? rc : mr_flush_start(pipeline);
    if (rc == 0)
        rc = mr_thread_start(&pipeline->steward, "mr-steward", &pipeline->settings.cpus,
                             steward_main, pipeline);
    bool has_threads = rc == 0;
    rc = rc < 0 ? rc : mr_sinks_start(pipeline);
    pipeline->has_steward = rc == 0;
    pthread_mutex_unlock(&pipeline->gate);
    if (rc == 0)
        return 0;
    mr_pipeline_fail(pipeline, rc, MR_HALTING);
    if (has_threads)
        pthread_join(pipeline->steward, NULL);
    mr_steward_main(pipeline);
    return mr_pipeline_failure(pipeline);
}

int mr_pipeline_start(mr_pipeline *pipeline)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "another start");
    bool has_clients_alone = (pipeline->client_count || pipeline->guests.capacity) &&
                             !pipeline->writer_count && !pipeline->reader_count;
    if (rc == 0 && pipeline->guests.capacity && pipeline->reader_count && !pipeline->writer_count)
        return mr_fail(
            MR_ESTATE,
            "the sinks would get nothing: results go to the shm clients, so give them the sinks");
    if (rc == 0 && !has_clients_alone && (!pipeline->writer_count || !pipeline->reader_count))
        return mr_fail(MR_ESTATE, "the pipeline has no %s",
                       pipeline->writer_count ? "sink or reader" : "source or writer");
    if (rc == 0 && pipeline->chain.count == 0)
        rc = mr_stage_add(pipeline, "pass");
    rc = rc < 0 || has_clients_alone ? rc : mr_branches_check(pipeline);
    rc = rc < 0 ? rc : mr_seats_check(pipeline);
    rc = rc < 0 ? rc : mr_flush_prepare(pipeline);
    rc = rc < 0 ? rc : mr_guests_prepare(pipeline);
    rc = rc < 0 ? rc : mr_keeper_join(pipeline);
    rc = rc < 0 ? rc : pipeline->tether ? mr_tether_start(pipeline) : allocate(pipeline);
    rc = rc < 0 ? rc : load(pipeline);
    rc = rc < 0 ? rc : await_kernels(pipeline);
    return rc < 0 ? rc : start_threads(pipeline);
}

/* ---- Stopping ---- */

void mr_pipeline_ask(mr_pipeline *pipeline, enum mr_phase_of_life phase)
{
    uint32_t asked = pipeline->asked_phase;
    while (asked < phase && !atomic_compare_exchange_weak(&pipeline->asked_phase, &asked, phase))
        continue;
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        if (phase >= MR_HALTING || !pipeline->writers[i]->is_for_source)
            mr_writer_shut(pipeline->writers[i]);
    if (phase >= MR_HALTING)
        mr_relay_halt(pipeline);
    mr_waker_wake(&pipeline->steward_waker);
}

void mr_pipeline_stop(mr_pipeline *pipeline, enum mr_stop how)
{
    if (!mr_is_inherited(pipeline))
        mr_pipeline_ask(pipeline, how == MR_ABORT ? MR_HALTING : MR_DRAINING);
}

void mr_pipeline_fail(mr_pipeline *pipeline, int code, enum mr_phase_of_life phase)
{
    pthread_mutex_lock(&pipeline->failure_mutex);
    if (!pipeline->failure) {
        pipeline->failure = code;
        snprintf(pipeline->failure_text, sizeof pipeline->failure_text, "%s", mr_last_error());
    }
    pthread_mutex_unlock(&pipeline->failure_mutex);
    if (phase > MR_STREAMING)
        mr_pipeline_ask(pipeline, phase);
}

int mr_pipeline_failure(mr_pipeline *pipeline)
{
    pthread_mutex_lock(&pipeline->failure_mutex);
    int rc = pipeline->failure ? mr_fail(pipeline->failure, "%s", pipeline->failure_text) : 0;
    pthread_mutex_unlock(&pipeline->failure_mutex);
    return rc;
}

int mr_pipeline_wait(mr_pipeline *pipeline, int timeout_ms)
{
    int rc = mr_pipeline_require_started(pipeline, "waiting for it");
    if (rc < 0)
        return rc;
    uint64_t deadline_ns = mr_deadline_ns(timeout_ms);
    while (pipeline->phase != MR_ENDED) {
        if (mr_clock_ns() >= deadline_ns)
            return mr_fail_quickly(MR_EAGAIN, "the pipeline is still running");
        mr_poll_until(pipeline->ended.fd, POLLIN, -1, deadline_ns);
    }
    return mr_pipeline_failure(pipeline);
}

/* Returns false if a kernel will not leave: then all that it can reach has to stay. */
static bool leave_device(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        mr_loans_close(pipeline->readers[i]);
    if (mr_keeper_hold(pipeline) < 0)
        return false;
    mr_keeper_detach(pipeline);
    mr_seats_unload(pipeline);
    mr_steps_free(pipeline);
    mr_pool_trim(pipeline, true);
    mr_guests_free(pipeline);
    mr_holdings_release(&pipeline->holdings);
    mr_keeper_resume(pipeline);
    mr_keeper_leave(pipeline);
    return true;
}

void mr_pipeline_destroy(mr_pipeline *pipeline)
{
    if (!pipeline || mr_is_inherited(pipeline))
        return;
    mr_pipeline_ask(pipeline, MR_HALTING);
    if (pipeline->has_steward)
        pthread_join(pipeline->steward, NULL);
    mr_ports_free(pipeline);
    if (pipeline->keeper && !leave_device(pipeline))
        return;
    mr_tether_close(pipeline);
    mr_steps_free(pipeline);
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        free(pipeline->writers[i]->lane.dealer);
        mr_writer_free(pipeline->writers[i]);
    }
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        mr_reader_free(pipeline->readers[i]);
    for (uint32_t i = 0; i < pipeline->client_count; i++)
        free(pipeline->clients[i]);
    mr_monitor_close(pipeline);
    mr_waker_close(&pipeline->steward_waker);
    mr_waker_close(&pipeline->stopping);
    mr_waker_close(&pipeline->halting);
    mr_waker_close(&pipeline->ended);
    mr_waker_close(&pipeline->flusher.ender);
    pthread_mutex_destroy(&pipeline->gate);
    pthread_mutex_destroy(&pipeline->failure_mutex);
    pthread_mutex_destroy(&pipeline->pool.mutex);
    pthread_mutex_destroy(&pipeline->guests.mutex);
    pthread_mutex_destroy(&pipeline->roll_call.mutex);
    free(pipeline);
}
