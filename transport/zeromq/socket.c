#include "socket.h"

#include "curve.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define DEFAULT_HWM 1000
#define MAX_IO_THREADS 64
#define MAX_BUFFER_BYTES (512U << 20)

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

int mr_socket_set_int(struct mr_socket *socket, int option, int value)
{
    return mr_socket_set(socket, option, &value, sizeof value);
}

/* ---- Opening and closing ---- */

static int borrow_context(struct mr_socket *socket, const struct mr_settings *settings,
                          const struct mr_spec *spec)
{
    static const char *const needless[] = {"io_threads", "sndbuf",       "rcvbuf",     "queue",
                                           "curve_key",  "curve_server", "curve_allow"};
    for (size_t i = 0; i < sizeof needless / sizeof *needless; i++)
        if (mr_spec_value(spec, needless[i]))
            return mr_fail(MR_EINVAL, "%s= does not apply to inproc", needless[i]);
    socket->context = settings->zmq_context;
    if (!socket->context)
        return mr_fail(MR_EINVAL, "'inproc' needs the application's context, in "
                                  "mr_options.zmq_context; between programs, use tcp or ipc");
    return 0;
}

static int make_context(struct mr_socket *socket, const struct mr_settings *settings,
                        const struct mr_spec *spec)
{
    int64_t threads = 1;
    int rc = mr_spec_integer(spec, "io_threads", 1, MAX_IO_THREADS, &threads);
    if (rc < 0)
        return rc;
    socket->context = zmq_ctx_new();
    if (!socket->context || zmq_ctx_set(socket->context, ZMQ_IO_THREADS, (int)threads) < 0)
        return mr_socket_fail(MR_EIO, "make a context");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET((size_t)cpu, &settings->cpus))
            zmq_ctx_set(socket->context, ZMQ_THREAD_AFFINITY_CPU_ADD, cpu);
    return 0;
}

/* libzmq does not say what the kernel gave it, so a spare socket asks for the same. Linux reports
 * twice what it grants. */
static int granted_bytes(int option, int bytes)
{
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), doubled;
    socklen_t size = sizeof doubled;
    if (probe < 0)
        return bytes;
    if (setsockopt(probe, SOL_SOCKET, option, &bytes, sizeof bytes) == 0 &&
        getsockopt(probe, SOL_SOCKET, option, &doubled, &size) == 0)
        bytes = doubled / 2;
    close(probe);
    return bytes;
}

static int set_buffer(struct mr_socket *socket, const struct mr_port *port,
                      const struct mr_spec *spec, bool is_for_sending)
{
    const char *name = is_for_sending ? "sndbuf" : "rcvbuf";
    uint64_t bytes = 0;
    int rc = mr_spec_size(spec, name, &bytes);
    if (rc < 0 || !mr_spec_value(spec, name))
        return rc;
    if (bytes == 0 || bytes > MAX_BUFFER_BYTES)
        return mr_fail(MR_EINVAL, "%s= takes from 1 byte to 512MiB", name);
    int granted = granted_bytes(is_for_sending ? SO_SNDBUF : SO_RCVBUF, (int)bytes);
    if (granted < (int)bytes)
        mr_port_note(port, "the kernel caps %s= at %d bytes; raise it with sysctl net.core.%s=%d",
                     name, granted, is_for_sending ? "wmem_max" : "rmem_max", (int)bytes);
    return mr_socket_set_int(socket, is_for_sending ? ZMQ_SNDBUF : ZMQ_RCVBUF, (int)bytes);
}

