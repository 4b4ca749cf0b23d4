#include "lobby.h"

#include "welcome.h"

#include <runtime/keeper.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_VISITORS (2 * MR_MAX_LANES)
#define GRACE_NS (100 * MR_MS) /* for the messages of a guest that has gone */
#define LOOK_NS (100 * MR_MS)  /* between looks at the receipts */

/* A connection. It becomes a guest with its hello, and may stay one a while after its end. */
struct visitor {
    int fd, process_fd;
    struct mr_guest *guest;
    uint64_t since_ns;  /* its arrival, or its end */
    uint64_t cancelled; /* the count below which it wants its messages abandoned */
    uint64_t owed;      /* in a drain, what it says that it has written */
};

struct lobby {
    struct mr_port *port;
    mr_pipeline *pipeline;
    struct mr_door *door;
    uint64_t reopen_ns;    /* after a failure to accept */
    uint64_t cancelled_ns; /* each cancel renews the launch, so they are spaced out */
    bool is_draining;
    size_t count;
    struct visitor visitors[MOST_VISITORS];
};

static bool has_gone(const struct visitor *visitor)
{
    return visitor->fd < 0;
}

static void hang_up(struct visitor *visitor)
{
    mr_wire_hang_up(&visitor->fd);
    if (visitor->process_fd >= 0)
        close(visitor->process_fd);
    visitor->process_fd = -1;
    visitor->since_ns = mr_clock_ns();
}

static void tell(const struct visitor *visitor, enum mr_notice_kind kind, int failure)
{
    struct mr_notice notice = {.kind = kind, .failure = failure};
    snprintf(notice.text, sizeof notice.text, "%s", mr_last_error());
    mr_wire_send(visitor->fd, &notice, sizeof notice, NULL);
}

/* ---- Arrivals ---- */

/* Connections that say nothing give way to new ones. */
static struct visitor *find_place(struct lobby *lobby)
{
    struct visitor *oldest = NULL;
    if (lobby->count < MOST_VISITORS)
        return &lobby->visitors[lobby->count++];
    for (struct visitor *each = lobby->visitors; each < lobby->visitors + lobby->count; each++)
        if (!each->guest && (!oldest || each->since_ns < oldest->since_ns))
            oldest = each;
    hang_up(oldest);
    return oldest;
}

static void let_in(struct lobby *lobby)
{
    int fd = accept4(lobby->door->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        *find_place(lobby) = (struct visitor){fd, -1, .since_ns = mr_clock_ns()};
    } else if (errno != EAGAIN && errno != ECONNABORTED) {
        mr_port_note(lobby->port, "cannot take a client: %s", mr_strerror(errno));
        lobby->reopen_ns = mr_clock_ns() + LOOK_NS;
    }
}

static void hear_hello(struct lobby *lobby, struct visitor *visitor)
{
    struct mr_hello hello = {0};
    int size = mr_wire_receive(visitor->fd, &hello, sizeof hello, NULL);
    int rc = size == MR_EIO ? size : 0;
    if (size > 0)
        rc = mr_welcome_send(lobby->pipeline, visitor->fd, &hello, (size_t)size, &visitor->guest);
    if (rc < 0 && rc != MR_ECLOSED)
        mr_port_note(lobby->port, "refused a client: %s", mr_last_error());
    if (rc == 0 && visitor->guest)
        visitor->process_fd = mr_wire_watch_peer(visitor->fd);
    else if (size != MR_EAGAIN)
        hang_up(visitor);
}

/* Any notice wakes the thread, and that the keeper. */
static void hear_notice(const struct lobby *lobby, struct visitor *visitor)
{
    struct mr_notice notice = {0};
    int size = mr_wire_receive(visitor->fd, &notice, sizeof notice, NULL);
    if (size == MR_EIO)
        mr_port_note(lobby->port, "cut source %u off: %s", visitor->guest->index, mr_last_error());
    if (size == MR_EIO || size == MR_ECLOSED)
        hang_up(visitor);
    else if (notice.kind == MR_NOTICE_CANCEL)
        visitor->cancelled = mr_max(visitor->cancelled, notice.count);
}

