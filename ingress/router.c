/* The server router:ENDPOINT. Every request gets one reply, and a client's come in its order. */
#include "askers.h"

#include <transport/zeromq/peers.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_QUEUE_BYTES (64U << 20)
#define WAITING_INBOX_BYTES (256U << 20) /* of requests, while it waits for a client */
#define PATIENCE_NS MR_SECOND
#define RECHECK_NS MR_MS
#define MAX_ID_BYTES 255
#define UP_TO_DELIMITER (-1)

/* A reply with no outputs is all of one of these. A status part is what follows the mark. */
#define MARK "millrace:"
#define REFUSED MARK "refused"
static const char *const outcomes[] = {[MR_PASSED] = MARK "passed",
                                       [MR_FILTERED] = MARK "filtered",
                                       [MR_FAILED] = MARK "failed",
                                       [MR_DROPPED] = MARK "dropped"};

struct router {
    struct mr_socket socket;
    struct mr_askers askers;
    uint64_t queue_limit_bytes; /* for each client */
    int64_t envelope_parts;     /* after the client's id, or UP_TO_DELIMITER */
    bool has_status, shares_state;
    uint64_t cuts;    /* note_departure()'s */
    uint64_t replies; /* that the socket has taken */

    struct mr_inbox inbox;
    struct mr_message bodies[MR_INBOX_MESSAGES]; /* the inbox's requests, less their envelopes */
    size_t next;                                 /* the first of them that is not yet settled */
};

static void router_close(struct mr_endpoint *endpoint)
{
    struct router *router = endpoint->self;
    mr_socket_close(&router->socket, 0);
    mr_inbox_free(&router->inbox);
    mr_askers_free(&router->askers);
    free(router);
}

/* What goes with a client that leaves is its own affair, as is its bad request. */
static void note_departure(struct mr_endpoint *endpoint, const struct mr_ending *ending)
{
    struct router *router = endpoint->self;
    if (ending->was_cut && mr_is_worth_noting(++router->cuts))
        mr_endpoint_note(endpoint,
                         "cut off a client that sent a frame far past --max-message, or broke "
                         "the protocol");
}

static int read_options(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct router *router = endpoint->self;
    router->queue_limit_bytes = DEFAULT_QUEUE_BYTES;
    router->envelope_parts = UP_TO_DELIMITER;
    int rc = mr_spec_size(spec, "queue", &router->queue_limit_bytes);
    if (rc == 0)
        rc = mr_spec_flag(spec, "status", &router->has_status);
    if (rc == 0)
        rc = mr_spec_flag(spec, "share_state", &router->shares_state);
    if (rc == 0)
        rc = mr_spec_flag(spec, "lossy", &endpoint->is_lossy);
    if (rc < 0)
        return rc;
    return mr_spec_integer(spec, "envelope", 0, MR_MAX_ENVELOPE_PARTS, &router->envelope_parts);
}

static int router_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct router *router = endpoint->self = calloc(1, sizeof *router);
    if (!router)
        return mr_fail(MR_ENOMEM, "no memory");
    struct mr_socket *socket = &router->socket;
    endpoint->is_live = true;
    socket->on_departure = note_departure;
    router->inbox.is_for_router = true;
    router->inbox.limit_bytes = mr_socket_queue_bytes(endpoint, MR_INBOX_BYTES);
    router->askers.tally.count = &endpoint->sent;
    int rc = read_options(endpoint, spec);
    if (rc == 0)
        rc = mr_socket_open(socket, endpoint, ZMQ_ROUTER, spec);
    if (rc == 0)
        rc = mr_socket_set_int(socket, ZMQ_ROUTER_MANDATORY, 1);
    /* A burst of replies passes any count before even a quick client can read, so bytes rule. */
    if (rc == 0 && !socket->is_inproc)
        rc = mr_socket_set_int(socket, ZMQ_SNDHWM, 0);
    if (rc == 0)
        rc = mr_socket_allow_handover(socket);
    if (rc < 0)
        return rc;
    return mr_socket_attach(socket);
}

