/* The source live:INTERFACE, which captures packets through libpcap. */
#include <runtime/endpoint/endpoint.h>
#include <transport/file/capture.h>
#include <transport/file/link.h>

#include <errno.h>
#include <inttypes.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <net/if_arp.h>
#include <pcap/pcap.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#define BATCH 256
#define BATCH_BYTES (4 * MR_CAPTURE_SNAP_BYTES)
#define DEFAULT_BUFFER_BYTES (32U << 20)
#define MIN_BUFFER_BYTES (64U << 10)
#define BATCHING_MS 1
#define COUNTING_NS MR_SECOND
#define LOOK_NS (100 * MR_MS) /* between looks at the drops, and at an interface that is down */

struct sniffer {
    pcap_t *handle;
    uint16_t link_type;
    uint64_t tick_ns;
    unsigned drops; /* libpcap's count, of the buffer's and the interface's; it wraps */
    uint64_t next_look_ns;
    bool owes_look; /* packets have come since the last, so some may have been dropped */
    bool is_sealed;
    size_t count, filled;
    struct mr_message packets[BATCH];
    uint8_t bytes[BATCH_BYTES]; /* libpcap lends a packet only for the length of a call */
};

static void sniffer_close(struct mr_endpoint *endpoint)
{
    struct sniffer *sniffer = endpoint->self;
    if (sniffer->handle)
        pcap_close(sniffer->handle);
    mr_endpoint_clear_problem(endpoint); /* an interface that is down has no packets to lose */
    free(sniffer);
}

/* The options are read first, since libpcap leaks a descriptor if a handle is never activated.
 * Its setters fail only once it is active, or on a precision that it lacks. */
static int create(struct sniffer *sniffer, const struct mr_spec *spec)
{
    char error[PCAP_ERRBUF_SIZE];
    bool is_promiscuous = false, is_batched = false;
    uint32_t snap_bytes;
    uint64_t buffer_bytes = DEFAULT_BUFFER_BYTES;
    int rc = mr_capture_snaplen(spec, MR_CAPTURE_SNAP_BYTES, &snap_bytes);
    if (rc >= 0)
        rc = mr_spec_flag(spec, "promisc", &is_promiscuous);
    if (rc >= 0)
        rc = mr_spec_flag(spec, "batch", &is_batched);
    if (rc >= 0)
        rc = mr_spec_size(spec, "buffer", &buffer_bytes);
    if (rc < 0)
        return rc;
    if (buffer_bytes < MIN_BUFFER_BYTES || buffer_bytes > 1U << 30)
        return mr_fail(MR_EINVAL, "buffer: %" PRIu64 " is not from 64KiB to 1GiB", buffer_bytes);
    pcap_t *handle = sniffer->handle = pcap_create(spec->argument, error);
    if (!handle)
        return mr_fail(MR_EINVAL, "cannot capture: %s", error);
    pcap_set_snaplen(handle, (int)snap_bytes);
    pcap_set_promisc(handle, is_promiscuous);
    pcap_set_immediate_mode(handle, !is_batched);
    pcap_set_timeout(handle, BATCHING_MS);
    pcap_set_buffer_size(handle, (int)buffer_bytes);
    pcap_set_tstamp_precision(handle, PCAP_TSTAMP_PRECISION_NANO);
    return 0;
}

static int fail_on_name(void)
{
    char error[PCAP_ERRBUF_SIZE];
    struct mr_word_list names = {0};
    pcap_if_t *interfaces = NULL;
    if (pcap_findalldevs(&interfaces, error) < 0 || !interfaces)
        return mr_fail(MR_EINVAL, "there is no such interface");
    for (const pcap_if_t *each = interfaces; each; each = each->next)
        mr_word_list_add(&names, each->name);
    pcap_freealldevs(interfaces);
    return mr_fail(MR_EINVAL, "there is no such interface; the choices are %s", names.text);
}

