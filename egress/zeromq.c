/* The sinks push:ENDPOINT and pub:ENDPOINT. */
#include "part.h"

#include <runtime/base/message.h>
#include <transport/zeromq/outbox.h>
#include <transport/zeromq/peers.h>
#include <transport/zeromq/tag_header.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_QUEUE_BYTES (128U << 20)
#define LOSSY_QUEUE_BYTES (1U << 30) /* so that a stalled subscriber meets its hwm first */
#define RECHECK_NS MR_MS             /* libzmq gives no event when its queue shrinks */
#define MAX_TRIES_PER_LOOK 4096
#define MAX_SUBSCRIBERS 1024 /* to wait for */
#define FLOW_MESSAGES 16     /* in a row, which make a full flow */
#define STUCK_NS (100 * MR_MS)

/* Copies of the messages that wait for a peer to come. */
struct kept {
    struct mr_message **messages;
    size_t first, end, capacity;
    uint64_t bytes;
};

/* Puts GNU Radio's tag header before the samples, which must be in the same frame. */
struct framer {
    bool is_on;
    int64_t item_bytes;
    uint64_t offset; /* of the next message */
    uint64_t shed;   /* the messages dropped before that */
    uint8_t *frame;
    size_t capacity;
};

struct sender {
    struct mr_socket socket;
    struct mr_outbox outbox;
    uint64_t queue_limit_bytes;
    bool is_pub, has_warned;
    bool is_refused;      /* by the socket, at the latest send */
    struct mr_part topic; /* sent ahead of each message, unless its data is NULL */
    bool sends_one_part;
    int32_t part;
    struct framer framer;
    int64_t subscribers_wanted;
    bool keeps; /* what it would otherwise drop for want of a peer */
    struct kept kept;
    uint64_t sends, tries; /* the second since the latest look */

    /* What an ipc peer had not read goes with it and leaves no trace. These stand in for that. */
    uint64_t sends_at_flush;
    atomic_bool is_flowing, has_left_in_flow;
    uint64_t backlog, backlog_ns; /* at the end of the stream, and since when */
    atomic_bool is_stuck;
};

static void sender_close(struct mr_endpoint *endpoint)
{
    struct sender *sender = endpoint->self;
    mr_socket_close(&sender->socket, 0);
    mr_outbox_close(&sender->outbox);
    for (size_t i = sender->kept.first; i < sender->kept.end; i++)
        free(sender->kept.messages[i]);
    free(sender->kept.messages);
    free((void *)sender->topic.data);
    free(sender->framer.frame);
    free(sender);
}

/* ---- Peers that leave ---- */

#define PEER_GONE "a peer has gone; messages on their way to it are lost"

static void lose_with_peer(struct mr_endpoint *endpoint, uint64_t count)
{
    if (endpoint->is_lossy)
        return;
    if (endpoint->full == MR_FULL_BLOCK)
        mr_endpoint_lose(endpoint, count, PEER_GONE);
    else
        mr_endpoint_note(endpoint, PEER_GONE);
}

/* libzmq is about to discard its queue for this peer, which is all that it has if there is no
 * other. What the kernel and the peer had cannot be counted. */
static void judge_departure(struct mr_endpoint *endpoint, const struct mr_ending *ending)
{
    struct sender *sender = endpoint->self;
    uint64_t pending = mr_outbox_pending(&sender->outbox);
    if (pending || ending->has_unsent || ending->was_reset || sender->is_stuck)
        lose_with_peer(endpoint, sender->socket.connections ? 0 : pending);
    else if (sender->is_flowing)
        sender->has_left_in_flow = true;
}

/* ---- Opening ---- */

