/* The sink tcp:HOST:PORT. One part of each message is a frame, and every peer gets every frame.
 *
 * A message has left once a peer's kernel has acknowledged it, and a new peer starts at the first
 * that has not. So a write to a peer that has already gone loses nothing. */
#include "part.h"

#include <transport/net/backlog.h>
#include <transport/net/hub.h>

#include <errno.h>
#include <inttypes.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define WINDOW_BYTES (1U << 20) /* waiting for the peer that sets the pace */
#define DEFAULT_QUEUE_BYTES (128U << 20)
#define MAX_CLIENTS 1024       /* to wait for */
#define RECHECK_NS (4 * MR_MS) /* an acknowledgement gives no event */
#define REST_NS (100 * MR_US)  /* between looks by a full sink that is dropping */
#define ROUNDS 8               /* of sends, in one look */
#define WASTE_BYTES (64U << 10)
#define WASTE_READS 128 /* enough for a full receive buffer */

struct recipient {
    struct mr_peer peer;
    uint64_t written, acknowledged; /* offsets in the backlog */
};

struct tcp_sink {
    struct mr_hub hub;
    struct mr_backlog backlog;
    struct mr_part_choice part;
    bool waits_for_all;          /* the slowest peer sets the pace, and not the fastest */
    uint64_t queue_bytes;        /* how far one may trail the fastest otherwise */
    int64_t clients_wanted;      /* 0 once they have come */
    struct mr_backlog_mark left; /* the messages before it have left */
    uint64_t pace;               /* what is written to the peer that sets it */
    uint64_t trail;              /* what every peer has acknowledged */
    uint64_t next_look_ns, progress_ns, departures;
    uint8_t waste[WASTE_BYTES];
};

static void tcp_close(struct mr_port *port)
{
    struct tcp_sink *sink = port->self;
    while (sink->hub.peers)
        mr_hub_remove(&sink->hub, sink->hub.peers);
    mr_hub_close(&sink->hub);
    mr_backlog_free(&sink->backlog);
    free(sink);
}

static int tcp_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct tcp_sink *sink = port->self = calloc(1, sizeof *sink);
    if (!sink)
        return mr_fail(MR_ENOMEM, "no memory");
    sink->queue_bytes = DEFAULT_QUEUE_BYTES;
    sink->waits_for_all = port->full == MR_FULL_BLOCK && mr_spec_value(spec, "full");
    int rc = mr_hub_open(&sink->hub, port, spec);
    rc = rc < 0 ? rc : mr_spec_part(spec, &sink->part.index);
    rc = rc < 0 ? rc : mr_spec_size(spec, "queue", &sink->queue_bytes);
    rc = rc < 0 ? rc : mr_spec_integer(spec, "clients", 0, MAX_CLIENTS, &sink->clients_wanted);
    port->awaits_peers = sink->clients_wanted > 0;
    if (rc == 0 && sink->clients_wanted > 1 && !sink->hub.is_bound)
        rc = mr_fail(MR_EINVAL, "clients: without bind, there is only one peer");
    return rc;
}

/* ---- One peer ---- */

/* Unread input would stall a peer that answers, and make our close a reset. Returns 0 or the
 * connection's errno. The end of the input is no error: a peer may shut its side and read on. */
static int discard_input(struct tcp_sink *sink, const struct recipient *recipient)
{
    int fd = recipient->peer.transfer.fd, error = 0;
    ssize_t got = WASTE_BYTES;
    for (int i = 0; i < WASTE_READS && got == WASTE_BYTES; i++)
        got = recv(fd, sink->waste, WASTE_BYTES, MSG_DONTWAIT | MSG_TRUNC);
    if (got < 0)
        return errno == EAGAIN ? 0 : errno;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error;
}

/* A send that is still to be reaped makes this too low, and never too high. */
static void count_acknowledged(struct tcp_sink *sink, struct recipient *recipient)
{
    int in_kernel = 0;
    if (recipient->acknowledged < recipient->written)
        ioctl(recipient->peer.transfer.fd, SIOCOUTQ, &in_kernel);
    if (recipient->acknowledged + (uint64_t)in_kernel >= recipient->written)
        return;
    recipient->acknowledged = recipient->written - (uint64_t)in_kernel;
    sink->progress_ns = mr_clock_ns();
    if (recipient->acknowledged > sink->left.offset)
        sink->left = mr_backlog_mark(&sink->backlog, recipient->acknowledged);
}

/* The reset tells the peer that its stream is not whole, and keeps the kernel from sending more.
 * Returns how many messages the others have had, and it has not. */
