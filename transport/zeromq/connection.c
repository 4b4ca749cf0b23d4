#include "connection.h"

#include <transport/net/address.h>

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#define SEND_BUFFER_BYTES (8U << 20) /* twice the most that Linux gives a sender by default */

/* All zero for ipc. */
static struct tcp_info tcp_info_of(const struct mr_connection *connection)
{
    struct tcp_info info = {0};
    getsockopt(connection->copy, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

static uint64_t queued_bytes(const struct mr_connection *connection, unsigned long queue)
{
    int bytes = 0;
    ioctl(connection->copy, queue, &bytes);
    return (uint64_t)bytes;
}

/* POLLRDHUP once the peer has closed, and POLLHUP too once the connection is no more. */
static int hang_ups(const struct mr_connection *connection)
{
    struct pollfd item = {.fd = connection->copy, .events = POLLRDHUP};
    return poll(&item, 1, 0) < 0 ? POLLRDHUP : item.revents;
}

bool mr_connection_has_unread(const struct mr_connection *connection)
{
    return queued_bytes(connection, SIOCINQ) > 0;
}

/* A reset that answers a keep-alive probe tells only that the peer's host has restarted. */
struct mr_ending mr_connection_ending(const struct mr_connection *connection)
{
    if (connection->copy < 0)
        return (struct mr_ending){.was_held = connection->held_bytes > 0};
    const struct tcp_info info = tcp_info_of(connection);
    int events = hang_ups(connection);
    bool was_active = info.tcpi_last_ack_recv < (MR_KEEPALIVE_IDLE_S - 1) * 1000;
    return (struct mr_ending){
        .was_cut = !events,
        .was_reset = !connection->is_ipc && events & POLLHUP && was_active,
        .has_unread = mr_connection_has_unread(connection),
        .has_unsent = queued_bytes(connection, SIOCOUTQ) > 0,
        .was_held = info.tcpi_bytes_received < connection->held_bytes,
    };
}

void mr_connection_mark_held(struct mr_connection *connection)
{
    if (connection->is_ipc)
        connection->held_bytes = hang_ups(connection) != 0;
    else
        connection->held_bytes = tcp_info_of(connection).tcpi_bytes_received + SEND_BUFFER_BYTES;
}

bool mr_connection_clear_held(struct mr_connection *connection)
{
    if (connection->held_bytes && !mr_connection_has_unread(connection) && !hang_ups(connection))
        connection->held_bytes = 0;
    return connection->held_bytes > 0;
}

uint64_t mr_connection_ipc_backlog(struct mr_connection *connection)
{
    if (!connection->is_ipc)
        return 0;
    uint64_t bytes = queued_bytes(connection, SIOCOUTQ);
    if (!hang_ups(connection))
        connection->ipc_backlog = bytes;
    return connection->ipc_backlog;
}

void mr_connection_end_if_silent(const struct mr_connection *connection)
{
    if (mr_tcp_is_silent(connection->copy, MR_SILENCE_S))
        shutdown(connection->copy, SHUT_RDWR);
}
