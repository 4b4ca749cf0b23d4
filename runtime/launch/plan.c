/* Puts a pipeline on its devices: the kernels, their state, and the plan that they follow. */
#include <runtime/queue/mailbox.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>
#include <runtime/stage/instance.h>

#include <kernels/room.h>

#include <stdlib.h>

#define PRODUCER_THREADS 512

extern const struct mr_kernel mr_producer_kernel;

static int upload(mr_pipeline *pipeline, const struct mr_seat *seat, const void *from, size_t bytes,
                  void *out)
{
    return mr_arena_upload(&pipeline->arena, seat->device, from, bytes, out);
}

static bool keeps_outputs(const mr_pipeline *pipeline)
{
    return (pipeline->has_device_reader || pipeline->client_count) &&
           !mr_readers_want_bytes(pipeline);
}

/* How many of the pipeline's devices run on the same processors as this one, itself included. */
static uint32_t sharers(const mr_pipeline *pipeline, const struct mr_seat *seat)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        count += seat->device->shares_cores || pipeline->devices[i].index == seat->device->index;
    return count;
}

/* Blocks for each stage. A whole launch has to fit on the device, and by default so do two. */
static uint32_t consumer_blocks(const mr_pipeline *pipeline, const struct mr_seat *seat,
                                uint32_t hop)
{
    const struct mr_device *device = seat->device;
    uint32_t asked = pipeline->settings.blocks, stages = pipeline->chain.count;
    uint32_t usable =
        asked == MR_ALL || device->shares_cores ? device->processors : device->processors / 2;
    usable /= (uint32_t)mr_max(sharers(pipeline, seat), 1);
    uint64_t each = mr_max((usable - mr_min(usable, device->producer_blocks)) / stages, 1);
    if (asked == MR_ALL)
        return (uint32_t)each;
    bool ships = hop == stages && mr_bound_writes(&pipeline->chain.bounds[hop - 1]) &&
                 !keeps_outputs(pipeline);
    return asked ? asked
                 : (uint32_t)mr_min(each, ships ? device->shipper_blocks : device->consumer_blocks);
}

/* Kernels watch the queues up to the last that is in use, and one at least. */
static uint32_t watched_lanes(const mr_pipeline *pipeline)
{
    uint32_t count = mr_lane_count(pipeline);
    while (count > mr_max(pipeline->writer_count + pipeline->client_count, 1) &&
           !pipeline->sessions.present[count - 1])
        count--;
    return count;
}

/* A vacant queue listens to a bell that nobody rings. */
static struct mr_lane with_bells(const mr_pipeline *pipeline, const struct mr_seat *seat,
                                 uint32_t index, const struct mr_lane *lane)
{
    struct mr_bell *bells = seat->bells + (size_t)index * pipeline->relay.hop_count;
    struct mr_lane view = lane ? *lane : (struct mr_lane){.host_bells = bells};
    view.device_bells = bells;
    return view;
}

static int write_plan(mr_pipeline *pipeline, struct mr_seat *seat)
{
    uint32_t hops = pipeline->relay.hop_count, lanes = mr_lane_count(pipeline);
    int rc = upload(pipeline, seat, NULL, hops * sizeof *seat->hops, &seat->hops);
    rc = rc < 0 ? rc
                : upload(pipeline, seat, NULL, sizeof *seat->bells * hops * lanes, &seat->bells);
    struct mr_plan plan = {.control = seat->control,
                           .hops = seat->hops,
                           .hop_count = hops,
                           .lane_count = watched_lanes(pipeline),
                           .seat = seat->index,
                           .seat_count = pipeline->device_count,
                           .has_guests = pipeline->sessions.capacity > 0,
                           .chain = pipeline->chain};
    for (uint32_t i = 0; rc == 0 && i < lanes; i++) {
        struct mr_lane *lane = &plan.lanes[i];
        if (i < pipeline->writer_count)
            *lane = mr_lane_view(&pipeline->writers[i]->lane, seat->index);
        else if (i - pipeline->writer_count < pipeline->client_count)
            *lane = pipeline->clients[i - pipeline->writer_count]->lane;
        *lane = with_bells(pipeline, seat, i, lane->host_bells ? lane : NULL);
    }
    return rc < 0 ? rc : upload(pipeline, seat, &plan, sizeof plan, &seat->plan);
}

int mr_plan_set_session(mr_pipeline *pipeline, uint32_t index, const struct mr_lane *lane)
{
    const struct mr_seat *seat = pipeline->seats;
    const struct mr_device *device = seat->device;
    const struct mr_lane view = with_bells(pipeline, seat, index, lane);
    uint32_t hops = pipeline->relay.hop_count, count = watched_lanes(pipeline);
    int rc = device->ops->upload(device, &seat->plan->lanes[index], &view, sizeof view);
    rc = rc < 0 ? rc : device->ops->upload(device, &seat->plan->lane_count, &count, sizeof count);
    if (rc < 0 || lane)
        return rc;
    rc = device->ops->upload(device, view.device_bells, NULL, hops * sizeof *view.device_bells);
    for (uint32_t hop = 0; rc == 0 && hop < hops; hop++) {
        struct mr_track *track = &seat->hops[hop].ledger.tracks[index];
        size_t bytes = seat->launches[hop].source_state_bytes;
        rc = device->ops->upload(device, track, NULL, sizeof *track);
        if (rc == 0 && bytes)
            rc = device->ops->upload(device, seat->launches[hop].source_states + index * bytes,
                                     NULL, bytes);
    }
    return rc;
}

