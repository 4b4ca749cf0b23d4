/* The sink tcp:HOST:PORT. One part of each message is a frame, and every peer gets every frame.
 *
 * A message has left once a peer's kernel has acknowledged it, and a new peer starts at the first
 * that has not. So a write to a peer that has already gone loses nothing. */
#include "line.h"
#include "part.h"

#include <transport/net/backlog.h>
#include <transport/net/hub.h>

#include <errno.h>
#include <inttypes.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define WINDOW_BYTES (1U << 20)          /* waiting for the peer that sets the pace */
#define DROPPING_WINDOW_BYTES (4U << 20) /* more, since the kernel then takes less */
#define DROPPING_UNSENT_BYTES (128U << 10)
#define LOSSY_QUEUE_BYTES (128U << 20)
#define MAX_CLIENTS 1024       /* to wait for */
#define RECHECK_NS (4 * MR_MS) /* an acknowledgement gives no event */
#define REST_NS (100 * MR_US)  /* between looks by a full sink that is dropping */
#define PROBE_NS (100 * MR_MS) /* between checks that each peer is still there */
#define HELD_BACK_NS MR_SECOND /* no round trip leaves a peer behind for so long */
#define ROUNDS 8               /* of sends, in one look */
#define DISCARD_BYTES (64U << 10)
#define DISCARD_READS 128 /* enough for a full receive buffer */
#define FOR_PACKETS "use frame=u32be"

struct recipient {
    struct mr_peer peer;
    uint64_t written, acknowledged; /* offsets in the backlog */
    uint64_t first_message;
    uint64_t caught_up_ns; /* when it was last seen to have all that was written */
    bool has_shut;         /* its side: it has closed, or only reads */
    uint64_t written_at_shut;
};

/* Messages, by their numbers in the backlog. */
struct span {
    uint64_t first, end;
};

struct tcp_sink {
    struct mr_hub hub;
    struct mr_backlog backlog;
    int32_t part;
    bool is_lossy; /* the fastest peer sets the pace, and not the slowest */
    bool is_verbatim;
    uint64_t window_bytes;
    uint64_t queue_bytes;        /* how far a peer may trail the fastest, if it is lossy */
    int64_t clients_wanted;      /* 0 once they have come */
    struct mr_backlog_mark left; /* the messages before it have left */
    uint64_t pace;               /* what is written to the peer that sets it */
    uint64_t trail;              /* what every peer has acknowledged */
    struct span lost;            /* the latest that were counted as lost */
    bool has_reported_waiting;   /* clients, in this shortage */
    uint64_t next_look_ns, next_probe_ns, progress_ns, departures;
    uint8_t discarded[DISCARD_BYTES];
};

static void tcp_close(struct mr_endpoint *endpoint)
{
    struct tcp_sink *sink = endpoint->self;
    while (sink->hub.peers)
        mr_hub_remove(&sink->hub, sink->hub.peers);
    mr_hub_close(&sink->hub);
    mr_backlog_free(&sink->backlog);
    free(sink);
}

static int tcp_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct tcp_sink *sink = endpoint->self = calloc(1, sizeof *sink);
    if (!sink)
        return mr_fail(MR_ENOMEM, "no memory");
    sink->queue_bytes = LOSSY_QUEUE_BYTES;
    sink->window_bytes = endpoint->full == MR_FULL_BLOCK ? WINDOW_BYTES : DROPPING_WINDOW_BYTES;
    int rc = mr_hub_open(&sink->hub, endpoint, spec);
    if (rc < 0 || (rc = mr_spec_part(spec, &sink->part)) < 0 ||
        (rc = mr_spec_flag(spec, "lossy", &sink->is_lossy)) < 0 ||
        (rc = mr_spec_flag(spec, "verbatim", &sink->is_verbatim)) < 0 ||
        (rc = mr_spec_size(spec, "queue", &sink->queue_bytes)) < 0 ||
        (rc = mr_spec_integer(spec, "clients", 0, MAX_CLIENTS, &sink->clients_wanted)) < 0)
        return rc;
    if (sink->clients_wanted > 1 && !sink->hub.is_bound)
        return mr_fail(MR_EINVAL, "clients: without bind, there is only one peer");
    if (!sink->is_lossy && mr_spec_value(spec, "queue"))
        sink->window_bytes = mr_max(sink->queue_bytes, 1);
    endpoint->awaits_peers = sink->clients_wanted > 0;
    endpoint->needs_idle_flush = true;
    endpoint->takes_images_only = sink->part != 0;
    return 0;
}

