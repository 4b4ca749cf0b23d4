/* Makes and frees sessions' queues. */
#include <runtime/launch/launcher.h>
#include <runtime/stage/instance.h>

#include <kernels/room.h>

#include <inttypes.h>
#include <stdlib.h>

#define LEAST_RING_BYTES (64U << 10)
#define MOST_RING_BYTES (1U << 30)

/* There is no pool, so the rings hold two of the largest message. */
static int size_ring(const mr_pipeline *pipeline, uint64_t max_bytes, uint32_t *out)
{
    uint64_t room = mr_room_bytes(&pipeline->chain, (uint32_t)max_bytes, 1);
    uint64_t bytes = 2 * mr_max(mr_padded(max_bytes), room);
    if (bytes > MOST_RING_BYTES)
        return mr_fail(MR_EINVAL,
                       "a client's message of %" PRIu64 " bytes, or what the stages could make of "
                       "it, is over the limit of 512 MiB; lower the server's max_message=",
                       max_bytes);
    for (*out = LEAST_RING_BYTES; *out < bytes;)
        *out *= 2;
    return 0;
}

static int check_instances(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->chain.count; i++) {
        const struct mr_instance *instance = pipeline->instances[i];
        /* A stage that takes samples counts those that it is left with. */
        if (instance->stage->info->has_flush && !instance->first_setup.sample_type)
            return mr_fail(
                MR_EINVAL,
                "%s: it cannot serve shm clients, since its flush would reach none of them",
                instance->name);
        if ((instance->first_setup.shared_state_bytes || instance->stage->info->key_table_bytes) &&
            !pipeline->sessions.may_share_state)
            return mr_fail(
                MR_EINVAL,
                "%s: its state would show shm clients one another's data; to allow that, "
                "add share_state to the server's spec",
                instance->name);
    }
    return 0;
}

int mr_sessions_prepare(mr_pipeline *pipeline)
{
    struct mr_sessions *sessions = &pipeline->sessions;
    uint32_t ring_bytes;
    if (!sessions->max_bytes)
        return 0;
    /* A free would wait for the client's kernel, and that for the kernels which the free retires.
     */
    if (pipeline->client_count)
        return mr_fail(MR_EINVAL, "a pipeline cannot serve both kernels and shm clients");
    sessions->first_lane = pipeline->writer_count;
    if (sessions->first_lane >= MR_MAX_QUEUES)
        return mr_fail(MR_EINVAL, "the sources take all %d lanes, and leave none for shm clients",
                       MR_MAX_QUEUES);
    sessions->capacity = (uint32_t)mr_min(sessions->capacity, MR_MAX_QUEUES - sessions->first_lane);
    int rc = check_instances(pipeline);
    return rc < 0 ? rc : size_ring(pipeline, sessions->max_bytes, &ring_bytes);
}

/* Needs the kernels quiesced. */
static void free_session(mr_pipeline *pipeline, struct mr_session *session)
{
    const struct mr_device *device = &pipeline->device;
    if (session->is_pinned) {
        device->ops->unpin(device, &session->shared);
        pipeline->sessions.pinned_bytes -= session->shared.bytes;
    }
    mr_region_unmap(&session->shared);
    if (session->exported.memory)
        device->ops->unshare(device, &session->exported);
    if (session->lane.device_bytes)
        device->ops->release(device, MR_ON_DEVICE, session->lane.device_bytes);
    free(session);
}

/* None of this waits for kernels, so the others stream on meanwhile. */
static int allocate(mr_pipeline *pipeline, struct mr_session *session, uint64_t wishes, int *fds)
{
    const struct mr_device *device = &pipeline->device;
    struct mr_lane *lane = &session->lane;
    struct mr_lane_sizes sizes = mr_lane_measure(lane->ring_bytes, &pipeline->chain, false, 1);
    session->device_size = sizes.device_bytes + sizeof(struct mr_account) +
                           2 * sizes.entries * sizeof(struct mr_extents);
    void *mirror;
    int rc = mr_region_make(MR_PORCH_BYTES + sizes.host_bytes, &session->shared, &fds[0]);
    rc = rc < 0 ? rc : device->ops->pin(device, &session->shared);
    session->is_pinned = rc == 0;
    pipeline->sessions.pinned_bytes += rc == 0 ? session->shared.bytes : 0;
    rc = rc < 0 ? rc : device->ops->allocate(device, MR_ON_DEVICE, session->device_size, &mirror);
    if (rc < 0)
        return rc;
    mr_lane_lay_out(lane, sizes, (uint8_t *)session->shared.memory + MR_PORCH_BYTES, mirror);
    lane->account = (struct mr_account *)(lane->device_bytes + sizes.device_bytes);
    if (wishes & MR_WANTS_EXPORT)
        rc = device->ops->share(device, sizes.ring_bytes, &session->exported, &fds[1]);
    session->account.exported = session->exported.memory;
    session->account.keeps_outputs = (wishes & MR_WANTS_NO_BYTES) != 0;
    mr_session_porch(session)->is_parked = true;
    return rc;
}

