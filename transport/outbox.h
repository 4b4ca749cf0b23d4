/* Copies of the messages that a ZeroMQ socket has queued. libzmq bounds its queues in messages and
 * never says when one has left; lending it these copies gives a bound in bytes and an exact count.
 * Small copies share chunks, so a message costs no allocation here. */
#ifndef MILLRACE_TRANSPORT_OUTBOX_H
#define MILLRACE_TRANSPORT_OUTBOX_H

#include <runtime/sleep.h>

#include <millrace/millrace.h>

#include <zmq.h>

/* Start it zeroed. Close the socket's context before the outbox goes. */
struct mr_outbox {
    struct mr_chunk *chunk; /* the one being filled */
    uint64_t wrapped;       /* messages */
    _Atomic uint64_t bytes MR_ALIGNED(64);
    _Atomic uint64_t returned; /* by libzmq: written out, or discarded */
};

/* Makes a frame of a copy of `part`. A message counts as gone when its last frame is. */
int mr_outbox_wrap(struct mr_outbox *outbox, struct mr_part part, bool is_last, zmq_msg_t *frame);

static inline uint64_t mr_outbox_pending(const struct mr_outbox *outbox)
{
    return outbox->wrapped - outbox->returned;
}

void mr_outbox_close(struct mr_outbox *outbox);

#endif
