/* A run of outputs that can be seen as one array: of one size, and evenly spaced in one allocation.
 */
#ifndef MILLRACE_RUNTIME_QUEUE_ROWS_H
#define MILLRACE_RUNTIME_QUEUE_ROWS_H

#include <millrace/millrace.h>

#include <stdbool.h>

struct mr_batch {
    const void *area; /* anything that tells the allocations apart; NULL while it is empty */
    uintptr_t last;
    uint64_t sequence; /* of the last one's input */
    size_t size, stride;
    bool has_stride;
};

/* Adds the part, unless it does not carry the run on. No run steps over an input that made
 * nothing, whose bytes would lie between its rows. */
static inline bool mr_batch_add(struct mr_batch *batch, const void *area, uint64_t sequence,
                                struct mr_part part)
{
    uintptr_t at = (uintptr_t)part.data;
    if (!batch->area) {
        *batch = (struct mr_batch){area, at, sequence, part.size, part.size, false};
        return true;
    }
    if (area != batch->area || sequence > batch->sequence + 1 || part.size != batch->size ||
        at < batch->last + part.size || (batch->has_stride && at - batch->last != batch->stride))
        return false;
    *batch = (struct mr_batch){area, at, sequence, part.size, at - batch->last, true};
    return true;
}

#endif
