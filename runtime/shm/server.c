#include "server.h"
#include "reply.h"

#include <runtime/launch/launcher.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_CONNECTIONS (2 * MR_MAX_QUEUES)
#define GRACE_NS (100 * MR_MS) /* for the messages of a session that has gone */
#define LOOK_NS (100 * MR_MS)  /* between looks at the counts */

/* A connection. It becomes a session with its hello, and may stay one a while after its end. */
struct connection {
    int fd, process_fd;
    struct mr_session *session;
    uint64_t since_ns;  /* its arrival, or its end */
    uint64_t cancelled; /* the count below which it wants its messages abandoned */
    uint64_t owed;      /* in a drain, what it says that it has written */
};

struct server {
    struct mr_endpoint *endpoint;
    struct mr_run *run;
    struct mr_sessions *sessions;
    struct mr_listener *listener;
    uint64_t reopen_ns;    /* after a failure to accept */
    uint64_t cancelled_ns; /* each cancel renews the launch, so they are spaced out */
    bool is_draining;
    size_t count;
    struct connection connections[MOST_CONNECTIONS];
};

static bool has_gone(const struct connection *connection)
{
    return connection->fd < 0;
}

static struct mr_progress progress_of(const struct server *server, const struct mr_session *session)
{
    return mr_queue_progress(server->sessions->path, session->index);
}

static void hang_up(struct connection *connection)
{
    mr_wire_hang_up(&connection->fd);
    if (connection->process_fd >= 0)
        close(connection->process_fd);
    connection->process_fd = -1;
    connection->since_ns = mr_clock_ns();
}

static void tell(const struct connection *connection, enum mr_notice_kind kind, int failure)
{
    struct mr_notice notice = {.kind = kind, .failure = failure};
    snprintf(notice.text, sizeof notice.text, "%s", mr_last_error());
    mr_wire_send(connection->fd, &notice, sizeof notice, NULL);
}

/* ---- Arrivals ---- */

/* Connections that say nothing give way to new ones. */
static struct connection *find_place(struct server *server)
{
    struct connection *oldest = NULL;
    if (server->count < MOST_CONNECTIONS)
        return &server->connections[server->count++];
    for (struct connection *each = server->connections; each < server->connections + server->count;
         each++)
        if (!each->session && (!oldest || each->since_ns < oldest->since_ns))
            oldest = each;
    hang_up(oldest);
    return oldest;
}

static void accept_connection(struct server *server)
{
    int fd = accept4(server->listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        *find_place(server) = (struct connection){fd, -1, .since_ns = mr_clock_ns()};
    } else if (errno != EAGAIN && errno != ECONNABORTED) {
        mr_endpoint_note(server->endpoint, "cannot take a client: %s", mr_strerror(errno));
        server->reopen_ns = mr_clock_ns() + LOOK_NS;
    }
}

static void hear_hello(struct server *server, struct connection *connection)
{
    struct mr_hello hello = {0};
    int size = mr_wire_receive(connection->fd, &hello, sizeof hello, NULL);
    int rc = size == MR_EIO ? size : 0;
    if (size > 0)
        rc = mr_reply_send(server->sessions, connection->fd, &hello, (size_t)size,
                           &connection->session);
    if (rc < 0 && rc != MR_ECLOSED)
        mr_endpoint_note(server->endpoint, "refused a client: %s", mr_last_error());
    if (rc == 0 && connection->session)
        connection->process_fd = mr_wire_watch_peer(connection->fd);
    else if (size != MR_EAGAIN)
        hang_up(connection);
}

/* Any notice wakes the thread, and that the launcher. */
static void hear_notice(const struct server *server, struct connection *connection)
{
    struct mr_notice notice = {0};
    int size = mr_wire_receive(connection->fd, &notice, sizeof notice, NULL);
    if (size == MR_EIO)
        mr_endpoint_note(server->endpoint, "cut source %u off: %s", connection->session->index,
                         mr_last_error());
    if (size == MR_EIO || size == MR_ECLOSED)
        hang_up(connection);
    else if (notice.kind == MR_NOTICE_CANCEL)
        connection->cancelled = mr_max(connection->cancelled, notice.count);
}

/* ---- Departures ---- */

/* A drain is over for a session that has had what it claims. One that claims more than it puts in
 * its ring is waited for until half the deadline. */
static bool is_drained(const struct server *server, const struct connection *connection)
{
    return server->is_draining &&
           (server->run->asked_phase >= MR_CLOSING ||
            progress_of(server, connection->session).delivered >= connection->owed);
}

static void close_connection(struct connection *connection, int failure)
{
    if (connection->session)
        tell(connection, MR_NOTICE_CLOSED, failure);
    else
        mr_reply_refuse(connection->fd, failure);
    hang_up(connection);
}

/* Returns whether nothing is left of it. */
static bool follow_departure(struct server *server, struct connection *connection)
{
    struct mr_session *session = connection->session;
    if (!session)
        return has_gone(connection);
    uint32_t queue = session->index;
    if (!has_gone(connection) && mr_session_is_barred(server->sessions, session)) {
        mr_endpoint_note(server->endpoint,
                         "source %u wrote invalid entries into its queue, and was cut off", queue);
        close_connection(
            connection,
            mr_fail(MR_EIO,
                    "the server found invalid entries in this client's queue, and cut it off"));
    }
    if (!has_gone(connection) && !is_drained(server, connection))
        return false;
    if (has_gone(connection) && mr_clock_ns() - connection->since_ns > GRACE_NS)
        connection->cancelled = UINT64_MAX;
    uint64_t finished = progress_of(server, session).delivered;
    if (!mr_session_close(server->sessions, session))
        return false;
    if (!has_gone(connection) && finished < connection->owed)
        mr_endpoint_note(server->endpoint, "gave up on %" PRIu64 " messages of source %u",
                         connection->owed - finished, queue);
    close_connection(connection, mr_fail(MR_EIO, "the server has stopped"));
    return true;
}

