/* What the ZeroMQ ports share. Each socket has a context, and so an I/O thread, of its own: one
 * thread for both directions is what limits zmq_proxy. Only inproc uses the application's. */
#ifndef MILLRACE_TRANSPORT_SOCKET_H
#define MILLRACE_TRANSPORT_SOCKET_H

#include <runtime/port.h>

#include <zmq.h>

#define MR_SOCKET_ARGUMENT "ENDPOINT, such as tcp://127.0.0.1:5555"
#define MR_SOCKET_OPTIONS                                                                          \
    "bind", "hwm", "also", "io_threads", "sndbuf", "rcvbuf", "curve_key", "curve_server",          \
        "curve_allow"
#define MR_SOCKET_MAX_FDS 3

struct mr_socket {
    void *context, *handle;
    void *monitor;          /* NULL for inproc, which has no events */
    struct mr_guard *guard; /* of a CURVE server's allow-list, or NULL */
    char **endpoints;
    size_t endpoint_count;
    bool is_bound, is_inproc, has_curve, is_curve_client;
    int64_t hwm;

    /* What the monitor has told: */
    unsigned connections, peers; /* a peer is a connection that has shaken hands */
    uint64_t departures;
    bool has_met_stranger, has_met_refusal;
    int *ipc_fds; /* libzmq's, of the ipc connections */
    size_t ipc_count;
    bool was_all_out; /* at a look at the backlog since the latest send */
};

/* Makes the socket, from the spec's MR_SOCKET_OPTIONS. Set further options, then attach it. */
int mr_socket_open(struct mr_socket *socket, const struct mr_port *port, int type,
                   const struct mr_spec *spec);
int mr_socket_set(struct mr_socket *socket, int option, const void *value, size_t size);
int mr_socket_set_int(struct mr_socket *socket, int option, int value);
int mr_socket_attach(struct mr_socket *socket, struct mr_port *port);

/* Parts of the opening. The first takes the argument and every also=. */
int mr_socket_list_endpoints(struct mr_socket *socket, const struct mr_spec *spec);
int mr_socket_monitor(struct mr_socket *socket);

/* Returns ZMQ_POLLIN and ZMQ_POLLOUT as they apply. It also has the socket process its commands,
 * which is when that frees a dead peer's queue. */
int mr_socket_events(struct mr_socket *socket);

/* Brings what the monitor has told up to date. */
void mr_socket_count_peers(struct mr_socket *socket);

const char *mr_socket_absence(struct mr_socket *socket);

/* A measure of what a close would lose, when libzmq still has `pending` messages. A receiver whose
 * own queue is full gives up what the kernel holds of an ipc connection that closes, so that counts
 * too. Call it, with pauses, until it is 0. */
uint64_t mr_socket_backlog(struct mr_socket *socket, uint64_t pending);

/* Also wakes when one of `fds` is readable. `events` may be 0, and a descriptor -1. */
void mr_socket_wait(struct mr_socket *socket, short events, const int *fds, size_t fd_count,
                    uint64_t deadline_ns);

/* Waits until the deadline, which may be 0, for queued bytes to leave. It may be called twice. */
void mr_socket_close(struct mr_socket *socket, uint64_t deadline_ns);

/* Fails with libzmq's latest error, as "cannot `what`". */
int mr_socket_fail(int code, const char *what);

#endif
