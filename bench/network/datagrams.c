/* The highest rate of datagrams that arrives over loopback all but whole: through Millrace, and
 * through a bare recvmmsg loop with the same receive buffer. No thread is pinned. */
#include "common/bench.h"

#include <arpa/inet.h>
#include <errno.h>
#include <math.h>
#include <netinet/udp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DATAGRAM_BYTES 1024
#define BURST 32 /* datagrams in one send */
#define BATCH 256
#define MAX_SENDERS 6
#define MAX_LOSS 1e-4
#define TRIAL_NS 100e6
#define QUIET_NS 10e6 /* the silence that ends a trial with loss */
#define SEARCH_NS 14e9
#define FLOODS 3
#define MAX_FD 1024
#define TRIAL_SHIFT 48 /* a datagram's number begins with its trial's */

struct receiver {
    const char *name;
    const char *options; /* of a pipeline's source; NULL for a bare loop */
    int flags;           /* of a bare loop's recvmmsg */
    struct sockaddr_in address;
    int fd;
    struct rig rig;
    double rate, best, flooded, offered; /* datagrams a second; `rate` is the next to try */

    _Alignas(128) _Atomic uint64_t trial; /* 0 ends the thread */
    _Atomic uint64_t count;               /* of that trial's datagrams */
    _Atomic double last_ns;
};

struct sender {
    const struct receiver *receiver;
    double gap_ns, start_ns, end_ns;
    uint64_t first_number, count;
    pthread_t thread;
};

struct outcome {
    double offered, received; /* datagrams a second */
    bool is_whole;
};

static int open_socket(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        die("cannot make a socket: %s", strerror(errno));
    return fd;
}

static bool set_option(int fd, int level, int option, int value)
{
    return setsockopt(fd, level, option, &value, sizeof value) == 0;
}

static void point_at(struct mmsghdr *headers, struct iovec *vectors, void *bodies, size_t count,
                     size_t size)
{
    for (size_t i = 0; i < count; i++) {
        vectors[i] = (struct iovec){(char *)bodies + i * size, size};
        headers[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &vectors[i], .msg_iovlen = 1}};
    }
}

/* ---- Senders ---- */

/* One that has been held up does not make up for it, as that burst would not be the rate tried. */
static void *send_paced(void *argument)
{
    struct sender *sender = argument;
    const struct sockaddr_in *address = &sender->receiver->address;
    uint64_t bodies[BURST][DATAGRAM_BYTES / 8];
    struct mmsghdr headers[BURST];
    struct iovec vectors[BURST];
    int fd = open_socket();
    unsigned sends = set_option(fd, SOL_UDP, UDP_SEGMENT, DATAGRAM_BYTES) ? 1 : BURST;
    point_at(headers, vectors, bodies, sends, sizeof bodies / sends);
    for (size_t i = 0; i < BURST; i++)
        message_fill(bodies[i], DATAGRAM_BYTES, 0);
    if (connect(fd, (const struct sockaddr *)address, sizeof *address) < 0)
        die("cannot aim a socket: %s", strerror(errno));
    for (double due_ns = sender->start_ns, now; (now = now_ns()) < sender->end_ns;) {
        if (now < due_ns)
            continue;
        for (size_t i = 0; i < BURST; i++)
            message_stamp(bodies[i], DATAGRAM_BYTES, sender->first_number + sender->count++);
        if (sendmmsg(fd, headers, sends, 0) != (int)sends)
            die("cannot send: %s", strerror(errno));
        due_ns = fmax(due_ns + sender->gap_ns, now);
    }
    close(fd);
    return NULL;
}

static int sender_count(void)
{
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    return (int)fmax(1, fmin(MAX_SENDERS, floor(CPU_COUNT(&cpus) / 3.0)));
}

/* Returns how many were sent. The senders' bursts are staggered. */
static uint64_t send_all(const struct receiver *receiver, double rate, double start_ns,
                         double end_ns)
{
    struct sender senders[MAX_SENDERS];
    int count = sender_count();
    double step_ns = BURST * 1e9 / rate;
    for (int i = 0; i < count; i++) {
        senders[i] =
            (struct sender){receiver, step_ns * count, start_ns + step_ns * i, end_ns,
                            .first_number = receiver->trial << TRIAL_SHIFT | (uint64_t)i << 32};
        senders[i].thread = start_on(-1, send_paced, &senders[i]);
    }
    uint64_t sent = 0;
    for (int i = 0; i < count; i++) {
        pthread_join(senders[i].thread, NULL);
        sent += senders[i].count;
    }
    return sent;
}

/* ---- Receivers ---- */

static uint64_t number_in(const void *data, uint64_t mask)
{
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word ^ mask;
}