/* Messages finish in any order, so a cancel matters as long as any is unfinished. */
static bool needs_cancel(const struct server *server, const struct connection *connection)
{
    if (!connection->session || !connection->cancelled)
        return false;
    struct mr_progress progress = progress_of(server, connection->session);
    return progress.delivered < mr_max(progress.accepted, connection->cancelled);
}

static void pass_on_cancels(struct server *server)
{
    if (mr_clock_ns() - server->cancelled_ns < MR_MS)
        return;
    for (struct connection *each = server->connections; each < server->connections + server->count;
         each++) {
        if (needs_cancel(server, each)) {
            mr_session_cancel(server->sessions, each->session, each->cancelled);
            server->cancelled_ns = mr_clock_ns();
        }
        each->cancelled = 0;
    }
}

/* Returns how long it may sleep. */
static uint64_t check_connections(struct server *server)
{
    uint64_t wait_ns = server->is_draining ? MR_MS : LOOK_NS;
    for (size_t i = server->count; i--;) {
        struct connection *connection = &server->connections[i];
        if (follow_departure(server, connection))
            *connection = server->connections[--server->count];
        else if (has_gone(connection) || connection->cancelled)
            wait_ns = MR_MS;
    }
    pass_on_cancels(server);
    if (server->count) /* also for a session whose notice could not be sent */
        mr_launcher_wake(server->sessions->residency->launcher);
    bool is_still = !server->count && !server->is_draining && mr_clock_ns() >= server->reopen_ns;
    return is_still ? MR_NEVER : wait_ns;
}

/* ---- Stopping ---- */

static void begin_drain(struct server *server)
{
    server->is_draining = true;
    mr_listener_close(server->listener);
    for (struct connection *each = server->connections; each < server->connections + server->count;
         each++) {
        if (!each->session) {
            hang_up(each);
            continue;
        }
        struct mr_source_header *header = each->session->shared.memory;
        each->owed = atomic_fetch_or(&header->accepted, MR_CLOSED) & ~MR_CLOSED;
        tell(each, MR_NOTICE_CLOSING, mr_fail(MR_EIO, "the server is stopping"));
    }
}

/* Clients take what has come by the close for all that comes, so the kernels must have left. */
static void close_all(struct server *server)
{
    mr_listener_close(server->listener);
    for (uint32_t spins = 0; server->run->phase < MR_SEALED; spins++)
        mr_pause(spins);
    int rc = mr_run_failure(server->run);
    rc = rc < 0 ? mr_fail_in(rc, "the server has failed")
                : mr_fail(MR_EIO, "the server has stopped");
    while (server->count)
        close_connection(&server->connections[--server->count], rc);
}

/* ---- The thread ---- */

/* poll() refuses more entries than a process may have descriptors, even unused ones. */
static void poll_open_ones(struct pollfd *fds, size_t count, uint64_t wait_ns)
{
    struct pollfd open_ones[2 + 2 * MOST_CONNECTIONS];
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (fds[i].fd >= 0)
            open_ones[used++] = fds[i];
    poll(open_ones, used, wait_ns == MR_NEVER ? -1 : (int)(wait_ns / MR_MS));
    for (size_t i = count; i-- && used;)
        if (fds[i].fd >= 0)
            fds[i] = open_ones[--used];
}

static void poll_connections(struct server *server, uint64_t wait_ns)
{
    struct pollfd fds[2 + 2 * MOST_CONNECTIONS] = {
        {server->is_draining ? -1 : server->run->stopping.fd, POLLIN, 0},
        {mr_clock_ns() < server->reopen_ns ? -1 : server->listener->fd, POLLIN, 0}};
    struct pollfd *theirs = fds + 2;
    for (size_t i = 0; i < server->count; i++) {
        theirs[2 * i] = (struct pollfd){server->connections[i].fd, POLLIN, 0};
        theirs[2 * i + 1] = (struct pollfd){server->connections[i].process_fd, POLLIN, 0};
    }
    poll_open_ones(fds, 2 + 2 * server->count, wait_ns);
    /* One hello a round, after all else: a session that has gone may have left it a queue. */
    struct connection *newcomer = NULL;
    bool has_lost_one = false;
    for (size_t i = server->count; i--;) {
        struct connection *connection = &server->connections[i];
        if (theirs[2 * i + 1].revents)
            hang_up(connection);
        else if (theirs[2 * i].revents && connection->session)
            hear_notice(server, connection);
        else if (theirs[2 * i].revents && (!newcomer || connection->since_ns < newcomer->since_ns))
            newcomer = connection;
        has_lost_one |= theirs[2 * i].fd >= 0 && has_gone(connection);
    }
    if (newcomer && !has_lost_one)
        hear_hello(server, newcomer);
    if (fds[1].revents && !newcomer)
        accept_connection(server);
}

void mr_shm_serve(struct mr_endpoint *endpoint, struct mr_listener *listener)
{
    struct server server = {.endpoint = endpoint,
                            .run = endpoint->run,
                            .sessions = endpoint->all->sessions,
                            .listener = listener};
    for (uint32_t phase; (phase = server.run->asked_phase) < MR_HALTING;) {
        if (phase >= MR_DRAINING && !server.is_draining)
            begin_drain(&server);
        uint64_t wait_ns = check_connections(&server);
        if (server.is_draining && !server.count)
            break;
        poll_connections(&server, wait_ns);
    }
    server.sessions->are_drained = true;
    mr_waker_wake(&server.run->control_waker);
    close_all(&server);
}