static bool escapes_newlines(const struct tcp_sink *sink)
{
    return sink->hub.framing == MR_FRAMING_LINES && !sink->is_verbatim;
}

static int tcp_start(struct mr_endpoint *endpoint, bool is_final)
{
    (void)is_final;
    struct tcp_sink *sink = endpoint->self;
    int rc = 0;
    if (sink->hub.framing == MR_FRAMING_UNCHOSEN) {
        sink->hub.framing = endpoint->format.element ? MR_FRAMING_RAW : MR_FRAMING_LINES;
        rc = mr_sink_require_one_stream(endpoint);
    }
    return rc == 0 && escapes_newlines(sink) ? mr_lines_refuse_packets(endpoint, FOR_PACKETS) : rc;
}

static bool may_lose(const struct tcp_sink *sink)
{
    return sink->is_lossy || sink->hub.endpoint->full != MR_FULL_BLOCK;
}

static uint64_t messages_before(const struct tcp_sink *sink, uint64_t offset)
{
    return mr_backlog_mark(&sink->backlog, offset).messages;
}

/* ---- One peer ---- */

/* Unread input would stall a peer that answers, and make our close a reset. Returns 0 or the
 * connection's errno. The end of the input is no error: a peer may shut its side and read on. */
static int discard_input(struct tcp_sink *sink, struct recipient *recipient)
{
    int fd = recipient->peer.transfer.fd, error = 0;
    ssize_t got = DISCARD_BYTES;
    for (int i = 0; i < DISCARD_READS && got == DISCARD_BYTES; i++)
        got = recv(fd, sink->discarded, DISCARD_BYTES, MSG_DONTWAIT | MSG_TRUNC);
    if (got < 0)
        return errno == EAGAIN ? 0 : errno;
    if (got == 0 && !recipient->has_shut) {
        recipient->has_shut = true;
        recipient->written_at_shut = recipient->written;
    }
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error;
}

static bool seems_to_have_closed(const struct recipient *recipient)
{
    return recipient->has_shut && recipient->acknowledged <= recipient->written_at_shut;
}

static void credit(struct tcp_sink *sink, struct recipient *recipient, uint64_t offset)
{
    recipient->acknowledged = offset;
    sink->progress_ns = mr_clock_ns();
    if (offset > sink->left.offset)
        sink->left = mr_backlog_mark(&sink->backlog, offset);
}

/* A send that is still to be reaped makes this too low, and never too high. */
static void count_acknowledged(struct tcp_sink *sink, struct recipient *recipient)
{
    int in_kernel = 0;
    if (recipient->acknowledged < recipient->written)
        ioctl(recipient->peer.transfer.fd, SIOCOUTQ, &in_kernel);
    if (recipient->acknowledged + (uint64_t)in_kernel < recipient->written)
        credit(sink, recipient, recipient->written - (uint64_t)in_kernel);
}

static void stop_writing(struct tcp_sink *sink, struct recipient *recipient)
{
    recipient->written += mr_loop_cancel(&sink->hub.loop, &recipient->peer.transfer);
    count_acknowledged(sink, recipient);
}

/* Returns the messages that others have had, and it has not. */
static struct span reset(struct tcp_sink *sink, struct recipient *recipient)
{
    stop_writing(sink, recipient);
    struct span missed = {messages_before(sink, recipient->acknowledged), sink->left.messages};
    mr_peer_reset_at_close(&recipient->peer);
    mr_hub_remove(&sink->hub, &recipient->peer);
    return missed;
}

/* Returns how many were not lost already, to another peer. Spans never end earlier than before. */
static uint64_t count_newly_lost(struct tcp_sink *sink, struct span missed)
{
    struct span before = sink->lost;
    sink->lost = missed;
    if (missed.first > before.end)
        return missed.end - missed.first;
    sink->lost.first = mr_min(missed.first, before.first);
    return sink->lost.end - sink->lost.first - (before.end - before.first);
}

/* A peer that closes with bytes unread sends a reset. One that has read all sends a FIN, and then a
 * write to it gives EPIPE. */
