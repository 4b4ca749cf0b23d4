/* What the server knows of its sessions while they stream, and what it tells the kernels of them.
 */
#include <runtime/launch/launcher.h>

static struct mr_receipt *receipt_of(const mr_pipeline *pipeline, uint32_t lane)
{
    return &pipeline->seats->control->receipts[lane];
}

struct mr_tally mr_session_tally(const mr_pipeline *pipeline, uint32_t lane)
{
    const struct mr_receipt *receipt = receipt_of(pipeline, lane);
    struct mr_tally tally = {0};
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        tally.verdicts[i] = mr_load_acquire(&receipt->verdicts[i]);
    /* Two kernels write a receipt, and the first one's word may come last. */
    tally.sequence = mr_max(mr_load_relaxed(&receipt->admitted), mr_verdict_count(&tally));
    return tally;
}

uint64_t mr_session_finished(const mr_pipeline *pipeline, uint32_t lane)
{
    struct mr_tally tally = mr_session_tally(pipeline, lane);
    return mr_verdict_count(&tally);
}

bool mr_session_is_barred(const mr_pipeline *pipeline, const struct mr_session *session)
{
    return mr_load_relaxed(&receipt_of(pipeline, session->index)->is_barred);
}

static void add_tally(struct mr_tally *sum, struct mr_tally tally)
{
    sum->sequence += tally.sequence;
    mr_tally_add_verdicts(sum, tally);
}

struct mr_tally mr_sessions_tally(const mr_pipeline *pipeline, uint32_t *present)
{
    struct mr_sessions *sessions = (struct mr_sessions *)&pipeline->sessions;
    bool is_sealed = pipeline->phase >= MR_SEALED;
    pthread_mutex_lock(&sessions->mutex);
    struct mr_tally sum = sessions->departed;
    *present = 0;
    for (uint32_t lane = 0; lane < MR_MAX_QUEUES; lane++) {
        if (sessions->present[lane])
            add_tally(&sum, mr_session_tally(pipeline, lane));
        *present += sessions->present[lane] && !is_sealed;
    }
    pthread_mutex_unlock(&sessions->mutex);
    return sum;
}

bool mr_sessions_are_owed(const mr_pipeline *pipeline, uint64_t *accepted)
{
    const struct mr_sessions *sessions = &pipeline->sessions;
    bool is_owed = false;
    for (uint32_t i = 0, lane = sessions->first_lane; i < sessions->capacity; i++, lane++) {
        const struct mr_session *session = sessions->present[lane];
        if (!session)
            continue;
        uint64_t claimed = mr_session_porch(session)->accepted & ~MR_LANE_CLOSED;
        struct mr_tally tally = mr_session_tally(pipeline, lane);
        is_owed |= mr_verdict_count(&tally) < mr_max(claimed, tally.sequence);
        *accepted += claimed;
    }
    return is_owed;
}

void mr_sessions_tell_parking(const mr_pipeline *pipeline, bool is_parked)
{
    const struct mr_sessions *sessions = &pipeline->sessions;
    for (uint32_t i = 0, lane = sessions->first_lane; i < sessions->capacity; i++, lane++)
        if (sessions->present[lane])
            mr_session_porch(sessions->present[lane])->is_parked = is_parked;
}

void mr_session_cancel(mr_pipeline *pipeline, const struct mr_session *session, uint64_t count)
{
    if (mr_atomic_max(&pipeline->seats->control->cancelled[session->index], count) < count)
        mr_relaunch(pipeline);
}

void mr_session_shut_out(mr_pipeline *pipeline, const struct mr_session *session)
{
    uint64_t *lanes = &pipeline->seats->control->shut_lanes, before = mr_load_relaxed(lanes);
    if (before >> session->index & 1)
        return;
    mr_store_relaxed(lanes, before | UINT64_C(1) << session->index);
    mr_relaunch(pipeline);
}

void mr_sessions_set_lane(mr_pipeline *pipeline, uint32_t lane, struct mr_session *session)
{
    struct mr_sessions *sessions = &pipeline->sessions;
    struct mr_control *control = pipeline->seats->control;
    struct mr_receipt *receipt = receipt_of(pipeline, lane);
    pthread_mutex_lock(&sessions->mutex);
    add_tally(&sessions->departed, mr_session_tally(pipeline, lane));
    for (size_t i = 0; i < sizeof *receipt / sizeof(uint64_t); i++)
        mr_store_relaxed((uint64_t *)receipt + i, 0);
    mr_store_relaxed(&control->cancelled[lane], 0);
    mr_store_relaxed(&control->shut_lanes, control->shut_lanes & ~(UINT64_C(1) << lane));
    sessions->present[lane] = session;
    pthread_mutex_unlock(&sessions->mutex);
}
