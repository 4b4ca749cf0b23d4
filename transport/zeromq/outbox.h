/* Copies of the messages that a ZeroMQ socket has queued. libzmq bounds its queues in messages and
 * never says when one has left; lending it these copies gives a bound in bytes and an exact count.
 * Small copies share chunks, so a message costs no allocation here.
 * An inproc peer gets plain copies, which have left at once: it may keep them after we are gone. */
#ifndef MILLRACE_TRANSPORT_OUTBOX_H
#define MILLRACE_TRANSPORT_OUTBOX_H

#include "socket.h"

/* A count of the messages that have left any of several outboxes. */
struct mr_outbox_tally {
    _Atomic uint64_t *count;
    atomic_bool is_closed; /* so that those which a close discards do not count */
};

/* Start it zeroed. Close the socket's context before the outbox goes. */
struct mr_outbox {
    struct mr_chunk *chunk;   /* the one being filled */
    _Atomic uint64_t wrapped; /* messages, each counted once the socket has taken or refused it */
    uint64_t known_returned;
    _Atomic uint64_t bytes MR_ALIGNED(128);
    _Atomic uint64_t returned MR_ALIGNED(128); /* written out or discarded */
    struct mr_outbox_tally *tally;             /* or NULL */
};

/* Sends copies of some parts of a message, which `is_end` ends. Returns 1, or 0 if the socket will
 * not start the message; zmq_errno() then says why. Once it has taken one part, it takes the rest.
 */
int mr_outbox_send(struct mr_outbox *outbox, struct mr_socket *socket, const struct mr_part *parts,
                   size_t count, bool is_end);

/* Whether these parts would leave it within `limit_bytes`. An empty one has room for anything. */
bool mr_outbox_has_room(struct mr_outbox *outbox, const struct mr_part *parts, size_t count,
                        uint64_t limit_bytes);

/* The messages that libzmq still has. Any thread. */
uint64_t mr_outbox_pending(const struct mr_outbox *outbox);

void mr_outbox_close(struct mr_outbox *outbox);

#endif
