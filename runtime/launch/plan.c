#include "plan.h"

#include "launcher.h"

#include <runtime/queue/mailbox.h>
#include <runtime/queue/writer.h>

#include <kernels/bound.h>

#define MOST_WORKERS_PER_PROCESSOR 16 /* on any GPU, of all launches together */
#define MOST_QUEUE_BATCHES 512

extern const struct mr_kernel mr_producer_kernel;

/* ---- Sizes ---- */

/* How many of the pipeline's contexts run on the same processors as this device, its own included.
 */
static uint32_t sharers(const struct mr_devices *devices, const struct mr_device *device)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < devices->count; i++)
        count += device->shares_cores || devices->list[i].index == device->index;
    return (uint32_t)mr_max(count, 1);
}

static uint32_t producer_blocks(const struct mr_path *path, const struct mr_device *device)
{
    return device->shares_cores && path->run->settings.blocks > 2 ? 2 : device->producer_blocks;
}

/* For each stage. A whole launch has to fit on the device, and by default so do two. */
static uint32_t consumer_blocks(const struct mr_path *path, const struct mr_device *device,
                                const struct mr_setup *setup)
{
    uint32_t asked = path->run->settings.blocks, usable = device->processors;
    if (asked && asked != MR_ALL)
        return asked;
    if (!asked && !device->shares_cores)
        usable /= 2;
    usable /= sharers(path->devices, device);
    usable -= (uint32_t)mr_min(usable, device->producer_blocks);
    uint32_t each = (uint32_t)mr_max(usable / mr_max(path->stages->chain.count, 1), 1);
    uint32_t useful = device->shares_cores ? 0 : setup->useful_blocks;
    return asked ? each : (uint32_t)mr_min(each, mr_max(device->consumer_blocks, useful));
}

/* The most that two launches of a kernel have on the device at once. */
static uint32_t resident_workers(const struct mr_device *device, uint32_t blocks, uint32_t group,
                                 uint32_t threads)
{
    uint32_t in_block = device->shares_cores ? 1 : threads / MR_WORKER_THREADS(group, threads);
    return (uint32_t)mr_min(2ULL * blocks * in_block,
                            (uint64_t)MOST_WORKERS_PER_PROCESSOR * device->processors);
}

/* A queue may have enough batches in flight to keep every worker busy, and no more, since a backlog
 * is better left where batches can still grow. A quarter of a ring must hold them all, with those
 * that the producer's workers claim and spread past the limit at once, the headers of shared work,
 * and the tickets that are used up when workers leave. */
static uint32_t size_rings(const struct mr_path *path, struct mr_device_context *context)
{
    const struct mr_device *device = context->device;
    struct mr_plan *plan = &context->plan;
    uint32_t producers =
        resident_workers(device, context->launches[0].blocks, MR_WARP, MR_PRODUCER_THREADS);
    uint32_t most = producers, all = producers;
    for (uint32_t hop = 1; hop < plan->hop_count; hop++) {
        const struct mr_stage_info *info = path->stages->instances[hop - 1]->stage->info;
        uint32_t workers =
            resident_workers(device, context->launches[hop].blocks, info->group, info->threads);
        most = (uint32_t)mr_max(most, workers);
        all += workers;
    }
    plan->most_queue_batches = (uint32_t)mr_min(2 * all / 3 + 4, MOST_QUEUE_BATCHES);
    if (plan->has_absorb) /* a ring's messages then wait in fewer batches, and so in longer ones */
        plan->most_queue_batches = plan->most_queue_batches / 3 + 4;
    uint32_t others = ((1 << MR_SPREAD_BITS) + 1) * producers + 2 * most + MR_POLLED_SLOTS;
    uint32_t slots = 256;
    while (slots / 4 < others + plan->most_queue_batches * 3 / 2)
        slots *= 2;
    plan->most_batches = slots / 4 - others;
    return slots;
}

static uint64_t lease_for(const struct mr_path *path, const struct mr_device *device)
{
    uint64_t lease_ns = path->run->settings.lease_ns;
    /* A display's watchdog kills a kernel that stays for a few seconds. */
    if (device->has_watchdog)
        return lease_ns ? mr_min(lease_ns, 500 * MR_MS) : MR_DEFAULT_LEASE_NS;
    /* A kernel gives way to the hops of its own context only, so it could keep another off. */
    if (!lease_ns && !device->shares_cores && sharers(path->devices, device) > 1)
        return MR_DEFAULT_LEASE_NS;
    return lease_ns;
}

/* ---- The kernels ---- */

