/* The layers of mr_headers_parse(). Part of headers.h. */
#ifndef MILLRACE_DETAIL_HEADERS_H
#define MILLRACE_DETAIL_HEADERS_H

enum mr_extension_header {
    MR_HOP_BY_HOP = 0,
    MR_ROUTING = 43,
    MR_FRAGMENT = 44,
    MR_AUTHENTICATION = 51,
    MR_DESTINATION_OPTIONS = 60,
};

/* Nothing names what follows the last label, so this goes by IP's version field, as tshark does. */
MR_FN enum mr_network mr_parse_mpls(struct mr_bytes packet, uint32_t at, uint32_t *network_at)
{
    for (uint32_t labels = 0; labels < MR_MAX_MPLS_LABELS && at + 4 < packet.size; labels++) {
        bool is_last = packet.data[at + 2] & 1;
        at += 4;
        if (!is_last)
            continue;
        uint32_t version = packet.data[at] >> 4;
        *network_at = at;
        return version == MR_IPV4 || version == MR_IPV6 ? (enum mr_network)version : MR_NOT_IP;
    }
    return MR_UNPARSED;
}

/* A link may leave out the address and control bytes, and a leading zero of the protocol. */
MR_FN enum mr_network mr_parse_ppp(struct mr_bytes packet, uint32_t at, uint32_t *network_at)
{
    if (mr_big_endian(packet, at, 1) == 0xff)
        at += 2;
    uint32_t bytes = mr_big_endian(packet, at, 1) & 1 ? 1 : 2;
    if (at + bytes > packet.size)
        return MR_UNPARSED;
    *network_at = at + bytes;
    switch (mr_big_endian(packet, at, bytes)) {
    case 0x0021: return MR_IPV4;
    case 0x0057: return MR_IPV6;
    case 0x0281:
    case 0x0283: return mr_parse_mpls(packet, at + bytes, network_at);
    default: return MR_NOT_IP;
    }
}

/* Only a session's packets, which have the code 0, carry PPP. */
MR_FN enum mr_network mr_parse_pppoe(struct mr_bytes packet, uint32_t at, uint32_t *network_at)
{
    if (mr_big_endian(packet, at + 1, 1) != 0)
        return MR_NOT_IP;
    return mr_parse_ppp(packet, at + 6, network_at);
}

/* For a link header of `bytes` with an EtherType at `type_at`, and the VLAN tags after it. */
MR_FN enum mr_network mr_parse_ethertype(struct mr_bytes packet, uint32_t type_at, uint32_t bytes,
                                         uint32_t *network_at)
{
    for (uint32_t tags = 0; tags <= MR_MAX_VLAN_TAGS && bytes <= packet.size; tags++) {
        *network_at = bytes;
        switch (mr_big_endian(packet, type_at, 2)) {
        case 0x0800: return MR_IPV4;
        case 0x86dd: return MR_IPV6;
        case 0x8847:
        case 0x8848: return mr_parse_mpls(packet, bytes, network_at);
        case 0x8864: return mr_parse_pppoe(packet, bytes, network_at);
        case 0x8100:
        case 0x88a8:
        case 0x9100: break;
        default: return MR_NOT_IP;
        }
        type_at = bytes + 2;
        bytes += 4;
    }
    return MR_UNPARSED;
}

/* Captures of serial links mix PPP with Cisco's HDLC, which has an address of its own. */
MR_FN enum mr_network mr_parse_serial(struct mr_bytes packet, uint32_t *network_at)
{
    if ((mr_big_endian(packet, 0, 1) & 0x7f) == 0x0f)
        return mr_parse_ethertype(packet, 2, 4, network_at);
    return mr_parse_ppp(packet, 0, network_at);
}

/* The family is in the capturing host's byte order, and each system has its own for IPv6. */
MR_FN enum mr_network mr_parse_loopback(struct mr_bytes packet, uint32_t *network_at)
{
    uint32_t family = mr_big_endian(packet, 0, 4);
    *network_at = 4;
    switch (family & 0xffffff ? family : family >> 24) {
    case 0: return MR_UNPARSED;
    case 2: return MR_IPV4;
    case 24:
    case 28:
    case 30: return MR_IPV6;
    default: return MR_NOT_IP;
    }
}

