/* A packet filter between two interfaces, on AF_XDP: filter IN OUT STAGE
 *
 * Packets arrive in a UMEM, which is the writer's registered memory. The GPU fetches each from
 * there, and its verdict sends the same frame out or back to be filled, so this program copies
 * nothing. SIGHUP has the stage reread its files, and SIGINT or SIGTERM ends the run. */
#include <millrace/millrace.h>

#include <xdp/xsk.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define FRAMES 4096U /* and each ring holds them all, so that none is ever full */
#define FRAME_BYTES 2048U
#define BURST 256

struct filter {
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
    uint8_t *frames;
    struct xsk_umem *umem;
    struct xsk_socket *in, *out;
    struct xsk_ring_prod fill, tx, unused_fill;
    struct xsk_ring_cons rx, sent, unused_sent;
    uint32_t sending; /* frames that have not come back from `out` */
    bool is_stopping, has_ended;
};

static int check(int rc)
{
    if (rc < 0) {
        fprintf(stderr, "filter: %s\n", mr_last_error());
        exit(1);
    }
    return rc;
}

/* `error` is 0, or an errno that is negative. */
static void require(int error, const char *what)
{
    if (error) {
        fprintf(stderr, "filter: %s: %s\n", what, strerror(-error));
        exit(1);
    }
}

static void on_note(void *context, const char *note)
{
    (void)context;
    fprintf(stderr, "filter: %s\n", note);
}

static void give_to_fill(struct filter *filter, uint64_t address)
{
    uint32_t at = 0;
    xsk_ring_prod__reserve(&filter->fill, 1, &at);
    *xsk_ring_prod__fill_addr(&filter->fill, at) = address;
    xsk_ring_prod__submit(&filter->fill, 1);
}

static void start_pipeline(struct filter *filter, const char *stage)
{
    const struct mr_options options = {.struct_size = sizeof options, .log = on_note};
    check(mr_pipeline_create(&filter->pipeline, &options));
    check(mr_stage_add(filter->pipeline, stage));
    check(mr_writer_open(filter->pipeline, &filter->writer));
    check(mr_writer_register(filter->writer, filter->frames, FRAMES * FRAME_BYTES));
    check(mr_reader_open(filter->pipeline, MR_READ_VERDICTS, &filter->reader));
    check(mr_pipeline_start(filter->pipeline));
}

/* Both take the first queue of their interface. */
static void open_sockets(struct filter *filter, const char *in, const char *out)
{
    const struct xsk_umem_config umem = {FRAMES, FRAMES, FRAME_BYTES, 0, 0};
    struct xsk_socket_config config = {.rx_size = FRAMES, .tx_size = FRAMES};
    require(xsk_umem__create(&filter->umem, filter->frames, FRAMES * FRAME_BYTES, &filter->fill,
                             &filter->unused_sent, &umem),
            "cannot make a UMEM");
    for (uint32_t i = 0; i < FRAMES; i++)
        give_to_fill(filter, i * FRAME_BYTES);
    require(xsk_socket__create(&filter->in, in, 0, filter->umem, &filter->rx, NULL, &config), in);
    config.libxdp_flags = XSK_LIBXDP_FLAGS__INHIBIT_PROG_LOAD;
    require(xsk_socket__create_shared(&filter->out, out, 0, filter->umem, NULL, &filter->tx,
                                      &filter->unused_fill, &filter->sent, &config),
            out);
}

/* A packet's tag is its frame's address and its size. What the pipeline does not accept stays in
 * the ring. */
static void receive(struct filter *filter)
{
    struct mr_message packets[BURST];
    uint32_t first = 0, count = xsk_ring_cons__peek(&filter->rx, BURST, &first);
    for (uint32_t i = 0; i < count; i++) {
        const struct xdp_desc *frame = xsk_ring_cons__rx_desc(&filter->rx, first + i);
        packets[i] = (struct mr_message){.data = filter->frames + frame->addr,
                                         .size = frame->len,
                                         .tag = frame->addr << 32 | frame->len};
    }
    int rc = count ? mr_writer_write(filter->writer, packets, count, 0) : 0;
    uint32_t accepted = rc == MR_EAGAIN || rc == MR_ECLOSED ? 0 : (uint32_t)check(rc);
    xsk_ring_cons__cancel(&filter->rx, count - accepted);
    xsk_ring_cons__release(&filter->rx, accepted);
}

