/* Makes and frees guests' lanes. */
#include <runtime/keeper.h>
#include <runtime/step.h>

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

static int check_steps(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->chain.count; i++) {
        const struct mr_step *step = pipeline->steps[i];
        /* A stage that takes samples counts those that it is left with. */
        if (step->stage->info->has_flush && !step->first_setup.sample_type)
            return mr_fail(
                MR_EINVAL,
                "%s: it cannot serve shm clients, since its flush would reach none of them",
                step->name);
        if ((step->first_setup.shared_state_bytes || step->stage->info->key_table_bytes) &&
            !pipeline->guests.may_share_state)
            return mr_fail(
                MR_EINVAL,
                "%s: its state would show shm clients one another's data; to allow that, "
                "add share_state to the server's spec",
                step->name);
    }
    return 0;
}

int mr_guests_prepare(mr_pipeline *pipeline)
{
    struct mr_guests *guests = &pipeline->guests;
    uint32_t ring_bytes;
    if (!guests->max_bytes)
        return 0;
    /* A free would wait for the client's kernel, and that for the kernels which the free retires.
     */
    if (pipeline->client_count)
        return mr_fail(MR_EINVAL, "a pipeline cannot serve both kernels and shm clients");
    guests->first_lane = pipeline->writer_count;
    if (guests->first_lane >= MR_MAX_LANES)
        return mr_fail(MR_EINVAL, "the sources take all %d lanes, and leave none for shm clients",
                       MR_MAX_LANES);
    guests->capacity = (uint32_t)mr_min(guests->capacity, MR_MAX_LANES - guests->first_lane);
    int rc = check_steps(pipeline);
    return rc < 0 ? rc : size_ring(pipeline, guests->max_bytes, &ring_bytes);
}

/* Needs the keeper's hold. */
static void free_guest(mr_pipeline *pipeline, struct mr_guest *guest)
{
    const struct mr_device *device = &pipeline->device;
    if (guest->is_pinned) {
        device->ops->unpin(device, &guest->shared);
        pipeline->guests.pinned_bytes -= guest->shared.bytes;
    }
    mr_region_unmap(&guest->shared);
    if (guest->exported.memory)
        device->ops->unshare(device, &guest->exported);
    if (guest->lane.device_bytes)
        device->ops->release(device, MR_ON_DEVICE, guest->lane.device_bytes);
    free(guest);
}

/* None of this waits for kernels, so the others stream on meanwhile. */
static int allocate(mr_pipeline *pipeline, struct mr_guest *guest, uint64_t wishes, int *fds)
{
    const struct mr_device *device = &pipeline->device;
    struct mr_lane *lane = &guest->lane;
    struct mr_lane_sizes sizes = mr_lane_measure(lane->ring_bytes, &pipeline->chain, false, 1);
    guest->device_size = sizes.device_bytes + sizeof(struct mr_account) +
                         2 * sizes.entries * sizeof(struct mr_extents);
    void *mirror;
    int rc = mr_region_make(MR_PORCH_BYTES + sizes.host_bytes, &guest->shared, &fds[0]);
    rc = rc < 0 ? rc : device->ops->pin(device, &guest->shared);
    guest->is_pinned = rc == 0;
    pipeline->guests.pinned_bytes += rc == 0 ? guest->shared.bytes : 0;
    rc = rc < 0 ? rc : device->ops->allocate(device, MR_ON_DEVICE, guest->device_size, &mirror);
    if (rc < 0)
        return rc;
    mr_lane_lay_out(lane, sizes, (uint8_t *)guest->shared.memory + MR_PORCH_BYTES, mirror);
    lane->account = (struct mr_account *)(lane->device_bytes + sizes.device_bytes);
    if (wishes & MR_WANTS_EXPORT)
        rc = device->ops->share(device, sizes.ring_bytes, &guest->exported, &fds[1]);
    guest->account.exported = guest->exported.memory;
    guest->account.keeps_outputs = (wishes & MR_WANTS_NO_BYTES) != 0;
    mr_guest_porch(guest)->is_parked = true;
    return rc;
}

