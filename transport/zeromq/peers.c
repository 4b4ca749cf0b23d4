#include "peers.h"

#include "gate.h"

#include <transport/net/address.h>

#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MONITOR_ENDPOINT "inproc://monitor"
#define RETRY_NS (100 * MR_MS)
#define REFUSED_RETRY_NS MR_SECOND
#define REFUSAL_NS (2 * MR_SECOND) /* a peer that turns us down does so sooner */
#define FAILURES_OF_A_REFUSAL 3    /* a peer that is restarting can fail one handshake */
#define SILENCE_CHECK_MS 2500
#define LATEST_UNSENT_BYTES 16384

#define REFUSED_KEY "the server has refused this client's key"
#define FAILED_CURVE                                                                               \
    "the handshake with its peer failed; do the CURVE keys and the socket types match?"
#define FAILED_PLAIN                                                                               \
    "the handshake with its peer failed; is that a matching type of ZeroMQ socket, without CURVE?"

struct mr_peers {
    struct mr_socket *socket;
    int events_fd, wake_fd;
    bool has_thread;
    pthread_t thread;
    struct pollfd *items; /* the thread's: the two above, and then each gate's listener */

    pthread_mutex_t mutex; /* for the rest, and for what the socket's endpoints say of attempts */
    void *handle;
    bool is_closing;

    struct mr_connection *connections; /* by libzmq's descriptor */
    size_t capacity;
    uint64_t serial;

    /* libzmq does not say which accepted connection has shaken hands. */
    unsigned strangers;   /* connections that have not */
    unsigned doubtful;    /* connections that may be among those */
    bool has_just_failed; /* a handshake, whose connection ends next */
    bool has_met_stranger, is_key_refused;
    uint64_t departures;

    int new_listener;
    struct mr_gate *gates;
    size_t gate_count;
    bool has_waiting_peers;
    uint64_t next_accept_ns;
};

/* ---- Connections ---- */

static struct mr_connection *find_connection(struct mr_peers *peers, int fd)
{
    if (fd < 0 || (size_t)fd >= peers->capacity || !peers->connections[fd].serial)
        return NULL;
    return &peers->connections[fd];
}

/* Steps through the connections, from NULL to NULL. */
static struct mr_connection *next_connection(struct mr_peers *peers,
                                             const struct mr_connection *after)
{
    for (size_t i = after ? (size_t)(after - peers->connections) + 1 : 0; i < peers->capacity; i++)
        if (peers->connections[i].serial)
            return &peers->connections[i];
    return NULL;
}

static int make_room(struct mr_peers *peers, int fd)
{
    if ((size_t)fd < peers->capacity)
        return 0;
    size_t capacity = 2 * (size_t)fd + 1;
    struct mr_connection *all = reallocarray(peers->connections, capacity, sizeof *all);
    if (!all)
        return mr_fail(MR_ENOMEM, "no memory for a connection");
    memset(all + peers->capacity, 0, (capacity - peers->capacity) * sizeof *all);
    peers->connections = all;
    peers->capacity = capacity;
    return 0;
}

static void settle_doubts(struct mr_peers *peers)
{
    if (peers->strangers || !peers->doubtful)
        return;
    for (struct mr_connection *each = NULL; (each = next_connection(peers, each));)
        each->is_peer = true;
    peers->doubtful = 0;
}

static void remove_connection(struct mr_peers *peers, struct mr_connection *connection,
                              bool was_peer)
{
    if (connection->copy >= 0)
        close(connection->copy);
    peers->socket->connections--;
    peers->socket->subscribers -= connection->subscriptions > 0;
    peers->doubtful -= !connection->is_peer;
    peers->strangers -= !was_peer;
    *connection = (struct mr_connection){0};
    settle_doubts(peers);
}

