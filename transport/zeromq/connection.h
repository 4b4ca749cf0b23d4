/* What the kernel knows of one of libzmq's connections. libzmq does not say why a connection has
 * ended or what went with it, and closes its descriptor at once, so this keeps a copy of that. */
#ifndef MILLRACE_TRANSPORT_CONNECTION_H
#define MILLRACE_TRANSPORT_CONNECTION_H

#include <stdbool.h>
#include <stdint.h>

/* With these, a peer that has vanished is given up after MR_SILENCE_S. */
#define MR_KEEPALIVE_IDLE_S 10
#define MR_KEEPALIVE_INTERVAL_S 5
#define MR_KEEPALIVE_PROBES 3
#define MR_SILENCE_S (MR_KEEPALIVE_IDLE_S + MR_KEEPALIVE_PROBES * MR_KEEPALIVE_INTERVAL_S)

struct mr_connection {
    uint64_t serial; /* 0 for none */
    uint64_t opened_ns;
    int copy; /* or -1 */
    bool is_ipc;
    bool is_peer; /* known to have shaken hands */
    unsigned subscriptions;
    uint64_t ipc_backlog;
    uint64_t held_bytes; /* if it ends with fewer received, it was held back as its peer left */
};

/* How a connection has ended. What is not known is false. */
struct mr_ending {
    bool was_cut;    /* by libzmq, for a frame past the limit or a breach of the protocol */
    bool was_reset;  /* by a peer that had not read everything */
    bool has_unread; /* bytes from the peer */
    bool has_unsent; /* bytes that the peer has not acknowledged */
    bool was_held;   /* see mr_connection_mark_held() */
};

struct mr_ending mr_connection_ending(const struct mr_connection *connection);

/* Call it as a long hold ends. Over tcp, the news that a peer has left comes only after what its
 * kernel still had to send, so a peer counts as held until it has sent more than that. */
void mr_connection_mark_held(struct mr_connection *connection);

/* Takes the mark off one that is open and has nothing unread. Returns whether it is still on. */
bool mr_connection_clear_held(struct mr_connection *connection);

bool mr_connection_has_unread(const struct mr_connection *connection);

/* The bytes that an ipc peer has yet to read. Once it has closed, those at the look before, since
 * the kernel discards them before libzmq reports the end. */
uint64_t mr_connection_ipc_backlog(struct mr_connection *connection);

/* Does for a connection that has bytes on their way what keep-alive does for an idle one. */
void mr_connection_end_if_silent(const struct mr_connection *connection);

#endif