/* An XPUB is a PUB that shows its subscriptions and can be told not to drop. */
static int set_up_pub(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct sender *sender = endpoint->self;
    const char *topic = mr_spec_value(spec, "topic");
    if (topic)
        sender->topic = (struct mr_part){strdup(topic), strlen(topic)};
    if (topic && !sender->topic.data)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = mr_spec_integer(spec, "subscribers", 0, MAX_SUBSCRIBERS, &sender->subscribers_wanted);
    if (rc == 0)
        rc = mr_socket_set_int(&sender->socket, ZMQ_XPUB_VERBOSER, 1);
    if (rc < 0)
        return rc;
    return mr_socket_set_int(&sender->socket, ZMQ_XPUB_NODROP, !endpoint->is_lossy);
}

static int read_policy(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct sender *sender = endpoint->self;
    int rc = mr_spec_flag(spec, "lossy", &endpoint->is_lossy);
    if (rc < 0)
        return rc;
    if (endpoint->is_lossy && mr_spec_value(spec, "full"))
        return mr_fail(MR_EINVAL, "give lossy, which drops for a slow subscriber alone, or full=, "
                                  "which treats all alike, but not both");
    sender->queue_limit_bytes = mr_socket_queue_bytes(
        endpoint, endpoint->is_lossy ? LOSSY_QUEUE_BYTES : DEFAULT_QUEUE_BYTES);
    return mr_spec_size(spec, "queue", &sender->queue_limit_bytes);
}

static int read_framing(struct sender *sender, const struct mr_spec *spec)
{
    struct framer *framer = &sender->framer;
    int rc = mr_spec_part(spec, &sender->part);
    if (rc == 0)
        rc = mr_spec_flag(spec, "pass_tags", &framer->is_on);
    if (rc == 0)
        rc = mr_spec_integer(spec, "item_size", 1, INT32_MAX, &framer->item_bytes);
    if (rc < 0)
        return rc;
    if (framer->item_bytes && !framer->is_on)
        return mr_fail(MR_EINVAL, "item_size= is about GNU Radio's tag header, so add pass_tags");
    sender->sends_one_part = framer->is_on || mr_spec_value(spec, "part");
    return 0;
}

static int sender_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct sender *sender = endpoint->self = mr_allocate_lines(sizeof *sender);
    if (!sender)
        return mr_fail(MR_ENOMEM, "no memory");
    struct mr_socket *socket = &sender->socket;
    socket->on_departure = judge_departure;
    sender->is_pub = strcmp(spec->kind, "pub") == 0;
    int rc = read_policy(endpoint, spec);
    if (rc == 0)
        rc = read_framing(sender, spec);
    if (rc == 0)
        rc = mr_socket_open(socket, endpoint, sender->is_pub ? ZMQ_XPUB : ZMQ_PUSH, spec);
    if (rc == 0 && sender->is_pub)
        rc = set_up_pub(endpoint, spec);
    if (rc < 0)
        return rc;
    endpoint->needs_idle_flush = !socket->is_inproc;
    endpoint->awaits_peers = sender->subscribers_wanted > 0;
    sender->keeps = !sender->is_pub && endpoint->full != MR_FULL_BLOCK && !socket->is_bound &&
                    !socket->is_inproc;
    return mr_socket_attach(socket);
}

/* To GNU Radio a row is one item, a vector. */
static int sender_start(struct mr_endpoint *endpoint, bool is_final)
{
    (void)is_final;
    struct framer *framer = &((struct sender *)endpoint->self)->framer;
    const struct mr_format *format = &endpoint->format;
    if (!framer->is_on || framer->item_bytes)
        return 0;
    framer->item_bytes =
        (int64_t)(MR_ELEMENT_BYTES(format->element) * mr_max(format->row_elements, 1));
    if (!framer->item_bytes)
        return mr_fail(MR_EINVAL, "the tag header counts items, and nothing says what the messages "
                                  "hold; add item_size=, such as 8 for complex floats");
    return 0;
}

/* ---- Sending ---- */

/* One subscriber may ask for several topics, so they are told apart by their connections. inproc
 * has none. */
