/* The source udp:HOST:PORT. Each datagram is a message. */
#include <transport/net/intake.h>
#include <transport/net/multicast.h>

#include <errno.h>
#include <inttypes.h>
#include <linux/filter.h>
#include <linux/sock_diag.h>
#include <netinet/udp.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#define BATCH 256
#define MAX_THREADS 32
#define DATAGRAM_BYTES (64U << 10)
#define DEFAULT_RCVBUF_BYTES (16U << 20)
#define MAX_RCVBUF_BYTES (INT_MAX / 2) /* the kernel doubles it for its own use */
#define LOOK_NS (10 * MR_MS)           /* between looks at the kernel's drops, while busy */
#define COUNTING_NS (100 * MR_MS)
#define KNOWN_SENDERS 1024

/* To spell an address takes about as long as to receive its datagram, so recent ones are kept. */
struct known_sender {
    struct mr_address address;
    struct mr_address_text name;
};

/* What the option sender needs. */
struct senders {
    struct known_sender known[KNOWN_SENDERS];
    struct mr_address_text names[MR_INTAKE_BATCH]; /* of each arrival */
    struct mr_part parts[BATCH][2];                /* of each message */
};

struct udp_source {
    int fd;
    struct mr_address address;
    struct mr_intake intake;
    struct senders *senders; /* or NULL */
    uint32_t drops;          /* the kernel's count, which wraps */
    uint64_t next_look_ns;
    bool has_gro;
    bool is_busy; /* the latest read found something */
};

/* Returns whether the kernel tells. Unlike SO_RXQ_OVFL, this needs no later datagram to do so. */
static bool count_drops(struct mr_endpoint *endpoint)
{
    struct udp_source *source = endpoint->self;
    uint32_t figures[SK_MEMINFO_VARS];
    socklen_t size = sizeof figures;
    source->next_look_ns = mr_clock_ns() + LOOK_NS;
    if (getsockopt(source->fd, SOL_SOCKET, SO_MEMINFO, figures, &size) < 0 ||
        size <= SK_MEMINFO_DROPS * sizeof *figures)
        return false;
    uint32_t added = figures[SK_MEMINFO_DROPS] - source->drops;
    if (added && !endpoint->missed)
        mr_endpoint_note(endpoint,
                         "the kernel is dropping datagrams; a larger rcvbuf= rides out bursts, "
                         "and threads= shares out several senders%s",
                         source->has_gro ? "; with gro, a whole train counts as one drop" : "");
    source->drops += added;
    endpoint->missed += added;
    return true;
}

/* ---- Opening ---- */

static void udp_close(struct mr_endpoint *endpoint)
{
    struct udp_source *source = endpoint->self;
    mr_intake_close(&source->intake);
    if (source->fd >= 0)
        close(source->fd);
    free(source->senders);
    free(source);
}

static int size_receive_buffer(struct mr_endpoint *endpoint, int fd, const struct mr_spec *spec)
{
    uint64_t wanted = DEFAULT_RCVBUF_BYTES;
    int rc = mr_spec_size(spec, "rcvbuf", &wanted);
    if (rc < 0)
        return rc;
    if (wanted == 0 || wanted > MAX_RCVBUF_BYTES)
        return mr_fail(MR_EINVAL, "rcvbuf: %" PRIu64 " is not from 1 to %d", wanted,
                       MAX_RCVBUF_BYTES);
    if (!mr_set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, (int)wanted))
        mr_set_option(fd, SOL_SOCKET, SO_RCVBUF, (int)wanted);
    int doubled = 0;
    getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &doubled, &(socklen_t){sizeof doubled});
    if ((uint64_t)doubled / 2 < wanted && !endpoint->first)
        mr_endpoint_note(endpoint,
                         "the receive buffer is capped at %d bytes, so a burst may be dropped; "
                         "raise it with: sysctl -w net.core.rmem_max=%" PRIu64,
                         doubled / 2, wanted);
    return 0;
}