static void handle_disconnect(struct tcp_sink *sink, struct recipient *recipient, int error)
{
    struct mr_endpoint *endpoint = sink->hub.endpoint;
    struct mr_address_text name = recipient->peer.name;
    uint64_t first = recipient->first_message;
    bool was_held_back = recipient->acknowledged < recipient->written &&
                         mr_clock_ns() - recipient->caught_up_ns >= HELD_BACK_NS;
    bool was_behind = error == ECONNRESET || was_held_back;
    struct span missed = reset(sink, recipient);
    if (was_behind && missed.end > first && !may_lose(sink))
        mr_endpoint_lose(endpoint, count_newly_lost(sink, missed),
                         "%s went before it had read everything: %s; add ,lossy to allow that",
                         name.text, mr_strerror(error));
    else if (mr_is_worth_noting(++sink->departures))
        mr_endpoint_note(endpoint, "%s has gone: %s", name.text, mr_strerror(error));
}

static void cut_off(struct tcp_sink *sink, struct recipient *recipient, const char *advice)
{
    struct mr_address_text name = recipient->peer.name;
    struct span missed = reset(sink, recipient);
    if (missed.end > missed.first)
        mr_endpoint_note(sink->hub.endpoint,
                         "cut off %s, which was %" PRIu64 " messages behind; %s", name.text,
                         missed.end - missed.first, advice);
}

/* The page that it is on does not count, so one large message puts nobody behind. */
static bool trails_too_far(const struct tcp_sink *sink, const struct recipient *recipient)
{
    if (!sink->is_lossy || recipient->written + sink->queue_bytes >= sink->left.offset)
        return false;
    size_t page_bytes = mr_backlog_bytes(&sink->backlog, recipient->written).iov_len;
    return recipient->written + page_bytes + sink->queue_bytes < sink->left.offset;
}

static void check_on(struct tcp_sink *sink, struct recipient *recipient)
{
    count_acknowledged(sink, recipient);
    int error = recipient->acknowledged < recipient->written ? discard_input(sink, recipient) : 0;
    if (error)
        handle_disconnect(sink, recipient, error);
    else if (trails_too_far(sink, recipient))
        cut_off(sink, recipient, "raise queue=, or remove lossy to have all wait for it");
}

static void probe(struct tcp_sink *sink, struct recipient *recipient)
{
    int error = discard_input(sink, recipient);
    if (!error && mr_peer_has_vanished(&recipient->peer))
        error = ETIMEDOUT;
    if (error)
        handle_disconnect(sink, recipient, error);
}

static void write_on(struct tcp_sink *sink, struct recipient *recipient)
{
    struct mr_transfer *transfer = &recipient->peer.transfer;
    if (transfer->state != MR_TRANSFER_IDLE || recipient->written == sink->backlog.end.offset)
        return;
    if (recipient->acknowledged == recipient->written)
        recipient->caught_up_ns = mr_clock_ns();
    struct iovec bytes = mr_backlog_bytes(&sink->backlog, recipient->written);
    mr_loop_begin(&sink->hub.loop, transfer, bytes.iov_base, bytes.iov_len);
}

static void conclude_write(struct tcp_sink *sink, struct recipient *recipient)
{
    int result = recipient->peer.transfer.result;
    if (result < 0) {
        handle_disconnect(sink, recipient, -result);
        return;
    }
    recipient->written += (uint64_t)result;
    write_on(sink, recipient);
}

static void release_if_served(struct tcp_sink *sink, struct recipient *recipient)
{
    if (recipient->acknowledged < sink->backlog.end.offset)
        return;
    int error = discard_input(sink, recipient);
    if (error)
        handle_disconnect(sink, recipient, error);
    else
        mr_hub_remove(&sink->hub, &recipient->peer);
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
    for (int i = 0; i < SOMAXCONN; i++) {
        struct recipient *recipient = mr_hub_admit(&sink->hub, sizeof *recipient);
        if (!recipient)
            break;
        recipient->written = recipient->acknowledged = sink->left.offset;
        recipient->first_message = sink->left.messages;
        /* A sink that drops keeps space in the kernel's buffer, to finish its last frame in. */
        if (sink->hub.endpoint->full != MR_FULL_BLOCK)
            mr_set_option(recipient->peer.transfer.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT,
                          DROPPING_UNSENT_BYTES);
    }
    if ((int64_t)sink->hub.peer_count >= sink->clients_wanted)
        sink->clients_wanted = 0;
    sink->hub.endpoint->awaits_peers = sink->clients_wanted > 0;
}

