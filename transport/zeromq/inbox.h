/* The messages that a ZeroMQ socket has received and the pipeline has not yet taken.
 *
 * libzmq cannot say how many bytes it has queued. So its queues are emptied into this one as they
 * fill, also while the pipeline is full, and at the limit the socket's brake holds back the peers.
 */
#ifndef MILLRACE_TRANSPORT_INBOX_H
#define MILLRACE_TRANSPORT_INBOX_H

#include "socket.h"

#define MR_INBOX_BYTES (64U << 20)
#define MR_INBOX_MESSAGES 128    /* of a batch */
#define MR_MAX_ENVELOPE_PARTS 64 /* that a request may have beyond a message's limit */

/* Start it zeroed, but for the first two. */
struct mr_inbox {
    uint64_t limit_bytes;
    bool is_for_router;

    /* The batch, which is the oldest messages. */
    struct mr_message messages[MR_INBOX_MESSAGES];
    uint64_t senders[MR_INBOX_MESSAGES]; /* a router's, from mr_peers_sender() */
    size_t count;
    struct mr_part *parts;
    size_t part_count, part_capacity;

    /* The queue, which includes the batch. */
    struct mr_inbox_page *first, *last, *spare;
    size_t first_offset;
    uint64_t total, bytes;

    bool is_braking;
    uint64_t braked_ns;
    uint64_t doubt_until_ns; /* when to ask whether the peers have outlasted a long hold, or 0 */
};

/* Adds what libzmq has to the queue, and works the brake. The batch stays as it is. Unless the
 * inbox is full, call this at least every few milliseconds while the socket has messages. */
int mr_inbox_gather(struct mr_inbox *inbox, struct mr_socket *socket);

/* Gathers, and replaces the batch with the next. Returns 1 if that has anything, or 0. */
int mr_inbox_fill(struct mr_inbox *inbox, struct mr_socket *socket);

/* Removes the batch from the queue. */
void mr_inbox_empty(struct mr_inbox *inbox);

/* Whether the peers are being held back, so that there is nothing to gather. */
bool mr_inbox_is_full(const struct mr_inbox *inbox, const struct mr_socket *socket);

/* When to gather even if nothing has come, or MR_NEVER. */
uint64_t mr_inbox_next_look_ns(const struct mr_inbox *inbox);

void mr_inbox_release_brake(struct mr_inbox *inbox, struct mr_socket *socket);
void mr_inbox_free(struct mr_inbox *inbox);

#endif