/* All clients are one source. */
static int router_start(struct mr_endpoint *endpoint)
{
    const char *stage = mr_endpoint_find_stage_with_state(endpoint);
    if (!stage || ((struct router *)endpoint->self)->shares_state)
        return 0;
    return mr_fail(MR_EINVAL,
                   "the stage %s carries state from each request to the next, so one client's "
                   "data would reach another; add share_state if all requests are one stream",
                   stage);
}

/* ---- Replies ---- */

static int drop_reply(struct mr_endpoint *endpoint, const char *reason)
{
    uint64_t count = ++endpoint->shed;
    if (mr_is_worth_noting(count))
        mr_endpoint_note(endpoint, "dropped a reply: its client %s (%" PRIu64 " so far)", reason,
                         count);
    return 0;
}

static int lose_reply(struct mr_endpoint *endpoint)
{
    if (endpoint->is_lossy)
        return drop_reply(endpoint, "is not reading");
    mr_endpoint_lose(endpoint, 1,
                     "dropped a reply: its client is not reading, and has filled queue=");
    return 0;
}

/* A ROUTER cannot stop reading one client alone, so all wait for one that is behind. They do not
 * wait long for one that reads nothing, and nor does a stop. */
static bool is_worth_waiting_for(const struct mr_endpoint *endpoint,
                                 struct mr_router_client *client)
{
    uint64_t now = mr_clock_ns(), returned = client->outbox.returned;
    if (!client->returned_ns || returned != client->returned) {
        client->returned = returned;
        client->returned_ns = now;
    }
    uint32_t phase = endpoint->run->asked_phase;
    if (now - client->returned_ns < PATIENCE_NS)
        return phase < MR_HALTING;
    return endpoint->peers == 1 && phase < MR_DRAINING;
}

/* Returns 1 once the client's queue has room for a reply, or 0 if it is given up. The brake would
 * stop the replies, so meanwhile requests may fill a larger inbox, up to their marks. */
static int await_room(struct mr_endpoint *endpoint, struct mr_router_client *client,
                      const struct mr_part *parts, size_t count)
{
    struct router *router = endpoint->self;
    struct mr_inbox *inbox = &router->inbox;
    if (mr_outbox_has_room(&client->outbox, parts, count, router->queue_limit_bytes))
        return 1;
    uint64_t usual_bytes = inbox->limit_bytes, note_ns = mr_clock_ns() + 2 * PATIENCE_NS;
    inbox->limit_bytes = WAITING_INBOX_BYTES;
    int rc = 0;
    while (rc == 0 && !endpoint->is_lossy && is_worth_waiting_for(endpoint, client)) {
        rc = mr_inbox_gather(inbox, &router->socket);
        if (rc < 0 || inbox->is_braking)
            break;
        endpoint->is_stalled = true;
        if (mr_clock_ns() >= note_ns) {
            mr_endpoint_note(endpoint, "stalled: its client is not reading");
            note_ns = mr_clock_ns() + MR_STALL_NOTE_GAP_NS;
        }
        mr_socket_wait(&router->socket, 0, NULL, 0, mr_clock_ns() + RECHECK_NS);
        rc = mr_outbox_has_room(&client->outbox, parts, count, router->queue_limit_bytes);
    }
    endpoint->recoveries += atomic_exchange(&endpoint->is_stalled, false);
    inbox->limit_bytes = usual_bytes;
    return rc;
}

/* A routing id that a client chose may be another's by now. It cannot change hands while its
 * connection is open and a reply is owed, and it takes libzmq more than one call to free it. */
static int reply(struct mr_endpoint *endpoint, const struct mr_asker *asker,
                 const struct mr_part *parts, size_t count)
{
    struct router *router = endpoint->self;
    struct mr_socket *socket = &router->socket;
    struct mr_outbox *outbox = &asker->client->outbox;
    const char *word = asker->outcome + (router->has_status ? strlen(MARK) : 0);
    const struct mr_part status = {word, strlen(word)};
    int rc = await_room(endpoint, asker->client, parts, count);
    if (rc < 0)
        return rc;
    if (!mr_peers_is_open(socket->peers, asker->sender))
        return drop_reply(endpoint, "has gone");
    if (rc == 0)
        return lose_reply(endpoint);
    rc = mr_outbox_send(outbox, socket, asker->envelope, asker->envelope_parts, false);
    if (rc == 0)
        return zmq_errno() == EAGAIN ? lose_reply(endpoint) : drop_reply(endpoint, "has gone");
    if (rc > 0 && (router->has_status || !count))
        rc = mr_outbox_send(outbox, socket, &status, 1, !count);
    if (rc > 0)
        rc = mr_outbox_send(outbox, socket, parts, count, true);
    router->replies += rc > 0;
    return rc < 0 ? rc : 0;
}

