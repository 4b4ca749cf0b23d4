/* The source tcp:HOST:PORT. Each frame is a message, and each peer has a framer of its own. */
#include <transport/net/hub.h>

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define BATCH 256
#define BUFFER_BYTES (64U << 10)
#define LARGE_READ_BYTES (BUFFER_BYTES / 4) /* so large a read may come from a full window */
#define ADMISSIONS 64 /* in one read, so that a flood of clients holds up no bytes */

struct sender {
    struct mr_peer peer;
    struct mr_framer framer;
    uint64_t frame;    /* the number of the one that is coming, from 1 */
    uint64_t heard_ns; /* when its bytes last came during a drain, or 0 */
    bool broke_while_held_back;
    uint8_t buffer[BUFFER_BYTES];
};

struct tcp_source {
    struct mr_hub hub;
    uint64_t burden_bytes; /* of every peer's unfinished frame */
    uint64_t disconnects;
    uint64_t heard_ns;      /* when bytes last came before a drain, or 0 */
    uint32_t element_bytes; /* of a raw stream */
    bool is_verbatim;
};

static void remove_sender(struct tcp_source *source, struct sender *sender)
{
    source->burden_bytes -= mr_framer_burden(&sender->framer);
    mr_framer_free(&sender->framer);
    mr_hub_remove(&source->hub, &sender->peer);
    source->hub.endpoint->peers = source->hub.peer_count;
}

static void tcp_close(struct mr_endpoint *endpoint)
{
    struct tcp_source *source = endpoint->self;
    while (source->hub.peers)
        remove_sender(source, (struct sender *)source->hub.peers);
    mr_hub_close(&source->hub);
    free(source);
}

static int tcp_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct tcp_source *source = endpoint->self = calloc(1, sizeof *source);
    if (!source)
        return mr_fail(MR_ENOMEM, "no memory");
    endpoint->is_live = true;
    int rc = mr_hub_open(&source->hub, endpoint, spec);
    if (rc == 0)
        rc = mr_spec_flag(spec, "sender", &endpoint->keeps_sender);
    if (rc < 0)
        return rc;
    return mr_spec_flag(spec, "verbatim", &source->is_verbatim);
}

/* Raw bytes of two clients could not be told apart, so those take turns. */
static int tcp_start(struct mr_endpoint *endpoint)
{
    struct tcp_source *source = endpoint->self;
    struct mr_hub *hub = &source->hub;
    if (hub->framing == MR_FRAMING_UNCHOSEN) {
        int rc = mr_source_require_one_use(endpoint, "add frame=raw or frame=lines");
        if (rc < 0)
            return rc;
        hub->framing = mr_endpoint_feeds_samples(endpoint) ? MR_FRAMING_RAW : MR_FRAMING_LINES;
    }
    if (hub->framing == MR_FRAMING_RAW && mr_endpoint_feeds_headers(endpoint))
        return mr_fail(MR_EINVAL, "skip= is for a header in each message, and raw bytes are cut "
                                  "anywhere; have the sender use frame=u32be, or remove skip=");
    hub->takes_turns = hub->framing == MR_FRAMING_RAW;
    source->element_bytes = mr_max(mr_endpoint_sample_bytes(endpoint), 1);
    if (mr_endpoint_row_bytes(endpoint))
        source->element_bytes = mr_endpoint_row_bytes(endpoint);
    return 0;
}

/* ---- Frames ---- */

/* Refuses the coming frame, for the reason in the thread's latest error, unless the cause is that
 * its sender has another framing. */
static void refuse_frame(struct tcp_source *source, struct sender *sender)
{
    if (sender->framer.framing != source->hub.framing)
        mr_describe_failure("the connection carries octet-counted syslog; add frame=syslog");
    mr_source_refuse(source->hub.endpoint, "%s %" PRIu64 " from %s: %s",
                     source->hub.framing == MR_FRAMING_LINES ? "line" : "frame", sender->frame++,
                     sender->peer.name.text, mr_last_error());
}

static void refuse_too_big(struct tcp_source *source, struct sender *sender, size_t size)
{
    uint64_t limit = sender->framer.limit_bytes;
    if (source->hub.framing == MR_FRAMING_LINES)
        mr_describe_failure(
            "it is over the limit of %" PRIu64 " bytes; raise the max-message option", limit);
    else
        mr_describe_failure("its length of %zu bytes is over the limit of %" PRIu64
                            "; check frame=, or raise the max-message option",
                            size, limit);
    refuse_frame(source, sender);
}

