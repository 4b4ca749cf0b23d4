/* The sources pull:ENDPOINT and sub:ENDPOINT. */
#include "zeromq.h"
#include "gnuradio.h"

#include <transport/zeromq/brake.h>
#include <transport/zeromq/inbox.h>
#include <transport/zeromq/peers.h>

#include <poll.h>
#include <stdlib.h>

#define COUNTING_NS (100 * MR_MS)
#define GATHER_GAP_MS 10 /* between looks at the socket while the pipeline is full */
#define FULL_GAP_MS 100  /* the same, while the inbox is full too */

struct receiver {
    struct mr_socket socket;
    struct mr_inbox inbox;
    struct mr_translator *translator; /* or NULL */
    size_t next;                      /* the first of the batch that is not yet written */
    struct mr_gnuradio radio;
    /* For each message of the batch: */
    const char *refusals[MR_INBOX_MESSAGES]; /* why, or NULL */
    struct mr_part parts[MR_INBOX_MESSAGES][MR_GNURADIO_PARTS];
};

void mr_pull_close(struct mr_endpoint *endpoint)
{
    struct receiver *receiver = endpoint->self;
    if (receiver->translator)
        receiver->translator->close(receiver->translator);
    mr_socket_close(&receiver->socket, 0);
    mr_inbox_free(&receiver->inbox);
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

/* With hwm=, libzmq holds peers back too, and gives up what the kernel has of one that leaves. */
static void judge_departure(struct mr_endpoint *endpoint, const struct mr_ending *ending)
{
    const struct receiver *receiver = endpoint->self;
    if (ending->was_cut)
        mr_endpoint_lose(
            endpoint, 0,
            "cut off a peer that sent a frame far past --max-message, broke the protocol or "
            "let its heartbeats lapse; what it sent next is lost too");
    else if (ending->was_held || ending->has_unread || (ending->was_reset && receiver->socket.hwm))
        mr_endpoint_lose(endpoint, 0,
                         "a peer left while it was held back, so what it had not yet sent is lost");
}

int mr_pull_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct receiver *receiver = endpoint->self = calloc(1, sizeof *receiver);
    if (!receiver)
        return mr_fail(MR_ENOMEM, "no memory");
    endpoint->is_live = true;
    receiver->socket.on_departure = judge_departure;
    receiver->inbox.limit_bytes = mr_socket_queue_bytes(endpoint, MR_INBOX_BYTES);
    bool is_sub = strcmp(spec->kind, "sub") == 0;
    int rc = mr_spec_size(spec, "queue", &receiver->inbox.limit_bytes);
    if (rc == 0 && (is_sub || strcmp(spec->kind, "pull") == 0)) /* and not a kind built on it */
        rc = mr_gnuradio_open(&receiver->radio, spec);
    if (rc == 0)
        rc = mr_socket_open(&receiver->socket, endpoint, is_sub ? ZMQ_SUB : ZMQ_PULL, spec);
    if (rc == 0 && is_sub)
        rc = subscribe(&receiver->socket, spec);
    if (rc < 0)
        return rc;
    return mr_socket_attach(&receiver->socket);
}

void mr_pull_translate(struct mr_endpoint *endpoint, struct mr_translator *translator)
{
    ((struct receiver *)endpoint->self)->translator = translator;
}

size_t mr_pull_write(struct mr_endpoint *endpoint, const struct mr_message *messages, size_t count,
                     int timeout_ms)
{
    if (endpoint->full == MR_FULL_BLOCK)
        return mr_source_offer(endpoint, messages, count, timeout_ms);
    mr_source_deliver(endpoint, messages, count);
    return count;
}

static int receiver_start(struct mr_endpoint *endpoint)
{
    mr_gnuradio_start(&((struct receiver *)endpoint->self)->radio, endpoint);
    return 0;
}

static int fill_batch(struct mr_endpoint *endpoint)
{
    struct receiver *receiver = endpoint->self;
    struct mr_inbox *inbox = &receiver->inbox;
    int rc = mr_inbox_fill(inbox, &receiver->socket);
    for (size_t i = 0; i < inbox->count; i++)
        receiver->refusals[i] =
            mr_gnuradio_take(&receiver->radio, endpoint, &inbox->messages[i], receiver->parts[i]);
    return rc;
}