/* SO_REUSEPORT would also share the port with another run, so a plain bind shows it to be free. */
static int require_free_port(struct mr_endpoint *endpoint, struct mr_address *address)
{
    int probe = mr_address_socket(address, SOCK_DGRAM);
    if (probe < 0)
        return probe;
    int rc = mr_address_bind(address, probe, endpoint);
    close(probe);
    return rc;
}

static int choose_address(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                          struct mr_address *out)
{
    if (endpoint->first) {
        *out = ((const struct udp_source *)endpoint->first->self)->address;
        return 0;
    }
    struct mr_addresses addresses;
    int rc = mr_address_resolve(spec->argument, true, &addresses);
    if (rc < 0)
        return rc;
    *out = addresses.each[0];
    if (endpoint->threads > 1 && mr_address_is_group(out))
        return mr_fail(MR_EINVAL, "threads: each would get its own copy of a multicast datagram");
    return endpoint->threads > 1 ? require_free_port(endpoint, out) : 0;
}

static int open_socket(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct udp_source *source = endpoint->self;
    int rc = choose_address(endpoint, spec, &source->address);
    if (rc < 0)
        return rc;
    source->fd = mr_address_socket(&source->address, SOCK_DGRAM);
    if (source->fd < 0)
        return source->fd;
    if (endpoint->threads > 1 && !mr_set_option(source->fd, SOL_SOCKET, SO_REUSEPORT, true))
        return mr_fail(MR_EIO, "threads: cannot share the port: %s", mr_strerror(errno));
    rc = size_receive_buffer(endpoint, source->fd, spec);
    if (rc >= 0)
        rc = mr_multicast_join(source->fd, &source->address, spec);
    if (rc < 0)
        return rc;
    return mr_address_bind(&source->address, source->fd, endpoint);
}

static int udp_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct udp_source *source = endpoint->self = calloc(1, sizeof *source);
    if (!source)
        return mr_fail(MR_ENOMEM, "no memory");
    source->fd = -1;
    endpoint->is_live = true;
    int64_t threads = 1;
    bool wants_gro = false;
    int rc = mr_spec_integer(spec, "threads", 1, MAX_THREADS, &threads);
    endpoint->threads = (uint32_t)threads;
    if (rc >= 0)
        rc = mr_spec_flag(spec, "gro", &wants_gro);
    if (rc >= 0)
        rc = mr_spec_flag(spec, "sender", &endpoint->keeps_sender);
    if (rc >= 0)
        rc = open_socket(endpoint, spec);
    if (rc < 0)
        return rc;
    if (endpoint->keeps_sender && !(source->senders = calloc(1, sizeof *source->senders)))
        return mr_fail(MR_ENOMEM, "no memory");
    source->has_gro = wants_gro && mr_set_option(source->fd, SOL_UDP, UDP_GRO, true);
    if (!count_drops(endpoint) && !endpoint->first)
        mr_endpoint_note(endpoint,
                         "this kernel does not tell what it drops, so that goes uncounted");
    uint64_t limit = source->has_gro ? UINT64_MAX : endpoint->run->settings.max_message_bytes;
    return mr_intake_open(&source->intake, source->fd, mr_min(limit, DATAGRAM_BYTES),
                          source->has_gro, endpoint->keeps_sender);
}

/* ---- Reading ---- */

static void refuse_truncated(struct mr_endpoint *endpoint, size_t size)
{
    uint64_t limit = endpoint->run->settings.max_message_bytes;
    mr_source_refuse(endpoint, "a datagram of %zu bytes, which was truncated%s", size,
                     size > limit ? "; raise the max-message option" : "");
}

static struct mr_part sender_of(const struct udp_source *source, size_t arrival)
{
    struct mr_address address = mr_intake_sender(&source->intake, source->intake.arrivals[arrival]);
    struct known_sender *known =
        &source->senders->known[XXH3_128bits(&address.v6, address.size).low64 % KNOWN_SENDERS];
    if (memcmp(&known->address.v6, &address.v6, address.size) != 0)
        *known = (struct known_sender){address, mr_address_text(&address)};
    struct mr_address_text *name = &source->senders->names[arrival];
    *name = known->name;
    return (struct mr_part){name->text, strlen(name->text)};
}

