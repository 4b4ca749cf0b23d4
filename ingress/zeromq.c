/* The sources pull:ENDPOINT and sub:ENDPOINT. */
#include <runtime/writer.h>
#include <transport/zeromq/inbox.h>

#include <inttypes.h>
#include <stdlib.h>

#define COUNTING_NS (100 * MR_MS)

struct receiver {
    struct mr_socket socket;
    struct mr_inbox inbox;
};

static void receiver_close(struct mr_port *port)
{
    struct receiver *receiver = port->self;
    mr_inbox_free(&receiver->inbox);
    mr_socket_close(&receiver->socket, 0);
    free(receiver);
}

static int subscribe(struct mr_socket *socket, const struct mr_spec *spec)
{
    int rc = mr_spec_value(spec, "topic") ? 0 : mr_socket_set(socket, ZMQ_SUBSCRIBE, "", 0);
    for (size_t i = 0; rc == 0 && i < spec->option_count; i++) {
        struct mr_spec_option option = spec->options[i];
        if (strcmp(option.name, "topic") == 0)
            rc = mr_socket_set(socket, ZMQ_SUBSCRIBE, option.value, strlen(option.value));
    }
    return rc;
}

static int receiver_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct receiver *receiver = port->self = calloc(1, sizeof *receiver);
    if (!receiver)
        return mr_fail(MR_ENOMEM, "no memory");
    bool is_sub = strcmp(spec->kind, "sub") == 0;
    int rc = mr_socket_open(&receiver->socket, port, is_sub ? ZMQ_SUB : ZMQ_PULL, spec);
    rc = rc == 0 && is_sub ? subscribe(&receiver->socket, spec) : rc;
    return rc < 0 ? rc : mr_socket_attach(&receiver->socket, port);
}

static int receiver_read(struct mr_port *port)
{
    struct receiver *receiver = port->self;
    struct mr_inbox *inbox = &receiver->inbox;
    int rc = mr_inbox_fill(inbox, &receiver->socket, port);
    mr_source_deliver(port, inbox->messages, inbox->count);
    mr_inbox_empty(inbox);
    return rc;
}

static void receiver_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_socket_wait(&((struct receiver *)port->self)->socket, ZMQ_POLLIN, &stop_fd, 1, deadline_ns);
}

static const char *receiver_absence(struct mr_port *port)
{
    return mr_socket_absence(&((struct receiver *)port->self)->socket);
}

/* What libzmq has already received can still be counted, though no longer accepted. */
static void receiver_interrupt(struct mr_port *port, bool was_quiet)
{
    struct receiver *receiver = port->self;
    uint64_t count = 0, deadline_ns = mr_clock_ns() + COUNTING_NS;
    while (!was_quiet && mr_clock_ns() < deadline_ns &&
           mr_inbox_fill(&receiver->inbox, &receiver->socket, port) > 0)
        count += receiver->inbox.count;
    port->writer->refused += count;
    if (count || (!was_quiet && !receiver_absence(port)))
        mr_port_note(port,
                     "closed before it was quiet: %" PRIu64 " waiting messages are refused, "
                     "and any that its peers still had are lost uncounted",
                     count);
}

static const struct mr_source_ops receiver_ops = {receiver_read, receiver_interrupt};

#define RECEIVER(kind, ...)                                                                        \
    {                                                                                              \
        .name = (kind), .argument = MR_SOCKET_ARGUMENT,                                            \
        .options = (const char *const[]){__VA_ARGS__, NULL}, .open = receiver_open,                \
        .close = receiver_close, .wait = receiver_wait, .absence = receiver_absence,               \
        .source = &receiver_ops,                                                                   \
    }

const struct mr_kind mr_pull_source = RECEIVER("pull", MR_SOCKET_OPTIONS);
const struct mr_kind mr_sub_source = RECEIVER("sub", MR_SOCKET_OPTIONS, "topic");