static int set_queues(struct mr_socket *socket, const struct mr_port *port,
                      const struct mr_spec *spec)
{
    socket->hwm = DEFAULT_HWM;
    int rc = mr_spec_integer(spec, "hwm", 0, INT_MAX, &socket->hwm);
    if (rc == 0 && !port->kind->sink)
        rc = mr_socket_set_int(socket, ZMQ_RCVHWM, (int)socket->hwm);
    if (rc == 0 && !port->kind->source)
        rc = mr_socket_set_int(socket, ZMQ_SNDHWM, (int)socket->hwm);
    if (rc == 0 && !port->kind->sink && socket->hwm == 0)
        mr_port_note(port, "with hwm=0, libzmq queues without limit if the pipeline falls behind");
    rc = rc < 0 ? rc : set_buffer(socket, port, spec, true);
    return rc < 0 ? rc : set_buffer(socket, port, spec, false);
}

int mr_socket_open(struct mr_socket *socket, const struct mr_port *port, int type,
                   const struct mr_spec *spec)
{
    const struct mr_settings *settings = &port->pipeline->settings;
    int rc = mr_spec_flag(spec, "bind", &socket->is_bound);
    rc = rc < 0 ? rc : mr_socket_list_endpoints(socket, spec);
    rc = rc < 0 ? rc : (socket->is_inproc ? borrow_context : make_context)(socket, settings, spec);
    if (rc < 0)
        return rc;
    socket->handle = zmq_socket(socket->context, type);
    if (!socket->handle)
        return mr_socket_fail(MR_EIO, "make a socket");
    rc = set_queues(socket, port, spec);
    rc = rc < 0 ? rc : mr_curve_set_up(socket, port, spec);
    return rc < 0 || socket->is_inproc ? rc : mr_socket_monitor(socket);
}

static int ms_until(uint64_t deadline_ns)
{
    uint64_t left_ns = deadline_ns - mr_min(deadline_ns, mr_clock_ns());
    return deadline_ns == MR_NEVER ? -1 : (int)mr_min((left_ns + MR_MS - 1) / MR_MS, INT_MAX);
}

static void close_handle(struct mr_socket *socket, uint64_t deadline_ns)
{
    int linger_ms = ms_until(deadline_ns);
    /* A close frees an inproc name only later, and the application may want it at once. */
    for (size_t i = 0; socket->is_inproc && socket->is_bound && i < socket->endpoint_count; i++)
        zmq_unbind(socket->handle, socket->endpoints[i]);
    zmq_socket_monitor(socket->handle, NULL, 0);
    zmq_setsockopt(socket->handle, ZMQ_LINGER, &linger_ms, sizeof linger_ms);
    zmq_close(socket->handle);
}

void mr_socket_close(struct mr_socket *socket, uint64_t deadline_ns)
{
    if (socket->handle)
        close_handle(socket, deadline_ns);
    if (socket->monitor)
        zmq_close(socket->monitor);
    while (socket->context && !socket->is_inproc && zmq_ctx_term(socket->context) < 0 &&
           zmq_errno() == EINTR)
        continue;
    mr_guard_free(socket->guard);
    for (size_t i = 0; i < socket->endpoint_count; i++)
        free(socket->endpoints[i]);
    free(socket->endpoints);
    free(socket->ipc_fds);
    *socket = (struct mr_socket){0};
}

/* ---- Waiting ---- */

int mr_socket_events(struct mr_socket *socket)
{
    int events = 0;
    zmq_getsockopt(socket->handle, ZMQ_EVENTS, &events, &(size_t){sizeof events});
    return events;
}

void mr_socket_wait(struct mr_socket *socket, short events, const int *fds, size_t fd_count,
                    uint64_t deadline_ns)
{
    zmq_pollitem_t items[2 + MR_SOCKET_MAX_FDS] = {{.socket = socket->handle, .events = events}};
    int count = 1;
    if (socket->monitor)
        items[count++] = (zmq_pollitem_t){.socket = socket->monitor, .events = ZMQ_POLLIN};
    for (size_t i = 0; i < fd_count; i++)
        if (fds[i] >= 0)
            items[count++] = (zmq_pollitem_t){.fd = fds[i], .events = ZMQ_POLLIN};
    if (zmq_poll(items, count, ms_until(deadline_ns)) > 0 && items[1].revents)
        mr_socket_count_peers(socket);
}
