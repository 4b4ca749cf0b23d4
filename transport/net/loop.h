/* Sends and receives on many stream sockets at once, without blocking the caller: through io_uring,
 * or through epoll and plain calls where that is missing or forbidden. */
#ifndef MILLRACE_TRANSPORT_LOOP_H
#define MILLRACE_TRANSPORT_LOOP_H

#include "uring.h"

#include <sys/queue.h>

enum mr_transfer_state { MR_TRANSFER_IDLE, MR_TRANSFER_BUSY, MR_TRANSFER_DONE };

/* A socket has one transfer at a time, so its bytes stay in order. */
struct mr_transfer {
    int fd;
    bool is_send;
    void *data;
    size_t size;
    int result; /* the bytes moved, which may be fewer than `size`, or a negative errno */
    enum mr_transfer_state state;
    TAILQ_ENTRY(mr_transfer) place;
};

struct mr_loop {
    struct mr_uring uring;
    int epoll_fd;
    TAILQ_HEAD(, mr_transfer) done;
    size_t done_count;
};

/* Close it even if this fails. */
int mr_loop_open(struct mr_loop *loop);

/* Every transfer must be idle. */
void mr_loop_close(struct mr_loop *loop);

/* The transfer and its bytes are the loop's until it is taken or cancelled. */
void mr_loop_begin(struct mr_loop *loop, struct mr_transfer *transfer, void *data, size_t size);

/* Moves transfers along, and returns how many can be taken. */
size_t mr_loop_turn(struct mr_loop *loop);

/* After a turn that found nothing, this is readable when the next may find something. */
int mr_loop_fd(const struct mr_loop *loop);

/* Takes the transfer that has been done for longest, so that every socket gets its turn. */
struct mr_transfer *mr_loop_take(struct mr_loop *loop);

/* Makes a transfer idle, and returns the bytes that it had moved. */
size_t mr_loop_cancel(struct mr_loop *loop, struct mr_transfer *transfer);

#endif
