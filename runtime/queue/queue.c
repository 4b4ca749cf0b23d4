#include "queue.h"

#include <kernels/bound.h>

#define BYTES_PER_ENTRY 256

struct mr_queue_shape mr_queue_shape(uint32_t ring_bytes, const struct mr_chain *chain,
                                     bool has_flushes)
{
    return (struct mr_queue_shape){
        .ring_bytes = ring_bytes,
        .entries = (uint32_t)mr_min(ring_bytes / BYTES_PER_ENTRY, MR_MAX_ENTRIES),
        .tees = (uint32_t)__builtin_popcount(chain->tees),
        .has_outputs = has_flushes || mr_output_bytes(chain, 1, 2, 1),
    };
}

size_t mr_queue_ring_bytes(struct mr_queue_shape shape)
{
    return (size_t)shape.ring_bytes << shape.has_outputs;
}

/* Lays out arrays one after another, each from the start of a line. With no base it only counts. */
struct layout {
    uint8_t *base;
    size_t bytes;
};

static void *add_array(struct layout *layout, size_t count, size_t size)
{
    void *array = layout->base && count ? layout->base + layout->bytes : NULL;
    layout->bytes += (count * size + 127) & ~(size_t)127;
    return array;
}

static size_t lay_out_host(struct mr_queue_view *view, struct mr_queue_shape shape, uint8_t *host)
{
    struct layout layout = {host, 0};
    view->host_bytes = add_array(&layout, mr_queue_ring_bytes(shape), 1);
    view->eager_bytes = add_array(&layout, shape.has_outputs, MR_EAGER_RING_BYTES);
    view->slots = add_array(&layout, MR_SUBMISSION_SLOTS, sizeof *view->slots);
    view->descriptors = add_array(&layout, shape.entries,
                                  sizeof *view->descriptors + shape.has_addresses * sizeof(void *));
    view->completions =
        add_array(&layout, shape.tees + 1, shape.entries * sizeof *view->completions);
    view->sequences = add_array(&layout, shape.has_sequences, shape.entries * sizeof(uint64_t));
    view->slot_mask = MR_SUBMISSION_SLOTS - 1;
    view->entry_mask = shape.entries - 1;
    view->ring_bytes = shape.ring_bytes;
    return layout.bytes;
}

static size_t lay_out_device(struct mr_queue_view *view, struct mr_queue_shape shape,
                             const struct mr_stages *stages, uint8_t *device)
{
    struct layout layout = {device, 0};
    view->device_bytes = add_array(&layout, mr_queue_ring_bytes(shape), 1);
    view->state = add_array(&layout, 1, sizeof *view->state + stages->source_state_bytes);
    view->turns = add_array(&layout, stages->ordered_count, shape.entries * sizeof *view->turns);
    view->saved = add_array(&layout, shape.entries, sizeof *view->saved);
    view->entry_mask = shape.entries - 1;
    view->ring_bytes = shape.ring_bytes;
    return layout.bytes;
}

size_t mr_queue_host_bytes(struct mr_queue_shape shape)
{
    return lay_out_host(&(struct mr_queue_view){0}, shape, NULL);
}

void mr_queue_lay_out_host(struct mr_queue_view *view, struct mr_queue_shape shape, uint8_t *host)
{
    lay_out_host(view, shape, host);
}

size_t mr_queue_device_bytes(struct mr_queue_shape shape, const struct mr_stages *stages)
{
    return lay_out_device(&(struct mr_queue_view){0}, shape, stages, NULL);
}

void mr_queue_lay_out_device(struct mr_queue_view *view, struct mr_queue_shape shape,
                             const struct mr_stages *stages, uint8_t *device)
{
    lay_out_device(view, shape, stages, device);
}

int mr_queue_allocate_host(struct mr_queue_view *view, struct mr_queue_shape shape,
                           struct mr_arena *arena, const struct mr_device *device)
{
    size_t bytes = mr_queue_host_bytes(shape), ring_bytes = mr_queue_ring_bytes(shape);
    uint8_t *host;
    int rc = mr_arena_add(arena, device, MR_MAPPED, bytes, &host);
    if (rc < 0)
        return rc;
    memset(host + ring_bytes, 0, bytes - ring_bytes);
    mr_queue_lay_out_host(view, shape, host);
    return 0;
}

int mr_queue_allocate_device(struct mr_queue_view *view, struct mr_queue_shape shape,
                             const struct mr_stages *stages, struct mr_arena *arena,
                             const struct mr_device *device)
{
    uint8_t *memory;
    int rc =
        mr_arena_add(arena, device, MR_ON_DEVICE, mr_queue_device_bytes(shape, stages), &memory);
    if (rc < 0)
        return rc;
    mr_queue_lay_out_device(view, shape, stages, memory);
    return device->ops->upload(device, view->state, NULL,
                               (size_t)((uint8_t *)view->saved - (uint8_t *)view->state));
}
