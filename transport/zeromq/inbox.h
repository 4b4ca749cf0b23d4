/* A batch of the messages that a ZeroMQ socket has received, still in libzmq's frames. */
#ifndef MILLRACE_TRANSPORT_INBOX_H
#define MILLRACE_TRANSPORT_INBOX_H

#include "socket.h"

#define MR_INBOX_MESSAGES 128
#define MR_MAX_ENVELOPE_PARTS 64 /* that a request may have beyond a message's limit */

/* Start it zeroed. */
struct mr_inbox {
    struct mr_message messages[MR_INBOX_MESSAGES]; /* `size` is that of all parts */
    size_t count;
    zmq_msg_t *frames; /* all initialised */
    struct mr_part *parts;
    size_t capacity, frame_count;
    bool has_warned;
};

/* Replaces the batch with what is at hand. Returns 1 if anything came, or 0. Messages that came
 * before a failure are in the batch too. */
int mr_inbox_fill(struct mr_inbox *inbox, struct mr_socket *socket, const struct mr_port *port);

void mr_inbox_empty(struct mr_inbox *inbox);
void mr_inbox_free(struct mr_inbox *inbox);

#endif
