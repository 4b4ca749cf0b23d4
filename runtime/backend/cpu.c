/* The cpu back end: teams of threads stand in for blocks, and run the kernels' own source.
 * As on a GPU, only so many blocks are resident at once, and the rest wait their turn. */
#include "backend.h"

#include <stdio.h>
#include <stdlib.h>

#define LEAST_RESIDENT_BLOCKS 4

struct member {
    pthread_t thread;
    struct grid *grid;
    struct mr_group group;
    void *memory;
};

enum gate { CLOSED, OPEN, CANCELLED };

/* One launch. */
struct grid {
    const struct mr_program *program;
    struct mr_launch launch;
    uint64_t gate, blocks_begun, threads_ended;
    uint32_t thread_count;
    struct member *members;
    uint8_t *memory;
};

struct mr_program {
    struct mr_kernel kernel;
    size_t block_bytes; /* an mr_team, then the kernel's memory */
    uint32_t width, resident_blocks;
    cpu_set_t cpus;
    struct grid sides[2];
};

static size_t rounded(size_t bytes)
{
    return (bytes + 255) & ~(size_t)255;
}

static uint32_t core_count(void)
{
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (uint32_t)CPU_COUNT(&cpus) : 1;
}

static int cpu_open(struct mr_device *device)
{
    device->processors = core_count();
    device->producer_blocks = 1;
    device->consumer_blocks = (uint32_t)mr_min(mr_max(device->processors / 3, 1), 5);
    device->shares_cores = true;
    snprintf(device->name, sizeof device->name, "%u cores", device->processors);
    return 0;
}

static int cpu_allocate(const struct mr_device *device, enum mr_memory kind, size_t bytes,
                        void **out)
{
    (void)device, (void)kind;
    *out = aligned_alloc(256, rounded(bytes));
    return *out ? 0 : mr_fail(MR_ENOMEM, "no memory for %zu bytes", bytes);
}

static void cpu_release(const struct mr_device *device, enum mr_memory kind, void *memory)
{
    (void)device, (void)kind;
    free(memory);
}

static int cpu_upload(const struct mr_device *device, void *to, const void *from, size_t bytes)
{
    (void)device;
    if (from)
        memcpy(to, from, bytes);
    else
        memset(to, 0, bytes);
    return 0;
}

static int cpu_pin(const struct mr_device *device, const struct mr_region *region)
{
    (void)device, (void)region;
    return 0;
}

static void cpu_unpin(const struct mr_device *device, const struct mr_region *region)
{
    (void)device, (void)region;
}

static int cpu_share(const struct mr_device *device, size_t bytes, struct mr_region *out, int *fd)
{
    (void)device;
    return *fd < 0 ? mr_region_make(bytes, out, fd) : mr_region_map(*fd, bytes, out);
}

static void cpu_unshare(const struct mr_device *device, struct mr_region *region)
{
    (void)device;
    mr_region_unmap(region);
}

static void cpu_unload(struct mr_program *program)
{
    for (unsigned side = 0; side < 2; side++) {
        free(program->sides[side].members);
        free(program->sides[side].memory);
    }
    free(program);
}

static int cpu_load(const struct mr_program_request *request, struct mr_program **out)
{
    if (!request->kernel->on_cpu)
        return mr_fail(MR_EINVAL, "it was compiled for the cuda back end only");
    struct mr_program *program = calloc(1, sizeof *program);
    if (!program)
        return mr_fail(MR_ENOMEM, "no memory for a kernel");
    program->kernel = *request->kernel;
    program->cpus = request->settings->cpus;
    program->width = (uint32_t)mr_min(request->settings->cpu_width, request->threads);
    program->resident_blocks = (uint32_t)mr_max(core_count(), LEAST_RESIDENT_BLOCKS);
    program->block_bytes =
        rounded(sizeof(struct mr_team)) +
        rounded(program->kernel.memory_bytes + (request->has_lone_threads ? program->width : 1) *
                                                   mr_padded(request->workspace_bytes));
    for (struct grid *grid = program->sides; grid < program->sides + 2; grid++) {
        grid->program = program;
        grid->members =
            calloc((size_t)program->resident_blocks * program->width, sizeof *grid->members);
        grid->memory = aligned_alloc(256, program->resident_blocks * program->block_bytes);
        if (!grid->members || !grid->memory) {
            cpu_unload(program);
            return mr_fail(MR_ENOMEM, "no memory for a kernel's blocks");
        }
    }
    *out = program;
    return 0;
}

