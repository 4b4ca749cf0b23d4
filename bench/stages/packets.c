/* Seeded packets, whole or cut to their headers, and bpf beside libpcap's own filter. */
#include "packets.h"

#include <millrace/packet.h>

#include <netinet/in.h>
#include <pcap/pcap.h>
#include <stdlib.h>

#define SNAP_BYTES 96 /* of a capture of headers */
#define FRAME_BYTES 1514
#define EXPRESSION "udp port 53 or (tcp[tcpflags] & tcp-syn != 0 and not src net 10.0.0.0/8)"

struct conversation {
    bool is_ipv6;
    uint8_t protocol;
    uint32_t source, destination, ports;
};

static struct conversation conversation_make(uint64_t *seed)
{
    static const uint16_t services[] = {443, 443, 443, 443, 80, 22, 5432, 8080};
    struct conversation talk = {.is_ipv6 = draw(seed, 5) == 0};
    talk.protocol = draw(seed, 5) ? IPPROTO_TCP : IPPROTO_UDP;
    uint32_t inside = 10U << 24 | draw(seed, 1U << 16), outside = draw(seed, 223U << 24);
    uint32_t client = 32768 + draw(seed, 28000), server = services[draw(seed, 8)];
    if (talk.protocol == IPPROTO_UDP)
        server = draw(seed, 8) ? 443 : 53;
    bool is_outbound = draw(seed, 2);
    talk.source = is_outbound ? inside : outside;
    talk.destination = is_outbound ? outside : inside;
    talk.ports = is_outbound ? client << 16 | server : server << 16 | client;
    return talk;
}

static void put(uint8_t *at, uint32_t value, int bytes)
{
    for (int i = 0; i < bytes; i++)
        at[i] = (uint8_t)(value >> 8 * (bytes - 1 - i));
}

/* Both return where the next header goes. */
static uint8_t *put_ipv4(uint8_t *ip, const struct conversation *talk, uint32_t size)
{
    put(ip - 2, TYPE_IPV4, 2);
    put(ip, 0x45000000 | size, 4);
    put(ip + 6, 0x40004000U | talk->protocol, 4);
    put(ip + 12, talk->source, 4);
    put(ip + 16, talk->destination, 4);
    return ip + 20;
}

static uint8_t *put_ipv6(uint8_t *ip, const struct conversation *talk, uint32_t size)
{
    put(ip - 2, TYPE_IPV6, 2);
    put(ip, 0x60000000, 4);
    put(ip + 4, (size - 40) << 16 | (uint32_t)talk->protocol << 8 | 64, 4);
    put(ip + 8, 0x20010db8, 4);
    put(ip + 20, talk->source, 4);
    put(ip + 24, 0x20010db8, 4);
    put(ip + 36, talk->destination, 4);
    return ip + 40;
}

/* Returns its length on the wire: that of a bare acknowledgement, a full frame, or between. */
static uint32_t put_packet(uint8_t *frame, uint64_t *seed, const struct conversation *talk)
{
    uint32_t least = talk->is_ipv6 ? 86 : 66, sort = draw(seed, 5);
    uint32_t length = sort < 2 ? least : sort < 4 ? FRAME_BYTES : least + draw(seed, 1400);
    uint8_t *transport = (talk->is_ipv6 ? put_ipv6 : put_ipv4)(frame + ETHERNET_BYTES, talk,
                                                               length - ETHERNET_BYTES);
    put(transport, talk->ports, 4);
    if (talk->protocol == IPPROTO_TCP)
        put(transport + 12, draw(seed, 32) ? 0x8010 : 0x8002, 2); /* ACK, or SYN */
    else
        put(transport + 4, length - (uint32_t)(transport - frame), 2);
    return length;
}

/* A few conversations have most of the packets. */
static struct corpus *packets_make(uint32_t snap_bytes)
{
    static struct conversation talks[CONVERSATIONS];
    uint64_t seed = 2;
    for (uint32_t i = 0; i < CONVERSATIONS; i++)
        talks[i] = conversation_make(&seed);
    struct corpus *packets = peers_allocate(sizeof *packets);
    packets->bytes = peers_allocate((size_t)LAP * snap_bytes);
    for (uint32_t i = 0; i < LAP; i++) {
        uint32_t among = CONVERSATIONS >> 2 * draw(&seed, 4);
        uint8_t *frame = (uint8_t *)packets->bytes + packets->starts[i];
        uint32_t length = put_packet(frame, &seed, &talks[draw(&seed, among)]);
        packets->tags[i] = MR_PACKET_TAG(length, DLT_EN10MB, 0);
        packets->starts[i + 1] = packets->starts[i] + (length < snap_bytes ? length : snap_bytes);
    }
    return packets;
}

static void lap_filter(const struct peer *peer, void *state, bool *kept)
{
    (void)state;
    const struct corpus *packets = peer->corpus;
    struct pcap_pkthdr header = {0};
    for (uint32_t i = 0; i < LAP; i++) {
        header.caplen = corpus_size(packets, i);
        header.len = MR_PACKET_LENGTH(packets->tags[i]);
        kept[i] = pcap_offline_filter(peer->tables, &header,
                                      (const uint8_t *)packets->bytes + packets->starts[i]);
    }
}

static struct peer filter_make(const struct corpus *packets, struct bpf_program *program)
{
    pcap_t *pcap = pcap_open_dead(DLT_EN10MB, FRAME_BYTES);
    if (!pcap || pcap_compile(pcap, program, EXPRESSION, 1, PCAP_NETMASK_UNKNOWN) != 0)
        die("libpcap cannot compile '%s'", EXPRESSION);
    pcap_close(pcap);
    return (struct peer){.corpus = packets, .tables = program, .lap = lap_filter};
}

static void packets_free(struct corpus *packets)
{
    free(packets->bytes);
    free(packets);
}

void contest_packets(void)
{
    struct bpf_program program;
    struct corpus *packets = packets_make(SNAP_BYTES);
    struct peer peer = filter_make(packets, &program);
    contest_run(&(struct contest){"bpf", "bpf:" EXPRESSION, &peer, NULL});
    contest_flows(packets);
    pcap_freecode(&program);
    packets_free(packets);
}

void measure_registered(void)
{
    static bool kept[LAP];
    struct bpf_program program;
    struct corpus *packets = packets_make(FRAME_BYTES);
    struct peer peer = filter_make(packets, &program);
    lap_filter(&peer, NULL, kept);
    measure_registered_packets(packets, "bpf:" EXPRESSION, kept);
    pcap_freecode(&program);
    packets_free(packets);
}
