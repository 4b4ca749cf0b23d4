/* The sources pull:ENDPOINT and sub:ENDPOINT. */
#include <runtime/writer.h>
#include <transport/socket.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define BATCH 128
#define BATCH_BYTES (128U << 10)
#define COUNTING_NS (100 * MR_MS)
#define SWOLLEN_QUEUE_BYTES (UINT64_C(1) << 30)

struct receiver {
    struct mr_socket socket;
    zmq_msg_t *frames; /* those of the batch, all initialised */
    struct mr_part *parts;
    size_t capacity, frame_count;
    bool has_warned;
};

static void receiver_close(struct mr_port *port)
{
    struct receiver *receiver = port->self;
    for (size_t i = 0; i < receiver->capacity; i++)
        zmq_msg_close(&receiver->frames[i]);
    mr_socket_close(&receiver->socket, 0);
    free(receiver->frames);
    free(receiver->parts);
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
    if (rc == 0 && receiver->socket.hwm == 0)
        mr_port_note(port, "with hwm=0, libzmq queues without limit if the pipeline falls behind");
    rc = rc == 0 && is_sub ? subscribe(&receiver->socket, spec) : rc;
    return rc < 0 ? rc : mr_socket_attach(&receiver->socket, port, spec->argument);
}

static int grow(struct receiver *receiver)
{
    size_t capacity = 2 * receiver->capacity + BATCH;
    zmq_msg_t *frames = malloc(capacity * sizeof *frames);
    struct mr_part *parts = malloc(capacity * sizeof *parts);
    if (!frames || !parts) {
        free(frames);
        free(parts);
        return mr_fail(MR_ENOMEM, "no memory for a message's parts");
    }
    for (size_t i = 0; i < capacity; i++) {
        zmq_msg_init(&frames[i]);
        if (i < receiver->capacity)
            zmq_msg_move(&frames[i], &receiver->frames[i]);
    }
    free(receiver->frames);
    free(receiver->parts);
    receiver->frames = frames;
    receiver->parts = parts;
    receiver->capacity = capacity;
    return 0;
}

/* Appends one message's frames, and returns 1 if there was one. It must take them all, but keeps
 * only one past the limit, which is enough to have the message refused. */
static int receive(struct receiver *receiver, struct mr_message *message)
{
    *message = (struct mr_message){0};
    for (bool has_more = true; has_more;) {
        int rc = receiver->frame_count == receiver->capacity ? grow(receiver) : 0;
        if (rc < 0)
            return rc;
        zmq_msg_t *frame = &receiver->frames[receiver->frame_count];
        if (zmq_msg_recv(frame, receiver->socket.handle, ZMQ_DONTWAIT) < 0) {
            if (zmq_errno() == EINTR)
                continue;
            return zmq_errno() == EAGAIN ? 0 : mr_socket_fail(MR_EIO, "receive");
        }
        has_more = zmq_msg_more(frame);
        message->size += zmq_msg_size(frame);
        if (message->part_count <= MR_MAX_PARTS) {
            message->part_count++;
            receiver->frame_count++;
        }
    }
    return 1;
}

static void warn_of_swelling(struct mr_port *port, uint64_t message_bytes)
{
    struct receiver *receiver = port->self;
    uint64_t hwm = (uint64_t)receiver->socket.hwm, peers = mr_max(receiver->socket.peers, 1);
    uint64_t queue_bytes = message_bytes * hwm * peers;
    if (receiver->has_warned || queue_bytes < SWOLLEN_QUEUE_BYTES)
        return;
    receiver->has_warned = true;
    mr_port_note(port,
                 "with messages of %" PRIu64 " bytes, libzmq may queue %.1f GiB if the "
                 "pipeline falls behind; lower hwm= from %" PRIu64,
                 message_bytes, (double)queue_bytes / 0x1p30, hwm);
}

static int receiver_read(struct mr_port *port)
{
    struct receiver *receiver = port->self;
    struct mr_message messages[BATCH];
    size_t count = 0, bytes = 0;
    int rc = 1;
    receiver->frame_count = 0;
    while (count < BATCH && bytes < BATCH_BYTES && (rc = receive(receiver, &messages[count])) > 0) {
        warn_of_swelling(port, messages[count].size);
        bytes += messages[count++].size;
    }
    for (size_t i = 0; i < receiver->frame_count; i++) {
        zmq_msg_t *frame = &receiver->frames[i];
        receiver->parts[i] = (struct mr_part){zmq_msg_data(frame), zmq_msg_size(frame)};
    }
    for (size_t i = 0, first = 0; i < count; first += messages[i++].part_count)
        messages[i].parts = &receiver->parts[first];
    mr_source_deliver(port, messages, count);
    for (size_t i = 0; i < receiver->frame_count; i++) {
        zmq_msg_close(&receiver->frames[i]);
        zmq_msg_init(&receiver->frames[i]);
    }
    return rc < 0 ? rc : count > 0;
}

static void receiver_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_socket_wait(&((struct receiver *)port->self)->socket, ZMQ_POLLIN, stop_fd, deadline_ns);
}

static const char *receiver_absence(struct mr_port *port)
{
    return mr_socket_absence(&((struct receiver *)port->self)->socket);
}

/* What libzmq has already received can still be counted, though no longer accepted. */
static void receiver_interrupt(struct mr_port *port, bool was_quiet)
{
    struct receiver *receiver = port->self;
    struct mr_message message;
    uint64_t count = 0, deadline_ns = mr_clock_ns() + COUNTING_NS;
    for (; !was_quiet && mr_clock_ns() < deadline_ns; count++) {
        receiver->frame_count = 0;
        if (receive(receiver, &message) <= 0)
            break;
    }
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

const struct mr_kind mr_pull_source = RECEIVER("pull", "bind", "hwm");
const struct mr_kind mr_sub_source = RECEIVER("sub", "bind", "hwm", "topic");
