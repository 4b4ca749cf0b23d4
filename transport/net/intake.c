#include "intake.h"

#include <runtime/base/error.h>

#include <errno.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LINE_BYTES 64

/* Completions are made only when this thread asks, so a datagram costs no interrupt. */
#define SETUP_FLAGS (IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN)

enum request { RECEIVE = 1, CANCEL };

/* io_uring's header, the sender's address and the control data come just before it, in that order.
 */
static uint8_t *payload_of(const struct mr_intake *intake, size_t buffer)
{
    return intake->buffers + buffer * intake->stride + intake->lead_bytes;
}

/* recvmsg takes a tenth longer than recv, so it is used only for a sender or for GRO. */
static size_t prefix_bytes(const struct mr_intake *intake)
{
    size_t bytes = intake->name_bytes + intake->control_bytes;
    return bytes ? sizeof(struct io_uring_recvmsg_out) + bytes : 0;
}

int mr_intake_open(struct mr_intake *intake, int fd, size_t capacity, bool has_gro,
                   bool keeps_sender)
{
    intake->fd = fd;
    intake->capacity = capacity;
    intake->control_bytes = has_gro ? CMSG_SPACE(sizeof(int)) : 0;
    intake->name_bytes = keeps_sender ? sizeof(struct sockaddr_in6) : 0;
    intake->lead_bytes = (prefix_bytes(intake) / LINE_BYTES + 1) * LINE_BYTES;
    /* An odd number of lines spreads the buffers' fronts, all that most use, over the cache. */
    intake->stride =
        ((intake->lead_bytes + capacity + LINE_BYTES - 1) / LINE_BYTES | 1) * LINE_BYTES;
    intake->buffers = aligned_alloc(LINE_BYTES, MR_INTAKE_BATCH * intake->stride);
    if (!intake->buffers)
        return mr_fail(MR_ENOMEM, "no memory for datagrams");
    intake->layout.msg_controllen = intake->control_bytes;
    intake->layout.msg_namelen = (socklen_t)intake->name_bytes;
    for (size_t i = 0; i < MR_INTAKE_BATCH; i++) {
        uint8_t *control = payload_of(intake, i) - intake->control_bytes;
        intake->vectors[i] = (struct iovec){payload_of(intake, i), capacity};
        intake->headers[i].msg_hdr = (struct msghdr){
            .msg_name = keeps_sender ? control - intake->name_bytes : NULL,
            .msg_namelen = (socklen_t)intake->name_bytes,
            .msg_iov = &intake->vectors[i],
            .msg_iovlen = 1,
            .msg_control = control,
            .msg_controllen = intake->control_bytes,
        };
    }
    return 0;
}

static struct mr_arrival arrival_in(const struct mr_intake *intake, size_t buffer, size_t size,
                                    size_t control_bytes)
{
    const uint8_t *payload = payload_of(intake, buffer);
    const struct cmsghdr *control = (const struct cmsghdr *)(payload - intake->control_bytes);
    int segment_bytes = 0;
    if (control_bytes && control->cmsg_level == SOL_UDP && control->cmsg_type == UDP_GRO)
        memcpy(&segment_bytes, CMSG_DATA(control), sizeof segment_bytes);
    return (struct mr_arrival){payload, size, (size_t)segment_bytes};
}

struct mr_address mr_intake_sender(const struct mr_intake *intake, struct mr_arrival arrival)
{
    const uint8_t *name = arrival.data - intake->control_bytes - intake->name_bytes;
    struct mr_address sender = {0};
    memcpy(&sender.any.sa_family, name, sizeof sender.any.sa_family);
    sender.size = mr_address_is_v6(&sender) ? sizeof sender.v6 : sizeof sender.v4;
    memcpy(&sender.v6, name, sender.size);
    return sender;
}

static int fail_unless_passing(int error)
{
    if (error == EAGAIN || error == EINTR)
        return 0;
    return mr_fail(MR_EIO, "cannot receive: %s", mr_strerror(error));
}

static int receive_plainly(struct mr_intake *intake)
{
    int count =
        recvmmsg(intake->fd, intake->headers, MR_INTAKE_BATCH, MSG_DONTWAIT | MSG_TRUNC, NULL);
    for (int i = 0; i < count; i++) {
        struct mmsghdr *header = &intake->headers[i];
        intake->arrivals[i] =
            arrival_in(intake, (size_t)i, header->msg_len, header->msg_hdr.msg_controllen);
        header->msg_hdr.msg_controllen = intake->control_bytes;
    }
    return count < 0 ? fail_unless_passing(errno) : count;
}

/* ---- Through io_uring ---- */

