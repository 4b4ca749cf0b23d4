#include "hub.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define PAUSE_NS (100 * MR_MS)
#define ATTEMPT_NS (5 * MR_SECOND)
#define IDLE_S 10 /* before the first keep-alive probe */
#define PROBE_GAP_S 4
#define PROBES 4
#define SILENCE_S (IDLE_S + PROBES * PROBE_GAP_S) /* after which a host has vanished */
#define USUAL_RTO_MAX_MS 120000

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* from Linux 6.15 */
#endif

static int start_listening(struct mr_hub *hub)
{
    struct mr_address *address = &hub->addresses.each[0];
    hub->fd = mr_address_socket(address, SOCK_STREAM);
    if (hub->fd < 0)
        return hub->fd;
    mr_set_option(hub->fd, SOL_SOCKET, SO_REUSEADDR, true);
    int rc = mr_address_bind(address, hub->fd, hub->endpoint);
    if (rc == 0 && listen(hub->fd, SOMAXCONN) < 0)
        rc = mr_fail(MR_EINVAL, "cannot listen: %s", mr_strerror(errno));
    return rc;
}

int mr_hub_open(struct mr_hub *hub, struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    hub->endpoint = endpoint;
    hub->fd = -1;
    int rc = mr_loop_open(&hub->loop);
    if (rc < 0 || (rc = mr_spec_flag(spec, "bind", &hub->is_bound)) < 0 ||
        (rc = mr_spec_framing(spec, &hub->framing)) < 0)
        return rc;
    if (!hub->is_bound && *spec->argument == '*')
        return mr_fail(MR_EINVAL, "cannot connect to *; add ,bind to listen there");
    rc = mr_address_resolve(spec->argument, hub->is_bound, &hub->addresses);
    if (rc < 0 || !hub->is_bound)
        return rc;
    return start_listening(hub);
}

void mr_hub_close(struct mr_hub *hub)
{
    if (hub->fd >= 0)
        close(hub->fd);
    mr_loop_close(&hub->loop);
    mr_endpoint_clear_problem(hub->endpoint);
    hub->endpoint->peers = 0;
}

static void pause_briefly(struct mr_hub *hub)
{
    hub->timer_ns = mr_clock_ns() + PAUSE_NS;
}

static bool is_occupied(const struct mr_hub *hub)
{
    return hub->takes_turns && hub->peers;
}

/* These two return a connection and its peer's address, or -1.
 * A listener stays readable while its clients cannot be accepted, so it is left for a pause. */
static int accept_client(struct mr_hub *hub, struct mr_address *address)
{
    if (is_occupied(hub) || mr_clock_ns() < hub->timer_ns)
        return -1;
    hub->timer_ns = 0;
    if (!mr_poll_until(hub->fd, POLLIN, -1, 0)) {
        hub->is_short = false;
        mr_endpoint_clear_problem(hub->endpoint);
        return -1;
    }
    address->size = sizeof address->v6;
    int fd = accept4(hub->fd, &address->any, &address->size, SOCK_CLOEXEC), error = errno;
    if (fd >= 0 || error == EAGAIN || error == ECONNABORTED)
        return fd;
    pause_briefly(hub);
    hub->is_short = true;
    mr_endpoint_set_problem(
        hub->endpoint, "further clients have to wait: %s%s (%" PRIu32 " of them)",
        mr_strerror(error),
        error == EMFILE ? "; raise the limit with ulimit -n or LimitNOFILE=" : "",
        mr_hub_waiting(hub));
    return -1;
}

static const char *describe_failure(struct mr_hub *hub)
{
    snprintf(hub->absence, sizeof hub->absence, "cannot connect %s: %s%s",
             hub->has_had_peer ? "again" : "yet",
             hub->error ? mr_strerror(hub->error) : "there is no answer",
             hub->error == ECONNREFUSED && !hub->has_had_peer
                 ? "; add ,bind if this side should listen"
                 : "");
    return hub->absence;
}

/* A pause comes once each of the host's addresses has been tried. */
static int end_attempt(struct mr_hub *hub, int error)
{
    if (hub->fd >= 0)
        close(hub->fd);
    hub->fd = -1;
    hub->timer_ns = mr_clock_ns();
    if (hub->attempts % hub->addresses.count == 0)
        hub->error = error;
    if (++hub->attempts % hub->addresses.count == 0)
        pause_briefly(hub);
    if (mr_clock_ns() - hub->alone_ns >= MR_ABSENCE_NS)
        mr_endpoint_set_problem(hub->endpoint, "%s", describe_failure(hub));
    return -1;
}

/* Trying a local port that nothing listens on ends, sooner or later, in connecting from it. */
static int outcome(int fd, const struct mr_address *address)
{
    int error = 0;
    struct mr_address own = {.size = sizeof own.v6};
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    getsockname(fd, &own.any, &own.size);
    bool is_itself = strcmp(mr_address_text(&own).text, mr_address_text(address).text) == 0;
    return !error && is_itself ? ECONNREFUSED : error;
}