MR_FN enum mr_network mr_parse_link(struct mr_bytes packet, uint32_t link_type,
                                    uint32_t *network_at)
{
    switch (link_type) {
    case MR_LINK_ETHERNET: return mr_parse_ethertype(packet, 12, 14, network_at);
    case MR_LINK_SLL: return mr_parse_ethertype(packet, 14, 16, network_at);
    case MR_LINK_SLL2: return mr_parse_ethertype(packet, 0, 20, network_at);
    case MR_LINK_PPP:
    case MR_LINK_PPP_SERIAL:
    case MR_LINK_CISCO_HDLC: return mr_parse_serial(packet, network_at);
    case MR_LINK_PPPOE: return mr_parse_pppoe(packet, 0, network_at);
    case MR_LINK_NULL:
    case MR_LINK_LOOP: return mr_parse_loopback(packet, network_at);
    case MR_LINK_OLD_RAW:
    case MR_LINK_RAW:
    case MR_LINK_IPV4:
    case MR_LINK_IPV6: return mr_big_endian(packet, 0, 1) >> 4 == 6 ? MR_IPV6 : MR_IPV4;
    default: return MR_UNPARSED;
    }
}

/* Segmentation offload and jumbograms leave a length of 0, which means all of the packet. */
MR_FN void mr_parse_end(struct mr_bytes packet, uint32_t from, uint32_t length,
                        struct mr_headers *headers)
{
    headers->is_cut = from + length > packet.size;
    headers->end = length && !headers->is_cut ? from + length : (uint32_t)packet.size;
}

MR_FN bool mr_parse_ipv4(struct mr_bytes packet, struct mr_headers *headers)
{
    uint32_t at = headers->network_at, first = mr_big_endian(packet, at, 1);
    uint32_t bytes = 4 * (first & 15), length = mr_big_endian(packet, at + 2, 2);
    if (at + 20 > packet.size || first >> 4 != 4 || bytes < 20 || (length && length < bytes))
        return false;
    uint32_t fragment = mr_big_endian(packet, at + 6, 2);
    mr_parse_end(packet, at, length, headers);
    headers->addresses_at = at + 12;
    headers->address_bytes = 4;
    headers->transport_at = (uint32_t)mr_min(at + bytes, headers->end);
    headers->protocol = packet.data[at + 9];
    headers->is_fragment = (fragment & 0x3fff) != 0;
    headers->fragment_id = mr_big_endian(packet, at + 4, 2);
    headers->fragment_offset = 8 * (fragment & 0x1fff);
    return true;
}

/* Steps over the extension header at transport_at. Returns false if no whole one is there. */
MR_FN bool mr_parse_extension(struct mr_bytes packet, struct mr_headers *headers)
{
    uint32_t at = headers->transport_at, length = mr_big_endian(packet, at + 1, 1), bytes;
    switch (headers->protocol) {
    case MR_HOP_BY_HOP:
    case MR_ROUTING:
    case MR_DESTINATION_OPTIONS: bytes = 8 * (length + 1); break;
    case MR_AUTHENTICATION: bytes = 4 * (length + 2); break;
    case MR_FRAGMENT: bytes = 8; break;
    default: return false;
    }
    if (bytes > headers->end - at)
        return false;
    if (headers->protocol == MR_FRAGMENT) {
        uint32_t fragment = mr_big_endian(packet, at + 2, 2);
        headers->is_fragment = (fragment & 0xfff9) != 0;
        headers->fragment_id = mr_big_endian(packet, at + 4, 4);
        headers->fragment_offset = fragment & 0xfff8;
    }
    headers->protocol = packet.data[at];
    headers->transport_at += bytes;
    return true;
}

MR_FN bool mr_parse_ipv6(struct mr_bytes packet, struct mr_headers *headers)
{
    uint32_t at = headers->network_at;
    if (at + 40 > packet.size || packet.data[at] >> 4 != 6)
        return false;
    mr_parse_end(packet, at + 40, mr_big_endian(packet, at + 4, 2), headers);
    headers->addresses_at = at + 8;
    headers->address_bytes = 16;
    headers->transport_at = at + 40;
    headers->protocol = packet.data[at + 6];
    for (uint32_t i = 0; i < MR_MAX_EXTENSION_HEADERS && !headers->fragment_offset; i++)
        if (!mr_parse_extension(packet, headers))
            break;
    return true;
}

MR_FN void mr_parse_transport(struct mr_bytes packet, struct mr_headers *headers)
{
    uint32_t at = headers->payload_at = headers->transport_at, protocol = headers->protocol;
    bool is_udp = protocol == MR_UDP || protocol == MR_UDP_LITE;
    if (headers->fragment_offset ||
        !(is_udp || protocol == MR_TCP || protocol == MR_SCTP || protocol == MR_DCCP))
        return;
    uint32_t bytes = is_udp ? 8 : 0;
    if (protocol == MR_TCP)
        bytes = 4 * (uint32_t)mr_max(mr_big_endian(packet, at + 12, 1) >> 4, 5);
    headers->payload_at = (uint32_t)mr_min(at + bytes, headers->end);
    headers->has_ports = at + 4 <= headers->end;
    if (headers->has_ports) {
        headers->source_port = (uint16_t)mr_big_endian(packet, at, 2);
        headers->destination_port = (uint16_t)mr_big_endian(packet, at + 2, 2);
    }
}

#endif
