/* A run of outputs that can be seen as one array: of one size, and evenly spaced in one allocation.
 */
#ifndef MILLRACE_RUNTIME_QUEUE_ROWS_H
#define MILLRACE_RUNTIME_QUEUE_ROWS_H

#include <millrace/millrace.h>

#include <stdbool.h>

struct mr_rows {
    const void *area; /* anything that tells the allocations apart; NULL while it is empty */
    uintptr_t last;
    uint64_t sequence; /* of the last one's input */
    size_t size, stride;
    bool has_stride;
};

/* Adds the part, unless it does not carry the run on. No run steps over an input that made
 * nothing, whose bytes would lie between its rows. */
static inline bool mr_rows_add(struct mr_rows *rows, const void *area, uint64_t sequence,
                               struct mr_part part)
{
    uintptr_t at = (uintptr_t)part.data;
    if (!rows->area) {
        *rows = (struct mr_rows){area, at, sequence, part.size, part.size, false};
        return true;
    }
    if (area != rows->area || sequence > rows->sequence + 1 || part.size != rows->size ||
        at < rows->last + part.size || (rows->has_stride && at - rows->last != rows->stride))
        return false;
    *rows = (struct mr_rows){area, at, sequence, part.size, at - rows->last, true};
    return true;
}

#endif