static int activate(struct mr_endpoint *endpoint, pcap_t *handle)
{
    int status = pcap_activate(handle);
    const char *detail = *pcap_geterr(handle) ? pcap_geterr(handle) : pcap_statustostr(status);
    if (status == PCAP_ERROR_NO_SUCH_DEVICE)
        return fail_on_name();
    if (status == PCAP_ERROR_PERM_DENIED || status == PCAP_ERROR_PROMISC_PERM_DENIED)
        return mr_fail(MR_EINVAL,
                       "capturing needs root or the capability CAP_NET_RAW, which `setcap "
                       "cap_net_raw+ep PROGRAM` grants (%s)",
                       detail);
    if (status < 0)
        return mr_fail(MR_EINVAL, "cannot capture: %s", detail);
    if (status > 0)
        mr_endpoint_note(endpoint, "%s", detail);
    return 0;
}

static int attach(const struct sniffer *sniffer, struct sock_filter *code, size_t count)
{
    const struct sock_fprog program = {(unsigned short)count, code};
    return setsockopt(pcap_fileno(sniffer->handle), SOL_SOCKET, SO_ATTACH_FILTER, &program,
                      sizeof program);
}

/* The kernel shows a packet on loopback twice, going out and coming in. libpcap skips the first,
 * but by then it has taken space in the buffer, or counted as a second drop. */
static int skip_loopback_twins(const struct sniffer *sniffer)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(SKF_AD_OFF + SKF_AD_HATYPE)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARPHRD_LOOPBACK, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(SKF_AD_OFF + SKF_AD_PKTTYPE)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PACKET_OUTGOING, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_K, (uint32_t)pcap_snapshot(sniffer->handle)),
    };
    /* Some of libpcap's devices, such as USB buses, are not sockets. */
    if (attach(sniffer, code, sizeof code / sizeof *code) < 0 && errno != ENOTSOCK)
        return mr_fail(MR_EIO, "cannot filter the capture: %s", mr_strerror(errno));
    return 0;
}

static int sniffer_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    char error[PCAP_ERRBUF_SIZE];
    struct sniffer *sniffer = endpoint->self = calloc(1, sizeof *sniffer);
    if (!sniffer)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = create(sniffer, spec);
    pcap_t *handle = sniffer->handle;
    if (rc < 0 || (rc = activate(endpoint, handle)) < 0)
        return rc;
    if (pcap_setnonblock(handle, 1, error) < 0)
        return mr_fail(MR_EINVAL, "cannot capture without blocking: %s", error);
    sniffer->link_type = mr_link_from_dlt(pcap_datalink(handle));
    sniffer->tick_ns = pcap_get_tstamp_precision(handle) == PCAP_TSTAMP_PRECISION_NANO ? 1 : MR_US;
    endpoint->is_live = endpoint->is_live_capture = true;
    endpoint->format = (struct mr_format){
        .has_packets = true, .has_link_type = true, .link_type = sniffer->link_type};
    return skip_loopback_twins(sniffer);
}

static void deliver(struct mr_endpoint *endpoint)
{
    struct sniffer *sniffer = endpoint->self;
    mr_source_deliver(endpoint, sniffer->packets, sniffer->count);
    sniffer->count = sniffer->filled = 0;
}

static void add_packet(u_char *argument, const struct pcap_pkthdr *header, const u_char *data)
{
    struct mr_endpoint *endpoint = (struct mr_endpoint *)argument;
    struct sniffer *sniffer = endpoint->self;
    size_t size = mr_min(header->caplen, MR_CAPTURE_SNAP_BYTES);
    if (sniffer->count == BATCH || sniffer->filled + size > sizeof sniffer->bytes)
        deliver(endpoint);
    sniffer->packets[sniffer->count++] = (struct mr_message){
        .data = memcpy(sniffer->bytes + sniffer->filled, data, size),
        .size = size,
        .tag = mr_capture_tag(header->len, sniffer->link_type, 0, MR_HOST_ORDER),
        .time_ns = (uint64_t)header->ts.tv_sec * MR_SECOND +
                   (uint64_t)header->ts.tv_usec * sniffer->tick_ns,
    };
    sniffer->filled += size;
}