static int take_subscriptions(struct mr_socket *socket)
{
    zmq_msg_t request;
    zmq_msg_init(&request);
    while (zmq_msg_recv(&request, socket->handle, ZMQ_DONTWAIT) >= 0) {
        const uint8_t *kind = zmq_msg_data(&request);
        if (!zmq_msg_size(&request) || *kind > 1)
            continue;
        if (socket->peers)
            mr_peers_count_subscription(socket->peers, &request, *kind);
        else if (*kind)
            socket->subscribers++;
        else if (socket->subscribers)
            socket->subscribers--;
    }
    int rc = 0;
    if (zmq_errno() != EAGAIN && zmq_errno() != EINTR)
        rc = mr_socket_fail(MR_EIO, "receive subscriptions");
    zmq_msg_close(&request);
    return rc;
}

/* A departure is judged first, before its queue is discarded. */
static int look_at_peers(struct mr_endpoint *endpoint)
{
    struct sender *sender = endpoint->self;
    sender->tries = 0;
    sender->socket.has_news = false;
    mr_peers_update(sender->socket.peers);
    mr_socket_events(&sender->socket);
    int rc = sender->is_pub ? take_subscriptions(&sender->socket) : 0;
    if (rc < 0)
        return rc;
    if (sender->socket.subscribers >= sender->subscribers_wanted)
        endpoint->awaits_peers = false;
    return mr_socket_reconnect(&sender->socket);
}

/* Between looks, libzmq learns only once a millisecond that a queue has shrunk, and so would take a
 * quick peer for a full one. */
static bool is_look_due(struct sender *sender)
{
    uint64_t hwm = (uint64_t)sender->socket.hwm;
    return ++sender->tries >= (hwm ? mr_min(hwm / 4, MAX_TRIES_PER_LOOK) : MAX_TRIES_PER_LOOK);
}

static bool lacks_peers(const struct mr_endpoint *endpoint)
{
    const struct sender *sender = endpoint->self;
    if (endpoint->awaits_peers)
        return true;
    if (sender->is_pub)
        return !sender->socket.subscribers;
    return !sender->socket.is_inproc && !sender->socket.connections;
}

static bool has_room(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct sender *sender = endpoint->self;
    if (mr_outbox_has_room(&sender->outbox, message->parts, message->part_count,
                           sender->queue_limit_bytes))
        return true;
    if (endpoint->is_lossy && !sender->has_warned)
        mr_endpoint_note(endpoint,
                         "queue= has filled before hwm=, so a slow subscriber holds back the "
                         "rest; lower hwm= or raise queue=");
    sender->has_warned = true;
    return false;
}

static int send_parts(struct sender *sender, const struct mr_message *message)
{
    int rc = mr_outbox_send(&sender->outbox, &sender->socket, &sender->topic,
                            sender->topic.data != NULL, false);
    if (rc > 0)
        rc = mr_outbox_send(&sender->outbox, &sender->socket, message->parts, message->part_count,
                            true);
    sender->is_refused = rc == 0;
    sender->sends += rc > 0;
    if (sender->sends == sender->sends_at_flush + FLOW_MESSAGES)
        sender->is_flowing = true;
    return rc;
}

static uint64_t bytes_of(const struct mr_message *message)
{
    uint64_t bytes = sizeof *message;
    for (uint32_t i = 0; i < message->part_count; i++)
        bytes += message->parts[i].size;
    return bytes;
}

/* libzmq could queue these itself, but each attempt to connect would discard them. */
static int keep(struct sender *sender, const struct mr_message *message)
{
    struct kept *kept = &sender->kept;
    if (!sender->keeps || kept->bytes + bytes_of(message) > sender->queue_limit_bytes ||
        (sender->socket.hwm && kept->end >= (uint64_t)sender->socket.hwm))
        return 0;
    if (kept->end == kept->capacity) {
        void *messages = reallocarray(kept->messages, 2 * kept->capacity + 1, sizeof(void *));
        if (!messages)
            return mr_fail(MR_ENOMEM, "no memory to queue a message");
        kept->messages = messages;
        kept->capacity = 2 * kept->capacity + 1;
    }
    kept->messages[kept->end] = mr_message_copy(message);
    if (!kept->messages[kept->end])
        return mr_fail(MR_ENOMEM, "no memory to queue a message");
    kept->end++;
    kept->bytes += bytes_of(message);
    return 1;
}