/* Fills in what a stage has to know of those before it. */
static void describe_place(const struct mr_stages *stages, uint32_t index, struct mr_launch *launch)
{
    const struct mr_instance *instance = stages->instances[index];
    const struct mr_chain *chain = &stages->chain;
    bool has_keys = instance->stage->info->key_table_bytes;
    launch->is_plain =
        mr_bound_is_plain(&chain->bounds[index]) && (instance->part == 0 || instance->part == -1);
    for (uint32_t i = 0; i < index; i++) {
        const struct mr_instance *earlier = stages->instances[i];
        bool is_plain = mr_bound_is_plain(&chain->bounds[i]);
        launch->turns += earlier->stage->info->keeps_order;
        launch->source_state_at += mr_padded(earlier->first_setup.source_state_bytes);
        if (!earlier->branch || earlier->branch == instance->branch) {
            launch->earlier_stages |= chain->writing & 1U << i;
            launch->is_plain &= is_plain;
            launch->has_several_keys |= has_keys && mr_instance_may_emit_several(earlier);
            launch->locks_source_state |= earlier->first_setup.flush_period_ns != 0;
        } else if (chain->tees) { /* whose part of the buffer may lie before this stage's */
            launch->is_plain &= is_plain && !(chain->writing >> i & 1);
        }
    }
}

/* And what it has to know of its branch. */
static void describe_branch(const struct mr_path *path, uint32_t index, struct mr_launch *launch)
{
    const struct mr_stages *stages = path->stages;
    uint32_t branch = stages->instances[index]->branch;
    launch->branch = mr_branch_mark(stages, branch);
    if (launch->branch && stages->chain.branches >> index & 1) {
        bool is_last_test = branch == stages->branch_count || stages->branches[branch + 1].is_tee;
        launch->routing = is_last_test ? MR_LAST_TEST : MR_TEST;
    }
    launch->is_last = index + 1 == stages->chain.count;
    launch->keeps_trunk = stages->chain.tees && index == stages->branches[0].stage_count;
    launch->completes = launch->is_last || stages->chain.tees >> (index + 1) & 1;
    launch->completion_ring = stages->branches[branch].completion_ring;
    launch->only_part = mr_path_only_part(path, launch->completion_ring);
}

static int make_forks(struct mr_launch *launch, uint64_t task_memory_bytes,
                      const struct mr_device *device, struct mr_arena *arena)
{
    const size_t head_bytes = sizeof(struct mr_shared_fork);
    launch->fork_bytes = head_bytes + (task_memory_bytes + 127) / 128 * 128;
    return mr_arena_upload(arena, device, NULL, launch->fork_bytes * 2 * launch->blocks,
                           &launch->forks);
}

static int load_consumer(const struct mr_path *path, struct mr_device_context *context,
                         uint32_t hop, struct mr_arena *arena)
{
    const struct mr_device *device = context->device;
    const struct mr_instance *instance = path->stages->instances[hop - 1];
    const struct mr_stage_info *info = instance->stage->info;
    const struct mr_setup *setup = &instance->first_setup;
    struct mr_launch *launch = &context->launches[hop];
    const struct mr_program_request request = {
        .kernel = &instance->stage->kernel,
        .threads = info->threads,
        .workspaces = mr_groups_in_block(info->group, info->threads),
        .has_lone_threads = info->group == MR_THREAD,
        .workspace_bytes = setup->workspace_bytes,
        .run = path->run,
        .device = device,
    };
    describe_place(path->stages, hop - 1, launch);
    describe_branch(path, hop - 1, launch);
    launch->blocks = consumer_blocks(path, device, setup);
    launch->part = instance->part;
    launch->version.options = instance->parameters->options[device - path->devices->list];
    launch->workspace_bytes = (uint32_t)mr_padded(setup->workspace_bytes);
    launch->has_state = setup->shared_state_bytes || setup->source_state_bytes ||
                        info->key_table_bytes ||
                        path->stages->chain.tees; /* whose state is the trunk's results */
    launch->left_over = (uint64_t *)instance->left_over;
    launch->report = &instance->reports.of_devices[device - path->devices->list];
    launch->step_above_bytes = setup->step_above_bytes;
    context->plan.may_inline &= !setup->bound.scratch_bytes || setup->scratch_may_move;
    context->plan.has_absorb |= info->has_absorb;
    int rc = device->ops->load(&request, &context->programs[hop]);
    if (rc == 0)
        rc = mr_arena_upload(arena, device, NULL, setup->shared_state_bytes, &launch->shared_state);
    if (rc == 0)
        rc = mr_arena_upload(arena, device, NULL, info->key_table_bytes, &launch->keys);
    if (rc == 0 && info->has_tasks)
        rc = make_forks(launch, setup->task_memory_bytes, device, arena);
    return rc < 0 ? mr_fail_in(rc, instance->name) : 0;
}

