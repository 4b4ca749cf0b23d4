/* The sink udp:HOST:PORT. One part of each message is a datagram.
 *
 * ICMP errors come back through the socket's error queue. Each also fails the next send, which has
 * then sent nothing and is made again. */
#include "part.h"

#include <transport/net/multicast.h>
#include <transport/net/uring.h>

#include <errno.h>
#include <inttypes.h>
#include <linux/errqueue.h>
#include <netinet/udp.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define PAGE_BYTES (256U << 10)
#define PAGE_DATAGRAMS 1024
#define BATCH 64
#define MAX_SEGMENTS 64
#define MAX_V4_BYTES 65507
#define MAX_V6_BYTES 65527
#define ICMP_WAIT_NS (100 * MR_MS) /* after the last datagram */

/* Datagrams that leave in one send, which GSO cuts up: all of one size, but for a shorter last. */
struct train {
    uint32_t count;
    struct iovec bytes;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(uint16_t))];
};

struct udp_sink {
    int fd;
    struct mr_address address;
    struct mr_uring uring;
    int32_t part;
    size_t max_segment_bytes; /* that GSO may take; it falls when the route refuses a size */
    bool is_lossy;            /* it does not ask for errors */
    bool sends_singly;        /* until a datagram meets no error: a train may bring only one */
    uint64_t unreported;      /* datagrams sent, of which the runtime has not yet been told */
    uint64_t sent_ns;         /* when the latest left */

    /* Datagram i of the page lies from starts[i] to starts[i + 1]. */
    uint32_t starts[PAGE_DATAGRAMS + 1], first, end;
    uint8_t page[PAGE_BYTES];
    struct train trains[BATCH];
    struct mmsghdr headers[BATCH];
};

static void udp_close(struct mr_endpoint *endpoint)
{
    struct udp_sink *sink = endpoint->self;
    mr_uring_close(&sink->uring);
    if (sink->fd >= 0)
        close(sink->fd);
    free(sink);
}

/* An IPv6 socket may be sending to a mapped IPv4 address. */
static int ask_for_errors(const struct udp_sink *sink)
{
    if (mr_set_option(sink->fd, IPPROTO_IP, IP_RECVERR, true) &&
        (!mr_address_is_v6(&sink->address) ||
         mr_set_option(sink->fd, IPPROTO_IPV6, IPV6_RECVERR, true)))
        return 0;
    return mr_fail(MR_EIO, "cannot ask for ICMP errors: %s", mr_strerror(errno));
}

static int udp_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct udp_sink *sink = endpoint->self = calloc(1, sizeof *sink);
    if (!sink)
        return mr_fail(MR_ENOMEM, "no memory");
    sink->fd = -1;
    struct mr_addresses addresses;
    bool wants_gso = true;
    int rc = mr_spec_part(spec, &sink->part);
    if (rc < 0 || (rc = mr_spec_flag(spec, "gso", &wants_gso)) < 0 ||
        (rc = mr_spec_flag(spec, "lossy", &sink->is_lossy)) < 0 ||
        (rc = mr_address_resolve(spec->argument, false, &addresses)) < 0)
        return rc;
    endpoint->takes_images_only = sink->part != 0;
    sink->address = addresses.each[0];
    sink->fd = mr_address_socket(&sink->address, SOCK_DGRAM);
    if (sink->fd < 0)
        return sink->fd;
    mr_set_option(sink->fd, SOL_SOCKET, SO_BROADCAST, true);
    if (wants_gso && mr_set_option(sink->fd, SOL_UDP, UDP_SEGMENT, 0))
        sink->max_segment_bytes = MAX_V4_BYTES;
    endpoint->needs_idle_flush = sink->sends_singly = !sink->is_lossy;
    if (!sink->is_lossy && (rc = ask_for_errors(sink)) < 0)
        return rc;
    return mr_multicast_aim(sink->fd, &sink->address, spec);
}

/* ---- Sending ---- */

static uint32_t size_of(const struct udp_sink *sink, uint32_t datagram)
{
    return sink->starts[datagram + 1] - sink->starts[datagram];
}

