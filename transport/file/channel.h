/* Reads or writes one file, pipe or terminal without blocking the caller: through io_uring, or
 * through poll and plain calls where io_uring is forbidden. One transfer is in flight at a time, so
 * bytes stay in order. */
#ifndef MILLRACE_TRANSPORT_CHANNEL_H
#define MILLRACE_TRANSPORT_CHANNEL_H

#include <runtime/port.h>

#include <liburing.h>

struct mr_channel {
    int fd; /* -1 until an output is created, or while a named pipe has no reader */
    char *path;
    bool is_output, is_regular, is_pipe, is_ours;
    uint64_t offset;      /* the bytes moved so far */
    uint64_t total_bytes; /* what a regular file had left when it was opened */
    bool has_tried_ring, has_ring;
    struct io_uring ring;
    bool is_submitted;
};

/* "-" is a standard stream. An output is only checked here: mr_channel_create() makes it if it
 * is missing. Both claim the file for the port. */
int mr_channel_open(struct mr_channel *channel, struct mr_port *port, const char *path);
int mr_channel_create(struct mr_channel *channel, struct mr_port *port);
int mr_channel_empty(struct mr_channel *channel);

/* Before the first transfer, copies the start of a regular file. Returns 0 for anything else. */
ssize_t mr_channel_peek(const struct mr_channel *channel, void *data, size_t size);

/* Goes on with the transfer in flight, or begins this one. Returns the bytes moved (0 at the end of
 * an input), or MR_EAGAIN: then the buffer is in use, and the call must be repeated as it was. */
int64_t mr_channel_transfer(struct mr_channel *channel, void *data, size_t size);

void mr_channel_wait(struct mr_channel *channel, int stop_fd, uint64_t deadline_ns);

/* Ends the transfer in flight, if any, and returns the bytes that it moved. */
size_t mr_channel_cancel(struct mr_channel *channel);

/* Cancels too. It may be called twice. */
int mr_channel_close(struct mr_channel *channel);

#endif