static void tally(struct receiver *receiver, uint64_t count)
{
    if (!count)
        return;
    receiver->last_ns = now_ns();
    receiver->count += count;
}

static void *receive_barely(void *argument)
{
    struct receiver *receiver = argument;
    _Alignas(64) uint64_t bodies[BATCH][DATAGRAM_BYTES / 8];
    struct mmsghdr headers[BATCH];
    struct iovec vectors[BATCH];
    point_at(headers, vectors, bodies, BATCH, DATAGRAM_BYTES);
    while (receiver->trial) {
        int count = recvmmsg(receiver->fd, headers, BATCH, receiver->flags, NULL);
        uint64_t trial = receiver->trial, current = 0;
        for (int i = 0; i < count; i++)
            current += number_in(bodies[i], 0) >> TRIAL_SHIFT == trial;
        tally(receiver, current);
    }
    return NULL;
}

static void *read_and_check(void *argument)
{
    struct receiver *receiver = argument;
    mr_reader *reader = receiver->rig.reader;
    struct mr_message messages[BATCH];
    int count;
    while (receiver->trial &&
           (count = mr_reader_borrow(reader, messages, BATCH, 1)) != MR_ECLOSED) {
        if (count == MR_EAGAIN)
            continue;
        uint64_t trial = receiver->trial, current = 0;
        for (int i = 0; i < must(count); i++) {
            if (messages[i].size != DATAGRAM_BYTES)
                die("a datagram came back with %zu bytes", messages[i].size);
            uint64_t number = number_in(messages[i].data, FLIPPED);
            message_check(messages[i].data, DATAGRAM_BYTES, number, FLIPPED);
            current += number >> TRIAL_SHIFT == trial;
        }
        mr_reader_release(reader);
        tally(receiver, current);
    }
    return NULL;
}

static void bind_anywhere(struct receiver *receiver)
{
    const struct timeval patience = {.tv_usec = 1000};
    struct sockaddr *address = (struct sockaddr *)&receiver->address;
    socklen_t size = sizeof receiver->address;
    receiver->address = (struct sockaddr_in){AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    receiver->fd = open_socket();
    if (bind(receiver->fd, address, size) < 0 || getsockname(receiver->fd, address, &size) < 0 ||
        setsockopt(receiver->fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) < 0)
        die("cannot bind a socket: %s", strerror(errno));
}

static void start_pipeline(struct receiver *receiver)
{
    char spec[64];
    bind_anywhere(receiver);
    close(receiver->fd);
    snprintf(spec, sizeof spec, "udp:127.0.0.1:%d%s", ntohs(receiver->address.sin_port),
             receiver->options);
    receiver->rig.pipeline = pipeline_with("flip");
    must(mr_source_open(receiver->rig.pipeline, spec));
    must(mr_reader_open(receiver->rig.pipeline, MR_READ_OUTPUTS, &receiver->rig.reader));
    must(mr_pipeline_start(receiver->rig.pipeline));
}

static int buffer_bytes_of(int fd)
{
    int doubled = 0;
    getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &doubled, &(socklen_t){sizeof doubled});
    return doubled / 2;
}

static void open_bare(struct receiver *receiver, int buffer_bytes)
{
    bind_anywhere(receiver);
    if (!set_option(receiver->fd, SOL_SOCKET, SO_RCVBUFFORCE, buffer_bytes))
        set_option(receiver->fd, SOL_SOCKET, SO_RCVBUF, buffer_bytes);
    if (buffer_bytes_of(receiver->fd) != buffer_bytes)
        die("the bare loop cannot have a receive buffer of %d bytes", buffer_bytes);
}

/* What the source really has is read from this process's descriptors. */
static int find_socket(const struct sockaddr_in *address)
{
    for (int fd = 0; fd < MAX_FD; fd++) {
        struct sockaddr_in found = {0};
        if (getsockname(fd, (struct sockaddr *)&found, &(socklen_t){sizeof found}) == 0 &&
            memcmp(&found, address, sizeof found) == 0)
            return fd;
    }
    die("cannot find the source's socket");
}

static bool has_io_uring(void)
{
    for (int fd = 0; fd < MAX_FD; fd++) {
        char path[32], target[32] = "";
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, "[io_uring]"))
            return true;
    }
    return false;
}

/* ---- The search ---- */

/* The time runs until the last datagram is in, so a backlog left in a buffer earns nothing. */
static struct outcome offer(struct receiver *receiver, double rate, double span_ns)
{
    double start_ns = now_ns() + 1e6, end_ns = start_ns + span_ns;
    uint64_t before = receiver->count;
    double sent = (double)send_all(receiver, rate, start_ns, end_ns);
    while ((double)(receiver->count - before) < sent &&
           now_ns() < fmax(end_ns, receiver->last_ns) + QUIET_NS)
        usleep(200);
    double count = (double)(receiver->count - before);
    return (struct outcome){sent * 1e9 / span_ns,
                            count * 1e9 / (fmax(end_ns, receiver->last_ns) - start_ns),
                            count > sent * (1 - MAX_LOSS)};
}

