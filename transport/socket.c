#include "socket.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#define MONITOR_ENDPOINT "inproc://monitor"
#define DEFAULT_HWM 1000

int mr_socket_fail(int code, const char *what)
{
    return mr_fail(code, "cannot %s: %s", what, zmq_strerror(zmq_errno()));
}

int mr_socket_set(struct mr_socket *socket, int option, const void *value, size_t size)
{
    if (zmq_setsockopt(socket->handle, option, value, size) < 0)
        return mr_socket_fail(MR_EINVAL, "set a socket option");
    return 0;
}

static int open_monitor(struct mr_socket *socket)
{
    const int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL |
                       ZMQ_EVENT_DISCONNECTED;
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

int mr_socket_open(struct mr_socket *socket, const struct mr_port *port, int type,
                   const struct mr_spec *spec)
{
    socket->hwm = DEFAULT_HWM;
    int rc = mr_spec_flag(spec, "bind", &socket->is_bound);
    rc = rc < 0 ? rc : mr_spec_integer(spec, "hwm", 0, INT_MAX, &socket->hwm);
    if (rc < 0)
        return rc;
    socket->context = zmq_ctx_new();
    for (int cpu = 0; socket->context && cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET((size_t)cpu, &port->pipeline->settings.cpus))
            zmq_ctx_set(socket->context, ZMQ_THREAD_AFFINITY_CPU_ADD, cpu);
    socket->handle = socket->context ? zmq_socket(socket->context, type) : NULL;
    if (!socket->handle)
        return mr_socket_fail(MR_EIO, "make a socket");
    int hwm = (int)socket->hwm, is_ipv6 = strchr(spec->argument, '[') != NULL;
    rc = mr_socket_set(socket, port->kind->source ? ZMQ_RCVHWM : ZMQ_SNDHWM, &hwm, sizeof hwm);
    rc = rc < 0 ? rc : mr_socket_set(socket, ZMQ_IPV6, &is_ipv6, sizeof is_ipv6);
    return rc < 0 ? rc : open_monitor(socket);
}

/* libzmq takes port 70000 for 4464, and 55x for 55. */
static bool has_sound_port(const char *endpoint)
{
    const char *port = strrchr(endpoint, ':') + 1;
    size_t digits = strspn(port, "0123456789");
    return strcmp(port, "*") == 0 || (digits && !port[digits] && strtol(port, NULL, 10) <= 65535);
}

/* libzmq deletes whatever is at the path that it binds. */
static int claim_ipc(struct mr_port *port, const char *path)
{
    if (*path == '@' || *path == '*') /* an abstract name, or one that libzmq makes up */
        return 0;
    struct stat file;
    if (stat(path, &file) == 0 && !S_ISSOCK(file.st_mode))
        return mr_fail(MR_EINVAL, "'%s' exists and is not a socket; binding would delete it", path);
    return mr_port_claim_path(port, path);
}

int mr_socket_attach(struct mr_socket *socket, struct mr_port *port, const char *endpoint)
{
    if (!strstr(endpoint, "://"))
        return mr_fail(MR_EINVAL, "'%s' is not an endpoint; write tcp://HOST:PORT or ipc://PATH",
                       endpoint);
    if (strncmp(endpoint, "inproc:", 7) == 0)
        return mr_fail(MR_EINVAL, "'inproc' can have no peer here; use tcp or ipc");
    if (strncmp(endpoint, "tcp:", 4) == 0 && !has_sound_port(endpoint))
        return mr_fail(MR_EINVAL, "'%s' does not end in a port from 0 to 65535", endpoint);
    if (socket->is_bound && strncmp(endpoint, "ipc://", 6) == 0 &&
        claim_ipc(port, endpoint + 6) < 0)
        return MR_EINVAL;
    if ((socket->is_bound ? zmq_bind : zmq_connect)(socket->handle, endpoint) == 0)
        return 0;
    int error = zmq_errno();
    const char *hint = "";
    if (!socket->is_bound && strchr(endpoint, '*'))
        hint = "; add ,bind to listen there";
    else if (socket->is_bound && error == ENODEV)
        hint = "; bind takes an address, an interface or *, not a host name";
    return mr_fail(MR_EINVAL, "cannot %s %s: %s%s", socket->is_bound ? "bind" : "connect to",
                   endpoint, zmq_strerror(error), hint);
}

void mr_socket_count_peers(struct mr_socket *socket)
{
    uint16_t event;
    while (zmq_recv(socket->monitor, &event, sizeof event, ZMQ_DONTWAIT) >= 0) {
        char endpoint;
        zmq_recv(socket->monitor, &endpoint, 0, 0);
        if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            socket->peers++;
        } else if (event == ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL) {
            socket->strangers++;
        } else if (socket->peers && !socket->strangers) {
            socket->peers--;
            socket->departures++;
        } else {
            socket->strangers -= socket->strangers > 0;
            socket->has_met_stranger = true;
        }
    }
}

const char *mr_socket_absence(struct mr_socket *socket)
{
    mr_socket_count_peers(socket);
    if (socket->peers)
        return NULL;
    if (socket->departures)
        return "its peer has gone";
    if (socket->has_met_stranger)
        return "the handshake with its peer failed; is that a matching type of ZeroMQ socket?";
    return socket->is_bound ? "no peer has connected yet"
                            : "no peer is listening there yet; add ,bind if this side should";
}

void mr_socket_wait(struct mr_socket *socket, short events, int stop_fd, uint64_t deadline_ns)
{
    zmq_pollitem_t items[] = {{.socket = socket->handle, .events = events},
                              {.socket = socket->monitor, .events = ZMQ_POLLIN},
                              {.fd = stop_fd, .events = ZMQ_POLLIN}};
    uint64_t left_ns = deadline_ns - mr_min(deadline_ns, mr_clock_ns());
    long timeout_ms = deadline_ns == MR_NEVER ? -1 : (long)((left_ns + MR_MS - 1) / MR_MS);
    if (zmq_poll(items, stop_fd < 0 ? 2 : 3, timeout_ms) > 0 && items[1].revents)
        mr_socket_count_peers(socket);
}

void mr_socket_close(struct mr_socket *socket, int linger_ms)
{
    if (socket->handle) {
        zmq_socket_monitor(socket->handle, NULL, 0);
        zmq_setsockopt(socket->handle, ZMQ_LINGER, &linger_ms, sizeof linger_ms);
        zmq_close(socket->handle);
    }
    if (socket->monitor)
        zmq_close(socket->monitor);
    while (socket->context && zmq_ctx_term(socket->context) < 0 && zmq_errno() == EINTR)
        continue;
    socket->context = socket->handle = socket->monitor = NULL;
}