static void count_drops(struct mr_endpoint *endpoint)
{
    struct sniffer *sniffer = endpoint->self;
    struct pcap_stat counts;
    if (pcap_stats(sniffer->handle, &counts) < 0)
        return;
    if (counts.ps_drop && !endpoint->missed)
        mr_endpoint_note(endpoint,
                         "the kernel is dropping packets; raise buffer=, lower snaplen= or add "
                         "batch");
    unsigned drops = counts.ps_drop + counts.ps_ifdrop;
    endpoint->missed += drops - sniffer->drops;
    sniffer->drops = drops;
}

/* A network never falls quiet, so a stop has the kernel capture no more. pcap_setfilter() would
 * also discard what is waiting. */
static void seal(struct sniffer *sniffer)
{
    struct sock_filter refuse = BPF_STMT(BPF_RET | BPF_K, 0);
    if (!sniffer->is_sealed)
        attach(sniffer, &refuse, 1);
    sniffer->is_sealed = true;
}

static int sniffer_read(struct mr_endpoint *endpoint)
{
    struct sniffer *sniffer = endpoint->self;
    if (endpoint->run->asked_phase >= MR_DRAINING)
        seal(sniffer);
    int count = pcap_dispatch(sniffer->handle, BATCH, add_packet, (u_char *)endpoint);
    deliver(endpoint);
    uint64_t now = mr_clock_ns();
    sniffer->owes_look |= count > 0;
    if (count < 0 || now >= sniffer->next_look_ns) {
        count_drops(endpoint);
        sniffer->next_look_ns = now + LOOK_NS;
        sniffer->owes_look = false;
    }
    return count < 0 ? mr_fail(MR_EIO, "cannot capture: %s", pcap_geterr(sniffer->handle))
                     : count > 0;
}

/* While an interface is down, only asking tells whether it has gone. */
static void sniffer_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    const struct sniffer *sniffer = endpoint->self;
    pcap_t *handle = sniffer->handle;
    bool is_down = pcap_get_required_select_timeout(handle);
    if (is_down)
        mr_endpoint_set_problem(endpoint, "the interface is down");
    else
        mr_endpoint_clear_problem(endpoint);
    if (is_down || sniffer->owes_look)
        deadline_ns = mr_min(deadline_ns, mr_clock_ns() + LOOK_NS);
    mr_poll_until(pcap_get_selectable_fd(handle), POLLIN, stop_fd, deadline_ns);
}

static void count_packet(u_char *argument, const struct pcap_pkthdr *header, const u_char *data)
{
    (void)header;
    (void)data;
    ++*(uint64_t *)argument;
}

/* What the kernel has already captured can still be counted, though no longer accepted. */
static void sniffer_interrupt(struct mr_endpoint *endpoint, bool was_quiet)
{
    struct sniffer *sniffer = endpoint->self;
    seal(sniffer);
    count_drops(endpoint);
    uint64_t count = 0, deadline_ns = mr_clock_ns() + COUNTING_NS;
    while (!was_quiet && mr_clock_ns() < deadline_ns &&
           pcap_dispatch(sniffer->handle, BATCH, count_packet, (u_char *)&count) > 0)
        continue;
    mr_source_count_refused(endpoint, count);
    if (count)
        mr_endpoint_note(
            endpoint, "%" PRIu64 " packets were captured but not accepted before the stop", count);
}

const struct mr_kind mr_live_source = {
    .name = "live",
    .argument = "INTERFACE, such as eth0 or any",
    .options = (const char *const[]){"snaplen", "promisc", "buffer", "batch", NULL},
    .open = sniffer_open,
    .close = sniffer_close,
    .wait = sniffer_wait,
    .source = &(const struct mr_source_ops){sniffer_read, sniffer_interrupt},
};
