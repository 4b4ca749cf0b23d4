#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_TRANSFER_BYTES (1U << 30)
#define REOPEN_NS (20 * MR_MS)

enum request { TRANSFER = 1, CANCEL };

static int fail_on_path(const struct mr_channel *channel, int error)
{
    return mr_fail(MR_EINVAL, "cannot %s '%s': %s", channel->is_output ? "write" : "read",
                   channel->path, mr_strerror(error));
}

/* An inherited file need not be at its start, and some of the kernel's own cannot seek. */
static off_t position(const struct mr_channel *channel)
{
    off_t at = lseek(channel->fd, 0, SEEK_CUR);
    return at < 0 && (errno == ESPIPE || errno == EINVAL) ? 0 : at;
}

/* Devices and sockets are not claimed: a terminal is both input and output. */
static int inspect(struct mr_channel *channel, struct mr_port *port)
{
    struct stat file;
    if ((channel->fd < 0 ? stat(channel->path, &file) : fstat(channel->fd, &file)) < 0)
        return fail_on_path(channel, errno);
    if (S_ISDIR(file.st_mode))
        return fail_on_path(channel, EISDIR);
    channel->is_regular = S_ISREG(file.st_mode);
    channel->is_pipe = S_ISFIFO(file.st_mode);
    if (!channel->is_regular && !channel->is_pipe)
        return channel->fd < 0 ? fail_on_path(channel, ENXIO) : 0;
    off_t at = channel->is_regular ? position(channel) : 0;
    if (at < 0)
        return fail_on_path(channel, errno);
    if (channel->is_regular)
        channel->total_bytes = (uint64_t)file.st_size - mr_min(file.st_size, at);
    bool is_shared = channel->is_regular && channel->is_ours && !channel->is_output;
    return mr_port_claim_file(port, &file, is_shared);
}

/* Opening a named pipe would wait for its other end. Returns 0 or an errno. */
static int open_path(struct mr_channel *channel, int flags)
{
    channel->fd = open(channel->path, flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
    if (channel->fd < 0)
        return errno;
    channel->is_ours = true;
    fcntl(channel->fd, F_SETFL, 0);
    return 0;
}

int mr_channel_open(struct mr_channel *channel, struct mr_port *port, const char *path)
{
    *channel = (struct mr_channel){.fd = -1, .path = strdup(path), .is_output = port->kind->sink};
    if (!channel->path)
        return mr_fail(MR_ENOMEM, "no memory");
    if (strcmp(path, "-") == 0) {
        channel->fd = channel->is_output ? STDOUT_FILENO : STDIN_FILENO;
        return inspect(channel, port);
    }
    int error = open_path(channel, channel->is_output ? O_WRONLY : O_RDONLY);
    if (channel->is_output && error == ENOENT)
        return mr_port_claim_path(port, path);
    bool lacks_reader = error == ENXIO;
    return error && !lacks_reader ? fail_on_path(channel, error) : inspect(channel, port);
}

int mr_channel_create(struct mr_channel *channel, struct mr_port *port)
{
    if (channel->fd >= 0 || channel->is_pipe)
        return 0;
    int error = open_path(channel, O_WRONLY | O_CREAT);
    return error ? fail_on_path(channel, error) : inspect(channel, port);
}

int mr_channel_empty(struct mr_channel *channel)
{
    if (channel->is_ours && channel->is_regular && ftruncate(channel->fd, 0) < 0)
        return fail_on_path(channel, errno);
    return 0;
}

/* The files of /proc have no size, and some lose what is read from them. */
ssize_t mr_channel_peek(const struct mr_channel *channel, void *data, size_t size)
{
    if (!channel->total_bytes)
        return 0;
    off_t at = position(channel);
    ssize_t got = at < 0 ? -1 : pread(channel->fd, data, size, at);
    return got < 0 ? fail_on_path(channel, errno) : got;
}

/* Made by the thread that uses it: requests die with the thread that submitted them.
 * io_uring neither locks a file's position nor advances it after a write that a full disk cut
 * short. So our own files go by offset, and an inherited one, as in `>log 2>&1`, by plain calls. */
static void try_ring(struct mr_channel *channel)
{
    channel->has_tried_ring = true;
    if (channel->is_regular && !channel->is_ours)
        return;
    channel->has_ring = io_uring_queue_init(2, &channel->ring, 0) == 0;
    if (channel->has_ring && !(channel->ring.features & IORING_FEAT_RW_CUR_POS)) {
        io_uring_queue_exit(&channel->ring);
        channel->has_ring = false;
    }
}

static bool is_ready(const struct mr_channel *channel)
{
    return channel->is_regular ||
           mr_poll_until(channel->fd, channel->is_output ? POLLOUT : POLLIN, -1, 0);
}

/* These return bytes or a negative errno. */
static int64_t transfer_plainly(const struct mr_channel *channel, void *data, size_t size)
{
    /* A pipe that polls as writable promises room for PIPE_BUF bytes, and no more. */
    if (channel->is_output && !channel->is_regular)
        size = mr_min(size, PIPE_BUF);
    ssize_t moved =
        channel->is_output ? write(channel->fd, data, size) : read(channel->fd, data, size);
    return moved < 0 ? -errno : moved;
}

static int64_t reap(struct mr_channel *channel, bool waits)
{
    struct io_uring_cqe *completion;
    while ((waits ? io_uring_wait_cqe : io_uring_peek_cqe)(&channel->ring, &completion) == 0) {
        int result = completion->res;
        bool is_transfer = completion->user_data == TRANSFER;
        io_uring_cqe_seen(&channel->ring, completion);
        if (is_transfer) {
            channel->is_submitted = false;
            return result;
        }
    }
    return -EAGAIN;
}

static int64_t submit(struct mr_channel *channel, void *data, size_t size)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&channel->ring);
    uint64_t offset = channel->is_regular ? channel->offset : UINT64_MAX;
    if (channel->is_output)
        io_uring_prep_write(entry, channel->fd, data, (unsigned)size, offset);
    else
        io_uring_prep_read(entry, channel->fd, data, (unsigned)size, offset);
    entry->user_data = TRANSFER;
    if (io_uring_submit(&channel->ring) == 1) {
        channel->is_submitted = true;
        return reap(channel, false);
    }
    io_uring_queue_exit(&channel->ring);
    channel->has_ring = false;
    return channel->is_regular && lseek(channel->fd, (off_t)offset, SEEK_SET) < 0 ? -errno
                                                                                  : -EAGAIN;
}

