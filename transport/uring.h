/* An io_uring for sockets, where the kernel has one that will do. */
#ifndef MILLRACE_TRANSPORT_URING_H
#define MILLRACE_TRANSPORT_URING_H

#include <liburing.h>
#include <stdbool.h>

struct mr_uring {
    struct io_uring ring;
    bool is_open; /* if not, plain system calls do the work */
};

/* Leaves it closed if io_uring is forbidden, lacks the IORING_SETUP_ `flags`, or is too old. */
void mr_uring_open(struct mr_uring *uring, unsigned entries, unsigned flags);

/* No request may be in flight. It may be called twice. */
void mr_uring_close(struct mr_uring *uring);

#endif