/* For one that a new attempt has ended, of which there is no event. */
static void forget_connection(struct mr_peers *peers, int fd)
{
    struct mr_connection *connection = find_connection(peers, fd);
    for (size_t i = 0; connection && i < peers->socket->endpoint_count; i++)
        if (peers->socket->endpoints[i].fd == fd)
            peers->socket->endpoints[i].fd = -1;
    if (connection)
        remove_connection(peers, connection, connection->is_peer);
}

static void add_connection(struct mr_peers *peers, int fd, bool is_ipc)
{
    struct mr_endpoint *endpoint = peers->socket->endpoint;
    forget_connection(peers, fd);
    int rc = make_room(peers, fd);
    if (rc < 0) {
        mr_endpoint_fail(endpoint, rc);
        return;
    }
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    peers->connections[fd] = (struct mr_connection){
        .serial = ++peers->serial, .opened_ns = mr_clock_ns(), .copy = copy, .is_ipc = is_ipc};
    peers->socket->connections++;
    peers->strangers++;
    peers->doubtful++;
    if (endpoint->full == MR_FULL_LATEST) /* so that the kernel holds no backlog either */
        mr_set_option(copy, IPPROTO_TCP, TCP_NOTSENT_LOWAT, LATEST_UNSENT_BYTES);
}

/* ---- Attempts to connect ---- */

static struct mr_socket_address *find_endpoint(struct mr_peers *peers, const char *name,
                                               size_t size)
{
    struct mr_socket *socket = peers->socket;
    for (size_t i = 0; !socket->is_bound && i < socket->endpoint_count; i++) {
        const char *text = socket->endpoints[i].text;
        if (strlen(text) == size && memcmp(text, name, size) == 0)
            return &socket->endpoints[i];
    }
    return NULL;
}

static bool is_refused(const struct mr_socket_address *address)
{
    return address->failed_handshakes >= FAILURES_OF_A_REFUSAL;
}

static void retry_later(struct mr_peers *peers, struct mr_socket_address *address)
{
    struct mr_socket *socket = peers->socket;
    forget_connection(peers, address->fd);
    address->retry_ns = mr_clock_ns() + (is_refused(address) ? REFUSED_RETRY_NS : RETRY_NS);
    socket->retry_ns = mr_min(socket->retry_ns, address->retry_ns);
}

struct mr_socket_address *mr_peers_take_due(struct mr_peers *peers, bool is_unread)
{
    struct mr_socket *socket = peers->socket;
    struct mr_socket_address *due = NULL;
    uint64_t now = mr_clock_ns(), next_ns = MR_NEVER;
    pthread_mutex_lock(&peers->mutex);
    for (size_t i = 0; i < socket->endpoint_count; i++) {
        struct mr_socket_address *address = &socket->endpoints[i];
        if (address->retry_ns <= now && address->had_peer && is_unread) {
            address->retry_ns = now + RETRY_NS;
        } else if (address->retry_ns <= now && !due) {
            due = address;
            due->retry_ns = MR_NEVER;
            due->uses_ipv6 ^= due->is_named && !due->was_reached;
            due->was_reached = due->had_peer = false;
        }
        next_ns = mr_min(next_ns, address->retry_ns);
    }
    socket->retry_ns = next_ns;
    pthread_mutex_unlock(&peers->mutex);
    return due;
}

/* ---- Events ---- */

static void note_handshake(struct mr_peers *peers, struct mr_socket_address *address)
{
    struct mr_connection *connection = address ? find_connection(peers, address->fd) : NULL;
    if (connection && !connection->is_peer) {
        connection->is_peer = address->had_peer = true;
        address->failed_handshakes = 0;
        peers->doubtful--;
    }
    peers->strangers -= peers->strangers > 0;
    peers->is_key_refused = false;
    settle_doubts(peers);
}

/* A handshake that fails either has an event, or is one that libzmq cuts short. */
static bool was_peer(const struct mr_peers *peers, const struct mr_connection *connection,
                     const struct mr_ending *ending)
{
    return connection->is_peer ||
           (peers->doubtful > peers->strangers && !peers->has_just_failed && !ending->was_cut);
}

