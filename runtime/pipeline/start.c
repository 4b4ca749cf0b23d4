/* The start of a pipeline: its checks, its memory, its kernels, and last its threads. */
#include "control.h"
#include <runtime/endpoint/endpoint.h>
#include <runtime/launch/launcher.h>
#include <runtime/queue/mailbox.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>
#include <runtime/stage/instance.h>

#include <kernels/room.h>

#define DEFAULT_POOL_BYTES (UINT64_C(512) << 20)
#define ANSWER_NS (60 * MR_SECOND) /* the application's own kernels may hold the device a while */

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
    int rc = mr_arena_add(&pipeline->arena, seat->device, MR_MAPPED, sizeof *control, &control);
    if (rc == 0)
        seat->control = memset(control, 0, sizeof *control);
    return rc;
}

static int allocate(mr_pipeline *pipeline)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->device_count; i++)
        rc = allocate_control(pipeline, &pipeline->seats[i]);
    if (rc == 0)
        rc = mr_stages_prepare(pipeline);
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
    int rc = mr_launcher_quiesce(pipeline);
    if (rc < 0)
        return rc;
    rc = mr_clients_prepare(pipeline);
    rc = rc < 0 || pipeline->shm_client ? rc : mr_seats_prepare(pipeline);
    if (rc == 0)
        mr_launcher_attach(pipeline);
    mr_launcher_resume(pipeline);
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
    bool may_run = pipeline->has_control;
    pthread_mutex_unlock(&pipeline->gate);
    return may_run;
}

static void *control_main(void *pipeline)
{
    return mr_pipeline_pass_gate(pipeline) ? mr_control_main(pipeline) : NULL;
}

/* Files are emptied last, so that a start that fails has touched none. */
static int start_threads(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        mr_reader_attach(pipeline->readers[i]);
    pipeline->phase = MR_STREAMING;
    pthread_mutex_lock(&pipeline->gate);
    int rc = mr_endpoints_start(pipeline);
    rc = rc < 0 ? rc : mr_flush_start(pipeline);
    if (rc == 0)
        rc = mr_thread_start(&pipeline->control, "mr-control", &pipeline->settings.cpus,
                             control_main, pipeline);
    bool has_threads = rc == 0;
    rc = rc < 0 ? rc : mr_sinks_start(pipeline);
    pipeline->has_control = rc == 0;
    pthread_mutex_unlock(&pipeline->gate);
    if (rc == 0)
        return 0;
    mr_pipeline_fail(pipeline, rc, MR_HALTING);
    if (has_threads)
        pthread_join(pipeline->control, NULL);
    mr_control_main(pipeline);
    return mr_pipeline_failure(pipeline);
}

int mr_pipeline_start(mr_pipeline *pipeline)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "another start");
    bool has_clients_alone = (pipeline->client_count || pipeline->sessions.capacity) &&
                             !pipeline->writer_count && !pipeline->reader_count;
    if (rc == 0 && pipeline->sessions.capacity && pipeline->reader_count && !pipeline->writer_count)
        return mr_fail(
            MR_ESTATE,
            "the sinks would get nothing: results go to the shm clients, so give them the sinks");
    if (rc == 0 && !has_clients_alone && (!pipeline->writer_count || !pipeline->reader_count))
        return mr_fail(MR_ESTATE, "the pipeline has no %s",
                       pipeline->writer_count ? "sink or reader" : "source or writer");
    if (rc == 0 && pipeline->chain.count == 0)
        rc = mr_stage_add(pipeline, "pass");
    rc = rc < 0 || has_clients_alone ? rc : mr_branches_check(pipeline);
    rc = rc < 0 ? rc : mr_formats_resolve(pipeline);
    rc = rc < 0 ? rc : mr_seats_check(pipeline);
    rc = rc < 0 ? rc : mr_flush_prepare(pipeline);
    rc = rc < 0 ? rc : mr_sessions_prepare(pipeline);
    rc = rc < 0 ? rc : mr_launcher_join(pipeline);
    rc = rc < 0 ? rc : pipeline->shm_client ? mr_shm_client_start(pipeline) : allocate(pipeline);
    rc = rc < 0 ? rc : load(pipeline);
    rc = rc < 0 ? rc : await_kernels(pipeline);
    return rc < 0 ? rc : start_threads(pipeline);
}
