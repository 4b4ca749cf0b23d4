#include "arena.h"

#include <stdlib.h>

struct mr_allocation {
    struct mr_allocation *next;
    const struct mr_device *device;
    enum mr_memory kind;
    void *memory;
    size_t pinned_bytes; /* if the memory is another's */
};

int mr_arena_add(struct mr_arena *arena, const struct mr_device *device, enum mr_memory kind,
                 size_t bytes, void *out)
{
    struct mr_allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = device->ops->allocate(device, kind, mr_max(bytes, 16), &allocation->memory);
    if (rc < 0) {
        free(allocation);
        return rc;
    }
    allocation->device = device;
    allocation->kind = kind;
    allocation->next = arena->first;
    arena->first = allocation;
    arena->mapped_bytes += kind == MR_MAPPED ? bytes : 0;
    memcpy(out, &allocation->memory, sizeof allocation->memory);
    return 0;
}

int mr_arena_add_zeros(struct mr_arena *arena, const struct mr_device *device, size_t bytes,
                       void *out)
{
    int rc = mr_arena_add(arena, device, MR_MAPPED, bytes, out);
    if (rc == 0)
        memset(arena->first->memory, 0, bytes);
    return rc;
}

int mr_arena_upload(struct mr_arena *arena, const struct mr_device *device, const void *from,
                    size_t bytes, void *out)
{
    int rc = mr_arena_add(arena, device, MR_ON_DEVICE, mr_padded(bytes), out);
    if (rc < 0 || bytes == 0)
        return rc;
    return device->ops->upload(device, arena->first->memory, from, bytes);
}

int mr_arena_pin(struct mr_arena *arena, const struct mr_device *device, struct mr_region region)
{
    struct mr_allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = device->ops->pin(device, &region);
    if (rc < 0) {
        free(allocation);
        return rc;
    }
    *allocation =
        (struct mr_allocation){arena->first, device, MR_MAPPED, region.memory, region.bytes};
    arena->first = allocation;
    arena->mapped_bytes += region.bytes;
    return 0;
}

void mr_arena_release(struct mr_arena *arena)
{
    while (arena->first) {
        struct mr_allocation *allocation = arena->first;
        arena->first = allocation->next;
        const struct mr_device *device = allocation->device;
        if (allocation->pinned_bytes)
            device->ops->unpin(device,
                               &(struct mr_region){allocation->memory, allocation->pinned_bytes});
        else
            device->ops->release(device, allocation->kind, allocation->memory);
        free(allocation);
    }
    arena->mapped_bytes = 0;
}