/* Such records have no newline between them, so they would all be taken for one line. They are
 * parsed as what they are, so that each can be counted. */
static void watch_for_octet_count(const struct tcp_source *source, struct sender *sender,
                                  struct mr_part input)
{
    if (sender->frame == 1 && sender->framer.framing == MR_FRAMING_LINES && !source->is_verbatim &&
        mr_framer_meets_octet_count(&sender->framer, input))
        sender->framer.framing = MR_FRAMING_SYSLOG;
}

/* Delivers the frames that `size` more bytes in the buffer complete. */
static int take(struct tcp_source *source, struct sender *sender, size_t size)
{
    struct mr_message messages[BATCH];
    struct mr_part input = {sender->buffer, size}, payload, parts[BATCH][2], name = {0};
    if (source->hub.endpoint->keeps_sender)
        name = (struct mr_part){sender->peer.name.text, strlen(sender->peer.name.text)};
    size_t count = 0;
    int rc;
    source->burden_bytes -= mr_framer_burden(&sender->framer);
    watch_for_octet_count(source, sender, input);
    while ((rc = mr_framer_next(&sender->framer, &input, &payload)) > 0) {
        if (rc == MR_FRAME_TOO_BIG)
            refuse_too_big(source, sender, payload.size);
        if (rc != MR_FRAME_WHOLE)
            continue;
        if (sender->framer.framing != source->hub.framing) {
            refuse_frame(source, sender);
            continue;
        }
        sender->frame++;
        messages[count] = (struct mr_message){.data = payload.data, .size = payload.size};
        if (name.data)
            mr_put_sender_first(&messages[count], name, parts[count]);
        if (++count == BATCH) {
            mr_source_deliver(source->hub.endpoint, messages, count);
            count = 0;
        }
    }
    mr_source_deliver(source->hub.endpoint, messages, count);
    if (rc == MR_FRAME_NONE)
        rc = mr_framer_keep(&sender->framer, input);
    source->burden_bytes += mr_framer_burden(&sender->framer);
    return rc;
}

static struct sender *find_largest_holder(const struct tcp_source *source)
{
    struct sender *found = (struct sender *)source->hub.peers;
    for (struct mr_peer *peer = source->hub.peers; peer; peer = peer->next)
        if (mr_framer_burden(&((struct sender *)peer)->framer) > mr_framer_burden(&found->framer))
            found = (struct sender *)peer;
    return found;
}

/* Waiting for memory would let a few peers that never finish their frames stall the rest. */
static void bound_memory(struct tcp_source *source)
{
    uint64_t limit = mr_source_memory_limit(source->hub.endpoint);
    while (source->burden_bytes > limit) {
        struct sender *sender = find_largest_holder(source);
        mr_describe_failure("unfinished frames hold over %" PRIu64
                            " bytes, and it is the largest; raise the memory option",
                            limit);
        refuse_frame(source, sender);
        source->burden_bytes -= mr_framer_burden(&sender->framer);
        mr_framer_pass_over(&sender->framer);
    }
}

/* ---- One peer ---- */

static void cut_off(struct tcp_source *source, struct sender *sender, const char *cause)
{
    if (sender->framer.held_bytes) {
        mr_describe_failure("it was cut off after %zu bytes: %s", sender->framer.held_bytes, cause);
        refuse_frame(source, sender);
    }
    remove_sender(source, sender);
}

/* As in a file, the last line before an orderly end needs no newline. */
static int handle_disconnect(struct tcp_source *source, struct sender *sender, int error)
{
    struct mr_endpoint *endpoint = source->hub.endpoint;
    int rc = 0;
    if (!error && mr_framer_holds_line(&sender->framer)) {
        sender->buffer[0] = '\n';
        rc = take(source, sender, 1);
    }
    const char *cause = error ? mr_strerror(error) : "it closed the connection";
    if (error && sender->broke_while_held_back)
        mr_endpoint_lose(endpoint, 0,
                         "%s went while it was held back, with what it had yet to send: %s",
                         sender->peer.name.text, cause);
    else if ((error || !source->hub.is_bound) && mr_is_worth_noting(++source->disconnects))
        mr_endpoint_note(endpoint, "%s has gone: %s%s", sender->peer.name.text, cause,
                         source->hub.is_bound ? "" : "; connecting again");
    cut_off(source, sender, cause);
    return rc;
}

