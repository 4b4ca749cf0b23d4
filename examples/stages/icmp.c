/* Turns each ICMP or ICMPv6 echo request into its reply, and filters all else. It answers requests
 * that are whole, sound, sent to one host, and free of IP options and extension headers.
 *
 *     millrace run --in pcap:day.pcap --stage custom:icmp.c --out pcap:replies.pcap */
#include <millrace/headers.h>

#define HOP_LIMIT 64
#define ECHO_HEADER_BYTES 8

/* The Internet checksum of [from, to), with `sum` added. It is 0 over a sound header. */
MR_FN uint32_t checksum(const uint8_t *data, uint32_t from, uint32_t to, uint64_t sum)
{
    for (uint32_t i = from; i < to; i++)
        sum += (i - from) % 2 ? data[i] : data[i] << 8;
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return (uint32_t)sum ^ 0xffff;
}

MR_FN uint32_t ip_checksum(const uint8_t *data, const struct mr_headers *headers)
{
    return checksum(data, headers->network_at, headers->transport_at, 0);
}

/* In IPv6 it also covers the length, the protocol, and the addresses that end the IP header. */
MR_FN uint32_t icmp_checksum(const uint8_t *data, const struct mr_headers *headers)
{
    if (headers->network == MR_IPV4)
        return checksum(data, headers->transport_at, headers->end, 0);
    return checksum(data, headers->addresses_at, headers->end,
                    headers->end - headers->transport_at + MR_ICMPV6);
}

MR_FN bool is_echo_request(const uint8_t *data, const struct mr_headers *headers)
{
    if (headers->is_fragment || headers->is_cut ||
        headers->end - headers->transport_at < ECHO_HEADER_BYTES)
        return false;
    uint32_t header_bytes = headers->transport_at - headers->network_at;
    uint8_t type = data[headers->transport_at];
    uint8_t destination = data[headers->addresses_at + headers->address_bytes];
    if (headers->network == MR_IPV6)
        return headers->protocol == MR_ICMPV6 && type == 128 && header_bytes == 40 &&
               destination != 0xff;
    return headers->protocol == MR_ICMP && type == 8 && header_bytes == 20 && destination < 224 &&
           ip_checksum(data, headers) == 0;
}

/* Swaps two neighbouring addresses. */
MR_FN void turn_round(uint8_t *addresses, uint32_t bytes)
{
    for (uint32_t i = 0; i < bytes; i++) {
        uint8_t first = addresses[i];
        addresses[i] = addresses[bytes + i];
        addresses[bytes + i] = first;
    }
}

MR_FN void put_16(uint8_t *to, uint32_t value)
{
    to[0] = (uint8_t)(value >> 8);
    to[1] = (uint8_t)value;
}

MR_FN void answer(uint8_t *data, const struct mr_headers *headers)
{
    uint8_t *ip = data + headers->network_at, *icmp = data + headers->transport_at;
    bool is_ipv4 = headers->network == MR_IPV4;
    turn_round(data + headers->addresses_at, headers->address_bytes);
    ip[is_ipv4 ? 8 : 7] = HOP_LIMIT;
    if (is_ipv4) {
        put_16(ip + 10, 0);
        put_16(ip + 10, ip_checksum(data, headers));
    }
    icmp[0] = is_ipv4 ? 0 : 129;
    put_16(icmp + 2, 0);
    put_16(icmp + 2, icmp_checksum(data, headers));
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes request = mr_input(call);
    uint32_t link_type = mr_link_type(call, MR_LINK_ETHERNET);
    struct mr_headers headers = mr_headers_parse(request, link_type);
    bool is_to_many = link_type == MR_LINK_ETHERNET && (mr_big_endian(request, 0, 1) & 1);
    if (is_to_many || !is_echo_request(request.data, &headers) ||
        icmp_checksum(request.data, &headers) != 0)
        return MR_FILTER;

    struct mr_buffer reply = mr_rewrite(call, request.size);
    if (reply.size != request.size)
        return MR_FAIL;
    memcpy(reply.data, request.data, reply.size);
    if (link_type == MR_LINK_ETHERNET)
        turn_round(reply.data, 6);
    answer(reply.data, &headers);
    return MR_PASS;
}