static void obey_verdicts(struct filter *filter)
{
    struct mr_message verdicts[BURST];
    int count = mr_reader_borrow(filter->reader, verdicts, BURST, 0);
    filter->has_ended = count < 0 && count != MR_EAGAIN;
    for (int i = 0; i < count; i++) {
        const struct xdp_desc frame = {verdicts[i].tag >> 32, (uint32_t)verdicts[i].tag, 0};
        if (verdicts[i].status != MR_PASSED) {
            give_to_fill(filter, frame.addr);
            continue;
        }
        uint32_t at = 0;
        xsk_ring_prod__reserve(&filter->tx, 1, &at);
        *xsk_ring_prod__tx_desc(&filter->tx, at) = frame;
        xsk_ring_prod__submit(&filter->tx, 1);
        filter->sending++;
    }
    mr_reader_release(filter->reader);
}

/* Each call has the kernel send a few. Returns whether it could send more at once. */
static bool send_on(struct filter *filter)
{
    if (!filter->sending)
        return false;
    if (sendto(xsk_socket__fd(filter->out), NULL, 0, MSG_DONTWAIT, NULL, 0) < 0 &&
        errno != EAGAIN && errno != EBUSY && errno != ENOBUFS)
        require(-errno, "cannot send");
    uint32_t first = 0, count = xsk_ring_cons__peek(&filter->sent, FRAMES, &first);
    for (uint32_t i = 0; i < count; i++)
        give_to_fill(filter, *xsk_ring_cons__comp_addr(&filter->sent, first + i));
    xsk_ring_cons__release(&filter->sent, count);
    filter->sending -= count;
    return count && filter->sending;
}

static void take_signal(struct filter *filter, int signal_fd)
{
    struct signalfd_siginfo info;
    if (read(signal_fd, &info, sizeof info) < 0)
        return;
    if (info.ssi_signo != SIGHUP) {
        filter->is_stopping = true;
        mr_pipeline_stop(filter->pipeline, MR_DRAIN);
    } else if (mr_stage_update(filter->pipeline, 0, NULL) < 0) {
        fprintf(stderr, "filter: the old list stays: %s\n", mr_last_error());
    } else {
        fprintf(stderr, "filter: updated\n");
    }
}

static void run(struct filter *filter, int signal_fd)
{
    while (!filter->has_ended || filter->sending) {
        struct pollfd fds[] = {{signal_fd, POLLIN, 0},
                               {check(mr_reader_fd(filter->reader)), POLLIN, 0},
                               {filter->is_stopping ? -1 : xsk_socket__fd(filter->in), POLLIN, 0}};
        poll(fds, 3, filter->sending ? 1 : -1);
        if (fds[0].revents)
            take_signal(filter, signal_fd);
        receive(filter);
        obey_verdicts(filter);
        while (send_on(filter))
            continue;
    }
}

/* Returns the exit status. */
static int report(const struct filter *filter)
{
    struct xdp_statistics kernel = {0};
    struct mr_counters counters = {.struct_size = sizeof counters};
    check(mr_pipeline_wait(filter->pipeline, MR_FOREVER));
    check(mr_pipeline_counters(filter->pipeline, &counters));
    getsockopt(xsk_socket__fd(filter->in), SOL_XDP, XDP_STATISTICS, &kernel,
               &(socklen_t){sizeof kernel});
    uint64_t lost = kernel.rx_dropped + kernel.rx_ring_full + counters.failed + counters.dropped;
    printf("passed %" PRIu64 ", blocked %" PRIu64 ", lost %" PRIu64 "\n", counters.passed,
           counters.filtered, lost);
    return lost != 0;
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: filter IN OUT STAGE\n");
        return 2;
    }
    /* Blocked before any thread is made, so that they all leave these to the descriptor. */
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    struct filter filter = {.frames = mmap(NULL, FRAMES * FRAME_BYTES, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)};
    require(filter.frames == MAP_FAILED ? -errno : 0, "no memory for the frames");
    start_pipeline(&filter, argv[3]);
    open_sockets(&filter, argv[1], argv[2]);
    fprintf(stderr, "filter: ready on %s\n", mr_pipeline_backend(filter.pipeline));
    run(&filter, signalfd(-1, &signals, SFD_CLOEXEC));
    int status = report(&filter);
    xsk_socket__delete(filter.out);
    xsk_socket__delete(filter.in);
    xsk_umem__delete(filter.umem);
    mr_pipeline_destroy(filter.pipeline);
    return status;
}