/* Returns 1 once none is left. */
static int send_kept(struct mr_endpoint *endpoint)
{
    struct sender *sender = endpoint->self;
    struct kept *kept = &sender->kept;
    for (; kept->first < kept->end; kept->first++) {
        int rc = lacks_peers(endpoint) ? 0 : send_parts(sender, kept->messages[kept->first]);
        if (rc <= 0)
            return rc;
        free(kept->messages[kept->first]);
    }
    kept->bytes = kept->first = kept->end = 0;
    return 1;
}

static int send_message(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct sender *sender = endpoint->self;
    if (endpoint->awaits_peers || sender->socket.has_news || is_look_due(sender) ||
        (sender->socket.is_inproc && lacks_peers(endpoint))) {
        int rc = look_at_peers(endpoint);
        if (rc < 0)
            return rc;
    }
    if (sender->has_left_in_flow) {
        sender->has_left_in_flow = false;
        lose_with_peer(endpoint, 0);
    }
    sender->is_refused = false;
    if (endpoint->is_lossy && !endpoint->awaits_peers && lacks_peers(endpoint))
        return MR_SEND_DROPPED;
    int rc = lacks_peers(endpoint) ? 0 : send_kept(endpoint);
    if (rc > 0 && !has_room(endpoint, message))
        return 0;
    if (rc > 0)
        rc = send_parts(sender, message);
    if (rc == 0 && (!sender->sends || !endpoint->peers || sender->kept.end))
        return keep(sender, message);
    return rc;
}

/* The sizes of dropped messages are not known here. Taking them for this one's leaves a gap in the
 * offsets, which tells the receiver. */
static int send_with_header(struct mr_endpoint *endpoint, const struct mr_message *message,
                            struct mr_part samples)
{
    struct framer *framer = &((struct sender *)endpoint->self)->framer;
    uint64_t items = samples.size / (uint64_t)framer->item_bytes, shed = endpoint->shed;
    if (samples.size % (uint64_t)framer->item_bytes) {
        mr_sink_reject(endpoint, message, "a message of %zu bytes is not whole items of %" PRId64,
                       samples.size, framer->item_bytes);
        framer->offset += items + 1;
        return 1;
    }
    size_t size = MR_TAG_HEADER_BYTES + samples.size;
    if (size > framer->capacity) {
        uint8_t *frame = realloc(framer->frame, size);
        if (!frame)
            return mr_fail(MR_ENOMEM, "no memory to queue %zu bytes", size);
        framer->frame = frame;
        framer->capacity = size;
    }
    uint64_t offset = framer->offset + (shed - framer->shed) * mr_max(items, 1);
    memcpy(mr_tag_header_put(framer->frame, offset), samples.data, samples.size);
    const struct mr_part part = {framer->frame, size};
    int rc = send_message(endpoint, &(struct mr_message){.parts = &part, .part_count = 1});
    if (rc == 1) {
        framer->offset = offset + items;
        framer->shed = shed;
    }
    return rc;
}

static int sender_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    const struct sender *sender = endpoint->self;
    if (!sender->sends_one_part)
        return send_message(endpoint, message);
    const struct mr_part part = mr_choose_part(sender->part, endpoint, message);
    if (!part.data)
        return 1;
    if (sender->framer.is_on)
        return send_with_header(endpoint, message, part);
    return send_message(endpoint, &(struct mr_message){.parts = &part, .part_count = 1});
}

static uint64_t count_unsent(const struct sender *sender)
{
    return mr_outbox_pending(&sender->outbox) + sender->kept.end - sender->kept.first;
}

