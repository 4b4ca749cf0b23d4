/* A run of outputs that can be seen as one array: of one size, and evenly spaced in one allocation.
 */
#ifndef MILLRACE_RUNTIME_BATCH_H
#define MILLRACE_RUNTIME_BATCH_H

#include <millrace/millrace.h>

#include <stdbool.h>

struct mr_batch {
    const void *area; /* anything that tells the allocations apart; NULL while it is empty */
    uintptr_t last;
    size_t size, stride;
    bool has_stride;
};

/* Adds the part, unless it does not carry the run on. */
static inline bool mr_batch_add(struct mr_batch *batch, const void *area, struct mr_part part)
{
    uintptr_t at = (uintptr_t)part.data;
    if (!batch->area) {
        *batch = (struct mr_batch){area, at, part.size, part.size, false};
        return true;
    }
    if (area != batch->area || part.size != batch->size || at < batch->last + part.size ||
        (batch->has_stride && at - batch->last != batch->stride))
        return false;
    *batch = (struct mr_batch){area, at, part.size, at - batch->last, true};
    return true;
}

#endif
