/* Puts a pipeline on its device: the kernels, their state, and the plan that they follow. */
#include "client.h"
#include "reader.h"
#include "step.h"
#include "writer.h"

#include <kernels/room.h>

#include <stdlib.h>

#define PRODUCER_THREADS 512

extern const struct mr_kernel mr_producer_kernel;

static int upload(mr_pipeline *pipeline, const void *from, size_t bytes, void *out)
{
    return mr_holdings_upload(&pipeline->holdings, &pipeline->device, from, bytes, out);
}

static uint32_t lane_count(const mr_pipeline *pipeline)
{
    return pipeline->writer_count + pipeline->client_count;
}

static bool keeps_outputs(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        if ((pipeline->readers[i]->what & (MR_READ_OUTPUTS | MR_READ_ON_DEVICE)) == MR_READ_OUTPUTS)
            return false;
    return pipeline->has_device_reader || pipeline->client_count;
}

/* Blocks for each stage. A whole launch has to fit on the device, and by default so do two. */
static uint32_t consumer_blocks(const mr_pipeline *pipeline, uint32_t hop)
{
    const struct mr_device *device = &pipeline->device;
    uint32_t asked = pipeline->settings.blocks, stages = pipeline->chain.count;
    uint32_t usable =
        asked == MR_ALL || device->shares_cores ? device->processors : device->processors / 2;
    uint64_t each = mr_max((usable - mr_min(usable, device->producer_blocks)) / stages, 1);
    if (asked == MR_ALL)
        return (uint32_t)each;
    bool ships = hop == stages && mr_bound_writes(&pipeline->chain.bounds[hop - 1]) &&
                 !keeps_outputs(pipeline);
    return asked ? asked
                 : (uint32_t)mr_min(each, ships ? device->shipper_blocks : device->consumer_blocks);
}

static int write_plan(mr_pipeline *pipeline, const struct mr_plan **out)
{
    uint32_t hops = pipeline->relay.hop_count;
    struct mr_plan plan = {.control = pipeline->control,
                           .hop_count = hops,
                           .lane_count = lane_count(pipeline),
                           .chain = pipeline->chain};
    struct mr_bell *bells = NULL;
    int rc = upload(pipeline, NULL, hops * sizeof *plan.hops, &plan.hops);
    rc = rc < 0 ? rc : upload(pipeline, NULL, sizeof *bells * hops * plan.lane_count, &bells);
    for (uint32_t i = 0; rc == 0 && i < plan.lane_count; i++) {
        plan.lanes[i] = i < pipeline->writer_count
                            ? pipeline->writers[i]->lane.shared
                            : pipeline->clients[i - pipeline->writer_count]->lane;
        plan.lanes[i].device_bells = bells + (size_t)i * hops;
    }
    return rc < 0 ? rc : upload(pipeline, &plan, sizeof plan, out);
}

/* Whether an item may hold several messages when it reaches this stage. */
static bool may_get_several(const mr_pipeline *pipeline, uint32_t stage)
{
    for (uint32_t i = 0; i < stage; i++)
        if (pipeline->steps[i]->branch == pipeline->steps[stage]->branch &&
            mr_step_may_emit_several(pipeline->steps[i]))
            return true;
    return false;
}

static int prepare_consumer(mr_pipeline *pipeline, uint32_t hop)
{
    struct mr_step *step = pipeline->steps[hop - 1];
    const struct mr_stage_info *info = step->stage->info;
    struct mr_launch *launch = &pipeline->relay.launches[hop];
    const struct mr_setup *setup = &step->configuration->setup;
    struct mr_program_request request = {&step->stage->kernel, info->group, info->threads,
                                         setup->workspace_bytes, &pipeline->settings};
    launch->blocks = consumer_blocks(pipeline, hop);
    launch->is_serial = info->key_table_bytes && may_get_several(pipeline, hop - 1);
    launch->keeps_outputs = keeps_outputs(pipeline);
    launch->branch = step->branch;
    if (pipeline->chain.tests >> (hop - 1) & 1)
        launch->routing = step->branch == pipeline->branch_count ? MR_LAST_TEST : MR_TEST;
    launch->part = step->part;
    launch->workspace_bytes = (uint32_t)mr_padded(setup->workspace_bytes);
    launch->source_state_bytes = (uint32_t)mr_padded(setup->source_state_bytes);
    size_t states = (size_t)launch->source_state_bytes * lane_count(pipeline);
    int rc = pipeline->device.ops->load(&request, &pipeline->relay.programs[hop]);
    rc = rc < 0 ? rc : upload(pipeline, NULL, setup->shared_state_bytes, &launch->shared_state);
    rc = rc < 0 ? rc : upload(pipeline, NULL, info->key_table_bytes, &launch->keys);
    rc = rc < 0 ? rc : upload(pipeline, NULL, states, &launch->source_states);
    if (rc == 0)
        rc = mr_holdings_add(&pipeline->holdings, &pipeline->device, MR_ON_DEVICE,
                             sizeof(uint64_t) * MR_JOB_SLOTS * info->threads,
                             &launch->slice_progress);
    if (rc == 0)
        rc = mr_configuration_upload(step->configuration, &pipeline->device, &launch->options);
    return rc < 0 ? mr_fail_in(rc, step->name) : 0;
}

int mr_relay_prepare(mr_pipeline *pipeline)
{
    struct mr_relay *relay = &pipeline->relay;
    struct mr_program_request producer = {&mr_producer_kernel, MR_BLOCK, PRODUCER_THREADS, 0,
                                          &pipeline->settings};
    uint64_t lease_ns = pipeline->settings.lease_ns;
    /* A display's watchdog kills a kernel that stays for a few seconds. */
    if (pipeline->device.has_watchdog)
        lease_ns = lease_ns ? mr_min(lease_ns, 500 * MR_MS) : MR_DEFAULT_LEASE_NS;
    const struct mr_plan *plan = NULL;
    int rc = write_plan(pipeline, &plan);
    for (uint32_t hop = 0; hop < relay->hop_count; hop++)
        relay->launches[hop] = (struct mr_launch){.plan = plan, .lease_ns = lease_ns, .hop = hop};
    relay->launches[0].blocks = pipeline->device.producer_blocks;
    if (pipeline->device.shares_cores && pipeline->settings.blocks > 2)
        relay->launches[0].blocks = 2;
    rc = rc < 0 ? rc : pipeline->device.ops->load(&producer, &relay->programs[0]);
    for (uint32_t hop = 1; rc == 0 && hop < relay->hop_count; hop++)
        rc = prepare_consumer(pipeline, hop);
    return rc < 0 ? rc : mr_roster_prepare(pipeline);
}

void mr_relay_unload(mr_pipeline *pipeline)
{
    if (pipeline->relay.roster.mark)
        pipeline->device.ops->unmark(pipeline->relay.roster.mark);
    for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++)
        if (pipeline->relay.programs[hop])
            pipeline->device.ops->unload(pipeline->relay.programs[hop]);
}
