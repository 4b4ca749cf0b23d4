/* Finds the link, IP and transport headers of a packet, for stages. Any thread may call these
 * alone. They read a byte at a time and never past the packet, so any bytes are safe to give. */
#ifndef MILLRACE_HEADERS_H
#define MILLRACE_HEADERS_H

#include "packet.h"
#include "stage.h"

/* The link types that mr_headers_parse() knows. */
enum mr_link_type {
    MR_LINK_NULL = 0,
    MR_LINK_ETHERNET = 1,
    MR_LINK_PPP = 9,
    MR_LINK_OLD_RAW = 12,
    MR_LINK_PPP_SERIAL = 50,
    MR_LINK_PPPOE = 51,
    MR_LINK_RAW = 101,
    MR_LINK_CISCO_HDLC = 104,
    MR_LINK_LOOP = 108,
    MR_LINK_SLL = 113,
    MR_LINK_IPV4 = 228,
    MR_LINK_IPV6 = 229,
    MR_LINK_SLL2 = 276,
};

enum mr_protocol {
    MR_ICMP = 1,
    MR_TCP = 6,
    MR_UDP = 17,
    MR_DCCP = 33,
    MR_ICMPV6 = 58,
    MR_SCTP = 132,
    MR_UDP_LITE = 136,
};

enum mr_network {
    MR_UNPARSED, /* an unknown link type, or a link or IP header that is cut short or unsound */
    MR_NOT_IP,
    MR_IPV4 = 4,
    MR_IPV6 = 6,
};

#define MR_MAX_VLAN_TAGS 8
#define MR_MAX_MPLS_LABELS 16
#define MR_MAX_EXTENSION_HEADERS 16

/* Places are offsets into the packet, none past `end`. Without IP, only `network` has a meaning. */
struct mr_headers {
    enum mr_network network;
    uint32_t network_at;
    uint32_t addresses_at, address_bytes; /* the source, and right after it the destination */
    uint32_t transport_at;                /* past IPv4's options and IPv6's extension headers */
    uint32_t payload_at;                  /* past a TCP or UDP header; otherwise transport_at */
    uint32_t end;                         /* of the captured part of the datagram, less padding */
    uint32_t fragment_id, fragment_offset;
    uint16_t source_port, destination_port;
    uint8_t protocol;
    bool has_ports;   /* not in a later fragment, nor when they were not captured */
    bool is_fragment; /* the first one too */
    bool is_cut;      /* the datagram is longer than what was captured */
};

/* The big-endian number in up to 4 bytes at `at`, or 0 if the packet does not have them all. */
MR_FN uint32_t mr_big_endian(struct mr_bytes packet, uint64_t at, uint32_t bytes)
{
    uint32_t value = 0;
    for (uint32_t i = 0; i < bytes && at + bytes <= packet.size; i++)
        value = value << 8 | packet.data[at + i];
    return value;
}

/* Whether mr_tag() is as packet.h describes. Other sources' tags are their own, whatever they hold.
 */
MR_FN bool mr_has_packet_tag(const struct mr_call *call)
{
    return mr_tag(call) & MR_PACKET && call->has_packet_tag;
}

/* The link type of mr_input(), or `untagged` for a message that did not come from a capture. */
MR_FN uint32_t mr_link_type(const struct mr_call *call, uint32_t untagged)
{
    return mr_has_packet_tag(call) ? MR_PACKET_LINK_TYPE(mr_tag(call)) : untagged;
}

/* The size of mr_input() on the wire, which is more than its size if the capture cut it. */
MR_FN uint32_t mr_wire_length(const struct mr_call *call)
{
    return MR_PACKET_LENGTH(mr_has_packet_tag(call) ? mr_tag(call) : mr_input(call).size);
}

#include "detail/headers.h"

MR_FN struct mr_headers mr_headers_parse(struct mr_bytes packet, uint32_t link_type)
{
    struct mr_headers headers;
    memset(&headers, 0, sizeof headers);
    enum mr_network network = mr_parse_link(packet, link_type, &headers.network_at);
    if (network == MR_IPV4 && mr_parse_ipv4(packet, &headers))
        headers.network = MR_IPV4;
    else if (network == MR_IPV6 && mr_parse_ipv6(packet, &headers))
        headers.network = MR_IPV6;
    else if (network == MR_NOT_IP)
        headers.network = MR_NOT_IP;
    mr_parse_transport(packet, &headers);
    return headers;
}

#endif