static uint64_t backlog_at_the_end(struct sender *sender, uint64_t pending)
{
    uint64_t backlog = mr_socket_backlog(&sender->socket, pending), now = mr_clock_ns();
    if (backlog != sender->backlog)
        sender->backlog_ns = now;
    sender->backlog = backlog;
    sender->is_stuck = backlog && now - sender->backlog_ns >= STUCK_NS;
    return backlog;
}

static int64_t sender_flush(struct mr_endpoint *endpoint)
{
    struct sender *sender = endpoint->self;
    int rc = look_at_peers(endpoint);
    if (rc == 0)
        rc = send_kept(endpoint);
    if (rc < 0)
        return rc;
    sender->sends_at_flush = sender->sends;
    sender->is_flowing = sender->has_left_in_flow = false;
    uint64_t pending = count_unsent(sender);
    if (endpoint->run->open_sources)
        return (int64_t)pending;
    return (int64_t)backlog_at_the_end(sender, pending);
}

/* An XPUB always polls as writable, so only a PUSH can sleep until it has space. */
static void sender_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    struct sender *sender = endpoint->self;
    short events = 0;
    if (sender->is_pub)
        events = ZMQ_POLLIN;
    else if (sender->is_refused)
        events = ZMQ_POLLOUT;
    if (events != ZMQ_POLLOUT && (!lacks_peers(endpoint) || mr_outbox_pending(&sender->outbox)))
        deadline_ns = mr_min(deadline_ns, mr_clock_ns() + RECHECK_NS);
    mr_peers_update(sender->socket.peers);
    mr_socket_wait(&sender->socket, events, &stop_fd, 1, deadline_ns);
    sender->is_refused = false;
    sender->socket.has_news = true;
}

static const char *sender_absence(struct mr_endpoint *endpoint)
{
    struct sender *sender = endpoint->self;
    const struct mr_socket *socket = &sender->socket;
    const char *absence = socket->subscribers ? NULL : mr_peers_absence(socket->peers);
    if (absence)
        return absence;
    if (sender->subscribers_wanted && endpoint->awaits_peers)
        return "too few subscribers have come yet";
    if (sender->is_pub && !socket->subscribers)
        return "no peer has subscribed";
    return socket->is_inproc && !sender->sends ? "no peer has connected yet" : NULL;
}

/* By now libzmq has taken every message off its queue. Closing any earlier can lose its last,
 * partly written batch, whatever the linger. */
static uint64_t sender_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc)
{
    struct sender *sender = endpoint->self;
    uint64_t unsent = count_unsent(sender);
    uint64_t linger_ms = (deadline_ns - mr_min(deadline_ns, mr_clock_ns())) / MR_MS;
    mr_socket_close(&sender->socket, deadline_ns);
    if (linger_ms && mr_clock_ns() + MR_MS >= deadline_ns && !endpoint->is_lossy)
        *rc = mr_fail(MR_EDEADLINE,
                      "its peer had not taken the last few kilobytes after %" PRIu64
                      " ms; the messages in them count as sent",
                      linger_ms);
    return unsent;
}

static const struct mr_sink_ops sender_ops = {sender_start, sender_send, sender_flush,
                                              sender_finish};

#define SENDER(kind, ...)                                                                          \
    {                                                                                              \
        .name = (kind), .argument = MR_SOCKET_ARGUMENT,                                            \
        .options = (const char *const[]){__VA_ARGS__, "part", "pass_tags", "item_size", NULL},     \
        .open = sender_open, .close = sender_close, .wait = sender_wait,                           \
        .absence = sender_absence, .sink = &sender_ops,                                            \
    }

const struct mr_kind mr_push_sink = SENDER("push", MR_SOCKET_OPTIONS);
const struct mr_kind mr_pub_sink =
    SENDER("pub", MR_SOCKET_OPTIONS, "lossy", "subscribers", "topic");