static int router_answer(struct mr_endpoint *endpoint, enum mr_status verdict,
                         const struct mr_part *parts, size_t count)
{
    struct mr_askers *askers = &((struct router *)endpoint->self)->askers;
    struct mr_asker asker = mr_askers_pop(askers);
    asker.outcome = outcomes[verdict];
    int rc = reply(endpoint, &asker, parts, count);
    while (rc == 0 && mr_askers_have_outcome(askers)) {
        asker = mr_askers_pop(askers);
        rc = reply(endpoint, &asker, NULL, 0);
    }
    return rc;
}

/* ---- Requests ---- */

/* An envelope is short ids up to an empty part, with a body after it. Without that, it is only the
 * id that the socket has put in front. */
static uint32_t measure_envelope(const struct router *router, const struct mr_message *request)
{
    if (router->envelope_parts != UP_TO_DELIMITER)
        return (uint32_t)mr_min(1 + (uint64_t)router->envelope_parts, request->part_count);
    for (uint32_t i = 1; i + 1 < request->part_count && i <= MR_MAX_ENVELOPE_PARTS; i++) {
        if (request->parts[i].size > MAX_ID_BYTES)
            break;
        if (request->parts[i].size == 0)
            return i + 1;
    }
    return 1;
}

static int receive(struct mr_endpoint *endpoint)
{
    struct router *router = endpoint->self;
    int rc = mr_inbox_fill(&router->inbox, &router->socket);
    router->next = 0;
    endpoint->owed += router->inbox.count;
    for (size_t i = 0; i < router->inbox.count; i++) {
        const struct mr_message *request = &router->inbox.messages[i];
        uint32_t skipped = measure_envelope(router, request);
        router->bodies[i] = (struct mr_message){.parts = request->parts + skipped,
                                                .part_count = request->part_count - skipped};
    }
    return rc;
}

static size_t unsettled(const struct router *router)
{
    return router->inbox.count - router->next;
}

/* Moves past the next request. `outcome` is NULL if it was accepted. Any other is sent at once,
 * unless it would overtake a reply to the same client. */
static int settle(struct mr_endpoint *endpoint, const char *outcome)
{
    struct router *router = endpoint->self;
    const struct mr_message *request = &router->inbox.messages[router->next];
    uint32_t envelope_parts = request->part_count - router->bodies[router->next].part_count;
    struct mr_asker asker = {NULL, outcome, request->parts, envelope_parts,
                             router->inbox.senders[router->next++]};
    int rc = mr_askers_find(&router->askers, request->parts[0], &asker.client);
    if (rc < 0)
        return rc;
    return outcome && !asker.client->waiting ? reply(endpoint, &asker, NULL, 0)
                                             : mr_askers_push(&router->askers, &asker);
}

static int refuse(struct mr_endpoint *endpoint, const char *reason)
{
    mr_source_refuse(endpoint, "a request: %s", reason);
    return settle(endpoint, REFUSED);
}

/* Settles at least one request, or returns MR_EAGAIN. */
static int write_some(struct mr_endpoint *endpoint)
{
    struct router *router = endpoint->self;
    const struct mr_message *bodies = &router->bodies[router->next];
    size_t count = 0;
    while (count < unsettled(router) && bodies[count].part_count)
        count++;
    if (count == 0)
        return refuse(endpoint, "it has no part after those of envelope=");
    int written = mr_writer_write(endpoint->writer, bodies, count, 0), rc = 0;
    if (written == MR_EAGAIN)
        return written;
    if (written == MR_ETOOBIG) { /* which the writer has counted */
        mr_source_note_refusal(endpoint, "a request: %s", mr_last_error());
        return settle(endpoint, REFUSED);
    }
    if (written < 0)
        return refuse(endpoint, mr_last_error());
    for (int i = 0; rc == 0 && i < written; i++)
        rc = settle(endpoint, NULL);
    return rc;
}

