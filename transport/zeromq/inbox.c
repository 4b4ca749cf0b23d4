#include "inbox.h"

#include "brake.h"
#include "peers.h"

#include <errno.h>
#include <stdlib.h>

#define BATCH_BYTES (128U << 10)
#define GATHERED_AT_ONCE 1024 /* more than a batch, so that a backlog builds up here */
#define KEPT_PARTS (MR_MAX_PARTS + MR_MAX_ENVELOPE_PARTS + 2)
#define PAGE_BYTES (64U << 10)

/* A short frame can keep one of libzmq's buffers to itself, so the shortest are copied out, and the
 * others are charged for one. */
#define COPIED_BYTES 1024
#define BUFFER_BYTES 8192

#define LONG_HOLD_NS (100 * MR_MS) /* a shorter one is only the pace of a stream */
#define DOUBT_NS (250 * MR_MS)     /* of reading, by when a peer that had left has shown it */
#define REVIEW_NS (10 * MR_MS)     /* between later looks at a peer that is still in doubt */

/* A frame in the queue. Its bytes follow it, or else its zmq_msg_t does. */
struct record {
    uint64_t sender;
    uint32_t body_bytes;
    bool is_copy, has_more;
};

struct mr_inbox_page {
    struct mr_inbox_page *next;
    size_t used;
    uint8_t bytes[PAGE_BYTES];
};

/* ---- Records ---- */

static size_t record_bytes(size_t body_bytes)
{
    return sizeof(struct record) + (body_bytes + 7) / 8 * 8;
}

static zmq_msg_t *frame_of(struct record *record)
{
    return (zmq_msg_t *)(record + 1);
}

static struct mr_part part_of(struct record *record)
{
    if (record->is_copy)
        return (struct mr_part){record + 1, record->body_bytes};
    return (struct mr_part){zmq_msg_data(frame_of(record)), zmq_msg_size(frame_of(record))};
}

static uint64_t cost_of(struct record *record)
{
    if (record->is_copy)
        return record_bytes(record->body_bytes);
    return mr_max(zmq_msg_size(frame_of(record)), BUFFER_BYTES);
}

static struct record *add_record(struct mr_inbox *inbox, size_t body_bytes)
{
    size_t bytes = record_bytes(body_bytes);
    if (!inbox->last || inbox->last->used + bytes > PAGE_BYTES) {
        struct mr_inbox_page *page = inbox->spare ? inbox->spare : malloc(sizeof *page);
        if (!page)
            return NULL;
        inbox->spare = page->next = NULL;
        page->used = 0;
        *(inbox->last ? &inbox->last->next : &inbox->first) = page;
        inbox->last = page;
    }
    inbox->last->used += bytes;
    return (struct record *)(inbox->last->bytes + inbox->last->used - bytes);
}

static struct record *keep_frame(struct mr_inbox *inbox, zmq_msg_t *frame)
{
    size_t size = zmq_msg_size(frame);
    bool is_copy = size <= COPIED_BYTES;
    size_t body_bytes = is_copy ? size : sizeof *frame;
    struct record *record = add_record(inbox, body_bytes);
    if (!record)
        return NULL;
    *record = (struct record){0, (uint32_t)body_bytes, is_copy, .has_more = true};
    if (is_copy) {
        memcpy(record + 1, zmq_msg_data(frame), size);
    } else {
        zmq_msg_init(frame_of(record));
        zmq_msg_move(frame_of(record), frame);
    }
    inbox->bytes += cost_of(record);
    return record;
}

static void remove_first_record(struct mr_inbox *inbox)
{
    struct mr_inbox_page *page = inbox->first;
    struct record *record = (struct record *)(page->bytes + inbox->first_offset);
    inbox->bytes -= cost_of(record);
    if (!record->is_copy)
        zmq_msg_close(frame_of(record));
    inbox->first_offset += record_bytes(record->body_bytes);
    if (inbox->first_offset < page->used)
        return;
    inbox->first = page->next;
    inbox->first_offset = 0;
    if (!inbox->first)
        inbox->last = NULL;
    free(inbox->spare);
    inbox->spare = page;
}