/* libzmq reports an end before it closes the descriptor. So a copy is surely of the right
 * connection only if that had not ended by the time of `trusted_serial`. */
static void note_end(struct mr_peers *peers, int fd, struct mr_socket_address *address,
                     uint64_t trusted_serial)
{
    struct mr_socket *socket = peers->socket;
    struct mr_connection *connection = find_connection(peers, fd);
    if (!connection)
        return;
    struct mr_ending ending = {0};
    if (connection->serial <= trusted_serial)
        ending = mr_connection_ending(connection);
    bool is_departure = was_peer(peers, connection, &ending);
    bool was_brief = mr_clock_ns() - connection->opened_ns < REFUSAL_NS;
    remove_connection(peers, connection, is_departure);
    peers->has_just_failed = false;
    peers->has_met_stranger |= !is_departure;
    peers->departures += is_departure;
    if (address) {
        address->failed_handshakes += !is_departure && was_brief;
        address->fd = -1;
        retry_later(peers, address);
    }
    if (is_departure)
        socket->on_departure(socket->endpoint, &ending);
}

static void note_accept(struct mr_peers *peers)
{
    for (size_t i = 0; i < peers->gate_count; i++)
        peers->gates[i].is_open = false;
}

struct __attribute__((packed)) event {
    uint16_t kind;
    int32_t value; /* mostly a descriptor */
};

static void note_event(struct mr_peers *peers, struct event event, zmq_msg_t *name,
                       uint64_t trusted_serial)
{
    struct mr_socket_address *address =
        find_endpoint(peers, zmq_msg_data(name), zmq_msg_size(name));
    bool is_ipc = zmq_msg_size(name) >= 4 && memcmp(zmq_msg_data(name), "ipc:", 4) == 0;
    switch (event.kind) {
    case ZMQ_EVENT_LISTENING: peers->new_listener = event.value; break;
    case ZMQ_EVENT_ACCEPTED:
        note_accept(peers);
        add_connection(peers, event.value, is_ipc);
        break;
    case ZMQ_EVENT_ACCEPT_FAILED:
        note_accept(peers);
        peers->next_accept_ns = mr_clock_ns() + RETRY_NS;
        break;
    case ZMQ_EVENT_CONNECTED:
        if (!address)
            break;
        forget_connection(peers, address->fd);
        add_connection(peers, event.value, is_ipc);
        address->fd = event.value;
        address->retry_ns = MR_NEVER;
        address->was_reached = true;
        break;
    case ZMQ_EVENT_CONNECT_RETRIED:
        if (address)
            retry_later(peers, address);
        break;
    case ZMQ_EVENT_HANDSHAKE_SUCCEEDED: note_handshake(peers, address); break;
    case ZMQ_EVENT_HANDSHAKE_FAILED_AUTH:
        peers->is_key_refused = peers->socket->is_curve_client;
        peers->has_just_failed = true;
        break;
    case ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL:
    case ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL: peers->has_just_failed = true; break;
    case ZMQ_EVENT_DISCONNECTED: note_end(peers, event.value, address, trusted_serial); break;
    default: break;
    }
}

static const char *why_handshakes_fail(const struct mr_peers *peers)
{
    if (peers->is_key_refused)
        return REFUSED_KEY;
    return peers->socket->has_curve ? FAILED_CURVE : FAILED_PLAIN;
}

/* A sink that is refused stalls, which says as much. */
static void report(struct mr_peers *peers)
{
    const struct mr_socket *socket = peers->socket;
    bool has_refusal = peers->is_key_refused;
    for (size_t i = 0; i < socket->endpoint_count; i++)
        has_refusal |= is_refused(&socket->endpoints[i]);
    socket->endpoint->peers = socket->connections - peers->strangers;
    if (peers->has_waiting_peers)
        mr_endpoint_set_problem(
            socket->endpoint,
            "peers are waiting to connect, and the process is out of descriptors; "
            "raise its limit of %ld (ulimit -n, or LimitNOFILE=)",
            sysconf(_SC_OPEN_MAX));
    else if (has_refusal && !socket->endpoint->kind->sink)
        mr_endpoint_set_problem(socket->endpoint, "%s", why_handshakes_fail(peers));
    else
        mr_endpoint_clear_problem(socket->endpoint);
}

