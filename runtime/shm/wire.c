#include "wire.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MR_WIRE_FDS * sizeof(int))];
};

int mr_wire_address(const char *path, struct sockaddr_un *out)
{
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t size = strlen(path);
    if (size == 0)
        return mr_fail(MR_EINVAL, "write shm:SOCKET_PATH");
    if (size >= sizeof out->sun_path)
        return mr_fail(MR_EINVAL, "the path has %zu bytes, and a socket's may have %zu", size,
                       sizeof out->sun_path - 1);
    memcpy(out->sun_path, path, size);
    return 0;
}

/* A forked child of a dead server may still have its socket. */
static bool has_died(int fd)
{
    int process_fd = mr_wire_watch_peer(fd);
    if (process_fd < 0)
        return errno == ESRCH;
    bool is_dead = mr_poll_until(process_fd, POLLIN, -1, 0);
    close(process_fd);
    return is_dead;
}

int mr_wire_connect(const struct sockaddr_un *address, uint64_t timeout_ns)
{
    const struct timeval timeout = {(time_t)(timeout_ns / MR_SECOND),
                                    (suseconds_t)(timeout_ns % MR_SECOND / MR_US)};
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    int rc = fd < 0 ? fd : setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (rc == 0)
        rc = (int)TEMP_FAILURE_RETRY(connect(fd, (const void *)address, sizeof *address));
    if (rc == 0 && has_died(fd))
        errno = ECONNREFUSED;
    else if (rc == 0 && fcntl(fd, F_SETFL, O_NONBLOCK) == 0)
        return fd;
    int failure = errno;
    mr_wire_hang_up(&fd);
    rc = mr_fail(MR_EIO, "cannot reach a server at '%s': %s", address->sun_path,
                 mr_strerror(failure));
    errno = failure;
    return rc;
}

int mr_wire_watch_peer(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return -1;
    return (int)syscall(SYS_pidfd_open, peer.pid, 0);
}

bool mr_wire_send(int fd, const void *record, size_t size, const int fds[MR_WIRE_FDS])
{
    union rights rights = {0};
    struct iovec piece = {(void *)record, size};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    size_t count = 0;
    while (fds && count < MR_WIRE_FDS && fds[count] >= 0)
        count++;
    if (count) {
        rights.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(count * sizeof *fds),
                                         .cmsg_level = SOL_SOCKET,
                                         .cmsg_type = SCM_RIGHTS};
        memcpy(rights.bytes + CMSG_LEN(0), fds, count * sizeof *fds);
        message.msg_control = &rights;
        message.msg_controllen = CMSG_SPACE(count * sizeof *fds);
    }
    return sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

int mr_wire_fail_to_send(void)
{
    if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN)
        return MR_ECLOSED;
    return mr_fail(MR_EIO, "cannot send: %s", mr_strerror(errno));
}

int mr_wire_receive(int fd, void *record, size_t size, int fds[MR_WIRE_FDS])
{
    union rights rights = {0};
    struct iovec piece = {record, size};
    struct msghdr message = {.msg_iov = &piece,
                             .msg_iovlen = 1,
                             .msg_control = fds ? &rights : NULL,
                             .msg_controllen = fds ? sizeof rights : 0};
    ssize_t got = recvmsg(fd, &message, MSG_DONTWAIT | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    /* A peer that left with notices unread causes one reset, ahead of what it sent last. */
    if (got < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNRESET))
        return MR_EAGAIN;
    if (got <= 0)
        return got ? mr_fail(MR_EIO, "cannot receive: %s", mr_strerror(errno)) : MR_ECLOSED;
    if (fds && message.msg_controllen && rights.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, rights.bytes + CMSG_LEN(0), rights.header.cmsg_len - CMSG_LEN(0));
    return (int)got;
}

void mr_wire_close_fds(const int fds[MR_WIRE_FDS])
{
    for (size_t i = 0; i < MR_WIRE_FDS; i++)
        if (fds[i] >= 0)
            close(fds[i]);
}

void mr_wire_hang_up(int *fd)
{
    if (*fd < 0)
        return;
    shutdown(*fd, SHUT_RDWR);
    close(*fd);
    *fd = -1;
}