/* ---- Receiving ---- */

/* libzmq makes up an id for a client that has none, and never gives it to another. */
static bool is_made_up(struct mr_part id)
{
    return id.size == 5 && *(const uint8_t *)id.data == 0;
}

/* Queues one message, and returns 1 if there was one. It must take all its frames, but keeps only
 * enough to have the message refused. */
static int receive(struct mr_inbox *inbox, struct mr_socket *socket, zmq_msg_t *frame)
{
    struct record *first = NULL, *last = NULL;
    uint32_t kept = 0;
    for (bool has_more = true; has_more;) {
        if (zmq_msg_recv(frame, socket->handle, ZMQ_DONTWAIT) < 0) {
            if (zmq_errno() == EINTR)
                continue;
            return zmq_errno() == EAGAIN ? 0 : mr_socket_fail(MR_EIO, "receive");
        }
        has_more = zmq_msg_more(frame);
        socket->has_peeked = false;
        if (socket->hands_over)
            mr_socket_forbid_handover(socket);
        if (inbox->is_for_router && kept == 1 && !is_made_up(part_of(first)))
            first->sender = mr_peers_sender(socket->peers, frame);
        if (kept == KEPT_PARTS)
            continue;
        last = keep_frame(inbox, frame);
        if (!last)
            return mr_fail(MR_ENOMEM, "no memory for a message that has come");
        if (kept++ == 0)
            first = last;
    }
    last->has_more = false;
    inbox->total++;
    return 1;
}

/* At this point libzmq's own high-water mark takes over. */
static bool is_at_mark(const struct mr_inbox *inbox, const struct mr_socket *socket)
{
    return socket->hwm && inbox->total >= (uint64_t)socket->hwm;
}

/* One message may have any size, and the next may arrive while that one is written. */
static bool is_at_limit(const struct mr_inbox *inbox)
{
    return inbox->total > 1 && inbox->bytes >= inbox->limit_bytes;
}

bool mr_inbox_is_full(const struct mr_inbox *inbox, const struct mr_socket *socket)
{
    return is_at_mark(inbox, socket) || (socket->brake ? inbox->is_braking : is_at_limit(inbox));
}

/* ---- The brake ---- */

static bool must_brake(const struct mr_inbox *inbox, const struct mr_socket *socket)
{
    return is_at_limit(inbox) && socket->brake && !inbox->is_braking;
}

static int apply_brake(struct mr_inbox *inbox, struct mr_socket *socket)
{
    inbox->is_braking = true;
    inbox->braked_ns = mr_clock_ns();
    return mr_brake_apply(socket->brake);
}

void mr_inbox_release_brake(struct mr_inbox *inbox, struct mr_socket *socket)
{
    if (!inbox->is_braking)
        return;
    uint64_t now = mr_clock_ns(), held_ns = now - inbox->braked_ns;
    if (held_ns >= LONG_HOLD_NS) {
        mr_peers_mark_held(socket->peers);
        inbox->doubt_until_ns = now + DOUBT_NS;
    } else if (inbox->doubt_until_ns) {
        inbox->doubt_until_ns += held_ns;
    }
    inbox->is_braking = false;
    mr_brake_release(socket->brake);
}

/* Time alone does not clear a peer, since libzmq's thread may not have run in it. */
static void review_doubt(struct mr_inbox *inbox, struct mr_socket *socket)
{
    if (mr_inbox_next_look_ns(inbox) == MR_NEVER || mr_clock_ns() < inbox->doubt_until_ns)
        return;
    inbox->doubt_until_ns = mr_peers_clear_held(socket->peers) ? mr_clock_ns() + REVIEW_NS : 0;
}

uint64_t mr_inbox_next_look_ns(const struct mr_inbox *inbox)
{
    return inbox->doubt_until_ns && !inbox->is_braking ? inbox->doubt_until_ns : MR_NEVER;
}