static int load_kernels(const struct mr_path *path, struct mr_device_context *context,
                        struct mr_arena *arena)
{
    const struct mr_device *device = context->device;
    const struct mr_program_request producer = {
        .kernel = &mr_producer_kernel,
        .threads = MR_PRODUCER_THREADS,
        .workspaces = MR_PRODUCER_THREADS / MR_WORKER_THREADS(MR_WARP, MR_PRODUCER_THREADS),
        .workspace_bytes = MR_PRODUCER_WORKSPACE_BYTES,
        .run = path->run,
        .device = device,
    };
    for (uint32_t hop = 0; hop < context->plan.hop_count; hop++)
        context->launches[hop] = (struct mr_launch){.hop = hop};
    context->lease_ns = lease_for(path, device);
    context->launches[0].blocks = producer_blocks(path, device);
    int rc = device->ops->load(&producer, &context->programs[0]);
    for (uint32_t hop = 1; rc == 0 && hop < context->plan.hop_count; hop++)
        rc = load_consumer(path, context, hop, arena);
    return rc;
}

/* ---- The start ---- */

static int add_queues(const struct mr_path *path, struct mr_device_context *context,
                      struct mr_arena *arena)
{
    struct mr_queue_view *views = context->plan.queues;
    for (uint32_t i = 0; i < path->writer_count; i++) {
        const mr_writer *writer = path->writers[i];
        struct mr_queue_view *view = &writer->queues[context->device - path->devices->list].view;
        int rc = mr_queue_allocate_device(view, mr_writer_shape(writer), path->stages, arena,
                                          context->device);
        if (rc < 0)
            return rc;
        views[i] = *view;
    }
    for (uint32_t i = 0; i < path->mailbox_count; i++) {
        int rc = mr_mailbox_prepare(path->mailboxes[i], arena);
        if (rc < 0)
            return rc;
        views[path->writer_count + i] = path->mailboxes[i]->view;
    }
    return 0;
}

static int make_rings(const struct mr_path *path, struct mr_device_context *context,
                      struct mr_arena *arena)
{
    struct mr_launch *first = context->launches;
    uint32_t hops = context->plan.hop_count, slots = size_rings(path, context);
    size_t bytes = (size_t)hops * slots * MR_SLOT_VECTORS * sizeof(struct mr_vector);
    int rc = mr_arena_upload(arena, context->device, NULL, bytes, &first->rings);
    if (rc == 0)
        rc = mr_arena_upload(arena, context->device, NULL, sizeof *first->device, &first->device);
    for (struct mr_launch *launch = first; launch < first + hops; launch++) {
        launch->ring_slots = slots;
        launch->rings = first->rings;
        launch->device = first->device;
    }
    return rc;
}

static int make_plan(struct mr_residency *residency, struct mr_device_context *context,
                     struct mr_arena *arena)
{
    const struct mr_path *path = residency->path;
    const struct mr_device *device = context->device;
    struct mr_plan *plan = &context->plan;
    plan->hop_count = residency->hop_count;
    plan->chain = path->stages->chain;
    plan->may_inline = true;
    int rc = load_kernels(path, context, arena);
    if (rc < 0)
        return rc;
    rc = make_rings(path, context, arena);
    if (rc == 0)
        rc = mr_arena_add(arena, device, MR_MAPPED, 2 * sizeof *plan, &context->plans);
    if (rc == 0)
        rc = mr_arena_add_zeros(arena, device, sizeof *plan->control, &plan->control);
    if (rc == 0)
        rc = add_queues(path, context, arena);
    if (rc < 0)
        return rc;
    context->control = plan->control;
    return mr_in_flight_prepare(residency, context, arena);
}

static int upload_stage(const struct mr_devices *devices, struct mr_instance *instance,
                        struct mr_arena *arena)
{
    _Atomic uint64_t *left_over = NULL;
    int rc = mr_parameters_upload(instance->parameters, devices->list, devices->count);
    if (rc == 0)
        rc =
            mr_arena_add_zeros(arena, devices->list, MR_MAX_QUEUES * sizeof *left_over, &left_over);
    if (rc == 0)
        rc = mr_reports_make(&instance->reports, devices, arena);
    if (rc < 0)
        return mr_fail_in(rc, instance->name);
    instance->left_over = left_over;
    return 0;
}