int64_t mr_channel_transfer(struct mr_channel *channel, void *data, size_t size)
{
    if (channel->fd < 0 && open_path(channel, O_WRONLY) != 0)
        return MR_EAGAIN;
    if (!channel->has_tried_ring)
        try_ring(channel);
    size = mr_min(size, MAX_TRANSFER_BYTES);
    int64_t moved = -EAGAIN;
    if (channel->is_submitted)
        moved = reap(channel, false);
    else if (is_ready(channel)) /* a named pipe reads as ended until its writer has come */
        moved =
            channel->has_ring ? submit(channel, data, size) : transfer_plainly(channel, data, size);
    if (moved == -EAGAIN || moved == -EINTR)
        return MR_EAGAIN;
    if (moved < 0)
        return mr_fail(MR_EIO, "cannot %s: %s", channel->is_output ? "write" : "read",
                       mr_strerror((int)-moved));
    channel->offset += (uint64_t)moved;
    return moved;
}

void mr_channel_wait(struct mr_channel *channel, int stop_fd, uint64_t deadline_ns)
{
    if (channel->fd < 0)
        mr_poll_until(-1, 0, stop_fd, mr_min(deadline_ns, mr_clock_ns() + REOPEN_NS));
    else if (channel->is_submitted)
        mr_poll_until(channel->ring.ring_fd, POLLIN, stop_fd, deadline_ns);
    else
        mr_poll_until(channel->fd, channel->is_output ? POLLOUT : POLLIN, stop_fd, deadline_ns);
}

size_t mr_channel_cancel(struct mr_channel *channel)
{
    int64_t moved = 0;
    if (channel->is_submitted) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&channel->ring);
        io_uring_prep_cancel64(entry, TRANSFER, 0);
        entry->user_data = CANCEL;
        io_uring_submit(&channel->ring);
    }
    while (channel->is_submitted)
        moved = reap(channel, true);
    return moved > 0 ? (size_t)moved : 0;
}

int mr_channel_close(struct mr_channel *channel)
{
    mr_channel_cancel(channel);
    if (channel->has_ring)
        io_uring_queue_exit(&channel->ring);
    int error = channel->is_ours && close(channel->fd) < 0 ? errno : 0;
    free(channel->path);
    *channel = (struct mr_channel){.fd = -1};
    return error ? mr_fail(MR_EIO, "cannot close: %s", mr_strerror(error)) : 0;
}
