/* The server shm:SOCKET_PATH. Its thread lets other processes in and sees them out. Their messages
 * never pass through it: the kernels read and write their rings. */
#include <runtime/keeper.h>
#include <runtime/port.h>
#include <runtime/shm/door.h>
#include <runtime/shm/welcome.h>
#include <runtime/value.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_VISITORS (2 * MR_MAX_LANES)
#define GRACE_NS (100 * MR_MS) /* for the messages of a guest that has gone */
#define LOOK_NS (100 * MR_MS)  /* between looks at the receipts */

/* A connection. It becomes a guest with its hello, and may stay one a while after its end. */
struct visitor {
    int fd, process_fd;
    struct mr_guest *guest;
    uint64_t since_ns; /* its arrival, or its end */
    uint64_t owed;     /* in a drain, what it says that it has written */
};

struct lobby {
    struct mr_port *port;
    mr_pipeline *pipeline;
    struct mr_door door;
    uint64_t reopen_ns; /* after a failure to accept */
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
    int fd = accept4(lobby->door.fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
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
    int size = mr_wire_receive(visitor->fd, &hello, sizeof hello, NULL), rc = 0;
    if (size > 0)
        rc = mr_welcome_send(lobby->pipeline, visitor->fd, &hello, (size_t)size, &visitor->guest);
    if (rc < 0 && rc != MR_EIO)
        mr_port_note(lobby->port, "refused a client: %s", mr_last_error());
    if (rc == 0 && visitor->guest)
        visitor->process_fd = mr_wire_watch_peer(visitor->fd);
    else if (size != MR_EAGAIN)
        hang_up(visitor);
}

static void hear_notice(struct lobby *lobby, struct visitor *visitor)
{
    struct mr_notice notice = {0};
    if (mr_wire_receive(visitor->fd, &notice, sizeof notice, NULL) == MR_ECLOSED)
        hang_up(visitor);
    else if (notice.kind == MR_NOTICE_CANCEL)
        mr_guest_cancel(lobby->pipeline, visitor->guest, mr_min(notice.count, MR_SHUT_OUT - 1));
    else
        mr_keeper_wake(lobby->pipeline->keeper);
}

/* ---- Departures ---- */

/* Returns whether nothing is left of it. */
static bool see_out(struct lobby *lobby, struct visitor *visitor)
{
    mr_pipeline *pipeline = lobby->pipeline;
    if (visitor->guest && !has_gone(visitor) && mr_guest_is_barred(pipeline, visitor->guest)) {
        mr_port_note(lobby->port, "source %u wrote rubbish into its ring, and was cut off",
                     visitor->guest->index);
        tell(visitor, MR_NOTICE_FAREWELL,
             mr_fail(MR_EIO, "the server found rubbish in this client's ring, and cut it off"));
        hang_up(visitor);
    }
    if (!has_gone(visitor) || !visitor->guest)
        return has_gone(visitor);
    if (mr_clock_ns() - visitor->since_ns > GRACE_NS)
        mr_guest_cancel(pipeline, visitor->guest, MR_SHUT_OUT);
    return mr_guest_remove(pipeline, visitor->guest);
}

/* Returns when to look again. */
static uint64_t see_all_out(struct lobby *lobby)
{
    uint64_t wait_ns = LOOK_NS;
    for (size_t i = lobby->count; i--;) {
        if (see_out(lobby, &lobby->visitors[i]))
            lobby->visitors[i] = lobby->visitors[--lobby->count];
        else if (has_gone(&lobby->visitors[i]) || lobby->is_draining)
            wait_ns = MR_MS;
    }
    bool is_still = !lobby->count && !lobby->is_draining && mr_clock_ns() >= lobby->reopen_ns;
    return is_still ? MR_NEVER : wait_ns;
}

/* ---- Stopping ---- */

static void begin_drain(struct lobby *lobby)
{
    lobby->is_draining = true;
    mr_door_close(&lobby->door);
    for (struct visitor *each = lobby->visitors; each < lobby->visitors + lobby->count; each++) {
        if (!each->guest) {
            hang_up(each);
            continue;
        }
        _Atomic uint64_t *accepted = &mr_guest_porch(each->guest)->accepted;
        each->owed = atomic_fetch_or(accepted, MR_LANE_CLOSED) & ~MR_LANE_CLOSED;
        tell(each, MR_NOTICE_CLOSING, mr_fail(MR_EIO, "the server is stopping"));
    }
    mr_keeper_wake(lobby->pipeline->keeper);
}

/* A guest that claims more than it has put in its ring is waited for until half the deadline. */
static bool is_drained(struct lobby *lobby)
{
    mr_pipeline *pipeline = lobby->pipeline;
    bool is_done = true;
    for (struct visitor *each = lobby->visitors; each < lobby->visitors + lobby->count; each++) {
        uint64_t finished = each->guest ? mr_guest_finished(pipeline, each->guest->index) : 0;
        if (!each->guest || (finished >= each->owed && !has_gone(each)))
            continue;
        is_done = false;
        if (pipeline->asked_phase >= MR_CLOSING && !has_gone(each) &&
            finished == mr_guest_tally(pipeline, each->guest->index).sequence) {
            mr_port_note(lobby->port, "gave up on %" PRIu64 " messages of source %u",
                         each->owed - finished, each->guest->index);
            hang_up(each);
        }
    }
    return is_done;
}

/* Guests take what has come by the farewell for all that comes, so the kernels must have left. */
static void bid_farewell(struct lobby *lobby)
{
    mr_pipeline *pipeline = lobby->pipeline;
    mr_door_close(&lobby->door);
    for (uint32_t spins = 0; pipeline->phase < MR_SEALED; spins++)
        mr_pause(spins);
    int rc = mr_pipeline_failure(pipeline);
    rc = rc < 0 ? mr_fail_in(rc, "the server has failed")
                : mr_fail(MR_EIO, "the server has stopped");
    for (; lobby->count; lobby->count--) {
        tell(&lobby->visitors[lobby->count - 1], MR_NOTICE_FAREWELL, rc);
        hang_up(&lobby->visitors[lobby->count - 1]);
    }
}

/* ---- The thread ---- */

static void attend(struct lobby *lobby, uint64_t wait_ns)
{
    struct pollfd fds[2 + 2 * MOST_VISITORS] = {
        {lobby->is_draining ? -1 : lobby->pipeline->stopping.fd, POLLIN, 0},
        {mr_clock_ns() < lobby->reopen_ns ? -1 : lobby->door.fd, POLLIN, 0}};
    struct pollfd *theirs = fds + 2;
    for (size_t i = 0; i < lobby->count; i++) {
        theirs[2 * i] = (struct pollfd){lobby->visitors[i].fd, POLLIN, 0};
        theirs[2 * i + 1] = (struct pollfd){lobby->visitors[i].process_fd, POLLIN, 0};
    }
    if (poll(fds, 2 + 2 * lobby->count, wait_ns == MR_NEVER ? -1 : (int)(wait_ns / MR_MS)) <= 0)
        return;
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

static void *shm_main(void *argument)
{
    struct mr_port *port = argument;
    struct lobby *lobby = port->self;
    mr_pipeline *pipeline = port->pipeline;
    while (pipeline->asked_phase < MR_HALTING && !(lobby->is_draining && is_drained(lobby))) {
        attend(lobby, see_all_out(lobby));
        uint32_t phase = pipeline->asked_phase;
        if (phase >= MR_DRAINING && phase < MR_HALTING && !lobby->is_draining)
            begin_drain(lobby);
    }
    pipeline->guests.are_drained = true;
    mr_waker_wake(&pipeline->steward_waker);
    bid_farewell(lobby);
    return NULL;
}

/* ---- The spec ---- */

static int parse_mode(const char *text, mode_t *mode)
{
    size_t size = strlen(text);
    *mode = (mode_t)strtoul(text, NULL, 8);
    if (size < 3 || size > 4 || strspn(text, "01234567") != size || *mode > 0777)
        return mr_fail(MR_EINVAL, "mode: '%s' is not an octal file mode, such as 660", text);
    return 0;
}

static int shm_open_port(struct mr_port *port, const struct mr_spec *spec)
{
    mr_pipeline *pipeline = port->pipeline;
    const char *mode_text = mr_spec_value(spec, "mode"), *clients = mr_spec_value(spec, "clients");
    const char *size = mr_spec_value(spec, "max_message");
    uint64_t limit = pipeline->settings.max_message_bytes, bytes = mr_min(MR_GUEST_BYTES, limit);
    int64_t capacity = MR_MAX_LANES;
    mode_t mode = S_IRUSR | S_IWUSR;
    if (pipeline->guests.max_bytes)
        return mr_fail(MR_EINVAL, "a pipeline takes one shm server");
    if (pipeline->seat_count != 1)
        return mr_fail(MR_EINVAL, "it needs a single device of its own; run one for each GPU");
    if (port->full != MR_FULL_BLOCK)
        return mr_fail(MR_EINVAL, "full= is for each client to choose, in its own sources");
    int rc = mode_text ? parse_mode(mode_text, &mode) : 0;
    rc = rc < 0 || !clients ? rc : mr_parse_integer("clients", clients, 1, MR_MAX_LANES, &capacity);
    rc = rc < 0 || !size ? rc : mr_parse_size("max_message", size, &bytes);
    if (rc == 0 && (bytes == 0 || bytes > limit))
        return mr_fail(MR_EINVAL,
                       "max_message: %s is not from 1 byte to the pipeline's own limit, %" PRIu64,
                       size, limit);
    struct lobby *lobby = port->self = rc < 0 ? NULL : calloc(1, sizeof *lobby);
    if (!lobby)
        return rc < 0 ? rc : mr_fail(MR_ENOMEM, "no memory");
    lobby->port = port;
    lobby->pipeline = pipeline;
    rc = mr_door_open(&lobby->door, spec->argument, mode);
    pipeline->guests.max_bytes = rc < 0 ? 0 : bytes;
    pipeline->guests.capacity = rc < 0 ? 0 : (uint32_t)capacity;
    return rc;
}

static void shm_close(struct mr_port *port)
{
    struct lobby *lobby = port->self;
    mr_door_close(&lobby->door);
    free(lobby);
}

const struct mr_kind mr_shm_server = {
    .name = "shm",
    .argument = "SOCKET_PATH",
    .options = (const char *const[]){"mode", "clients", "max_message", NULL},
    .open = shm_open_port,
    .close = shm_close,
    .host = shm_main,
};