int mr_plans_make(struct mr_residency *residency, struct mr_arena *arena)
{
    struct mr_path *path = residency->path;
    int rc = 0;
    residency->hop_count = path->stages->chain.count + 1;
    for (uint32_t i = 0; rc == 0 && i < path->stages->chain.count; i++)
        rc = upload_stage(path->devices, path->stages->instances[i], arena);
    for (uint32_t i = 0; rc == 0 && i < residency->context_count; i++) {
        residency->contexts[i].device = &path->devices->list[i];
        rc = make_plan(residency, &residency->contexts[i], arena);
    }
    if (rc == 0)
        path->session_counts = residency->contexts->control->sessions;
    return rc;
}

void mr_plans_unload(struct mr_residency *residency)
{
    for (uint32_t i = 0; i < residency->context_count; i++) {
        const struct mr_device_context *context = &residency->contexts[i];
        if (context->in_flight.mark)
            context->device->ops->unmark(context->in_flight.mark);
        for (uint32_t hop = 0; hop < residency->hop_count; hop++)
            if (context->programs[hop])
                context->device->ops->unload(context->programs[hop]);
    }
}

/* ---- Changes ---- */

void mr_plan_set_session(struct mr_residency *residency, uint32_t queue,
                         const struct mr_queue_view *view)
{
    struct mr_device_context *context = residency->contexts;
    pthread_mutex_lock(&residency->plan_mutex);
    context->plan.queues[queue] = view ? *view : (struct mr_queue_view){0};
    context->plan.queues[queue].since_version = ++context->plan.version;
    mr_store_relaxed(&context->cancelled[queue], 0);
    pthread_mutex_unlock(&residency->plan_mutex);
    mr_launcher_wake(residency->launcher);
}

void mr_plan_shut_session(struct mr_residency *residency, uint32_t queue)
{
    struct mr_plan *plan = &residency->contexts->plan;
    pthread_mutex_lock(&residency->plan_mutex);
    plan->version += !(plan->queues[queue].flags & MR_IS_SHUT);
    plan->queues[queue].flags |= MR_IS_SHUT;
    pthread_mutex_unlock(&residency->plan_mutex);
    mr_launcher_wake(residency->launcher);
}

int mr_plans_update(struct mr_residency *residency, uint32_t stage,
                    struct mr_parameters *parameters)
{
    const struct mr_parameters_version *older[MR_MAX_DEVICES];
    for (uint32_t i = 0; i < residency->context_count; i++) {
        const struct mr_device_context *context = &residency->contexts[i];
        int rc = mr_arena_upload(&parameters->arena, context->device,
                                 &context->launches[stage + 1].version, sizeof **older, &older[i]);
        if (rc < 0)
            return rc;
    }
    pthread_mutex_lock(&residency->plan_mutex);
    for (uint32_t i = 0; i < residency->context_count; i++) {
        struct mr_device_context *context = &residency->contexts[i];
        context->launches[stage + 1].version = (struct mr_parameters_version){
            parameters->options[i], older[i], ++context->plan.version};
    }
    pthread_mutex_unlock(&residency->plan_mutex);
    return 0;
}

/* ---- Launches ---- */

uint32_t mr_plan_refresh(struct mr_residency *residency, struct mr_device_context *context)
{
    struct mr_plan *plan = &context->plan;
    struct mr_pool_view pool =
        mr_pool_view(&residency->path->pool, (uint32_t)(context - residency->contexts));
    pthread_mutex_lock(&residency->plan_mutex);
    plan->version += memcmp(&plan->pool, &pool, sizeof pool) != 0;
    plan->pool = pool;
    uint32_t version = plan->version;
    pthread_mutex_unlock(&residency->plan_mutex);
    return version;
}

uint32_t mr_plan_publish(struct mr_residency *residency, struct mr_device_context *context,
                         struct mr_plan *copy)
{
    uint32_t queues = mr_queue_count(residency->path);
    size_t bytes = offsetof(struct mr_plan, queues) + queues * sizeof *copy->queues;
    mr_plan_refresh(residency, context);
    pthread_mutex_lock(&residency->plan_mutex);
    memcpy(copy, &context->plan, bytes);
    for (uint32_t i = 0; i < queues; i++) {
        copy->queues[i].cancelled = mr_load_ordered_sys(&context->cancelled[i]);
        if (copy->queues[i].state && !(copy->queues[i].flags & MR_IS_SHUT))
            copy->open[copy->open_count++] = (uint8_t)i;
    }
    pthread_mutex_unlock(&residency->plan_mutex);
    return (uint32_t)bytes;
}