/* ---- Departures ---- */

/* A drain is over for a guest that has had what it claims. One that claims more than it puts in
 * its ring is waited for until half the deadline. */
static bool is_drained(const struct lobby *lobby, const struct visitor *visitor)
{
    return lobby->is_draining &&
           (lobby->pipeline->asked_phase >= MR_CLOSING ||
            mr_guest_finished(lobby->pipeline, visitor->guest->index) >= visitor->owed);
}

static void send_away(struct visitor *visitor, int failure)
{
    if (visitor->guest)
        tell(visitor, MR_NOTICE_FAREWELL, failure);
    else
        mr_welcome_refuse(visitor->fd, failure);
    hang_up(visitor);
}

/* Returns whether nothing is left of it. */
static bool see_out(struct lobby *lobby, struct visitor *visitor)
{
    mr_pipeline *pipeline = lobby->pipeline;
    struct mr_guest *guest = visitor->guest;
    if (!guest)
        return has_gone(visitor);
    uint32_t lane = guest->index;
    if (!has_gone(visitor) && mr_guest_is_barred(pipeline, guest)) {
        mr_port_note(lobby->port, "source %u wrote rubbish into its ring, and was cut off", lane);
        send_away(
            visitor,
            mr_fail(MR_EIO, "the server found rubbish in this client's ring, and cut it off"));
    }
    if (!has_gone(visitor) && !is_drained(lobby, visitor))
        return false;
    if (has_gone(visitor) && mr_clock_ns() - visitor->since_ns > GRACE_NS)
        visitor->cancelled = UINT64_MAX;
    uint64_t finished = mr_guest_finished(pipeline, lane);
    if (!mr_guest_remove(pipeline, guest)) {
        mr_guest_shut_out(pipeline, guest);
        return false;
    }
    if (!has_gone(visitor) && finished < visitor->owed)
        mr_port_note(lobby->port, "gave up on %" PRIu64 " messages of source %u",
                     visitor->owed - finished, lane);
    send_away(visitor, mr_fail(MR_EIO, "the server has stopped"));
    return true;
}

static void pass_on_cancels(struct lobby *lobby)
{
    if (mr_clock_ns() - lobby->cancelled_ns < MR_MS)
        return;
    for (struct visitor *each = lobby->visitors; each < lobby->visitors + lobby->count; each++) {
        if (each->guest &&
            each->cancelled > mr_guest_finished(lobby->pipeline, each->guest->index)) {
            mr_guest_cancel(lobby->pipeline, each->guest, each->cancelled);
            lobby->cancelled_ns = mr_clock_ns();
        }
        each->cancelled = 0;
    }
}

/* Returns how long it may sleep. */
static uint64_t look_round(struct lobby *lobby)
{
    uint64_t wait_ns = lobby->is_draining ? MR_MS : LOOK_NS;
    for (size_t i = lobby->count; i--;) {
        struct visitor *visitor = &lobby->visitors[i];
        if (see_out(lobby, visitor))
            *visitor = lobby->visitors[--lobby->count];
        else if (has_gone(visitor) || visitor->cancelled)
            wait_ns = MR_MS;
    }
    pass_on_cancels(lobby);
    if (lobby->count) /* also for a guest whose notice could not be sent */
        mr_keeper_wake(lobby->pipeline->keeper);
    bool is_still = !lobby->count && !lobby->is_draining && mr_clock_ns() >= lobby->reopen_ns;
    return is_still ? MR_NEVER : wait_ns;
}

/* ---- Stopping ---- */

