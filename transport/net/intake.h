/* Receives the datagrams of one socket in batches: by one multishot request with provided buffers,
 * or by recvmmsg before Linux 6.1 and where io_uring is forbidden. Either way, datagrams leave the
 * socket only during a call here, so a caller sleeps by polling the socket. */
#ifndef MILLRACE_TRANSPORT_INTAKE_H
#define MILLRACE_TRANSPORT_INTAKE_H

#include "address.h"
#include "uring.h"

#include <millrace/millrace.h>

#define MR_INTAKE_BATCH 256 /* their list for the kernel fills a page */

struct mr_arrival {
    const uint8_t *data;
    size_t size;          /* as sent; `data` holds no more than the intake's capacity */
    size_t segment_bytes; /* if GRO has merged datagrams, the size of all but the last; else 0 */
};

struct mr_intake {
    int fd;
    size_t capacity, stride;
    size_t name_bytes, control_bytes, lead_bytes; /* the last is ahead of a payload, for all else */
    uint8_t *buffers;
    struct mr_arrival arrivals[MR_INTAKE_BATCH];

    struct mr_uring uring;
    struct io_uring_buf_ring *provided;
    bool is_armed;
    struct msghdr layout;
    uint16_t lent[MR_INTAKE_BATCH]; /* the buffers of the latest batch */
    unsigned lent_count;

    struct mmsghdr headers[MR_INTAKE_BATCH];
    struct iovec vectors[MR_INTAKE_BATCH];
};

/* Start it zeroed. `has_gro` says that the socket has UDP_GRO set. */
int mr_intake_open(struct mr_intake *intake, int fd, size_t capacity, bool has_gro,
                   bool keeps_sender);

/* Returns how many `arrivals` there are, which are valid until the next call. It does not wait.
 * Once a thread has called it, only that thread may use or close the intake. */
int mr_intake_receive(struct mr_intake *intake);

/* Who sent it, if the intake keeps that. */
struct mr_address mr_intake_sender(const struct mr_intake *intake, struct mr_arrival arrival);

void mr_intake_close(struct mr_intake *intake);

#endif