static uint64_t reset(struct tcp_sink *sink, struct recipient *recipient)
{
    const struct linger at_once = {.l_onoff = true};
    recipient->written += mr_loop_cancel(&sink->hub.loop, &recipient->peer.transfer);
    count_acknowledged(sink, recipient);
    uint64_t had = mr_backlog_mark(&sink->backlog, recipient->acknowledged).messages;
    setsockopt(recipient->peer.transfer.fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    mr_hub_remove(&sink->hub, &recipient->peer);
    return sink->left.messages - had;
}

static void see_off(struct tcp_sink *sink, struct recipient *recipient, int error)
{
    if (mr_is_worth_noting(++sink->departures))
        mr_port_note(sink->hub.port,
                     "%s has gone: %s; what it received counts as sent, read or not",
                     recipient->peer.name.text, mr_strerror(error));
    reset(sink, recipient);
}

static void cut_off(struct tcp_sink *sink, struct recipient *recipient, const char *advice)
{
    struct mr_address_text name = recipient->peer.name;
    uint64_t missed = reset(sink, recipient);
    if (missed)
        mr_port_note(sink->hub.port, "cut off %s, which was %" PRIu64 " messages behind; %s",
                     name.text, missed, advice);
}

/* The page that it is on does not count, so one large message puts nobody behind. */
static bool trails_too_far(const struct tcp_sink *sink, const struct recipient *recipient)
{
    if (sink->waits_for_all || recipient->written + sink->queue_bytes >= sink->left.offset)
        return false;
    size_t page_bytes = mr_backlog_bytes(&sink->backlog, recipient->written).iov_len;
    return recipient->written + page_bytes + sink->queue_bytes < sink->left.offset;
}

static void check_on(struct tcp_sink *sink, struct recipient *recipient)
{
    count_acknowledged(sink, recipient);
    int error = recipient->acknowledged < recipient->written ? discard_input(sink, recipient) : 0;
    if (error)
        see_off(sink, recipient, error);
    else if (trails_too_far(sink, recipient))
        cut_off(sink, recipient, "raise queue=, or have all wait for it with full=block");
}

static void write_on(struct tcp_sink *sink, struct recipient *recipient)
{
    struct mr_transfer *transfer = &recipient->peer.transfer;
    if (transfer->state != MR_TRANSFER_IDLE || recipient->written == sink->backlog.end.offset)
        return;
    struct iovec bytes = mr_backlog_bytes(&sink->backlog, recipient->written);
    mr_loop_begin(&sink->hub.loop, transfer, bytes.iov_base, bytes.iov_len);
}

static void conclude_write(struct tcp_sink *sink, struct recipient *recipient)
{
    int result = recipient->peer.transfer.result;
    if (result < 0) {
        see_off(sink, recipient, -result);
        return;
    }
    recipient->written += (uint64_t)result;
    write_on(sink, recipient);
}

/* ---- All peers ---- */

/* `visit` may remove the one that it is given. */
static void visit_all(struct tcp_sink *sink, void (*visit)(struct tcp_sink *, struct recipient *))
{
    for (struct mr_peer *peer = sink->hub.peers, *next; peer; peer = next) {
        next = peer->next;
        visit(sink, (struct recipient *)peer);
    }
}

static void admit(struct tcp_sink *sink)
{
    struct recipient *recipient;
    for (int i = 0; i < SOMAXCONN && (recipient = mr_hub_admit(&sink->hub, sizeof *recipient)); i++)
        recipient->written = recipient->acknowledged = sink->left.offset;
    if ((int64_t)sink->hub.peer_count >= sink->clients_wanted)
        sink->clients_wanted = 0;
    sink->hub.port->awaits_peers = sink->clients_wanted > 0;
}

static void take_stock(struct tcp_sink *sink)
{
    sink->trail = sink->left.offset;
    sink->pace = sink->waits_for_all && sink->hub.peers ? UINT64_MAX : sink->left.offset;
    for (const struct mr_peer *peer = sink->hub.peers; peer; peer = peer->next) {
        const struct recipient *recipient = (const struct recipient *)peer;
        sink->trail = mr_min(sink->trail, recipient->acknowledged);
        sink->pace = (sink->waits_for_all ? mr_min : mr_max)(sink->pace, recipient->written);
    }
    mr_backlog_trim(&sink->backlog, sink->trail);
}

/* Admitting comes first, so a client gets every message that came after it had connected. */
static void look(struct tcp_sink *sink)
{
    struct mr_loop *loop = &sink->hub.loop;
    admit(sink);
    if (!sink->clients_wanted)
        visit_all(sink, write_on);
    size_t count = mr_loop_turn(loop);
    for (int round = 0; round < ROUNDS && count; round++, count = mr_loop_turn(loop))
        while (count--)
            conclude_write(sink, (struct recipient *)mr_loop_take(loop));
    visit_all(sink, check_on);
    take_stock(sink);
    sink->next_look_ns = 0;
}

static bool is_full(const struct tcp_sink *sink)
{
    return sink->backlog.end.offset - sink->pace >= WINDOW_BYTES;
}

static int tcp_send(struct mr_port *port, const struct mr_message *message)
{
    struct tcp_sink *sink = port->self;
    if (is_full(sink) && mr_clock_ns() >= sink->next_look_ns) {
        look(sink);
        sink->next_look_ns = is_full(sink) ? mr_clock_ns() + REST_NS : 0;
    }
    if (is_full(sink))
        return 0;
    struct mr_part part = mr_choose_part(&sink->part, port, message);
    if (!part.data)
        return 1;
    uint8_t *place = mr_backlog_add(&sink->backlog, mr_frame_bytes(sink->hub.framing, part.size));
    if (!place)
        return mr_fail(MR_ENOMEM, "no memory to queue %zu bytes", part.size);
    mr_frame_write(sink->hub.framing, part, place);
    return 1;
}

/* The thread sleeps when nothing is held, so a missing connection counts as one message. Once the
 * sources have ended, stragglers are left to tcp_finish(), which lets the other peers go first. */
static int64_t tcp_flush(struct mr_port *port)
{
    struct tcp_sink *sink = port->self;
    look(sink);
    bool has_sources = port->pipeline->open_lanes;
    bool is_connecting = has_sources && !sink->hub.is_bound && !sink->hub.peers;
    uint64_t offset = has_sources || sink->waits_for_all ? sink->trail : sink->left.offset;
    uint64_t held = sink->backlog.end.messages - mr_backlog_mark(&sink->backlog, offset).messages;
    return (int64_t)mr_max(held, is_connecting);
}

static void tcp_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    struct tcp_sink *sink = port->self;
    if (sink->hub.peers && !sink->clients_wanted)
        deadline_ns = mr_min(deadline_ns, mr_clock_ns() + RECHECK_NS);
    mr_hub_wait(&sink->hub, stop_fd, deadline_ns);
    sink->next_look_ns = 0;
}

