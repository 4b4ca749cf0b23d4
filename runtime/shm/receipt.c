/* What the server knows of its guests while they stream, and what it tells the kernels of them. */
#include <runtime/keeper.h>

static struct mr_receipt *receipt_of(const mr_pipeline *pipeline, uint32_t lane)
{
    return &pipeline->seats->control->receipts[lane];
}

struct mr_tally mr_guest_tally(const mr_pipeline *pipeline, uint32_t lane)
{
    const struct mr_receipt *receipt = receipt_of(pipeline, lane);
    struct mr_tally tally = {0};
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        tally.verdicts[i] = mr_load_acquire(&receipt->verdicts[i]);
    /* Two kernels write a receipt, and the first one's word may come last. */
    tally.sequence = mr_max(mr_load_relaxed(&receipt->admitted), mr_verdict_count(&tally));
    return tally;
}

uint64_t mr_guest_finished(const mr_pipeline *pipeline, uint32_t lane)
{
    struct mr_tally tally = mr_guest_tally(pipeline, lane);
    return mr_verdict_count(&tally);
}

bool mr_guest_is_barred(const mr_pipeline *pipeline, const struct mr_guest *guest)
{
    return mr_load_relaxed(&receipt_of(pipeline, guest->index)->is_barred);
}

static void add_tally(struct mr_tally *sum, struct mr_tally tally)
{
    sum->sequence += tally.sequence;
    mr_tally_add_verdicts(sum, tally);
}

struct mr_tally mr_guests_tally(const mr_pipeline *pipeline, uint32_t *present)
{
    struct mr_guests *guests = (struct mr_guests *)&pipeline->guests;
    bool is_sealed = pipeline->phase >= MR_SEALED;
    pthread_mutex_lock(&guests->mutex);
    struct mr_tally sum = guests->departed;
    *present = 0;
    for (uint32_t lane = 0; lane < MR_MAX_LANES; lane++) {
        if (guests->present[lane])
            add_tally(&sum, mr_guest_tally(pipeline, lane));
        *present += guests->present[lane] && !is_sealed;
    }
    pthread_mutex_unlock(&guests->mutex);
    return sum;
}

bool mr_guests_are_owed(const mr_pipeline *pipeline, uint64_t *accepted)
{
    const struct mr_guests *guests = &pipeline->guests;
    bool is_owed = false;
    for (uint32_t i = 0, lane = guests->first_lane; i < guests->capacity; i++, lane++) {
        const struct mr_guest *guest = guests->present[lane];
        if (!guest)
            continue;
        uint64_t claimed = mr_guest_porch(guest)->accepted & ~MR_LANE_CLOSED;
        struct mr_tally tally = mr_guest_tally(pipeline, lane);
        is_owed |= mr_verdict_count(&tally) < mr_max(claimed, tally.sequence);
        *accepted += claimed;
    }
    return is_owed;
}

void mr_guests_tell_parking(const mr_pipeline *pipeline, bool is_parked)
{
    const struct mr_guests *guests = &pipeline->guests;
    for (uint32_t i = 0, lane = guests->first_lane; i < guests->capacity; i++, lane++)
        if (guests->present[lane])
            mr_guest_porch(guests->present[lane])->is_parked = is_parked;
}

void mr_guest_cancel(mr_pipeline *pipeline, const struct mr_guest *guest, uint64_t count)
{
    if (mr_atomic_max(&pipeline->seats->control->cancelled[guest->index], count) < count)
        mr_keeper_renew(pipeline);
}

void mr_guest_shut_out(mr_pipeline *pipeline, const struct mr_guest *guest)
{
    uint64_t *lanes = &pipeline->seats->control->shut_lanes, before = mr_load_relaxed(lanes);
    if (before >> guest->index & 1)
        return;
    mr_store_relaxed(lanes, before | UINT64_C(1) << guest->index);
    mr_keeper_renew(pipeline);
}

void mr_guests_set_lane(mr_pipeline *pipeline, uint32_t lane, struct mr_guest *guest)
{
    struct mr_guests *guests = &pipeline->guests;
    struct mr_control *control = pipeline->seats->control;
    struct mr_receipt *receipt = receipt_of(pipeline, lane);
    pthread_mutex_lock(&guests->mutex);
    add_tally(&guests->departed, mr_guest_tally(pipeline, lane));
    for (size_t i = 0; i < sizeof *receipt / sizeof(uint64_t); i++)
        mr_store_relaxed((uint64_t *)receipt + i, 0);
    mr_store_relaxed(&control->cancelled[lane], 0);
    mr_store_relaxed(&control->shut_lanes, control->shut_lanes & ~(UINT64_C(1) << lane));
    guests->present[lane] = guest;
    pthread_mutex_unlock(&guests->mutex);
}
