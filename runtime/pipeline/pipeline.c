/* Makes, stops and destroys a pipeline. start.c has what comes between. */
#include <runtime/endpoint/endpoint.h>
#include <runtime/launch/launcher.h>
#include <runtime/launch/process.h>
#include <runtime/queue/mailbox.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>
#include <runtime/stage/instance.h>

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

int mr_pipeline_create(mr_pipeline **out, const struct mr_options *options)
{
    *out = NULL;
    mr_pipeline *pipeline = mr_allocate_lines(sizeof *pipeline);
    if (!pipeline)
        return mr_fail(MR_ENOMEM, "no memory for a pipeline");
    pthread_mutex_init(&pipeline->gate, NULL);
    pthread_mutex_init(&pipeline->failure_mutex, NULL);
    pthread_mutex_init(&pipeline->pool.mutex, NULL);
    pthread_mutex_init(&pipeline->sessions.mutex, NULL);
    pthread_mutex_init(&pipeline->roll_call.mutex, NULL);
    pipeline->flusher.ender.fd = -1;
    pipeline->stopping.fd = pipeline->halting.fd = pipeline->ended.fd = -1;
    pipeline->forks = mr_forks;
    int rc = mr_waker_open(&pipeline->control_waker);
    rc = rc < 0 ? rc : mr_waker_open(&pipeline->stopping);
    rc = rc < 0 ? rc : mr_waker_open(&pipeline->halting);
    rc = rc < 0 ? rc : mr_waker_open(&pipeline->ended);
    rc = rc < 0 ? rc : mr_settings_from(options, &pipeline->settings);
    rc = rc < 0 ? rc : mr_monitor_open(pipeline);
    if (rc == 0)
        rc = pipeline->settings.attach ? mr_shm_client_open(pipeline, pipeline->settings.attach)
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
    uint32_t count = pipeline->shm_client ? pipeline->has_device_reader : pipeline->device_count;
    if (nth >= count)
        return mr_fail(MR_EINVAL, "there is no device %u; the pipeline has %u", nth, count);
    return (int)pipeline->devices[nth].index;
}

int mr_pipeline_require_unstarted(const mr_pipeline *pipeline, const char *what)
{
    int rc = mr_require_own(pipeline);
    if (rc == 0 && pipeline->launcher)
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

/* ---- Stopping ---- */

void mr_pipeline_ask(mr_pipeline *pipeline, enum mr_run_phase phase)
{
    uint32_t asked = pipeline->asked_phase;
    while (asked < phase && !atomic_compare_exchange_weak(&pipeline->asked_phase, &asked, phase))
        continue;
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        if (phase >= MR_HALTING || !pipeline->writers[i]->is_for_source)
            mr_writer_shut(pipeline->writers[i]);
    if (phase >= MR_HALTING)
        mr_relay_halt(pipeline);
    mr_waker_wake(&pipeline->control_waker);
}

void mr_pipeline_stop(mr_pipeline *pipeline, enum mr_stop how)
{
    if (!mr_is_inherited(pipeline))
        mr_pipeline_ask(pipeline, how == MR_ABORT ? MR_HALTING : MR_DRAINING);
}

void mr_pipeline_fail(mr_pipeline *pipeline, int code, enum mr_run_phase phase)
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
    rc = mr_pipeline_failure(pipeline);
    return rc < 0 ? rc : mr_losses_result(pipeline);
}

/* Returns false if a kernel will not leave: then all that it can reach has to stay. */
static bool leave_device(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        mr_loans_close(pipeline->readers[i]);
    if (mr_launcher_quiesce(pipeline) < 0)
        return false;
    mr_launcher_detach(pipeline);
    mr_seats_unload(pipeline);
    mr_stages_free(pipeline);
    mr_pool_trim(pipeline, true);
    mr_sessions_free(pipeline);
    mr_arena_release(&pipeline->arena);
    mr_launcher_resume(pipeline);
    mr_launcher_leave(pipeline);
    return true;
}

void mr_pipeline_destroy(mr_pipeline *pipeline)
{
    if (!pipeline || mr_is_inherited(pipeline))
        return;
    mr_pipeline_ask(pipeline, MR_HALTING);
    if (pipeline->has_control)
        pthread_join(pipeline->control, NULL);
    mr_endpoints_free(pipeline);
    if (pipeline->launcher && !leave_device(pipeline))
        return;
    mr_shm_client_close(pipeline);
    mr_stages_free(pipeline);
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        free(pipeline->writers[i]->lane.dealer);
        mr_writer_free(pipeline->writers[i]);
    }
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        mr_reader_free(pipeline->readers[i]);
    for (uint32_t i = 0; i < pipeline->client_count; i++)
        free(pipeline->clients[i]);
    mr_monitor_close(pipeline);
    mr_waker_close(&pipeline->control_waker);
    mr_waker_close(&pipeline->stopping);
    mr_waker_close(&pipeline->halting);
    mr_waker_close(&pipeline->ended);
    mr_waker_close(&pipeline->flusher.ender);
    pthread_mutex_destroy(&pipeline->gate);
    pthread_mutex_destroy(&pipeline->failure_mutex);
    pthread_mutex_destroy(&pipeline->pool.mutex);
    pthread_mutex_destroy(&pipeline->sessions.mutex);
    pthread_mutex_destroy(&pipeline->roll_call.mutex);
    free(pipeline);
}