/* A receiver's thread lives for one trial, so that it takes no core from another's. A few datagrams
 * go first, to wake a pipeline that has parked. */
static struct outcome run_trial(struct receiver *receiver, double rate)
{
    static uint64_t trials;
    receiver->trial = ++trials;
    pthread_t thread = start_on(-1, receiver->options ? read_and_check : receive_barely, receiver);
    offer(receiver, 1e5, 1e6);
    receiver->trial = ++trials;
    struct outcome outcome = offer(receiver, rate, TRIAL_NS);
    receiver->trial = 0;
    pthread_join(thread, NULL);
    if (outcome.is_whole)
        receiver->best = fmax(receiver->best, outcome.received);
    return outcome;
}

static void flood(struct receiver *receiver)
{
    struct outcome outcome = run_trial(receiver, INFINITY);
    receiver->offered = fmax(receiver->offered, outcome.offered);
    receiver->flooded = fmax(receiver->flooded, outcome.received);
    receiver->rate = fmax(receiver->flooded, 1e4);
}

/* Noise can only lose datagrams. So unlike a bisection, this staircase takes no failure as final:
 * it keeps going up after a whole trial and down after a lossy one, in ever smaller steps. */
static void climb(struct receiver *receiver, int round)
{
    double step = 1 + fmax(0.3 * pow(0.85, round), 0.04);
    bool is_whole = run_trial(receiver, receiver->rate).is_whole;
    double next = is_whole ? receiver->rate * step : receiver->rate / step;
    receiver->rate = fmin(fmax(next, receiver->best), receiver->offered * step);
}

/* They take turns, so that a slow spell of the machine falls on all. */
static void search(struct receiver *receivers, size_t count)
{
    double deadline_ns = now_ns() + SEARCH_NS;
    for (int round = -FLOODS; now_ns() < deadline_ns; round++) {
        for (struct receiver *each = receivers; each < receivers + count; each++) {
            if (round < 0)
                flood(each);
            else
                climb(each, round);
        }
    }
}

static void record_rate(const struct receiver *receiver, const char *what, double rate)
{
    char name[64];
    snprintf(name, sizeof name, "%s_%skmsg_per_s", receiver->name, what);
    record(name, rate / 1e3);
}

static void conclude(struct receiver *receiver)
{
    record_rate(receiver, "", receiver->best);
    record_rate(receiver, "flooded_", receiver->flooded);
    record_rate(receiver, "offered_", receiver->offered);
    if (!receiver->options) {
        close(receiver->fd);
        return;
    }
    receiver->trial = UINT64_MAX;
    mr_pipeline_stop(receiver->rig.pipeline, MR_DRAIN);
    read_and_check(receiver);
    int rc = mr_pipeline_wait(receiver->rig.pipeline, WAIT_MS);
    if (rc != MR_ELOST) /* the trials go past the rate at which the socket overflows */
        must(rc);
    mr_pipeline_destroy(receiver->rig.pipeline);
}

/* The baseline is the better of a loop that sleeps and one that never does. */
void measure_datagrams(void)
{
    enum { OURS, SLEEPING, POLLING, WITH_GRO, COUNT };
    struct receiver receivers[COUNT] = {
        [OURS] = {.name = "udp", .options = ""},
        [SLEEPING] = {.name = "recvmmsg", .flags = MSG_WAITFORONE},
        [POLLING] = {.name = "recvmmsg_poll", .flags = MSG_DONTWAIT},
        [WITH_GRO] = {.name = "udp_gro", .options = ",gro"},
    };
    start_pipeline(&receivers[OURS]);
    start_pipeline(&receivers[WITH_GRO]);
    int buffer_bytes = buffer_bytes_of(find_socket(&receivers[OURS].address));
    open_bare(&receivers[SLEEPING], buffer_bytes);
    open_bare(&receivers[POLLING], buffer_bytes);
    search(receivers, COUNT);
    record("udp_used_io_uring", has_io_uring());
    record("udp_rcvbuf_kib", buffer_bytes / 1024.0);
    record("udp_senders", sender_count());
    for (size_t i = 0; i < COUNT; i++)
        conclude(&receivers[i]);
    const struct receiver *bare =
        &receivers[receivers[POLLING].best > receivers[SLEEPING].best ? POLLING : SLEEPING];
    if (bare->best == 0)
        die("the bare loop lost datagrams at every rate");
    record("offered_over_recvmmsg", bare->offered / bare->best);
    headline("udp_over_recvmmsg", receivers[OURS].best / bare->best);
}