/* A client that waits to be accepted believes itself connected. */
static void report_waiting(struct tcp_sink *sink, bool have_messages_left)
{
    if (!sink->hub.is_short)
        sink->has_reported_waiting = false;
    if (!sink->hub.is_short || !have_messages_left || sink->has_reported_waiting || may_lose(sink))
        return;
    sink->has_reported_waiting = true;
    mr_endpoint_lose(sink->hub.endpoint, 0,
                     "%" PRIu32 " clients missed messages while they waited to be accepted",
                     mr_hub_waiting(&sink->hub));
}

static void update_offsets(struct tcp_sink *sink)
{
    uint64_t slowest = UINT64_MAX, fastest = sink->left.offset, present = 0;
    sink->trail = sink->left.offset;
    for (const struct mr_peer *peer = sink->hub.peers; peer; peer = peer->next) {
        const struct recipient *recipient = (const struct recipient *)peer;
        sink->trail = mr_min(sink->trail, recipient->acknowledged);
        slowest = mr_min(slowest, recipient->written);
        fastest = mr_max(fastest, recipient->written);
        present += !seems_to_have_closed(recipient);
    }
    sink->pace = sink->is_lossy || !sink->hub.peers ? fastest : slowest;
    sink->hub.endpoint->peers = present;
    mr_backlog_trim(&sink->backlog, sink->trail);
}

/* Admitting comes first, so a client gets every message that came after it had connected. */
static void look(struct tcp_sink *sink)
{
    struct mr_loop *loop = &sink->hub.loop;
    uint64_t left_before = sink->left.messages;
    if (mr_clock_ns() >= sink->next_probe_ns) {
        visit_all(sink, probe);
        sink->next_probe_ns = mr_clock_ns() + PROBE_NS;
    }
    admit(sink);
    if (!sink->clients_wanted)
        visit_all(sink, write_on);
    size_t count = mr_loop_turn(loop);
    for (int round = 0; round < ROUNDS && count; round++, count = mr_loop_turn(loop))
        while (count--)
            conclude_write(sink, (struct recipient *)mr_loop_take(loop));
    visit_all(sink, check_on);
    update_offsets(sink);
    report_waiting(sink, sink->left.messages > left_before);
    sink->next_look_ns = 0;
}

/* Under full=latest, what waited for a peer that has yet to come would be stale by then. */
static bool is_full(const struct tcp_sink *sink)
{
    return sink->backlog.end.offset - sink->pace >= sink->window_bytes ||
           (sink->hub.endpoint->full == MR_FULL_LATEST && !sink->hub.peers);
}

static int add_frame(struct tcp_sink *sink, struct mr_part part)
{
    enum mr_framing framing = sink->hub.framing;
    bool is_line = framing == MR_FRAMING_LINES;
    struct mr_line line = mr_line_of(part, !escapes_newlines(sink));
    size_t bytes = is_line ? mr_line_bytes(line) : mr_frame_bytes(framing, part.size);
    if (!bytes)
        return 1;
    uint8_t *place = mr_backlog_add(&sink->backlog, bytes);
    if (!place)
        return mr_fail(MR_ENOMEM, "no memory to queue %zu bytes", part.size);
    if (is_line)
        mr_line_write(line, place);
    else
        mr_frame_write(framing, part, place);
    return 1;
}

static int tcp_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct tcp_sink *sink = endpoint->self;
    if (is_full(sink) && mr_clock_ns() >= sink->next_look_ns) {
        look(sink);
        sink->next_look_ns = is_full(sink) ? mr_clock_ns() + REST_NS : 0;
    }
    if (is_full(sink))
        return 0;
    struct mr_part part = mr_choose_part(sink->part, endpoint, message);
    if (!part.data ||
        (escapes_newlines(sink) && mr_lines_reject_packet(endpoint, message, part, FOR_PACKETS)))
        return 1;
    return add_frame(sink, part);
}

/* A message is sent once every peer has it or, if the sink is lossy, once one has. */
static int64_t tcp_flush(struct mr_endpoint *endpoint)
{
    struct tcp_sink *sink = endpoint->self;
    look(sink);
    if (endpoint->has_taken_all && !sink->clients_wanted)
        visit_all(sink, release_if_served);
    uint64_t sent = sink->is_lossy ? sink->left.messages : messages_before(sink, sink->trail);
    return (int64_t)(sink->backlog.end.messages - sent);
}