/* Whether an item may hold several messages when it reaches this stage. */
static bool may_get_several(const mr_pipeline *pipeline, uint32_t stage)
{
    for (uint32_t i = 0; i < stage; i++)
        if (pipeline->instances[i]->branch == pipeline->instances[stage]->branch &&
            mr_instance_may_emit_several(pipeline->instances[i]))
            return true;
    return false;
}

static int prepare_consumer(mr_pipeline *pipeline, struct mr_seat *seat, uint32_t hop)
{
    struct mr_instance *instance = pipeline->instances[hop - 1];
    const struct mr_stage_info *info = instance->stage->info;
    struct mr_launch *launch = &seat->launches[hop];
    const struct mr_setup *setup = &instance->parameters->setup;
    struct mr_program_request request = {
        &instance->stage->kernel, info->group,         info->threads,
        setup->workspace_bytes,   &pipeline->settings, seat->device};
    launch->blocks = consumer_blocks(pipeline, seat, hop);
    launch->is_serial = info->key_table_bytes && may_get_several(pipeline, hop - 1);
    launch->keeps_outputs = keeps_outputs(pipeline);
    launch->ships_in_turn = !seat->device->shares_cores;
    launch->branch = instance->branch;
    if (pipeline->chain.tests >> (hop - 1) & 1)
        launch->routing = instance->branch == pipeline->branch_count ? MR_LAST_TEST : MR_TEST;
    launch->part = instance->part;
    launch->options = instance->parameters->options[seat->index];
    launch->workspace_bytes = (uint32_t)mr_padded(setup->workspace_bytes);
    launch->source_state_bytes = (uint32_t)mr_padded(setup->source_state_bytes);
    size_t states = (size_t)launch->source_state_bytes * mr_lane_count(pipeline);
    int rc = seat->device->ops->load(&request, &seat->programs[hop]);
    rc = rc < 0 ? rc
                : upload(pipeline, seat, NULL, setup->shared_state_bytes, &launch->shared_state);
    rc = rc < 0 ? rc : upload(pipeline, seat, NULL, info->key_table_bytes, &launch->keys);
    rc = rc < 0 ? rc : upload(pipeline, seat, NULL, states, &launch->source_states);
    if (rc == 0)
        rc = mr_arena_add(&pipeline->arena, seat->device, MR_ON_DEVICE,
                          sizeof(uint64_t) * MR_JOB_SLOTS * info->threads, &launch->slice_progress);
    return rc < 0 ? mr_fail_in(rc, instance->name) : 0;
}

static uint64_t lease_for(const mr_pipeline *pipeline, const struct mr_seat *seat)
{
    uint64_t lease_ns = pipeline->settings.lease_ns;
    /* A display's watchdog kills a kernel that stays for a few seconds. */
    if (seat->device->has_watchdog)
        return lease_ns ? mr_min(lease_ns, 500 * MR_MS) : MR_DEFAULT_LEASE_NS;
    /* A leader gives way to the hops of its own device only, so it could keep another off the GPU.
     */
    bool has_rival = !seat->device->shares_cores && sharers(pipeline, seat) > 1;
    return !lease_ns && has_rival ? MR_DEFAULT_LEASE_NS : lease_ns;
}

static int prepare_seat(mr_pipeline *pipeline, struct mr_seat *seat)
{
    const struct mr_device *device = seat->device;
    struct mr_program_request producer = {&mr_producer_kernel, MR_BLOCK, PRODUCER_THREADS, 0,
                                          &pipeline->settings, device};
    uint64_t lease_ns = lease_for(pipeline, seat);
    int rc = write_plan(pipeline, seat);
    for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++)
        seat->launches[hop] =
            (struct mr_launch){.plan = seat->plan, .lease_ns = lease_ns, .hop = hop};
    seat->launches[0].blocks = device->producer_blocks;
    if (device->shares_cores && pipeline->settings.blocks > 2)
        seat->launches[0].blocks = 2;
    rc = rc < 0 ? rc : device->ops->load(&producer, &seat->programs[0]);
    for (uint32_t hop = 1; rc == 0 && hop < pipeline->relay.hop_count; hop++)
        rc = prepare_consumer(pipeline, seat, hop);
    return rc < 0 ? rc : mr_roster_prepare(pipeline, seat);
}

int mr_seats_prepare(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->chain.count; i++) {
        const struct mr_instance *instance = pipeline->instances[i];
        int rc =
            mr_parameters_upload(instance->parameters, pipeline->devices, pipeline->device_count);
        if (rc < 0)
            return mr_fail_in(rc, instance->name);
    }
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->device_count; i++)
        rc = prepare_seat(pipeline, &pipeline->seats[i]);
    return rc;
}

void mr_seats_unload(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++) {
        const struct mr_seat *seat = &pipeline->seats[i];
        if (seat->roster.mark)
            seat->device->ops->unmark(seat->roster.mark);
        for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++)
            if (seat->programs[hop])
                seat->device->ops->unload(seat->programs[hop]);
    }
}