/* Splits what GRO has merged. */
static void deliver(struct mr_endpoint *endpoint, size_t arrival_count)
{
    const struct udp_source *source = endpoint->self;
    const struct mr_intake *intake = &source->intake;
    struct mr_message messages[BATCH];
    size_t count = 0;
    for (size_t i = 0; i < arrival_count; i++) {
        struct mr_arrival arrival = intake->arrivals[i];
        struct mr_part sender = source->senders ? sender_of(source, i) : (struct mr_part){0};
        size_t at = 0, step = arrival.segment_bytes ? arrival.segment_bytes : arrival.size;
        do {
            size_t size = mr_min(step, arrival.size - at);
            if (at + size > intake->capacity) {
                refuse_truncated(endpoint, size);
                continue;
            }
            messages[count] = (struct mr_message){.data = arrival.data + at, .size = size};
            if (source->senders)
                mr_put_sender_first(&messages[count], sender, source->senders->parts[count]);
            count++;
            if (count == BATCH) {
                mr_source_deliver(endpoint, messages, count);
                count = 0;
            }
        } while ((at += step) < arrival.size);
    }
    mr_source_deliver(endpoint, messages, count);
}

/* A busy socket is watched for a moment, since a small buffer fills while a thread wakes. */
static int udp_read(struct mr_endpoint *endpoint)
{
    struct udp_source *source = endpoint->self;
    struct mr_spin spin = {.shares_cores = true};
    int count = mr_intake_receive(&source->intake);
    while (count == 0 && source->is_busy && mr_spin(&spin))
        count = mr_intake_receive(&source->intake);
    source->is_busy = count > 0;
    if (count > 0)
        deliver(endpoint, (size_t)count);
    if (count <= 0 || mr_clock_ns() >= source->next_look_ns)
        count_drops(endpoint);
    return count < 0 ? count : count > 0;
}

static void udp_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    mr_poll_until(((struct udp_source *)endpoint->self)->fd, POLLIN, stop_fd, deadline_ns);
}

static uint64_t datagrams_in(const struct mr_arrival *arrivals, int count)
{
    uint64_t total = 0;
    for (const struct mr_arrival *each = arrivals; each < arrivals + count; each++)
        total += each->segment_bytes ? (each->size - 1) / each->segment_bytes + 1 : 1;
    return total;
}

/* A filter that admits nothing fixes the end of the stream. What came before it is delivered while
 * the pipeline still takes it, and refused after that. */
static void udp_interrupt(struct mr_endpoint *endpoint, bool was_quiet)
{
    struct udp_source *source = endpoint->self;
    const struct sock_fprog nothing = {1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0)};
    count_drops(endpoint);
    bool is_shut =
        setsockopt(source->fd, SOL_SOCKET, SO_ATTACH_FILTER, &nothing, sizeof nothing) == 0;
    uint64_t patience_ns = is_shut ? endpoint->run->settings.stop_timeout_ns : 0;
    uint64_t refused = 0, deadline_ns = mr_clock_ns() + patience_ns + COUNTING_NS;
    while (mr_clock_ns() < deadline_ns && mr_poll_until(source->fd, POLLIN, -1, 0)) {
        int count = mr_intake_receive(&source->intake);
        if (count < 0)
            break;
        if (endpoint->run->asked_phase < MR_HALTING)
            deliver(endpoint, (size_t)count);
        else
            refused += datagrams_in(source->intake.arrivals, count);
    }
    mr_source_count_refused(endpoint, refused);
    if (refused)
        mr_endpoint_note(endpoint, "refused %" PRIu64 " datagrams that were waiting at the stop",
                         refused);
    if (!was_quiet)
        mr_endpoint_note(endpoint, "closed before it was quiet: later datagrams are not counted");
}

const struct mr_kind mr_udp_source = {
    .name = "udp",
    .argument = MR_ADDRESS_ARGUMENT,
    .options = (const char *const[]){"threads", "rcvbuf", "gro", "interface", "sender", NULL},
    .open = udp_open,
    .close = udp_close,
    .wait = udp_wait,
    .source = &(const struct mr_source_ops){udp_read, udp_interrupt},
};