static void set_present(mr_pipeline *pipeline, uint32_t lane, struct mr_session *session)
{
    mr_sessions_set_lane(pipeline, lane, session);
    /* With the plan half written, no kernel may run again. */
    int rc = mr_plan_set_session(pipeline, lane, session ? &session->lane : NULL);
    if (rc < 0)
        mr_pipeline_fail(pipeline, rc, MR_HALTING);
}

/* Device memory comes with its last owner's bytes. */
static int clear(const struct mr_device *device, const struct mr_session *session)
{
    const struct mr_lane *lane = &session->lane;
    int rc = device->ops->upload(device, lane->device_bytes, NULL, session->device_size);
    if (rc == 0 && session->exported.memory)
        rc = device->ops->upload(device, session->exported.memory, NULL, session->exported.bytes);
    return rc < 0 ? rc
                  : device->ops->upload(device, lane->account, &session->account,
                                        sizeof session->account);
}

static int find_vacancy(const struct mr_sessions *sessions)
{
    for (uint32_t i = 0; i < sessions->capacity; i++)
        if (!sessions->present[sessions->first_lane + i])
            return (int)(sessions->first_lane + i);
    return mr_fail(MR_EAGAIN, "the server has all the %u clients that it takes",
                   sessions->capacity);
}

static int free_stranded(mr_pipeline *pipeline)
{
    struct mr_session *session = pipeline->sessions.stranded;
    int rc = session ? mr_launcher_quiesce(pipeline) : 0;
    if (session && rc == 0) {
        free_session(pipeline, session);
        pipeline->sessions.stranded = NULL;
        mr_launcher_resume(pipeline);
    }
    return rc;
}

int mr_session_admit(mr_pipeline *pipeline, const struct mr_hello *hello, struct mr_reply *reply,
                     int fds[MR_WIRE_FDS], struct mr_session **out)
{
    int index = find_vacancy(&pipeline->sessions);
    int rc = index < 0 ? index : size_ring(pipeline, reply->max_bytes, &reply->ring_bytes);
    rc = rc < 0 ? rc : free_stranded(pipeline);
    struct mr_session *session = rc < 0 ? NULL : mr_allocate_lines(sizeof *session);
    if (!session)
        return rc < 0 ? rc : mr_fail(MR_ENOMEM, "no memory for a client");
    session->index = (uint32_t)index;
    session->lane.ring_bytes = reply->ring_bytes;
    rc = allocate(pipeline, session, hello->wishes, fds);
    int held = mr_launcher_quiesce(pipeline);
    if (held < 0) {
        pipeline->sessions.stranded = session;
        return held;
    }
    rc = rc < 0 ? rc : clear(&pipeline->device, session);
    rc = rc < 0 ? rc : mr_stages_admit(pipeline, session->index, hello->wishes & MR_SENDS_PACKETS);
    if (rc == 0) {
        reply->exported_bytes = session->exported.bytes;
        set_present(pipeline, session->index, *out = session);
    } else {
        free_session(pipeline, session);
    }
    mr_launcher_resume(pipeline);
    return rc;
}

static bool is_quiet(const mr_pipeline *pipeline, const struct mr_session *session)
{
    struct mr_tally tally = mr_session_tally(pipeline, session->index);
    return mr_verdict_count(&tally) == tally.sequence;
}

bool mr_session_remove(mr_pipeline *pipeline, struct mr_session *session)
{
    if (!is_quiet(pipeline, session) || mr_launcher_quiesce(pipeline) < 0)
        return false;
    bool can_go = is_quiet(pipeline, session); /* only now is the receipt exact */
    if (can_go) {
        set_present(pipeline, session->index, NULL);
        free_session(pipeline, session);
    }
    mr_launcher_resume(pipeline);
    return can_go;
}

void mr_sessions_free(mr_pipeline *pipeline)
{
    for (uint32_t lane = 0; lane < MR_MAX_QUEUES; lane++)
        if (pipeline->sessions.present[lane])
            free_session(pipeline, pipeline->sessions.present[lane]);
    if (pipeline->sessions.stranded)
        free_session(pipeline, pipeline->sessions.stranded);
}