static void begin_receive(struct tcp_source *source, struct sender *sender)
{
    mr_loop_begin(&source->hub.loop, &sender->peer.transfer, sender->buffer, BUFFER_BYTES);
}

/* A broken connection still yields the bytes that had come, and only then its error. */
static bool is_broken(const struct sender *sender)
{
    struct pollfd state = {.fd = sender->peer.transfer.fd};
    return poll(&state, 1, 0) > 0 && state.revents & POLLERR;
}

/* Receives a raw message of `size` bytes straight into the ring. Returns 1 if they all came. */
static int receive_in_place(struct tcp_source *source, struct sender *sender, size_t size)
{
    struct mr_endpoint *endpoint = source->hub.endpoint;
    void *place = mr_source_reserve(endpoint, size);
    if (!place)
        return 0;
    size_t held = sender->framer.held_bytes;
    uint8_t *rest = held ? mempcpy(place, sender->framer.held, held) : place;
    ssize_t got = recv(sender->peer.transfer.fd, rest, size - held, MSG_DONTWAIT);
    if (got != (ssize_t)(size - held)) {
        size_t short_bytes = got > 0 ? (size_t)got : 0;
        memcpy(sender->buffer, rest, short_bytes);
        mr_source_give_up(endpoint);
        return take(source, sender, short_bytes);
    }
    source->burden_bytes -= held;
    mr_framer_free(&sender->framer);
    if (mr_source_commit(endpoint) < 0) {
        refuse_frame(source, sender);
        return 0;
    }
    sender->frame++;
    return 1;
}

/* Raw bytes need no parsing, so those that are waiting behind a full buffer need no copy. */
static int receive_backlog(struct tcp_source *source, struct sender *sender)
{
    const struct mr_endpoint *endpoint = source->hub.endpoint;
    size_t size = mr_min(BUFFER_BYTES, sender->framer.limit_bytes);
    size -= size % source->element_bytes;
    int waiting = 0, rc = 1;
    if (source->hub.framing != MR_FRAMING_RAW || size < LARGE_READ_BYTES ||
        endpoint->keeps_sender || ioctl(sender->peer.transfer.fd, FIONREAD, &waiting) < 0)
        return 0;
    for (size_t left = (size_t)waiting / size; left && rc > 0; left--)
        rc = receive_in_place(source, sender, size);
    return rc < 0 ? rc : 0;
}

static int serve(struct tcp_source *source, struct sender *sender)
{
    int result = sender->peer.transfer.result;
    if (result <= 0)
        return handle_disconnect(source, sender, -result);
    size_t size = (size_t)result;
    int rc = take(source, sender, size);
    if (rc == 0 && size == BUFFER_BYTES)
        rc = receive_backlog(source, sender);
    bound_memory(source);
    if (size >= LARGE_READ_BYTES && is_broken(sender))
        sender->broke_while_held_back = true;
    if (source->hub.endpoint->run->asked_phase >= MR_DRAINING)
        sender->heard_ns = mr_clock_ns();
    else
        source->heard_ns = mr_clock_ns();
    begin_receive(source, sender);
    return rc;
}

/* ---- All peers ---- */

static struct sender *admit_one(struct tcp_source *source)
{
    struct sender *sender = mr_hub_admit(&source->hub, sizeof *sender);
    if (!sender)
        return NULL;
    sender->framer.framing = source->hub.framing;
    sender->framer.limit_bytes = source->hub.endpoint->run->settings.max_message_bytes;
    sender->framer.element_bytes = source->element_bytes;
    sender->frame = 1;
    source->hub.endpoint->peers = source->hub.peer_count;
    return sender;
}

/* Returns whether any came. */
static bool admit(struct tcp_source *source)
{
    struct sender *sender;
    int count = 0;
    for (; count < ADMISSIONS && (sender = admit_one(source)); count++)
        begin_receive(source, sender);
    return count > 0;
}

/* A drain that begins in a short gap of a flow must not take that for quiet. True only once. */
static bool was_stopped_in_flow(struct tcp_source *source)
{
    if (source->hub.endpoint->run->asked_phase < MR_DRAINING)
        return false;
    uint64_t heard_ns = source->heard_ns;
    source->heard_ns = 0;
    return source->hub.peers && heard_ns && mr_clock_ns() - heard_ns < MR_BUSY_QUIET_NS;
}