static bool begin_block(struct grid *grid, struct mr_group group)
{
    return mr_group_any(group, group.lane == 0 &&
                                   mr_atomic_add(&grid->blocks_begun, 1) < grid->launch.blocks);
}

static void *member_main(void *argument)
{
    struct member *member = argument;
    struct grid *grid = member->grid;
    for (uint32_t spins = 0; mr_load_acquire(&grid->gate) == CLOSED; spins++)
        mr_pause(spins);
    while (mr_load_relaxed(&grid->gate) == OPEN && begin_block(grid, member->group))
        grid->program->kernel.on_cpu(&grid->launch, member->group, member->memory);
    mr_atomic_arrive(&grid->threads_ended);
    return NULL;
}

static int cpu_launch(struct mr_program *program, const struct mr_launch *launch)
{
    struct grid *grid = &program->sides[launch->number % 2];
    uint32_t width = program->width;
    uint64_t threads = mr_min(launch->blocks, program->resident_blocks) * width;
    grid->launch = *launch;
    grid->gate = CLOSED;
    grid->blocks_begun = grid->threads_ended = 0;
    int rc = 0;
    for (uint32_t i = 0; i < threads && rc == 0; i++) {
        uint8_t *memory = grid->memory + i / width * program->block_bytes;
        struct mr_team *team = memset(memory, 0, sizeof *team);
        struct member *member = &grid->members[i];
        member->grid = grid;
        member->group = (struct mr_group){MR_BLOCK, i % width, width, team};
        member->memory = memory + rounded(sizeof *team);
        rc = mr_thread_start(&member->thread, NULL, &program->cpus, member_main, member);
        grid->thread_count += rc == 0;
    }
    /* A team that lacks a thread would wait at its first barrier for ever. */
    mr_store_release(&grid->gate, rc == 0 ? OPEN : CANCELLED);
    return rc;
}

static int cpu_is_running(struct mr_program *program, unsigned side)
{
    struct grid *grid = &program->sides[side];
    if (mr_load_acquire(&grid->threads_ended) < grid->thread_count)
        return 1;
    while (grid->thread_count)
        pthread_join(grid->members[--grid->thread_count].thread, NULL);
    return 0;
}

/* The application has no streams here: what it has asked for is done. */
static int cpu_mark(const struct mr_device *device, void *stream, struct mr_mark **mark)
{
    (void)device, (void)stream, (void)mark;
    return 0;
}

static int cpu_peek(const struct mr_device *device, uint64_t *to, const uint64_t *from,
                    size_t bytes, struct mr_mark **mark)
{
    (void)device, (void)mark;
    for (size_t i = 0; i < bytes / sizeof *to; i++)
        to[i] = mr_load_relaxed(&from[i]);
    return 0;
}

static bool cpu_has_passed(struct mr_mark *mark)
{
    (void)mark;
    return true;
}

const struct mr_backend_ops mr_cpu_backend = {
    .name = "cpu",
    .open = cpu_open,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .upload = cpu_upload,
    .pin = cpu_pin,
    .unpin = cpu_unpin,
    .share = cpu_share,
    .unshare = cpu_unshare,
    .load = cpu_load,
    .unload = cpu_unload,
    .launch = cpu_launch,
    .is_running = cpu_is_running,
    .mark = cpu_mark,
    .peek = cpu_peek,
    .has_passed = cpu_has_passed,
};