static int connect_to_server(struct mr_hub *hub, struct mr_address *address)
{
    *address = hub->addresses.each[hub->attempts % hub->addresses.count];
    bool is_due = mr_clock_ns() >= hub->timer_ns;
    if (hub->peers || (hub->fd < 0 && !is_due))
        return -1;
    if (!hub->alone_ns)
        hub->alone_ns = mr_clock_ns();
    if (hub->fd < 0) {
        hub->fd = mr_address_socket(address, SOCK_STREAM);
        if (hub->fd < 0 || (connect(hub->fd, &address->any, address->size) && errno != EINPROGRESS))
            return end_attempt(hub, errno);
        hub->timer_ns = mr_clock_ns() + ATTEMPT_NS;
        is_due = false;
    }
    if (!mr_poll_until(hub->fd, POLLOUT, -1, 0))
        return is_due ? end_attempt(hub, ETIMEDOUT) : -1;
    int fd = hub->fd, error = outcome(fd, address);
    if (error)
        return end_attempt(hub, error);
    hub->fd = -1;
    hub->timer_ns = hub->alone_ns = 0;
    hub->error = 0;
    mr_endpoint_clear_problem(hub->endpoint);
    fcntl(fd, F_SETFL, 0); /* older kernels' io_uring would not wait for it */
    return fd;
}

/* A full window is probed ever more seldom, up to the longest retransmission time-out. */
static void keep_alive(int fd)
{
    mr_set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, IDLE_S);
    mr_set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_GAP_S);
    mr_set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
    mr_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, true);
    mr_set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, PROBE_GAP_S * 1000);
}

void *mr_hub_admit(struct mr_hub *hub, size_t bytes)
{
    struct mr_address address;
    int fd = (hub->is_bound ? accept_client : connect_to_server)(hub, &address);
    if (fd < 0)
        return NULL;
    struct mr_peer *peer = calloc(1, bytes);
    if (!peer) {
        mr_endpoint_lose(hub->endpoint, 0, "no memory for the peer %s",
                         mr_address_text(&address).text);
        close(fd);
        pause_briefly(hub);
        return NULL;
    }
    mr_set_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
    keep_alive(fd);
    *peer = (struct mr_peer){{.fd = fd, .is_send = hub->endpoint->kind->sink},
                             mr_address_text(&address),
                             hub->peers,
                             &hub->peers};
    if (peer->next)
        peer->next->link = &peer->next;
    hub->peers = peer;
    hub->peer_count++;
    hub->has_had_peer = true;
    return peer;
}

/* A listener gives the length of its queue in place of its unacknowledged segments. */
uint32_t mr_hub_waiting(const struct mr_hub *hub)
{
    if (!hub->is_bound)
        return hub->fd >= 0;
    struct tcp_info info = {0};
    getsockopt(hub->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return mr_max(info.tcpi_unacked, mr_poll_until(hub->fd, POLLIN, -1, 0));
}

bool mr_peer_has_vanished(const struct mr_peer *peer)
{
    return mr_tcp_is_silent(peer->transfer.fd, SILENCE_S);
}

void mr_peer_reset_at_close(const struct mr_peer *peer)
{
    const struct linger at_once = {.l_onoff = true};
    setsockopt(peer->transfer.fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

void mr_peer_linger_at_close(const struct mr_peer *peer)
{
    mr_set_option(peer->transfer.fd, IPPROTO_TCP, TCP_RTO_MAX_MS, USUAL_RTO_MAX_MS);
}

void mr_hub_remove(struct mr_hub *hub, struct mr_peer *peer)
{
    mr_loop_cancel(&hub->loop, &peer->transfer);
    close(peer->transfer.fd);
    *peer->link = peer->next;
    if (peer->next)
        peer->next->link = peer->link;
    hub->peer_count--;
    free(peer);
    if (hub->is_bound)
        hub->timer_ns = 0; /* a descriptor is free */
    else
        pause_briefly(hub);
}

void mr_hub_wait(struct mr_hub *hub, int stop_fd, uint64_t deadline_ns)
{
    if (mr_loop_turn(&hub->loop))
        return;
    struct pollfd fds[] = {
        {.fd = hub->is_bound && (hub->timer_ns || is_occupied(hub)) ? -1 : hub->fd,
         .events = hub->is_bound ? POLLIN : POLLOUT},
        {.fd = mr_loop_fd(&hub->loop), .events = POLLIN},
        {.fd = stop_fd, .events = POLLIN},
    };
    deadline_ns = mr_min(deadline_ns, hub->timer_ns ? hub->timer_ns : MR_NEVER);
    uint64_t left_ms = (deadline_ns - mr_min(deadline_ns, mr_clock_ns())) / MR_MS + 1;
    poll(fds, sizeof fds / sizeof *fds, deadline_ns == MR_NEVER ? -1 : (int)left_ms);
}

const char *mr_hub_absence(struct mr_hub *hub)
{
    if (hub->peers)
        return NULL;
    if (!hub->is_bound)
        return describe_failure(hub);
    return hub->has_had_peer ? "its peer has gone" : "no client has connected yet";
}
