#include "inbox.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define BATCH_BYTES (128U << 10)
#define KEPT_PARTS (MR_MAX_PARTS + MR_MAX_ENVELOPE_PARTS + 2)
#define SWOLLEN_QUEUE_BYTES (UINT64_C(1) << 30)

static int grow(struct mr_inbox *inbox)
{
    size_t capacity = 2 * inbox->capacity + MR_INBOX_MESSAGES;
    zmq_msg_t *frames = malloc(capacity * sizeof *frames);
    struct mr_part *parts = malloc(capacity * sizeof *parts);
    if (!frames || !parts) {
        free(frames);
        free(parts);
        return mr_fail(MR_ENOMEM, "no memory for a message's parts");
    }
    for (size_t i = 0; i < capacity; i++) {
        zmq_msg_init(&frames[i]);
        if (i < inbox->capacity)
            zmq_msg_move(&frames[i], &inbox->frames[i]);
    }
    free(inbox->frames);
    free(inbox->parts);
    inbox->frames = frames;
    inbox->parts = parts;
    inbox->capacity = capacity;
    return 0;
}

/* Appends one message's frames, and returns 1 if there was one. It must take them all, but keeps
 * only enough to have the message refused. */
static int receive(struct mr_inbox *inbox, struct mr_socket *socket, struct mr_message *message)
{
    *message = (struct mr_message){0};
    for (bool has_more = true; has_more;) {
        int rc = inbox->frame_count == inbox->capacity ? grow(inbox) : 0;
        if (rc < 0)
            return rc;
        zmq_msg_t *frame = &inbox->frames[inbox->frame_count];
        if (zmq_msg_recv(frame, socket->handle, ZMQ_DONTWAIT) < 0) {
            if (zmq_errno() == EINTR)
                continue;
            return zmq_errno() == EAGAIN ? 0 : mr_socket_fail(MR_EIO, "receive");
        }
        has_more = zmq_msg_more(frame);
        message->size += zmq_msg_size(frame);
        if (message->part_count < KEPT_PARTS) {
            message->part_count++;
            inbox->frame_count++;
        }
    }
    return 1;
}

static void warn_of_swelling(struct mr_inbox *inbox, const struct mr_socket *socket,
                             const struct mr_port *port, uint64_t message_bytes)
{
    uint64_t hwm = (uint64_t)socket->hwm;
    uint64_t queue_bytes = message_bytes * hwm * mr_max(socket->peers, 1);
    if (inbox->has_warned || queue_bytes < SWOLLEN_QUEUE_BYTES)
        return;
    inbox->has_warned = true;
    mr_port_note(port,
                 "with messages of %" PRIu64 " bytes, libzmq may queue %.1f GiB if the "
                 "pipeline falls behind; lower hwm= from %" PRIu64,
                 message_bytes, (double)queue_bytes / 0x1p30, hwm);
}

/* Small frames hold their bytes in themselves, so this waits until no growth can move them. */
static void point_at_frames(struct mr_inbox *inbox)
{
    for (size_t i = 0; i < inbox->frame_count; i++) {
        zmq_msg_t *frame = &inbox->frames[i];
        inbox->parts[i] = (struct mr_part){zmq_msg_data(frame), zmq_msg_size(frame)};
    }
    for (size_t i = 0, first = 0; i < inbox->count; first += inbox->messages[i++].part_count)
        inbox->messages[i].parts = &inbox->parts[first];
}

int mr_inbox_fill(struct mr_inbox *inbox, struct mr_socket *socket, const struct mr_port *port)
{
    int rc = 1;
    mr_inbox_empty(inbox);
    for (size_t bytes = 0; inbox->count < MR_INBOX_MESSAGES && bytes < BATCH_BYTES;
         inbox->count++) {
        struct mr_message *message = &inbox->messages[inbox->count];
        rc = receive(inbox, socket, message);
        if (rc <= 0)
            break;
        warn_of_swelling(inbox, socket, port, message->size);
        bytes += message->size;
    }
    point_at_frames(inbox);
    return rc < 0 ? rc : inbox->count > 0;
}

void mr_inbox_empty(struct mr_inbox *inbox)
{
    for (size_t i = 0; i < inbox->frame_count; i++) {
        zmq_msg_close(&inbox->frames[i]);
        zmq_msg_init(&inbox->frames[i]);
    }
    inbox->count = inbox->frame_count = 0;
}

void mr_inbox_free(struct mr_inbox *inbox)
{
    for (size_t i = 0; i < inbox->capacity; i++)
        zmq_msg_close(&inbox->frames[i]);
    free(inbox->frames);
    free(inbox->parts);
}