/* Returns whether there were any. */
static bool take_events(struct mr_peers *peers)
{
    uint64_t trusted_serial = peers->serial;
    bool has_news = false;
    for (struct event event; zmq_recv(peers->handle, &event, sizeof event, ZMQ_DONTWAIT) >= 0;) {
        zmq_msg_t name;
        zmq_msg_init(&name);
        while (zmq_msg_recv(&name, peers->handle, 0) < 0 && zmq_errno() == EINTR)
            continue;
        note_event(peers, event, &name, trusted_serial);
        zmq_msg_close(&name);
        has_news = true;
    }
    if (has_news) {
        report(peers);
        peers->socket->has_news = true;
        eventfd_write(peers->socket->news_fd, 1);
    }
    return has_news;
}

/* For the socket's thread. What it takes will not wake the other, which may have to act. */
static void lock_and_update(struct mr_peers *peers)
{
    pthread_mutex_lock(&peers->mutex);
    if (take_events(peers))
        eventfd_write(peers->wake_fd, 1);
}

void mr_peers_update(struct mr_peers *peers)
{
    if (!peers)
        return;
    lock_and_update(peers);
    pthread_mutex_unlock(&peers->mutex);
}

/* ---- The thread ---- */

/* Opens the gates at which a peer waits, and sets the listeners to watch until the next call. */
static void admit_peers(struct mr_peers *peers)
{
    struct pollfd *items = peers->items + 2;
    for (size_t i = 0; i < peers->gate_count; i++) {
        const struct mr_gate *gate = &peers->gates[i];
        items[i] = (struct pollfd){.fd = gate->is_open ? -1 : gate->listener, .events = POLLIN};
    }
    if (mr_clock_ns() < peers->next_accept_ns)
        return;
    poll(items, peers->gate_count, 0);
    bool is_short = false;
    for (size_t i = 0; i < peers->gate_count && !is_short; i++) {
        if (!items[i].revents)
            continue;
        items[i].fd = -1;
        is_short = !mr_has_spare_descriptors();
        int rc = is_short ? 0 : mr_gate_open(&peers->gates[i]);
        if (rc < 0)
            mr_endpoint_fail(peers->socket->endpoint, rc);
    }
    if (is_short)
        peers->next_accept_ns = mr_clock_ns() + RETRY_NS;
    if (is_short != peers->has_waiting_peers) {
        peers->has_waiting_peers = is_short;
        report(peers);
    }
}

static void *peers_main(void *argument)
{
    struct mr_peers *peers = argument;
    peers->items[0] = (struct pollfd){.fd = peers->events_fd, .events = POLLIN};
    peers->items[1] = (struct pollfd){.fd = peers->wake_fd, .events = POLLIN};
    uint64_t check_ns = 0;
    pthread_mutex_lock(&peers->mutex);
    while (!peers->is_closing) {
        take_events(peers);
        uint64_t now = mr_clock_ns();
        admit_peers(peers);
        if (now >= check_ns) {
            for (struct mr_connection *each = NULL; (each = next_connection(peers, each));)
                mr_connection_end_if_silent(each);
            check_ns = now + SILENCE_CHECK_MS * MR_MS;
        }
        bool is_paused = now < peers->next_accept_ns;
        int timeout_ms = peers->socket->connections ? SILENCE_CHECK_MS : -1;
        pthread_mutex_unlock(&peers->mutex);
        if (is_paused)
            poll(peers->items, 2, RETRY_NS / MR_MS);
        else
            poll(peers->items, 2 + peers->gate_count, timeout_ms);
        eventfd_read(peers->wake_fd, &(eventfd_t){0});
        pthread_mutex_lock(&peers->mutex);
    }
    pthread_mutex_unlock(&peers->mutex);
    return NULL;
}