static const char *tcp_absence(struct mr_port *port)
{
    struct tcp_sink *sink = port->self;
    const char *absence = mr_hub_absence(&sink->hub);
    return !absence && sink->clients_wanted ? "too few clients have come yet" : absence;
}

static void release_if_served(struct tcp_sink *sink, struct recipient *recipient)
{
    if (recipient->acknowledged < sink->backlog.end.offset)
        return;
    discard_input(sink, recipient);
    mr_hub_remove(&sink->hub, &recipient->peer);
}

static void abandon(struct tcp_sink *sink, struct recipient *recipient)
{
    cut_off(sink, recipient, "the run has ended");
}

/* Stragglers are waited for as long as they move, unless a stop has set a deadline. Half of the
 * grace is left unused, so that they cannot make a drain miss it. */
static uint64_t tcp_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    struct tcp_sink *sink = port->self;
    const mr_pipeline *pipeline = port->pipeline;
    uint64_t since_ns = mr_clock_ns();
    uint64_t patience_ns = (deadline_ns - mr_min(deadline_ns, since_ns)) / 2;
    visit_all(sink, release_if_served);
    while (sink->hub.peers && pipeline->phase < MR_HALTING &&
           mr_clock_ns() < since_ns + patience_ns) {
        tcp_wait(port, pipeline->halting.fd, since_ns + patience_ns);
        look(sink);
        visit_all(sink, release_if_served);
        if (pipeline->asked_phase < MR_DRAINING)
            since_ns = mr_max(since_ns, sink->progress_ns);
    }
    visit_all(sink, abandon);
    *rc = 0;
    return sink->backlog.end.messages - sink->left.messages;
}

const struct mr_kind mr_tcp_sink = {
    .name = "tcp",
    .argument = MR_ADDRESS_ARGUMENT,
    .options = (const char *const[]){"bind", "frame", "part", "queue", "clients", NULL},
    .open = tcp_open,
    .close = tcp_close,
    .wait = tcp_wait,
    .absence = tcp_absence,
    .sink = &(const struct mr_sink_ops){NULL, tcp_send, tcp_flush, tcp_finish},
};
