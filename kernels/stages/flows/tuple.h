/* Which flow a packet belongs to. A later fragment has no ports, and takes its first fragment's. */
#ifndef MILLRACE_STAGES_FLOWS_TUPLE_H
#define MILLRACE_STAGES_FLOWS_TUPLE_H

#include <millrace/headers.h>

#define DATAGRAMS_PER_SET 4
#define DATAGRAM_LIFE_NS 60000000000U /* after which its number may have been used again */

/* Addresses are big-endian numbers. One of IPv4 is the top of the first word. */
struct tuple {
    uint64_t source[2], destination[2];
    uint32_t ports; /* the source's above the destination's */
    uint8_t network, protocol, has_ports;
};

struct datagram {
    struct tuple name; /* see datagram_name() */
    struct tuple flow;
    uint64_t time_ns;
};

/* The latest first fragments among those whose names hash alike. */
struct datagram_set {
    uint64_t added;
    struct datagram datagrams[DATAGRAMS_PER_SET];
};

MR_FN uint64_t tuple_rest(const struct tuple *tuple)
{
    return (uint64_t)tuple->ports << 32 | tuple->network << 16 | tuple->protocol << 8 |
           tuple->has_ports;
}

MR_FN bool tuple_equals(const struct tuple *a, const struct tuple *b)
{
    return a->source[0] == b->source[0] && a->source[1] == b->source[1] &&
           a->destination[0] == b->destination[0] && a->destination[1] == b->destination[1] &&
           tuple_rest(a) == tuple_rest(b);
}

MR_FN uint64_t hash_add(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return (hash ^ hash >> 32) * 0xbf58476d1ce4e5b9;
}

/* The upper half is the better. */
MR_FN uint64_t tuple_hash(const struct tuple *tuple, uint64_t hash)
{
    for (uint32_t i = 0; i < 2; i++)
        hash = hash_add(hash_add(hash, tuple->source[i]), tuple->destination[i]);
    return hash_add(hash, tuple_rest(tuple));
}

MR_FN void address_read(uint64_t address[2], struct mr_bytes packet, uint32_t at, uint32_t bytes)
{
    address[0] = address[1] = 0;
    for (uint32_t i = 0; i < 16; i += 4)
        if (i < bytes)
            address[i / 8] |= (uint64_t)mr_big_endian(packet, at + i, 4) << (i % 8 ? 0 : 32);
}

MR_FN struct tuple tuple_read(struct mr_bytes packet, const struct mr_headers *headers)
{
    struct tuple tuple;
    uint32_t at = headers->addresses_at, bytes = headers->address_bytes;
    address_read(tuple.source, packet, at, bytes);
    address_read(tuple.destination, packet, at + bytes, bytes);
    tuple.ports = (uint32_t)headers->source_port << 16 | headers->destination_port;
    tuple.network = (uint8_t)headers->network;
    tuple.protocol = headers->protocol;
    tuple.has_ports = headers->has_ports;
    return tuple;
}

/* What all fragments of a datagram share. In IPv6 that does not include the protocol. */
MR_FN struct tuple datagram_name(struct tuple tuple, const struct mr_headers *headers)
{
    tuple.ports = headers->fragment_id;
    tuple.protocol = headers->network == MR_IPV4 ? headers->protocol : 0;
    tuple.has_ports = false;
    return tuple;
}

MR_FN struct datagram *datagram_find(struct datagram_set *set, const struct tuple *name)
{
    for (uint32_t i = 0; i < DATAGRAMS_PER_SET; i++)
        if (tuple_equals(&set->datagrams[i].name, name))
            return &set->datagrams[i];
    return NULL;
}

/* Gives the same result when it is repeated for a fragment, as it is after a yield. */
MR_FN struct tuple fragment_flow(struct datagram_set *set, struct tuple tuple,
                                 const struct mr_headers *headers, uint64_t time_ns)
{
    struct datagram seen = {datagram_name(tuple, headers), tuple, time_ns};
    struct datagram *known = datagram_find(set, &seen.name);
    if (headers->fragment_offset)
        return known && time_ns <= known->time_ns + DATAGRAM_LIFE_NS ? known->flow : tuple;
    *(known ? known : &set->datagrams[set->added++ % DATAGRAMS_PER_SET]) = seen;
    return tuple;
}

#endif