static void begin_drain(struct lobby *lobby)
{
    lobby->is_draining = true;
    mr_door_close(lobby->door);
    for (struct visitor *each = lobby->visitors; each < lobby->visitors + lobby->count; each++) {
        if (!each->guest) {
            hang_up(each);
            continue;
        }
        _Atomic uint64_t *accepted = &mr_guest_porch(each->guest)->accepted;
        each->owed = atomic_fetch_or(accepted, MR_LANE_CLOSED) & ~MR_LANE_CLOSED;
        tell(each, MR_NOTICE_CLOSING, mr_fail(MR_EIO, "the server is stopping"));
    }
}

/* Guests take what has come by the farewell for all that comes, so the kernels must have left. */
static void bid_farewell(struct lobby *lobby)
{
    mr_pipeline *pipeline = lobby->pipeline;
    mr_door_close(lobby->door);
    for (uint32_t spins = 0; pipeline->phase < MR_SEALED; spins++)
        mr_pause(spins);
    int rc = mr_pipeline_failure(pipeline);
    rc = rc < 0 ? mr_fail_in(rc, "the server has failed")
                : mr_fail(MR_EIO, "the server has stopped");
    while (lobby->count)
        send_away(&lobby->visitors[--lobby->count], rc);
}

/* ---- The thread ---- */

/* poll() refuses more entries than a process may have descriptors, even unused ones. */
static void poll_open_ones(struct pollfd *fds, size_t count, uint64_t wait_ns)
{
    struct pollfd open_ones[2 + 2 * MOST_VISITORS];
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (fds[i].fd >= 0)
            open_ones[used++] = fds[i];
    poll(open_ones, used, wait_ns == MR_NEVER ? -1 : (int)(wait_ns / MR_MS));
    for (size_t i = count; i-- && used;)
        if (fds[i].fd >= 0)
            fds[i] = open_ones[--used];
}

static void attend(struct lobby *lobby, uint64_t wait_ns)
{
    struct pollfd fds[2 + 2 * MOST_VISITORS] = {
        {lobby->is_draining ? -1 : lobby->pipeline->stopping.fd, POLLIN, 0},
        {mr_clock_ns() < lobby->reopen_ns ? -1 : lobby->door->fd, POLLIN, 0}};
    struct pollfd *theirs = fds + 2;
    for (size_t i = 0; i < lobby->count; i++) {
        theirs[2 * i] = (struct pollfd){lobby->visitors[i].fd, POLLIN, 0};
        theirs[2 * i + 1] = (struct pollfd){lobby->visitors[i].process_fd, POLLIN, 0};
    }
    poll_open_ones(fds, 2 + 2 * lobby->count, wait_ns);
    /* One hello a round, after all else: a guest that has gone may have left it a lane. */
    struct visitor *newcomer = NULL;
    bool has_lost_one = false;
    for (size_t i = lobby->count; i--;) {
        struct visitor *visitor = &lobby->visitors[i];
        if (theirs[2 * i + 1].revents)
            hang_up(visitor);
        else if (theirs[2 * i].revents && visitor->guest)
            hear_notice(lobby, visitor);
        else if (theirs[2 * i].revents && (!newcomer || visitor->since_ns < newcomer->since_ns))
            newcomer = visitor;
        has_lost_one |= theirs[2 * i].fd >= 0 && has_gone(visitor);
    }
    if (newcomer && !has_lost_one)
        hear_hello(lobby, newcomer);
    if (fds[1].revents && !newcomer)
        let_in(lobby);
}

void mr_lobby_run(struct mr_port *port, struct mr_door *door)
{
    mr_pipeline *pipeline = port->pipeline;
    struct lobby lobby = {.port = port, .pipeline = pipeline, .door = door};
    for (uint32_t phase; (phase = pipeline->asked_phase) < MR_HALTING;) {
        if (phase >= MR_DRAINING && !lobby.is_draining)
            begin_drain(&lobby);
        uint64_t wait_ns = look_round(&lobby);
        if (lobby.is_draining && !lobby.count)
            break;
        attend(&lobby, wait_ns);
    }
    pipeline->guests.are_drained = true;
    mr_waker_wake(&pipeline->steward_waker);
    bid_farewell(&lobby);
}
