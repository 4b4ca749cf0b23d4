/* The source tcp:HOST:PORT. Each frame is a message, and each peer has a framer of its own. */
#include <transport/net/hub.h>

#include <inttypes.h>
#include <stdlib.h>

#define BATCH 256
#define BUFFER_BYTES (64U << 10)
#define ADMISSIONS 64 /* in one read, so that a flood of clients holds up no bytes */

struct sender {
    struct mr_peer peer;
    struct mr_framer framer;
    uint64_t frame; /* the number of the one that is coming, from 1 */
    uint8_t buffer[BUFFER_BYTES];
};

struct tcp_source {
    struct mr_hub hub;
    uint64_t burden_bytes; /* of every peer's unfinished frame */
    uint64_t troubles;
};

static void dismiss(struct tcp_source *source, struct sender *sender)
{
    source->burden_bytes -= mr_framer_burden(&sender->framer);
    mr_framer_free(&sender->framer);
    mr_hub_remove(&source->hub, &sender->peer);
}

static void tcp_close(struct mr_port *port)
{
    struct tcp_source *source = port->self;
    while (source->hub.peers)
        dismiss(source, (struct sender *)source->hub.peers);
    mr_hub_close(&source->hub);
    free(source);
}

static int tcp_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct tcp_source *source = port->self = calloc(1, sizeof *source);
    return source ? mr_hub_open(&source->hub, port, spec) : mr_fail(MR_ENOMEM, "no memory");
}

/* Refuses the coming frame, for the reason in the thread's latest error. */
static void refuse_frame(struct tcp_source *source, struct sender *sender)
{
    mr_source_refuse(source->hub.port, "%s %" PRIu64 " from %s: %s",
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

/* Delivers the frames that `size` more bytes in the buffer complete. */
static int take(struct tcp_source *source, struct sender *sender, size_t size)
{
    struct mr_message messages[BATCH];
    struct mr_part input = {sender->buffer, size}, payload;
    size_t count = 0;
    int rc;
    source->burden_bytes -= mr_framer_burden(&sender->framer);
    while ((rc = mr_framer_next(&sender->framer, &input, &payload)) > 0) {
        if (rc == MR_FRAME_TOO_BIG) {
            refuse_too_big(source, sender, payload.size);
            continue;
        }
        sender->frame++;
        messages[count++] = (struct mr_message){.data = payload.data, .size = payload.size};
        if (count == BATCH) {
            mr_source_deliver(source->hub.port, messages, count);
            count = 0;
        }
    }
    mr_source_deliver(source->hub.port, messages, count);
    rc = rc < 0 ? rc : mr_framer_keep(&sender->framer, input);
    source->burden_bytes += mr_framer_burden(&sender->framer);
    return rc;
}

static struct sender *heaviest(const struct tcp_source *source)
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
    const struct mr_settings *settings = &source->hub.port->pipeline->settings;
    uint64_t limit =
        mr_max(source->hub.port->pipeline->pool.limit_bytes, settings->max_message_bytes);
    while (source->burden_bytes > limit) {
        struct sender *sender = heaviest(source);
        mr_describe_failure("unfinished frames hold over %" PRIu64
                            " bytes, and it is the largest; raise the memory option",
                            limit);
        refuse_frame(source, sender);
        source->burden_bytes -= mr_framer_burden(&sender->framer);
        mr_framer_pass_over(&sender->framer);
    }
}

static void cut_off(struct tcp_source *source, struct sender *sender, const char *cause)
{
    if (sender->framer.held_bytes) {
        mr_describe_failure("it was cut off after %zu bytes: %s", sender->framer.held_bytes, cause);
        refuse_frame(source, sender);
    }
    dismiss(source, sender);
}

/* As in a file, the last line before an orderly end needs no newline. */
static int see_off(struct tcp_source *source, struct sender *sender, int error)
{
    int rc = 0;
    if (!error && source->hub.framing == MR_FRAMING_LINES && sender->framer.held_bytes) {
        sender->buffer[0] = '\n';
        rc = take(source, sender, 1);
    }
    const char *cause = error ? mr_strerror(error) : "it closed the connection";
    if ((error || !source->hub.is_bound) && mr_is_worth_noting(++source->troubles))
        mr_port_note(source->hub.port, "%s has gone: %s%s", sender->peer.name.text, cause,
                     source->hub.is_bound ? "" : "; connecting again");
    cut_off(source, sender, cause);
    return rc;
}

static void listen_to(struct tcp_source *source, struct sender *sender)
{
    mr_loop_begin(&source->hub.loop, &sender->peer.transfer, sender->buffer, BUFFER_BYTES);
}

static int serve(struct tcp_source *source, struct sender *sender)
{
    int result = sender->peer.transfer.result;
    if (result <= 0)
        return see_off(source, sender, -result);
    int rc = take(source, sender, (size_t)result);
    bound_memory(source);
    listen_to(source, sender);
    return rc;
}

/* Returns whether any came. */
static bool admit(struct tcp_source *source)
{
    struct sender *sender;
    int count = 0;
    for (; count < ADMISSIONS && (sender = mr_hub_admit(&source->hub, sizeof *sender)); count++) {
        sender->framer.framing = source->hub.framing;
        sender->framer.limit_bytes = source->hub.port->pipeline->settings.max_message_bytes;
        sender->frame = 1;
        listen_to(source, sender);
    }
    return count > 0;
}

/* A drain does not connect again: a server that greets each connection would never be quiet. */
static int tcp_read(struct mr_port *port)
{
    struct tcp_source *source = port->self;
    if (port->pipeline->asked_phase >= MR_DRAINING && !source->hub.is_bound && !source->hub.peers &&
        !mr_hub_expects_peer(&source->hub))
        return MR_ECLOSED;
    bool has_newcomer = admit(source);
    size_t count = mr_loop_turn(&source->hub.loop);
    int rc = 0;
    for (size_t i = 0; i < count && rc == 0; i++)
        rc = serve(source, (struct sender *)mr_loop_take(&source->hub.loop));
    return rc < 0 ? rc : count > 0 || has_newcomer;
}

static void tcp_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_hub_wait(&((struct tcp_source *)port->self)->hub, stop_fd, deadline_ns);
}

static const char *tcp_absence(struct mr_port *port)
{
    return mr_hub_absence(&((struct tcp_source *)port->self)->hub);
}

static void tcp_interrupt(struct mr_port *port, bool was_quiet)
{
    struct tcp_source *source = port->self;
    bool has_unheard = source->hub.is_bound && mr_hub_expects_peer(&source->hub);
    if (has_unheard || (!was_quiet && source->hub.peers))
        mr_port_note(port, "closed before it was quiet: whatever its peers still had is "
                           "lost uncounted");
    while (source->hub.peers) {
        struct sender *sender = (struct sender *)source->hub.peers;
        int rc = take(source, sender, mr_loop_cancel(&source->hub.loop, &sender->peer.transfer));
        if (rc < 0)
            mr_port_fail(port, rc);
        cut_off(source, sender, "the run stopped");
    }
}

const struct mr_kind mr_tcp_source = {
    .name = "tcp",
    .argument = MR_ADDRESS_ARGUMENT,
    .options = (const char *const[]){"bind", "frame", NULL},
    .open = tcp_open,
    .close = tcp_close,
    .wait = tcp_wait,
    .absence = tcp_absence,
    .source = &(const struct mr_source_ops){tcp_read, tcp_interrupt},
};
