#include "loop.h"

#include <runtime/base/error.h>

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#define ENTRIES 256

int mr_loop_open(struct mr_loop *loop)
{
    TAILQ_INIT(&loop->done);
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (loop->epoll_fd < 0)
        return mr_fail(MR_EIO, "cannot make an epoll: %s", mr_strerror(errno));
    return 0;
}

void mr_loop_close(struct mr_loop *loop)
{
    mr_uring_close(&loop->uring);
    if (loop->epoll_fd >= 0)
        close(loop->epoll_fd);
}

static void complete(struct mr_loop *loop, struct mr_transfer *transfer, int result)
{
    transfer->result = result;
    transfer->state = MR_TRANSFER_DONE;
    TAILQ_INSERT_TAIL(&loop->done, transfer, place);
    loop->done_count++;
}

static struct mr_transfer *release(struct mr_loop *loop, struct mr_transfer *transfer)
{
    TAILQ_REMOVE(&loop->done, transfer, place);
    loop->done_count--;
    transfer->state = MR_TRANSFER_IDLE;
    return transfer;
}

/* ---- Through epoll ---- */

static bool watch_once(const struct mr_loop *loop, struct mr_transfer *transfer)
{
    struct epoll_event event = {EPOLLONESHOT | (transfer->is_send ? EPOLLOUT : EPOLLIN),
                                {transfer}};
    return epoll_ctl(loop->epoll_fd, EPOLL_CTL_MOD, transfer->fd, &event) == 0 ||
           epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, transfer->fd, &event) == 0;
}

static void attempt(struct mr_loop *loop, struct mr_transfer *transfer)
{
    ssize_t moved =
        transfer->is_send
            ? send(transfer->fd, transfer->data, transfer->size, MSG_DONTWAIT | MSG_NOSIGNAL)
            : recv(transfer->fd, transfer->data, transfer->size, MSG_DONTWAIT);
    if (moved >= 0 || errno != EAGAIN || !watch_once(loop, transfer))
        complete(loop, transfer, moved < 0 ? -errno : (int)moved);
}

static void turn_plainly(struct mr_loop *loop)
{
    struct epoll_event events[ENTRIES];
    int count = epoll_wait(loop->epoll_fd, events, ENTRIES, 0);
    for (int i = 0; i < count; i++)
        attempt(loop, events[i].data.ptr);
}

/* ---- Through io_uring ---- */

/* What the kernel cannot take at the moment stays queued for the next turn. */
static void turn_uring(struct mr_loop *loop)
{
    struct io_uring *ring = &loop->uring.ring;
    io_uring_submit(ring);
    for (struct io_uring_cqe *completion; io_uring_peek_cqe(ring, &completion) == 0;) {
        struct mr_transfer *transfer = io_uring_cqe_get_data(completion);
        if (transfer)
            complete(loop, transfer, completion->res);
        io_uring_cqe_seen(ring, completion);
    }
}

static struct io_uring_sqe *next_entry(struct mr_loop *loop)
{
    struct io_uring_sqe *entry;
    while (!(entry = io_uring_get_sqe(&loop->uring.ring)))
        turn_uring(loop);
    return entry;
}

static void queue(struct mr_loop *loop, struct mr_transfer *transfer)
{
    struct io_uring_sqe *entry = next_entry(loop);
    if (transfer->is_send)
        io_uring_prep_send(entry, transfer->fd, transfer->data, transfer->size, MSG_NOSIGNAL);
    else
        io_uring_prep_recv(entry, transfer->fd, transfer->data, transfer->size, 0);
    io_uring_sqe_set_data(entry, transfer);
}

static void cancel_in_uring(struct mr_loop *loop, struct mr_transfer *transfer)
{
    struct io_uring_sqe *entry = next_entry(loop);
    io_uring_prep_cancel(entry, transfer, 0);
    io_uring_sqe_set_data(entry, NULL);
    while (transfer->state == MR_TRANSFER_BUSY) {
        io_uring_submit_and_wait(&loop->uring.ring, 1);
        turn_uring(loop);
    }
}

/* ---- Either way ---- */

void mr_loop_begin(struct mr_loop *loop, struct mr_transfer *transfer, void *data, size_t size)
{
    transfer->data = data;
    transfer->size = size;
    transfer->state = MR_TRANSFER_BUSY;
    (mr_uring_try(&loop->uring, ENTRIES, 0) ? queue : attempt)(loop, transfer);
}

size_t mr_loop_turn(struct mr_loop *loop)
{
    (loop->uring.is_open ? turn_uring : turn_plainly)(loop);
    return loop->done_count;
}

int mr_loop_fd(const struct mr_loop *loop)
{
    return loop->uring.is_open ? loop->uring.ring.ring_fd : loop->epoll_fd;
}

struct mr_transfer *mr_loop_take(struct mr_loop *loop)
{
    return release(loop, TAILQ_FIRST(&loop->done));
}

size_t mr_loop_cancel(struct mr_loop *loop, struct mr_transfer *transfer)
{
    if (transfer->state == MR_TRANSFER_IDLE)
        return 0;
    if (transfer->state == MR_TRANSFER_BUSY && loop->uring.is_open) {
        cancel_in_uring(loop, transfer);
    } else if (transfer->state == MR_TRANSFER_BUSY) {
        epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, transfer->fd, NULL);
        complete(loop, transfer, -ECANCELED);
    }
    release(loop, transfer);
    return transfer->result > 0 ? (size_t)transfer->result : 0;
}