/* ---- Opening and closing ---- */

int mr_peers_open(struct mr_socket *socket)
{
    struct mr_peers *peers = socket->peers = calloc(1, sizeof *peers);
    if (!peers)
        return mr_fail(MR_ENOMEM, "no memory");
    peers->socket = socket;
    pthread_mutex_init(&peers->mutex, NULL);
    peers->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    socket->news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (peers->wake_fd < 0 || socket->news_fd < 0)
        return mr_socket_fail(MR_EIO, "watch the socket");
    peers->gates = calloc(socket->endpoint_count, sizeof *peers->gates);
    peers->items = calloc(2 + socket->endpoint_count, sizeof *peers->items);
    if (!peers->gates || !peers->items)
        return mr_fail(MR_ENOMEM, "no memory");
    const int events = ZMQ_EVENT_ALL & ~ZMQ_EVENT_MONITOR_STOPPED; /* which would await a reader */
    if (zmq_socket_monitor(socket->handle, MONITOR_ENDPOINT, events) < 0)
        return mr_socket_fail(MR_EIO, "watch the socket");
    const int unlimited = 0; /* a full queue of events would stop the I/O thread */
    peers->handle = zmq_socket(socket->context, ZMQ_PAIR);
    if (!peers->handle ||
        zmq_setsockopt(peers->handle, ZMQ_RCVHWM, &unlimited, sizeof unlimited) < 0 ||
        zmq_connect(peers->handle, MONITOR_ENDPOINT) < 0)
        return mr_socket_fail(MR_EIO, "watch the socket");
    zmq_getsockopt(peers->handle, ZMQ_FD, &peers->events_fd, &(size_t){sizeof(int)});
    return 0;
}

int mr_peers_add_listener(struct mr_peers *peers)
{
    if (!peers)
        return 0;
    peers->new_listener = -1;
    take_events(peers);
    if (peers->new_listener < 0)
        return 0;
    int rc = mr_gate_install(&peers->gates[peers->gate_count], peers->new_listener);
    peers->gate_count += rc > 0;
    return rc < 0 ? rc : 0;
}

int mr_peers_start(struct mr_peers *peers)
{
    if (!peers)
        return 0;
    int rc = mr_thread_start(&peers->thread, "mr-peers",
                             &peers->socket->endpoint->run->settings.cpus, peers_main, peers);
    peers->has_thread = rc == 0;
    return rc;
}

void mr_peers_close(struct mr_peers *peers)
{
    if (!peers)
        return;
    struct mr_socket *socket = peers->socket;
    if (peers->has_thread) {
        lock_and_update(peers);
        peers->is_closing = true;
        pthread_mutex_unlock(&peers->mutex);
        eventfd_write(peers->wake_fd, 1);
        pthread_join(peers->thread, NULL);
    }
    zmq_socket_monitor(socket->handle, NULL, 0);
    if (peers->handle)
        zmq_close(peers->handle);
    for (struct mr_connection *each = NULL; (each = next_connection(peers, each));)
        if (each->copy >= 0)
            close(each->copy);
    socket->endpoint->peers = 0;
    if (peers->wake_fd >= 0)
        close(peers->wake_fd);
    if (socket->news_fd >= 0)
        close(socket->news_fd);
    pthread_mutex_destroy(&peers->mutex);
    free(peers->connections);
    free(peers->gates);
    free(peers->items);
    free(peers);
}

/* ---- What the socket's thread asks ---- */

