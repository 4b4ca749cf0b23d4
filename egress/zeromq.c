/* The sinks push:ENDPOINT and pub:ENDPOINT. */
#include <transport/zeromq/outbox.h>

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_QUEUE_BYTES (128U << 20)
#define LOSSY_QUEUE_BYTES (1U << 30) /* so that a stalled subscriber meets its hwm first */
#define RECHECK_NS MR_MS             /* libzmq gives no event when its queue shrinks */
#define MAX_TRIES_PER_LOOK 4096
#define MAX_SUBSCRIBERS 1024 /* to wait for */

struct sender {
    struct mr_socket socket;
    struct mr_outbox outbox;
    struct mr_retained retained;
    uint64_t queue_limit_bytes;
    bool is_pub, has_warned;
    bool is_refused;      /* by the socket, at the latest send */
    bool needs_peer;      /* libzmq would queue for a peer to come, and discard all if that fails */
    struct mr_part topic; /* sent ahead of each message, unless its data is NULL */
    int64_t subscribers_wanted, subscriber_count;
    int subscriber_fds[MAX_SUBSCRIBERS];
    uint64_t departures_noted, sends;
    uint64_t tries;           /* to send, since the latest look */
    uint64_t pending_at_look; /* the most messages that can have gone with a peer since */
};

static void sender_close(struct mr_port *port)
{
    struct sender *sender = port->self;
    mr_socket_close(&sender->socket, 0);
    mr_outbox_close(&sender->outbox);
    free((void *)sender->topic.data);
    free(sender);
}

/* An XPUB is a PUB that shows its subscriptions and can be told not to drop. */
static int set_up_pub(struct mr_port *port, const struct mr_spec *spec)
{
    struct sender *sender = port->self;
    const char *topic = mr_spec_value(spec, "topic");
    if (topic)
        sender->topic = (struct mr_part){strdup(topic), strlen(topic)};
    if (topic && !sender->topic.data)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = mr_spec_integer(spec, "subscribers", 0, MAX_SUBSCRIBERS, &sender->subscribers_wanted);
    port->awaits_peers = sender->subscribers_wanted > 0;
    rc = rc < 0 ? rc : mr_socket_set_int(&sender->socket, ZMQ_XPUB_VERBOSE, 1);
    return rc < 0 ? rc : mr_socket_set_int(&sender->socket, ZMQ_XPUB_NODROP, !port->is_lossy);
}

static int sender_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct sender *sender = port->self = mr_allocate_lines(sizeof *sender);
    if (!sender)
        return mr_fail(MR_ENOMEM, "no memory");
    struct mr_socket *socket = &sender->socket;
    sender->outbox.retained = &sender->retained;
    sender->is_pub = strcmp(spec->kind, "pub") == 0;
    port->is_lossy = sender->is_pub && !mr_spec_value(spec, "full");
    sender->queue_limit_bytes = port->is_lossy ? LOSSY_QUEUE_BYTES : DEFAULT_QUEUE_BYTES;
    int rc = mr_spec_size(spec, "queue", &sender->queue_limit_bytes);
    if (rc == 0)
        rc = mr_socket_open(socket, port, sender->is_pub ? ZMQ_XPUB : ZMQ_PUSH, spec);
    rc = rc == 0 && sender->is_pub ? set_up_pub(port, spec) : rc;
    if (rc == 0 && socket->endpoint_count > 1) /* so that one that is down collects no messages */
        rc = mr_socket_set_int(socket, ZMQ_IMMEDIATE, 1);
    sender->needs_peer =
        !sender->is_pub && !socket->is_bound && !socket->is_inproc && port->full == MR_FULL_BLOCK;
    return rc < 0 ? rc : mr_socket_attach(socket, port);
}

static int sender_start(struct mr_port *port, bool is_final)
{
    if (is_final && port->is_lossy)
        mr_port_note(port, "as any PUB does, this drops messages for a slow or late subscriber, "
                           "uncounted; full=block and subscribers=N prevent that");
    return 0;
}

/* One subscriber may ask for several topics, so they are told apart by their connections. */
static void note_subscriber(struct sender *sender, int fd)
{
    for (int64_t i = 0; i < sender->subscriber_count; i++)
        if (sender->subscriber_fds[i] == fd && fd >= 0)
            return;
    if (sender->subscriber_count < sender->subscribers_wanted)
        sender->subscriber_fds[sender->subscriber_count++] = fd;
}

static void take_subscriptions(struct sender *sender)
{
    zmq_msg_t request;
    zmq_msg_init(&request);
    while (zmq_msg_recv(&request, sender->socket.handle, ZMQ_DONTWAIT) >= 0)
        if (zmq_msg_size(&request) && *(const uint8_t *)zmq_msg_data(&request) == 1)
            note_subscriber(sender, zmq_msg_get(&request, ZMQ_SRCFD));
    zmq_msg_close(&request);
}