static void tcp_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    struct tcp_sink *sink = endpoint->self;
    if (sink->hub.peers && !sink->clients_wanted)
        deadline_ns = mr_min(deadline_ns, mr_clock_ns() + RECHECK_NS);
    mr_hub_wait(&sink->hub, stop_fd, deadline_ns);
    sink->next_look_ns = 0;
}

static const char *tcp_absence(struct mr_endpoint *endpoint)
{
    struct tcp_sink *sink = endpoint->self;
    const char *absence = mr_hub_absence(&sink->hub);
    return !absence && sink->clients_wanted ? "too few clients have come yet" : absence;
}

/* ---- The end ---- */

/* Stragglers are waited for as long as they move, unless a stop has set a deadline. Half of the
 * grace is left unused, so that they cannot make a drain miss it. */
static void await_stragglers(struct tcp_sink *sink, uint64_t deadline_ns)
{
    struct mr_endpoint *endpoint = sink->hub.endpoint;
    const struct mr_run *run = endpoint->run;
    uint64_t since_ns = mr_clock_ns();
    uint64_t patience_ns = (deadline_ns - mr_min(deadline_ns, since_ns)) / 2;
    visit_all(sink, release_if_served);
    while (sink->hub.peers && run->phase < MR_HALTING && mr_clock_ns() < since_ns + patience_ns) {
        tcp_wait(endpoint, run->halting.fd, since_ns + patience_ns);
        look(sink);
        visit_all(sink, release_if_served);
        if (run->asked_phase < MR_DRAINING)
            since_ns = mr_max(since_ns, sink->progress_ns);
    }
}

static bool write_at_once(struct tcp_sink *sink, struct recipient *recipient, uint64_t end)
{
    if (recipient->written == end)
        return true;
    ssize_t sent = send(recipient->peer.transfer.fd,
                        mr_backlog_bytes(&sink->backlog, recipient->written).iov_base,
                        end - recipient->written, MSG_DONTWAIT | MSG_NOSIGNAL);
    recipient->written += sent > 0 ? (uint64_t)sent : 0;
    return recipient->written == end;
}

/* Gives the kernel the rest of the frame that is under way, if it will take that. */
static bool finish_frame(struct tcp_sink *sink, struct recipient *recipient)
{
    int fd = recipient->peer.transfer.fd;
    uint64_t end = mr_backlog_next_mark(&sink->backlog, recipient->written).offset;
    mr_set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 0);
    if (write_at_once(sink, recipient, end))
        return true;
    mr_set_option(fd, SOL_SOCKET, SO_SNDBUF, INT_MAX / 2);
    return write_at_once(sink, recipient, end);
}

/* A sink that drops leaves whole frames with the kernel, which goes on sending after the close.
 * Otherwise a reset tells the peer that its stream is not whole. Returns the messages before the
 * first that the peer does not get. */
static uint64_t abandon(struct tcp_sink *sink, struct recipient *recipient)
{
    stop_writing(sink, recipient);
    bool is_whole = sink->hub.endpoint->full != MR_FULL_BLOCK && finish_frame(sink, recipient) &&
                    discard_input(sink, recipient) == 0;
    if (is_whole)
        credit(sink, recipient, recipient->written);
    uint64_t had = messages_before(sink, recipient->acknowledged);
    if (is_whole) {
        mr_peer_linger_at_close(&recipient->peer);
        mr_hub_remove(&sink->hub, &recipient->peer);
    } else {
        cut_off(sink, recipient, "the run has ended");
    }
    return had;
}

static uint64_t tcp_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc)
{
    struct tcp_sink *sink = endpoint->self;
    uint64_t least = UINT64_MAX;
    await_stragglers(sink, deadline_ns);
    while (sink->hub.peers)
        least = mr_min(least, abandon(sink, (struct recipient *)sink->hub.peers));
    *rc = 0;
    uint64_t sent = sink->is_lossy ? sink->left.messages : mr_min(least, sink->left.messages);
    return sink->backlog.end.messages - sent;
}

const struct mr_kind mr_tcp_sink = {
    .name = "tcp",
    .argument = MR_ADDRESS_ARGUMENT,
    .options = (const char *const[]){"bind", "frame", "part", "verbatim", "lossy", "queue",
                                     "clients", NULL},
    .open = tcp_open,
    .close = tcp_close,
    .wait = tcp_wait,
    .absence = tcp_absence,
    .sink = &(const struct mr_sink_ops){tcp_start, tcp_send, tcp_flush, tcp_finish},
};
