#include "uring.h"

#include <stdatomic.h>

/* liburing maps and unmaps by raw system calls, which ThreadSanitizer does not see. This count
 * shows it that one thread's ring had ended before another's got the same addresses. */
static atomic_uint changes;

bool mr_uring_try(struct mr_uring *uring, unsigned entries, unsigned flags)
{
    if (uring->is_tried)
        return uring->is_open;
    uring->is_tried = true;
    uring->is_open = io_uring_queue_init(entries, &uring->ring, flags) == 0;
    changes++;
    /* Without fast poll, each waiting socket takes a kernel thread; a kernel that has it can also
     * use a file's own position. A filter may let a ring be made and forbid entering it. */
    if (uring->is_open &&
        (!(uring->ring.features & IORING_FEAT_FAST_POLL) || io_uring_get_events(&uring->ring) < 0))
        mr_uring_close(uring);
    return uring->is_open;
}

void mr_uring_close(struct mr_uring *uring)
{
    changes++;
    if (uring->is_open)
        io_uring_queue_exit(&uring->ring);
    uring->is_open = false;
}