static void look_at_peers(struct mr_port *port)
{
    struct sender *sender = port->self;
    uint64_t pending = mr_outbox_most_pending(&sender->outbox);
    sender->tries = 0;
    mr_socket_events(&sender->socket);
    if (sender->is_pub)
        take_subscriptions(sender);
    mr_socket_count_peers(&sender->socket);
    if (sender->subscriber_count >= sender->subscribers_wanted &&
        (sender->socket.is_inproc || sender->socket.peers >= sender->subscribers_wanted))
        port->awaits_peers = false;
    if (sender->socket.departures > sender->departures_noted && !sender->is_pub &&
        (pending || sender->pending_at_look))
        mr_port_note(port, "a peer has gone; messages on their way to it are lost, and count as "
                           "sent");
    sender->departures_noted = sender->socket.departures;
    sender->pending_at_look = pending;
}

/* Between looks, libzmq learns only once a millisecond that a queue has shrunk, and so would take a
 * quick peer for a full one. */
static bool is_look_due(struct sender *sender)
{
    uint64_t hwm = (uint64_t)sender->socket.hwm;
    return ++sender->tries >= (hwm ? mr_min(hwm / 4, MAX_TRIES_PER_LOOK) : MAX_TRIES_PER_LOOK);
}

static bool lacks_peers(const struct mr_port *port)
{
    const struct sender *sender = port->self;
    return port->awaits_peers || (sender->needs_peer && !sender->socket.peers);
}

static bool has_room(struct mr_port *port, const struct mr_message *message)
{
    struct sender *sender = port->self;
    if (mr_outbox_has_room(&sender->outbox, message->parts, message->part_count,
                           sender->queue_limit_bytes))
        return true;
    if (port->is_lossy && !sender->has_warned)
        mr_port_note(port, "queue= has filled before hwm=, so a slow subscriber holds back the "
                           "rest; lower hwm= or raise queue=");
    sender->has_warned = true;
    return false;
}

static int sender_send(struct mr_port *port, const struct mr_message *message)
{
    struct sender *sender = port->self;
    if (lacks_peers(port) || is_look_due(sender))
        look_at_peers(port);
    sender->is_refused = false;
    if (lacks_peers(port) || !has_room(port, message))
        return 0;
    int rc = mr_outbox_send(&sender->outbox, &sender->socket, &sender->topic,
                            sender->topic.data != NULL, false);
    if (rc > 0)
        rc = mr_outbox_send(&sender->outbox, &sender->socket, message->parts, message->part_count,
                            true);
    sender->is_refused = rc == 0;
    sender->sends += rc > 0;
    return rc;
}

static int64_t sender_flush(struct mr_port *port)
{
    struct sender *sender = port->self;
    mr_retained_let_go(&sender->retained); /* so that the look sees what has left */
    look_at_peers(port);
    uint64_t pending = mr_outbox_pending(&sender->outbox);
    bool is_ending = port->pipeline->open_lanes == 0;
    return (int64_t)(is_ending ? mr_socket_backlog(&sender->socket, pending) : pending);
}

/* An XPUB always polls as writable, so only a PUSH can sleep until it has space. */
static void sender_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    struct sender *sender = port->self;
    short events = 0;
    if (sender->is_pub)
        events = ZMQ_POLLIN;
    else if (sender->is_refused)
        events = ZMQ_POLLOUT;
    if (events != ZMQ_POLLOUT && !lacks_peers(port))
        deadline_ns = mr_min(deadline_ns, mr_clock_ns() + RECHECK_NS);
    mr_socket_wait(&sender->socket, events, &stop_fd, 1, deadline_ns);
    sender->is_refused = false;
    look_at_peers(port);
}

static const char *sender_absence(struct mr_port *port)
{
    struct sender *sender = port->self;
    const char *absence = mr_socket_absence(&sender->socket);
    if (!absence && port->awaits_peers)
        return "too few subscribers have come yet";
    return sender->socket.is_inproc && !sender->sends ? "no peer has connected yet" : absence;
}

/* By now libzmq has taken every message off its queue. Closing any earlier can lose its last,
 * partly written batch, whatever the linger. */
static uint64_t sender_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    struct sender *sender = port->self;
    struct mr_socket *socket = &sender->socket;
    mr_socket_count_peers(socket);
    bool was_heard = sender->is_pub || socket->is_inproc || socket->peers || socket->departures;
    uint64_t unsent = was_heard ? mr_outbox_pending(&sender->outbox) : sender->sends;
    uint64_t linger_ms = (deadline_ns - mr_min(deadline_ns, mr_clock_ns())) / MR_MS;
    mr_socket_close(socket, deadline_ns);
    if (linger_ms && mr_clock_ns() + MR_MS >= deadline_ns && !port->is_lossy)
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
        .options = (const char *const[]){__VA_ARGS__, NULL}, .open = sender_open,                  \
        .close = sender_close, .wait = sender_wait, .absence = sender_absence,                     \
        .sink = &sender_ops,                                                                       \
    }

const struct mr_kind mr_push_sink = SENDER("push", MR_SOCKET_OPTIONS, "queue");
const struct mr_kind mr_pub_sink =
    SENDER("pub", MR_SOCKET_OPTIONS, "queue", "subscribers", "topic");