/* A drain does not connect again: a server that greets each connection would never be quiet. */
static int tcp_read(struct mr_endpoint *endpoint)
{
    struct tcp_source *source = endpoint->self;
    if (endpoint->run->asked_phase >= MR_DRAINING && !source->hub.is_bound && !source->hub.peers &&
        !mr_hub_waiting(&source->hub))
        return MR_ECLOSED;
    bool has_newcomer = admit(source);
    size_t count = mr_loop_turn(&source->hub.loop);
    for (size_t i = 0; i < count; i++) {
        int rc = serve(source, (struct sender *)mr_loop_take(&source->hub.loop));
        if (rc < 0)
            return rc;
    }
    return was_stopped_in_flow(source) || count > 0 || has_newcomer;
}

static void tcp_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    mr_hub_wait(&((struct tcp_source *)endpoint->self)->hub, stop_fd, deadline_ns);
}

/* One that connects reports its own trouble. */
static const char *tcp_absence(struct mr_endpoint *endpoint)
{
    struct mr_hub *hub = &((struct tcp_source *)endpoint->self)->hub;
    return hub->is_bound ? mr_hub_absence(hub) : NULL;
}

/* ---- The stop ---- */

/* Takes `size` bytes in the buffer and, if `may_read`, those that are waiting at this moment. */
static int take_last(struct tcp_source *source, struct sender *sender, size_t size, bool may_read)
{
    int fd = sender->peer.transfer.fd, waiting = 0;
    if (may_read)
        ioctl(fd, FIONREAD, &waiting);
    for (;;) {
        int rc = take(source, sender, size);
        if (rc < 0 || waiting <= 0)
            return rc;
        ssize_t got = recv(fd, sender->buffer, BUFFER_BYTES, MSG_DONTWAIT);
        if (got <= 0)
            return 0;
        size = (size_t)got;
        waiting -= (int)got;
    }
}

/* A peer has lost something if its bytes are unread, or if the drain has only just heard from it:
 * it cannot know of the stop until a write has gone astray. */
static void close_at_stop(struct tcp_source *source, struct sender *sender, bool may_read)
{
    struct mr_endpoint *endpoint = source->hub.endpoint;
    bool is_sending =
        !may_read && sender->heard_ns && mr_clock_ns() - sender->heard_ns < MR_BUSY_QUIET_NS;
    size_t size = mr_loop_cancel(&source->hub.loop, &sender->peer.transfer);
    int rc = take_last(source, sender, size, may_read);
    if (rc < 0)
        mr_endpoint_fail(endpoint, rc);
    int next = (int)recv(sender->peer.transfer.fd, sender->buffer, 1, MSG_DONTWAIT | MSG_PEEK);
    if (next > 0 || (next < 0 && (is_sending || size || sender->broke_while_held_back))) {
        mr_endpoint_lose(endpoint, 0, "the run stopped while %s was still sending",
                         sender->peer.name.text);
        mr_peer_reset_at_close(&sender->peer);
    }
    cut_off(source, sender, "the run stopped");
}

/* Clients that have waited for a descriptor, or for their turn, get the one that each frees. */
static void tcp_interrupt(struct mr_endpoint *endpoint, bool was_quiet)
{
    struct tcp_source *source = endpoint->self;
    struct mr_hub *hub = &source->hub;
    while (hub->peers)
        close_at_stop(source, (struct sender *)hub->peers, was_quiet);
    uint32_t waiting = hub->is_bound ? mr_hub_waiting(hub) : 0;
    for (struct sender *sender; waiting && (sender = admit_one(source)); waiting--)
        close_at_stop(source, sender, endpoint->run->asked_phase < MR_CLOSING);
    if (waiting)
        mr_endpoint_lose(endpoint, 0, "%" PRIu32 " clients were still waiting to be accepted",
                         waiting);
}

const struct mr_kind mr_tcp_source = {
    .name = "tcp",
    .argument = MR_ADDRESS_ARGUMENT,
    .options = (const char *const[]){"bind", "frame", "verbatim", "sender", NULL},
    .open = tcp_open,
    .close = tcp_close,
    .wait = tcp_wait,
    .absence = tcp_absence,
    .source = &(const struct mr_source_ops){tcp_read, tcp_interrupt, tcp_start},
};