/* What had come before the brake took effect is gathered too, so that the count of bytes is true.
 * Nothing holds back an inproc peer but its mark. */
int mr_inbox_gather(struct mr_inbox *inbox, struct mr_socket *socket)
{
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    int rc = 1;
    for (int i = 0; rc > 0 && (i < GATHERED_AT_ONCE || inbox->is_braking); i++) {
        if (is_at_mark(inbox, socket) || (socket->is_inproc && is_at_limit(inbox)))
            break;
        rc = receive(inbox, socket, &frame);
        if (rc > 0 && must_brake(inbox, socket))
            rc = apply_brake(inbox, socket) < 0 ? MR_EIO : 1;
    }
    zmq_msg_close(&frame);
    if (rc < 0)
        return rc;
    if (must_brake(inbox, socket)) /* since the limit was lowered */
        return apply_brake(inbox, socket);
    if (!is_at_limit(inbox))
        mr_inbox_release_brake(inbox, socket);
    review_doubt(inbox, socket);
    return mr_socket_reconnect(socket);
}

/* ---- The batch ---- */

static int add_part(struct mr_inbox *inbox, struct mr_part part)
{
    if (inbox->part_count == inbox->part_capacity) {
        size_t capacity = 2 * inbox->part_capacity + MR_INBOX_MESSAGES;
        struct mr_part *parts = reallocarray(inbox->parts, capacity, sizeof *parts);
        if (!parts)
            return mr_fail(MR_ENOMEM, "no memory for a message's parts");
        inbox->parts = parts;
        inbox->part_capacity = capacity;
    }
    inbox->parts[inbox->part_count++] = part;
    return 0;
}

static int make_batch(struct mr_inbox *inbox)
{
    struct mr_inbox_page *page = inbox->first;
    size_t offset = inbox->first_offset, count = 0;
    for (size_t bytes = 0;
         count < mr_min(inbox->total, MR_INBOX_MESSAGES) && bytes < BATCH_BYTES;) {
        struct mr_message *message = &inbox->messages[count];
        *message = (struct mr_message){0};
        for (bool has_more = true; has_more; message->part_count++) {
            if (offset == page->used) {
                page = page->next;
                offset = 0;
            }
            struct record *record = (struct record *)(page->bytes + offset);
            const struct mr_part part = part_of(record);
            int rc = add_part(inbox, part);
            if (rc < 0)
                return rc;
            if (message->part_count == 0)
                inbox->senders[count] = record->sender;
            bytes += part.size;
            offset += record_bytes(record->body_bytes);
            has_more = record->has_more;
        }
        count++;
    }
    for (size_t i = 0, first = 0; i < count; first += inbox->messages[i++].part_count)
        inbox->messages[i].parts = &inbox->parts[first];
    inbox->count = count;
    return count > 0;
}

static bool owes_no_reply(const struct mr_inbox *inbox, const struct mr_socket *socket)
{
    const struct mr_endpoint *endpoint = socket->endpoint;
    return !inbox->total &&
           endpoint->owed == socket->sends + endpoint->shed + endpoint->losses.count;
}

/* A client that has had its reply may be back under the same id before this thread next waits. */
int mr_inbox_fill(struct mr_inbox *inbox, struct mr_socket *socket)
{
    mr_inbox_empty(inbox);
    int rc = 0;
    if (inbox->is_for_router && owes_no_reply(inbox, socket))
        rc = mr_socket_allow_handover(socket);
    if (rc == 0)
        rc = mr_inbox_gather(inbox, socket);
    if (rc < 0)
        return rc;
    return make_batch(inbox);
}

void mr_inbox_empty(struct mr_inbox *inbox)
{
    for (size_t i = 0; inbox->count && inbox->first && i < inbox->part_count; i++)
        remove_first_record(inbox);
    inbox->total -= inbox->count;
    inbox->count = inbox->part_count = 0;
}

void mr_inbox_free(struct mr_inbox *inbox)
{
    while (inbox->first)
        remove_first_record(inbox);
    free(inbox->spare);
    free(inbox->parts);
}
