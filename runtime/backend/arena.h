/* Memory from any devices that is all given back together. */
#ifndef MILLRACE_RUNTIME_BACKEND_ARENA_H
#define MILLRACE_RUNTIME_BACKEND_ARENA_H

#include "backend.h"

struct mr_arena {
    struct mr_allocation *first;
    _Atomic uint64_t mapped_bytes;
};

/* `out` is the address of a pointer of any type. The memory is not cleared. */
int mr_arena_add(struct mr_arena *arena, const struct mr_device *device, enum mr_memory kind,
                 size_t bytes, void *out);

/* Adds mapped memory that is cleared. */
int mr_arena_add_zeros(struct mr_arena *arena, const struct mr_device *device, size_t bytes,
                       void *out);

/* Adds a copy on the device, or zeros if `from` is NULL. Needs the kernels quiesced. */
int mr_arena_upload(struct mr_arena *arena, const struct mr_device *device, const void *from,
                    size_t bytes, void *out);

/* Makes memory that stays the caller's mapped memory, until the release. */
int mr_arena_pin(struct mr_arena *arena, const struct mr_device *device, struct mr_region region);

/* Needs the kernels quiesced. */
void mr_arena_release(struct mr_arena *arena);

#endif