static const char *absence(const struct mr_peers *peers)
{
    if (peers->socket->connections > peers->strangers)
        return NULL;
    if (peers->is_key_refused)
        return REFUSED_KEY;
    if (peers->departures)
        return "its peer has gone";
    if (peers->has_met_stranger)
        return why_handshakes_fail(peers);
    if (peers->socket->is_bound)
        return "no peer has connected yet";
    return "no peer is listening there yet; add ,bind if this side should";
}

const char *mr_peers_absence(struct mr_peers *peers)
{
    if (!peers)
        return NULL;
    lock_and_update(peers);
    const char *text = absence(peers);
    pthread_mutex_unlock(&peers->mutex);
    return text;
}

static uint64_t name_of(const struct mr_connection *connection, int fd)
{
    return connection ? connection->serial << 32 | (uint32_t)fd : MR_NO_CONNECTION;
}

/* A frame may outlast its connection, and another have the descriptor by now. That one cannot be
 * the sender if it has not shaken hands. */
uint64_t mr_peers_sender(struct mr_peers *peers, const zmq_msg_t *frame)
{
    int fd = peers ? zmq_msg_get(frame, ZMQ_SRCFD) : -1;
    if (fd < 0)
        return 0;
    lock_and_update(peers);
    const struct mr_connection *connection = find_connection(peers, fd);
    if (connection && !connection->is_peer && peers->doubtful == peers->strangers &&
        peers->departures)
        connection = NULL;
    uint64_t sender = name_of(connection, fd);
    pthread_mutex_unlock(&peers->mutex);
    return sender;
}

bool mr_peers_is_open(struct mr_peers *peers, uint64_t sender)
{
    if (sender == 0 || sender == MR_NO_CONNECTION)
        return sender == 0;
    int fd = (int)(uint32_t)sender;
    lock_and_update(peers);
    bool is_open = name_of(find_connection(peers, fd), fd) == sender;
    pthread_mutex_unlock(&peers->mutex);
    return is_open;
}

void mr_peers_count_subscription(struct mr_peers *peers, const zmq_msg_t *frame, bool is_added)
{
    lock_and_update(peers);
    struct mr_connection *connection = find_connection(peers, zmq_msg_get(frame, ZMQ_SRCFD));
    if (connection && is_added)
        peers->socket->subscribers += connection->subscriptions++ == 0;
    else if (connection && connection->subscriptions)
        peers->socket->subscribers -= --connection->subscriptions == 0;
    pthread_mutex_unlock(&peers->mutex);
}

void mr_peers_mark_held(struct mr_peers *peers)
{
    if (!peers)
        return;
    lock_and_update(peers);
    for (struct mr_connection *each = NULL; (each = next_connection(peers, each));)
        mr_connection_mark_held(each);
    pthread_mutex_unlock(&peers->mutex);
}

bool mr_peers_clear_held(struct mr_peers *peers)
{
    bool is_any_left = false;
    if (!peers)
        return false;
    lock_and_update(peers);
    for (struct mr_connection *each = NULL; (each = next_connection(peers, each));)
        is_any_left |= mr_connection_clear_held(each);
    pthread_mutex_unlock(&peers->mutex);
    return is_any_left;
}

bool mr_peers_have_unread(struct mr_peers *peers)
{
    bool has_unread = false;
    if (!peers)
        return false;
    lock_and_update(peers);
    for (struct mr_connection *each = NULL; !has_unread && (each = next_connection(peers, each));)
        has_unread = mr_connection_has_unread(each);
    pthread_mutex_unlock(&peers->mutex);
    return has_unread;
}

bool mr_peers_ipc_backlog(struct mr_peers *peers, uint64_t *out_bytes)
{
    bool has_ipc = false;
    *out_bytes = 0;
    if (!peers)
        return false;
    lock_and_update(peers);
    for (struct mr_connection *each = NULL; (each = next_connection(peers, each));) {
        *out_bytes += mr_connection_ipc_backlog(each);
        has_ipc |= each->is_ipc;
    }
    pthread_mutex_unlock(&peers->mutex);
    return has_ipc;
}