static uint32_t train_length(const struct udp_sink *sink, uint32_t first)
{
    uint32_t size = size_of(sink, first), count = 1;
    if (size == 0 || size > sink->max_segment_bytes || sink->sends_singly)
        return 1;
    uint64_t most = mr_min(mr_min(MAX_SEGMENTS, MAX_V4_BYTES / size), sink->end - first);
    while (count < most && size_of(sink, first + count) == size)
        count++;
    uint32_t last_size = count < most ? size_of(sink, first + count) : 0;
    return count + (last_size && last_size < size);
}

static struct msghdr form_train(struct udp_sink *sink, uint32_t first, struct train *train)
{
    train->count = train_length(sink, first);
    train->bytes = (struct iovec){sink->page + sink->starts[first],
                                  sink->starts[first + train->count] - sink->starts[first]};
    uint16_t segment_bytes = (uint16_t)size_of(sink, first);
    struct cmsghdr *control = (struct cmsghdr *)train->control;
    *control = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof segment_bytes),
                                .cmsg_level = SOL_UDP,
                                .cmsg_type = UDP_SEGMENT};
    memcpy(CMSG_DATA(control), &segment_bytes, sizeof segment_bytes);
    return (struct msghdr){.msg_name = &sink->address.any,
                           .msg_namelen = sink->address.size,
                           .msg_iov = &train->bytes,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = train->count > 1 ? sizeof train->control : 0};
}

/* These return how many trains left, or the first one's negative errno. */
static int send_plainly(struct udp_sink *sink, unsigned count)
{
    int sent = sendmmsg(sink->fd, sink->headers, count, MSG_DONTWAIT);
    return sent < 0 ? -errno : sent;
}

/* The links keep the order, and cancel all that follow a failure. No request waits. */
static int send_by_uring(struct udp_sink *sink, unsigned count)
{
    struct io_uring *ring = &sink->uring.ring;
    for (unsigned i = 0; i < count; i++) {
        struct io_uring_sqe *entry = io_uring_get_sqe(ring);
        io_uring_prep_sendmsg(entry, sink->fd, &sink->headers[i].msg_hdr, MSG_DONTWAIT);
        entry->flags |= i + 1 < count ? IOSQE_IO_LINK : 0;
        entry->user_data = i;
    }
    int submitted = io_uring_submit_and_wait(ring, count), sent = 0, first_result = -EINTR;
    for (int reaped = 0; reaped < submitted;) {
        struct io_uring_cqe *completion;
        int rc = io_uring_wait_cqe(ring, &completion);
        if (rc == -EINTR)
            continue;
        if (rc < 0)
            break;
        sent += completion->res >= 0;
        first_result = completion->user_data == 0 ? completion->res : first_result;
        io_uring_cqe_seen(ring, completion);
        reaped++;
    }
    if (submitted != (int)count)
        mr_uring_close(&sink->uring);
    return sent ? sent : first_result;
}

/* ---- Errors ---- */

/* Returns whether the error queue had an entry. */
static bool take_error(const struct udp_sink *sink, struct sock_extended_err *out)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *out + sizeof(struct sockaddr_in6))];
    struct msghdr header = {.msg_control = control, .msg_controllen = sizeof control};
    if (recvmsg(sink->fd, &header, MSG_ERRQUEUE | MSG_DONTWAIT) < 0 || !CMSG_FIRSTHDR(&header))
        return false;
    memcpy(out, CMSG_DATA(CMSG_FIRSTHDR(&header)), sizeof *out);
    return true;
}

/* Returns whether there were any. A datagram that already counts as sent stays so. */
static bool collect_icmp_errors(struct mr_endpoint *endpoint)
{
    struct udp_sink *sink = endpoint->self;
    bool has_found = false;
    for (struct sock_extended_err error; !sink->is_lossy && take_error(sink, &error);) {
        if (error.ee_origin == SO_EE_ORIGIN_LOCAL)
            continue; /* the send itself has failed */
        uint64_t count = sink->unreported > 0;
        sink->unreported -= count;
        mr_endpoint_lose(endpoint, count, "a datagram did not arrive: %s; add ,lossy to allow that",
                         mr_strerror((int)error.ee_errno));
        has_found = sink->sends_singly = true;
    }
    return has_found;
}

