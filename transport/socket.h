/* What the ZeroMQ sources and sinks share. Each socket has a context, and so an I/O thread, of its
 * own: one thread for both directions is what limits zmq_proxy. */
#ifndef MILLRACE_TRANSPORT_SOCKET_H
#define MILLRACE_TRANSPORT_SOCKET_H

#include <runtime/port.h>

#include <zmq.h>

#define MR_SOCKET_ARGUMENT "ENDPOINT, such as tcp://127.0.0.1:5555"

struct mr_socket {
    void *context, *handle, *monitor;
    bool is_bound;
    int64_t hwm;
    unsigned peers, strangers; /* a stranger has failed to shake hands, and is about to leave */
    uint64_t departures;
    bool has_met_stranger;
};

/* Makes the socket, from the spec's bind and hwm=. Set further options, then attach it. */
int mr_socket_open(struct mr_socket *socket, const struct mr_port *port, int type,
                   const struct mr_spec *spec);
int mr_socket_set(struct mr_socket *socket, int option, const void *value, size_t size);
int mr_socket_attach(struct mr_socket *socket, struct mr_port *port, const char *endpoint);

/* Brings `peers` and `departures` up to date. */
void mr_socket_count_peers(struct mr_socket *socket);

const char *mr_socket_absence(struct mr_socket *socket);

/* `events` may be 0. */
void mr_socket_wait(struct mr_socket *socket, short events, int stop_fd, uint64_t deadline_ns);

/* Waits up to `linger_ms` for queued bytes to leave. It may be called twice. */
void mr_socket_close(struct mr_socket *socket, int linger_ms);

/* Fails with libzmq's latest error, as "cannot `what`". */
int mr_socket_fail(int code, const char *what);

#endif