static void set_present(mr_pipeline *pipeline, uint32_t lane, struct mr_guest *guest)
{
    mr_guests_set_lane(pipeline, lane, guest);
    /* With the plan half written, no kernel may run again. */
    int rc = mr_plan_set_guest(pipeline, lane, guest ? &guest->lane : NULL);
    if (rc < 0)
        mr_pipeline_fail(pipeline, rc, MR_HALTING);
}

/* Device memory comes with its last owner's bytes. */
static int clear(const struct mr_device *device, const struct mr_guest *guest)
{
    const struct mr_lane *lane = &guest->lane;
    int rc = device->ops->upload(device, lane->device_bytes, NULL, guest->device_size);
    if (rc == 0 && guest->exported.memory)
        rc = device->ops->upload(device, guest->exported.memory, NULL, guest->exported.bytes);
    return rc < 0
               ? rc
               : device->ops->upload(device, lane->account, &guest->account, sizeof guest->account);
}

static int find_vacancy(const struct mr_guests *guests)
{
    for (uint32_t i = 0; i < guests->capacity; i++)
        if (!guests->present[guests->first_lane + i])
            return (int)(guests->first_lane + i);
    return mr_fail(MR_EAGAIN, "the server has all the %u clients that it takes", guests->capacity);
}

static int free_stranded(mr_pipeline *pipeline)
{
    struct mr_guest *guest = pipeline->guests.stranded;
    int rc = guest ? mr_keeper_hold(pipeline) : 0;
    if (guest && rc == 0) {
        free_guest(pipeline, guest);
        pipeline->guests.stranded = NULL;
        mr_keeper_resume(pipeline);
    }
    return rc;
}

int mr_guest_admit(mr_pipeline *pipeline, const struct mr_hello *hello, struct mr_welcome *welcome,
                   int fds[MR_WIRE_FDS], struct mr_guest **out)
{
    int index = find_vacancy(&pipeline->guests);
    int rc = index < 0 ? index : size_ring(pipeline, welcome->max_bytes, &welcome->ring_bytes);
    rc = rc < 0 ? rc : free_stranded(pipeline);
    struct mr_guest *guest = rc < 0 ? NULL : mr_allocate_lines(sizeof *guest);
    if (!guest)
        return rc < 0 ? rc : mr_fail(MR_ENOMEM, "no memory for a client");
    guest->index = (uint32_t)index;
    guest->lane.ring_bytes = welcome->ring_bytes;
    rc = allocate(pipeline, guest, hello->wishes, fds);
    int held = mr_keeper_hold(pipeline);
    if (held < 0) {
        pipeline->guests.stranded = guest;
        return held;
    }
    rc = rc < 0 ? rc : clear(&pipeline->device, guest);
    rc = rc < 0 ? rc : mr_steps_admit(pipeline, guest->index, hello->wishes & MR_SENDS_PACKETS);
    if (rc == 0) {
        welcome->exported_bytes = guest->exported.bytes;
        set_present(pipeline, guest->index, *out = guest);
    } else {
        free_guest(pipeline, guest);
    }
    mr_keeper_resume(pipeline);
    return rc;
}

static bool is_quiet(const mr_pipeline *pipeline, const struct mr_guest *guest)
{
    struct mr_tally tally = mr_guest_tally(pipeline, guest->index);
    return mr_verdict_count(&tally) == tally.sequence;
}

bool mr_guest_remove(mr_pipeline *pipeline, struct mr_guest *guest)
{
    if (!is_quiet(pipeline, guest) || mr_keeper_hold(pipeline) < 0)
        return false;
    bool can_go = is_quiet(pipeline, guest); /* only now is the receipt exact */
    if (can_go) {
        set_present(pipeline, guest->index, NULL);
        free_guest(pipeline, guest);
    }
    mr_keeper_resume(pipeline);
    return can_go;
}

void mr_guests_free(mr_pipeline *pipeline)
{
    for (uint32_t lane = 0; lane < MR_MAX_LANES; lane++)
        if (pipeline->guests.present[lane])
            free_guest(pipeline, pipeline->guests.present[lane]);
    if (pipeline->guests.stranded)
        free_guest(pipeline, pipeline->guests.stranded);
}
