/* The sinks push:ENDPOINT and pub:ENDPOINT. */
#include <transport/outbox.h>
#include <transport/socket.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_QUEUE_BYTES (128U << 20)
#define RECHECK_NS MR_MS /* libzmq gives no event when its queue shrinks */
#define SENDS_PER_LOOK 4096
#define MAX_SUBSCRIBERS 1024 /* to wait for */

struct sender {
    struct mr_socket socket;
    struct mr_outbox outbox;
    uint64_t queue_limit_bytes;
    bool is_pub, is_refused;                      /* by the socket, at the latest send */
    int64_t subscribers_wanted, subscriber_count; /* wanted: 0 once they have come */
    int subscriber_fds[MAX_SUBSCRIBERS];
    uint64_t departures_noted, sends;
    uint64_t pending_at_look; /* the most messages that can have gone with a peer since */
};

static void sender_close(struct mr_port *port)
{
    struct sender *sender = port->self;
    mr_socket_close(&sender->socket, 0);
    mr_outbox_close(&sender->outbox);
    free(sender);
}

/* An XPUB is a PUB that shows its subscriptions and can be told not to drop. */
static int set_up_pub(struct mr_port *port, const struct mr_spec *spec)
{
    struct sender *sender = port->self;
    const int on = 1, is_governed = mr_spec_value(spec, "full") != NULL;
    port->is_lossy = !is_governed;
    int rc = mr_spec_integer(spec, "subscribers", 0, MAX_SUBSCRIBERS, &sender->subscribers_wanted);
    rc = rc < 0 ? rc : mr_socket_set(&sender->socket, ZMQ_XPUB_VERBOSE, &on, sizeof on);
    return rc < 0 ? rc : mr_socket_set(&sender->socket, ZMQ_XPUB_NODROP, &is_governed, sizeof on);
}

static int sender_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct sender *sender = port->self = mr_allocate_lines(sizeof *sender);
    if (!sender)
        return mr_fail(MR_ENOMEM, "no memory");
    sender->is_pub = strcmp(spec->kind, "pub") == 0;
    sender->queue_limit_bytes = DEFAULT_QUEUE_BYTES;
    int rc = mr_spec_size(spec, "queue", &sender->queue_limit_bytes);
    if (rc == 0)
        rc = mr_socket_open(&sender->socket, port, sender->is_pub ? ZMQ_XPUB : ZMQ_PUSH, spec);
    rc = rc == 0 && sender->is_pub ? set_up_pub(port, spec) : rc;
    return rc < 0 ? rc : mr_socket_attach(&sender->socket, port, spec->argument);
}

static int sender_start(struct mr_port *port)
{
    if (port->is_lossy)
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

/* Also lets the socket process its commands, which is when it frees a dead peer's queue. */
static void look_at_peers(struct mr_port *port)
{
    struct sender *sender = port->self;
    int events;
    size_t size = sizeof events;
    uint64_t pending = mr_outbox_pending(&sender->outbox);
    zmq_getsockopt(sender->socket.handle, ZMQ_EVENTS, &events, &size);
    if (sender->is_pub)
        take_subscriptions(sender);
    mr_socket_count_peers(&sender->socket);
    if (sender->subscriber_count >= sender->subscribers_wanted &&
        sender->socket.peers >= sender->subscribers_wanted)
        sender->subscribers_wanted = 0;
    if (sender->socket.departures > sender->departures_noted && !sender->is_pub &&
        (pending || sender->pending_at_look))
        mr_port_note(port, "a peer has gone; messages on their way to it are lost, and count as "
                           "sent");
    sender->departures_noted = sender->socket.departures;
    sender->pending_at_look = pending;
}

static bool has_space(const struct sender *sender, const struct mr_message *message)
{
    uint64_t bytes = sender->outbox.bytes;
    for (uint32_t i = 0; i < message->part_count; i++)
        bytes += message->parts[i].size;
    return bytes <= sender->queue_limit_bytes || mr_outbox_pending(&sender->outbox) == 0;
}

/* Once a message's first frame is taken, libzmq takes the rest. */
static int send_frames(struct sender *sender, const struct mr_message *message)
{
    for (uint32_t i = 0; i < message->part_count; i++) {
        bool is_last = i + 1 == message->part_count;
        zmq_msg_t frame;
        int rc = mr_outbox_wrap(&sender->outbox, message->parts[i], is_last, &frame);
        if (rc < 0)
            return rc;
        int flags = ZMQ_DONTWAIT | (is_last ? 0 : ZMQ_SNDMORE);
        while ((rc = zmq_msg_send(&frame, sender->socket.handle, flags)) < 0 && errno == EINTR)
            continue;
        if (rc < 0) {
            sender->is_refused = zmq_errno() == EAGAIN;
            rc = sender->is_refused ? 0 : mr_socket_fail(MR_EIO, "send");
            zmq_msg_close(&frame);
            return rc;
        }
    }
    return 1;
}

static int sender_send(struct mr_port *port, const struct mr_message *message)
{
    struct sender *sender = port->self;
    if (sender->subscribers_wanted || ++sender->sends % SENDS_PER_LOOK == 0)
        look_at_peers(port);
    sender->is_refused = false;
    if (sender->subscribers_wanted || !has_space(sender, message))
        return 0;
    return send_frames(sender, message);
}

static int64_t sender_flush(struct mr_port *port)
{
    struct sender *sender = port->self;
    look_at_peers(port);
    return (int64_t)mr_outbox_pending(&sender->outbox);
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
    if (events != ZMQ_POLLOUT && !sender->subscribers_wanted)
        deadline_ns = mr_min(deadline_ns, mr_clock_ns() + RECHECK_NS);
    mr_socket_wait(&sender->socket, events, stop_fd, deadline_ns);
    sender->is_refused = false;
    look_at_peers(port);
}

static const char *sender_absence(struct mr_port *port)
{
    struct sender *sender = port->self;
    const char *absence = mr_socket_absence(&sender->socket);
    return !absence && sender->subscribers_wanted ? "too few subscribers have come yet" : absence;
}

/* By now libzmq has taken every message off its queue. Closing any earlier can lose its last,
 * partly written batch, whatever the linger. */
static uint64_t sender_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    struct sender *sender = port->self;
    uint64_t unsent = mr_outbox_pending(&sender->outbox);
    uint64_t linger_ms = (deadline_ns - mr_min(deadline_ns, mr_clock_ns())) / MR_MS;
    uint64_t expiry_ns = mr_clock_ns() + linger_ms * MR_MS;
    mr_socket_close(&sender->socket, (int)mr_min(linger_ms, INT32_MAX));
    if (linger_ms && mr_clock_ns() + MR_MS >= expiry_ns && !port->is_lossy)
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

const struct mr_kind mr_push_sink = SENDER("push", "bind", "hwm", "queue");
const struct mr_kind mr_pub_sink = SENDER("pub", "bind", "hwm", "queue", "subscribers");