/* It waits for space only briefly, since the inbox has to go on gathering. */
static void write_some(struct mr_endpoint *endpoint)
{
    struct receiver *receiver = endpoint->self;
    struct mr_inbox *inbox = &receiver->inbox;
    const struct mr_message *rest = inbox->messages + receiver->next;
    const char *const *refusals = receiver->refusals + receiver->next;
    size_t count = 1;
    while (!refusals[0] && receiver->next + count < inbox->count && !refusals[count])
        count++;
    int timeout_ms = mr_inbox_is_full(inbox, &receiver->socket) ? FULL_GAP_MS : GATHER_GAP_MS;
    if (refusals[0])
        mr_source_refuse(endpoint, "%s", refusals[0]);
    else if (receiver->translator)
        count = receiver->translator->write(receiver->translator, rest, count, timeout_ms);
    else
        count = mr_pull_write(endpoint, rest, count, timeout_ms);
    receiver->next += count;
    if (receiver->next < inbox->count)
        return;
    mr_inbox_empty(inbox);
    receiver->next = 0;
}

int mr_pull_read(struct mr_endpoint *endpoint)
{
    struct receiver *receiver = endpoint->self;
    struct mr_inbox *inbox = &receiver->inbox;
    int rc = inbox->count ? mr_inbox_gather(inbox, &receiver->socket) : fill_batch(endpoint);
    if (rc < 0) {
        mr_source_count_refused(endpoint, inbox->total - receiver->next);
        return rc;
    }
    if (!inbox->count)
        return mr_socket_await_unread(&receiver->socket, endpoint);
    write_some(endpoint);
    return 1;
}

void mr_pull_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    struct receiver *receiver = endpoint->self;
    mr_socket_wait(&receiver->socket, ZMQ_POLLIN, &stop_fd, 1,
                   mr_min(deadline_ns, mr_inbox_next_look_ns(&receiver->inbox)));
}

const char *mr_pull_absence(struct mr_endpoint *endpoint)
{
    return mr_peers_absence(((struct receiver *)endpoint->self)->socket.peers);
}

/* What has already been received can still be counted, though no longer accepted. An abort does
 * not wait for quiet, so there only a backlog shows that a peer had more. */
void mr_pull_interrupt(struct mr_endpoint *endpoint, bool was_quiet)
{
    struct receiver *receiver = endpoint->self;
    struct mr_inbox *inbox = &receiver->inbox;
    if (was_quiet)
        return;
    uint64_t count = 0, deadline_ns = mr_clock_ns() + COUNTING_NS;
    do
        count += inbox->count;
    while (mr_inbox_fill(inbox, &receiver->socket) > 0 && mr_clock_ns() < deadline_ns);
    count += inbox->total - receiver->next;
    mr_source_count_refused(endpoint, count);
    if (!mr_pull_absence(endpoint) && (count || endpoint->run->asked_phase < MR_HALTING))
        mr_endpoint_lose(endpoint, 0,
                         "closed before it was quiet, so what its peers still had is lost");
}

static const struct mr_source_ops receiver_ops = {mr_pull_read, mr_pull_interrupt, receiver_start};

#define RECEIVER(kind, ...)                                                                        \
    {                                                                                              \
        .name = (kind), .argument = MR_SOCKET_ARGUMENT,                                            \
        .options = (const char *const[]){__VA_ARGS__, NULL}, .open = mr_pull_open,                 \
        .close = mr_pull_close, .wait = mr_pull_wait, .absence = mr_pull_absence,                  \
        .source = &receiver_ops,                                                                   \
    }

const struct mr_kind mr_pull_source = RECEIVER("pull", MR_SOCKET_OPTIONS, MR_GNURADIO_OPTIONS);
const struct mr_kind mr_sub_source =
    RECEIVER("sub", MR_SOCKET_OPTIONS, MR_GNURADIO_OPTIONS, "topic");