/* A train is tried again as single datagrams, since GSO cannot fragment. A datagram is lost. */
static void give_up(struct mr_endpoint *endpoint, int error)
{
    struct udp_sink *sink = endpoint->self;
    uint32_t size = size_of(sink, sink->first);
    if (sink->trains[0].count > 1 && (error == EINVAL || error == EMSGSIZE || error == EIO)) {
        sink->max_segment_bytes = error == EIO ? 0 : size - 1;
        return;
    }
    sink->first++;
    mr_endpoint_lose(endpoint, 1, "cannot send a datagram of %u bytes: %s", size,
                     mr_strerror(error));
}

/* ---- The operations ---- */

static int send_trains(struct udp_sink *sink, unsigned most)
{
    unsigned count = 0;
    for (uint32_t at = sink->first; at < sink->end && count < most; count++) {
        sink->headers[count].msg_hdr = form_train(sink, at, &sink->trains[count]);
        at += sink->trains[count].count;
    }
    int sent = (mr_uring_try(&sink->uring, BATCH, 0) ? send_by_uring : send_plainly)(sink, count);
    for (int i = 0; i < sent; i++) {
        sink->first += sink->trains[i].count;
        sink->unreported += sink->trains[i].count;
    }
    if (sent > 0)
        sink->sent_ns = mr_clock_ns();
    return sent;
}

/* Returns whether the page is empty. */
static bool send_page(struct mr_endpoint *endpoint)
{
    struct udp_sink *sink = endpoint->self;
    for (bool has_failed = false; sink->first < sink->end;) {
        int sent = send_trains(sink, has_failed || sink->sends_singly ? 1 : BATCH);
        sink->sends_singly &= sent <= 0;
        bool has_icmp = collect_icmp_errors(endpoint);
        if (sent == -EAGAIN)
            return false;
        has_failed = sent < 0;
        if (has_failed && sent != -EINTR && !has_icmp)
            give_up(endpoint, -sent);
    }
    sink->first = sink->end = 0;
    return true;
}

static int64_t udp_flush(struct mr_endpoint *endpoint)
{
    struct udp_sink *sink = endpoint->self;
    if (sink->first == sink->end)
        collect_icmp_errors(endpoint);
    send_page(endpoint);
    sink->unreported = 0;
    return sink->end - sink->first;
}

static int udp_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct udp_sink *sink = endpoint->self;
    struct mr_part part = mr_choose_part(sink->part, endpoint, message);
    if (!part.data)
        return 1;
    size_t limit = mr_address_is_v6(&sink->address) ? MAX_V6_BYTES : MAX_V4_BYTES;
    if (part.size > limit) {
        mr_sink_reject(endpoint, message,
                       "message %" PRIu64 ": its %zu bytes are over the %zu that a datagram holds",
                       message->sequence, part.size, limit);
        return 1;
    }
    bool is_full = sink->end == PAGE_DATAGRAMS || sink->starts[sink->end] + part.size > PAGE_BYTES;
    if (is_full && !send_page(endpoint))
        return 0;
    uint32_t start = sink->starts[sink->end];
    memcpy(sink->page + start, part.data, part.size);
    sink->starts[++sink->end] = start + (uint32_t)part.size;
    return 1;
}

static void udp_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    mr_poll_until(((struct udp_sink *)endpoint->self)->fd, POLLOUT, stop_fd, deadline_ns);
}

static uint64_t udp_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc)
{
    const struct udp_sink *sink = endpoint->self;
    if (!sink->is_lossy && !endpoint->losses.times)
        mr_poll_until(sink->fd, POLLERR, -1, mr_min(deadline_ns, sink->sent_ns + ICMP_WAIT_NS));
    collect_icmp_errors(endpoint);
    *rc = 0;
    return sink->end - sink->first;
}

const struct mr_kind mr_udp_sink = {
    .name = "udp",
    .argument = MR_ADDRESS_ARGUMENT,
    .options = (const char *const[]){"part", "lossy", "gso", "interface", "ttl", NULL},
    .open = udp_open,
    .close = udp_close,
    .wait = udp_wait,
    .sink = &(const struct mr_sink_ops){NULL, udp_send, udp_flush, udp_finish},
};
