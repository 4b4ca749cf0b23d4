/* Follows a socket's peers through libzmq's events. */
#include "socket.h"

#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define MONITOR_ENDPOINT "inproc://monitor"
#define IPC "ipc:"

int mr_socket_monitor(struct mr_socket *socket)
{
    const int events = ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_CONNECTED | ZMQ_EVENT_DISCONNECTED |
                       ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;
    const int unlimited = 0;
    if (zmq_socket_monitor(socket->handle, MONITOR_ENDPOINT, events) < 0)
        return mr_socket_fail(MR_EIO, "watch the socket");
    /* A full monitor would stop the I/O thread. */
    socket->monitor = zmq_socket(socket->context, ZMQ_PAIR);
    if (!socket->monitor ||
        zmq_setsockopt(socket->monitor, ZMQ_RCVHWM, &unlimited, sizeof unlimited) < 0 ||
        zmq_connect(socket->monitor, MONITOR_ENDPOINT) < 0)
        return mr_socket_fail(MR_EIO, "watch the socket");
    return 0;
}

/* libzmq does not say whether a connection that ends had shaken hands, and not every failed
 * handshake has an event. But there cannot be more peers than connections. */
static void count_event(struct mr_socket *socket, uint16_t event)
{
    if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        socket->peers++;
    } else if (event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH) {
        socket->has_met_refusal = true;
    } else if (event == ZMQ_EVENT_DISCONNECTED) {
        socket->has_met_stranger |= socket->connections > socket->peers;
        socket->connections -= socket->connections > 0;
    } else {
        socket->connections++;
    }
    if (socket->peers > socket->connections) {
        socket->peers--;
        socket->departures++;
    }
}

static void track_ipc(struct mr_socket *socket, uint16_t event, int fd)
{
    if (event == ZMQ_EVENT_ACCEPTED || event == ZMQ_EVENT_CONNECTED) {
        int *fds = reallocarray(socket->ipc_fds, socket->ipc_count + 1, sizeof *fds);
        if (!fds)
            return;
        fds[socket->ipc_count++] = fd;
        socket->ipc_fds = fds;
    }
    for (size_t i = 0; event == ZMQ_EVENT_DISCONNECTED && i < socket->ipc_count; i++)
        if (socket->ipc_fds[i] == fd)
            socket->ipc_fds[i] = socket->ipc_fds[--socket->ipc_count];
}

void mr_socket_count_peers(struct mr_socket *socket)
{
    struct __attribute__((packed)) {
        uint16_t kind;
        int32_t fd;
    } event;
    while (socket->monitor && zmq_recv(socket->monitor, &event, sizeof event, ZMQ_DONTWAIT) >= 0) {
        char scheme[sizeof IPC] = "";
        zmq_recv(socket->monitor, scheme, strlen(IPC), 0);
        count_event(socket, event.kind);
        if (event.kind == ZMQ_EVENT_DISCONNECTED || strcmp(scheme, IPC) == 0)
            track_ipc(socket, event.kind, event.fd);
    }
}

const char *mr_socket_absence(struct mr_socket *socket)
{
    mr_socket_count_peers(socket);
    if (socket->peers || socket->is_inproc)
        return NULL;
    if (socket->has_met_refusal && socket->is_curve_client)
        return "the server has refused this client's key";
    if (socket->departures)
        return "its peer has gone";
    if (socket->has_met_stranger && socket->has_curve)
        return "the handshake with its peer failed; do the CURVE keys and the socket types match?";
    if (socket->has_met_stranger)
        return "the handshake with its peer failed; is that a matching type of ZeroMQ socket, "
               "without CURVE?";
    return socket->is_bound ? "no peer has connected yet"
                            : "no peer is listening there yet; add ,bind if this side should";
}

uint64_t mr_socket_backlog(struct mr_socket *socket, uint64_t pending)
{
    uint64_t backlog = pending;
    mr_socket_count_peers(socket);
    for (size_t i = 0; i < socket->ipc_count; i++) {
        int bytes = 0;
        ioctl(socket->ipc_fds[i], SIOCOUTQ, &bytes);
        backlog += (uint64_t)bytes;
    }
    /* One look may fall between libzmq's taking its last batch and writing it. */
    bool needs_another_look = socket->ipc_count && !socket->was_all_out;
    socket->was_all_out = backlog == 0;
    return backlog ? backlog : needs_another_look;
}