static int drop_all_but(struct mr_endpoint *endpoint, size_t kept)
{
    int rc = 0;
    while (rc == 0 && unsettled(endpoint->self) > kept) {
        endpoint->missed++;
        rc = settle(endpoint, outcomes[MR_DROPPED]);
    }
    return rc;
}

/* Under full=latest, the newest request waits for space until a newer one has come. */
static int apply_policy(struct mr_endpoint *endpoint)
{
    struct router *router = endpoint->self;
    if (endpoint->full == MR_FULL_BLOCK)
        return 0;
    bool is_newest = router->inbox.total == router->inbox.count &&
                     !(mr_socket_events(&router->socket) & ZMQ_POLLIN);
    return drop_all_but(endpoint, endpoint->full == MR_FULL_LATEST && is_newest);
}

static int router_read(struct mr_endpoint *endpoint, bool is_open)
{
    struct router *router = endpoint->self;
    bool takes_batch = !unsettled(router) && !mr_askers_are_full(&router->askers);
    int rc = takes_batch ? receive(endpoint) : mr_inbox_gather(&router->inbox, &router->socket);
    if (rc >= 0 && !takes_batch && !unsettled(router))
        return MR_EAGAIN;
    size_t before = unsettled(router);
    if (rc >= 0 && !before && is_open)
        return mr_socket_await_unread(&router->socket, endpoint);
    while (rc >= 0 && unsettled(router))
        rc = is_open ? write_some(endpoint) : refuse(endpoint, "the pipeline is stopping");
    if (rc == MR_EAGAIN)
        rc = apply_policy(endpoint);
    if (rc < 0 || !before)
        return rc;
    return unsettled(router) < before ? 1 : MR_EAGAIN;
}

/* A client that restarts under its old name may be back before the old connection has ended. */
static void router_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    struct router *router = endpoint->self;
    if (!router->inbox.total && mr_askers_are_empty(&router->askers)) {
        int rc = mr_socket_allow_handover(&router->socket);
        if (rc < 0)
            mr_endpoint_fail(endpoint, rc);
    }
    bool is_deaf = mr_inbox_is_full(&router->inbox, &router->socket);
    const int fds[] = {stop_fd, mr_reader_fd(endpoint->reader),
                       unsettled(router) ? mr_writer_fd(endpoint->writer) : -1};
    mr_socket_wait(&router->socket, is_deaf ? 0 : ZMQ_POLLIN, fds, sizeof fds / sizeof *fds,
                   deadline_ns);
}

static uint64_t router_flush(struct mr_endpoint *endpoint)
{
    struct router *router = endpoint->self;
    mr_inbox_release_brake(&router->inbox, &router->socket);
    mr_socket_events(&router->socket);
    return mr_socket_backlog(&router->socket, mr_askers_unsent(&router->askers));
}

static uint64_t router_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns)
{
    struct router *router = endpoint->self;
    router->askers.tally.is_closed = true;
    mr_socket_close(&router->socket, deadline_ns);
    return router->replies - endpoint->sent;
}

static const char *router_absence(struct mr_endpoint *endpoint)
{
    struct mr_socket *socket = &((struct router *)endpoint->self)->socket;
    return socket->is_bound ? NULL : mr_peers_absence(socket->peers);
}

static const struct mr_server_ops router_ops = {router_start, router_read, router_answer,
                                                router_flush, router_finish};

const struct mr_kind mr_router_server = {
    .name = "router",
    .argument = MR_SOCKET_ARGUMENT,
    .options = (const char *const[]){MR_SOCKET_OPTIONS, "lossy", "envelope", "status",
                                     "share_state", NULL},
    .open = router_open,
    .close = router_close,
    .wait = router_wait,
    .absence = router_absence,
    .server = &router_ops,
};
