#include "brake.h"

#include "socket.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE_NS (30 * MR_SECOND)

/* The connection of one I/O thread. */
struct line {
    struct mr_brake *brake;
    int fd; /* our end */
    char id;
};

struct mr_brake {
    void *handle; /* a STREAM socket, which needs no handshake */
    pthread_mutex_t mutex;
    pthread_cond_t released;
    bool is_applied;
    atomic_int unanswered; /* frames that the threads have yet to free */
    int line_count;
    struct line lines[];
};

static int fail_to_set_up(void)
{
    return mr_fail(MR_EIO, "cannot connect to libzmq's thread: %s", mr_strerror(errno));
}

/* Any process can find the listener's name. */
static int accept_our_own(int listener)
{
    for (uint64_t deadline_ns = mr_clock_ns() + PATIENCE_NS; mr_clock_ns() < deadline_ns;) {
        if (!mr_poll_until(listener, POLLIN, -1, deadline_ns))
            continue;
        struct ucred peer = {0};
        int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd < 0)
            return fail_to_set_up();
        int rc = 0;
        if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
            rc = fail_to_set_up();
        if (peer.pid == getpid())
            return fd;
        close(fd);
        if (rc < 0)
            return rc;
    }
    errno = ETIMEDOUT;
    return fail_to_set_up();
}

static int add_line(struct mr_brake *brake, int listener, const char *address)
{
    const uint64_t thread = UINT64_C(1) << brake->line_count;
    const char id = (char)(1 + brake->line_count);
    if (zmq_setsockopt(brake->handle, ZMQ_AFFINITY, &thread, sizeof thread) < 0 ||
        zmq_setsockopt(brake->handle, ZMQ_CONNECT_ROUTING_ID, &id, sizeof id) < 0 ||
        zmq_connect(brake->handle, address) < 0)
        return mr_socket_fail(MR_EIO, "connect to libzmq's thread");
    int fd = accept_our_own(listener);
    if (fd < 0)
        return fd;
    brake->lines[brake->line_count++] = (struct line){brake, fd, id};
    return 0;
}

/* A bind with no name has the kernel make up an abstract one. */
static int add_lines(struct mr_brake *brake, int count)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), rc = 0;
    if (listener < 0)
        return fail_to_set_up();
    if (bind(listener, (struct sockaddr *)&name, sizeof name.sun_family) < 0 ||
        getsockname(listener, (struct sockaddr *)&name, &(socklen_t){sizeof name}) < 0 ||
        listen(listener, 1) < 0)
        rc = fail_to_set_up();
    char address[sizeof "ipc://@" + sizeof name.sun_path];
    snprintf(address, sizeof address, "ipc://@%s", name.sun_path + 1);
    while (rc == 0 && brake->line_count < count)
        rc = add_line(brake, listener, address);
    close(listener);
    return rc;
}

int mr_brake_open(void *context, int io_threads, struct mr_brake **out)
{
    struct mr_brake *brake = calloc(1, sizeof *brake + (size_t)io_threads * sizeof(struct line));
    *out = brake;
    if (!brake)
        return mr_fail(MR_ENOMEM, "no memory");
    pthread_mutex_init(&brake->mutex, NULL);
    pthread_cond_init(&brake->released, NULL);
    const int zero = 0;
    brake->handle = zmq_socket(context, ZMQ_STREAM);
    if (!brake->handle || zmq_setsockopt(brake->handle, ZMQ_LINGER, &zero, sizeof zero) < 0 ||
        zmq_setsockopt(brake->handle, ZMQ_SNDHWM, &zero, sizeof zero) < 0)
        return mr_socket_fail(MR_EIO, "make a socket");
    return add_lines(brake, io_threads);
}

/* An I/O thread calls this. It also discards the frames of earlier calls. */
static void await_release(void *data, void *argument)
{
    (void)data;
    const struct line *line = argument;
    struct mr_brake *brake = line->brake;
    pthread_mutex_lock(&brake->mutex);
    while (brake->is_applied)
        pthread_cond_wait(&brake->released, &brake->mutex);
    pthread_mutex_unlock(&brake->mutex);
    char bytes[256];
    recv(line->fd, bytes, sizeof bytes, 0);
    brake->unanswered--;
}

static void set_applied(struct mr_brake *brake, bool is_applied)
{
    pthread_mutex_lock(&brake->mutex);
    brake->is_applied = is_applied;
    pthread_cond_broadcast(&brake->released);
    pthread_mutex_unlock(&brake->mutex);
}

int mr_brake_ping(struct mr_brake *brake)
{
    for (struct line *line = brake->lines; line < brake->lines + brake->line_count; line++) {
        zmq_msg_t frame;
        if (zmq_msg_init_data(&frame, &line->id, sizeof line->id, await_release, line) < 0)
            return mr_socket_fail(MR_ENOMEM, "hold back the peers");
        brake->unanswered++;
        if (zmq_send(brake->handle, &line->id, sizeof line->id, ZMQ_SNDMORE) >= 0 &&
            zmq_msg_send(&frame, brake->handle, 0) >= 0)
            continue;
        int rc = mr_socket_fail(MR_EIO, "hold back the peers");
        mr_brake_release(brake); /* or the close would stop this thread */
        zmq_msg_close(&frame);
        return rc;
    }
    return 0;
}

bool mr_brake_is_answered(const struct mr_brake *brake)
{
    return brake->unanswered == 0;
}

int mr_brake_apply(struct mr_brake *brake)
{
    set_applied(brake, true);
    return mr_brake_ping(brake);
}

void mr_brake_release(struct mr_brake *brake)
{
    set_applied(brake, false);
}

void mr_brake_close(struct mr_brake *brake)
{
    if (!brake || !brake->handle)
        return;
    mr_brake_release(brake);
    zmq_close(brake->handle);
}

void mr_brake_free(struct mr_brake *brake)
{
    if (!brake)
        return;
    for (int i = 0; i < brake->line_count; i++)
        close(brake->lines[i].fd);
    pthread_cond_destroy(&brake->released);
    pthread_mutex_destroy(&brake->mutex);
    free(brake);
}