static void provide_what_was_lent(struct mr_intake *intake)
{
    size_t prefix = prefix_bytes(intake);
    for (unsigned i = 0; i < intake->lent_count; i++)
        io_uring_buf_ring_add(intake->provided, payload_of(intake, intake->lent[i]) - prefix,
                              (unsigned)(prefix + intake->capacity), intake->lent[i],
                              io_uring_buf_ring_mask(MR_INTAKE_BATCH), (int)i);
    io_uring_buf_ring_advance(intake->provided, (int)intake->lent_count);
    intake->lent_count = 0;
}

/* The completion queue has twice as many entries as there are buffers, so it never fills. */
static void try_uring(struct mr_intake *intake)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    if (!mr_uring_try(&intake->uring, MR_INTAKE_BATCH, SETUP_FLAGS))
        return;
    intake->provided = aligned_alloc(page_bytes, page_bytes);
    if (intake->provided)
        memset(intake->provided, 0, page_bytes);
    struct io_uring_buf_reg registration = {.ring_addr = (uintptr_t)intake->provided,
                                            .ring_entries = MR_INTAKE_BATCH};
    if (!intake->provided || io_uring_register_buf_ring(&intake->uring.ring, &registration, 0))
        mr_uring_close(&intake->uring);
    for (uint16_t i = 0; i < MR_INTAKE_BATCH; i++)
        intake->lent[intake->lent_count++] = i;
}

/* With MSG_TRUNC, a result is the datagram's size as sent. */
static void arm(struct mr_intake *intake)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&intake->uring.ring);
    if (prefix_bytes(intake))
        io_uring_prep_recvmsg_multishot(entry, intake->fd, &intake->layout, MSG_TRUNC);
    else
        io_uring_prep_recv_multishot(entry, intake->fd, NULL, 0, MSG_TRUNC);
    entry->flags |= IOSQE_BUFFER_SELECT;
    entry->buf_group = 0;
    entry->user_data = RECEIVE;
    intake->is_armed = true;
}

/* An empty datagram needs a buffer to be free, but may not keep it. */
static struct mr_arrival arrival_of(struct mr_intake *intake, const struct io_uring_cqe *completion)
{
    uint16_t buffer = (uint16_t)(completion->flags >> IORING_CQE_BUFFER_SHIFT);
    if (completion->flags & IORING_CQE_F_BUFFER)
        intake->lent[intake->lent_count++] = buffer;
    if (!prefix_bytes(intake) || completion->res == 0)
        return arrival_in(intake, buffer, (size_t)completion->res, 0);
    const struct io_uring_recvmsg_out *header =
        (const void *)(payload_of(intake, buffer) - prefix_bytes(intake));
    return arrival_in(intake, buffer, header->payloadlen, header->controllen);
}

/* Adds to *count. The request ends when the buffers run out, and at an empty datagram; this returns
 * whether it has ended for any other cause. */
static bool reap(struct mr_intake *intake, int *count)
{
    struct io_uring_cqe *completion;
    unsigned head, seen = 0;
    bool has_failed = false;
    io_uring_for_each_cqe(&intake->uring.ring, head, completion)
    {
        seen++;
        if (completion->user_data != RECEIVE)
            continue;
        intake->is_armed = completion->flags & IORING_CQE_F_MORE;
        has_failed = completion->res < 0 && completion->res != -ENOBUFS;
        if (completion->res >= 0)
            intake->arrivals[(*count)++] = arrival_of(intake, completion);
    }
    io_uring_cq_advance(&intake->uring.ring, seen);
    return has_failed;
}

/* The request holds the socket, and so its endpoint, until it has been cancelled and reaped. */
static void leave_uring(struct mr_intake *intake)
{
    if (intake->is_armed) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&intake->uring.ring);
        io_uring_prep_cancel64(entry, RECEIVE, 0);
        entry->user_data = CANCEL;
    }
    while (intake->is_armed && io_uring_submit_and_wait(&intake->uring.ring, 1) >= 0)
        reap(intake, &(int){0});
    mr_uring_close(&intake->uring);
}

int mr_intake_receive(struct mr_intake *intake)
{
    if (!intake->uring.is_tried)
        try_uring(intake);
    if (!intake->uring.is_open)
        return receive_plainly(intake);
    provide_what_was_lent(intake);
    if (!intake->is_armed)
        arm(intake);
    int rc = io_uring_submit_and_get_events(&intake->uring.ring), count = 0;
    if (rc < 0)
        return fail_unless_passing(-rc);
    /* If the fault is the socket's and not a missing feature, the plain call meets it too. */
    if (reap(intake, &count))
        leave_uring(intake);
    return count;
}

void mr_intake_close(struct mr_intake *intake)
{
    leave_uring(intake);
    free(intake->provided);
    free(intake->buffers);
}
