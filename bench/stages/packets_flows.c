/* flows beside an open-addressed hash table. Each thread has a table of its own, as when a network
 * card deals the flows out, and parses no more than the corpus needs. */
#include "packets.h"

#include <millrace/packet.h>

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SLOT_BITS 16
#define SLOTS (1U << SLOT_BITS)

/* In the network's byte order. */
struct tuple {
    uint64_t source[2], destination[2];
    uint16_t ports[2], protocol, family;
};

struct flow {
    struct tuple tuple;
    uint64_t packets, bytes, first_ns, last_ns;
};

struct table {
    uint32_t count;
    uint16_t slots[SLOTS]; /* 1 + a flow's index, or 0 */
    struct flow flows[CONVERSATIONS];
};

static bool tuple_read(struct tuple *tuple, const uint8_t *frame, uint32_t size)
{
    const uint8_t *ip = frame + ETHERNET_BYTES;
    uint32_t type = size < ETHERNET_BYTES + 20 ? 0 : frame[12] << 8 | frame[13];
    uint32_t ports_at = type == TYPE_IPV4 ? 4 * (ip[0] & 15) : 40;
    if ((type != TYPE_IPV4 && type != TYPE_IPV6) || size < ETHERNET_BYTES + ports_at + 4)
        return false;
    if (type == TYPE_IPV4) {
        *tuple = (struct tuple){.protocol = ip[9], .family = AF_INET};
        memcpy(tuple->source, ip + 12, 4);
        memcpy(tuple->destination, ip + 16, 4);
    } else {
        *tuple = (struct tuple){.protocol = ip[6], .family = AF_INET6};
        memcpy(tuple->source, ip + 8, 16);
        memcpy(tuple->destination, ip + 24, 16);
    }
    memcpy(tuple->ports, ip + ports_at, 4);
    return true;
}

static uint32_t tuple_slot(const struct tuple *tuple)
{
    uint64_t rest = (uint64_t)tuple->ports[0] << 24 | tuple->ports[1] << 8 | tuple->protocol;
    uint64_t hash = (tuple->source[0] ^ tuple->source[1]) * 0x9e3779b97f4a7c15 +
                    (tuple->destination[0] ^ tuple->destination[1]) * 0xbf58476d1ce4e5b9 +
                    rest * 0x94d049bb133111eb;
    return (uint32_t)(hash >> (64 - SLOT_BITS));
}

static struct flow *flow_find(struct table *table, const struct tuple *tuple)
{
    uint32_t slot = tuple_slot(tuple);
    for (; table->slots[slot]; slot = (slot + 1) % SLOTS) {
        struct flow *flow = &table->flows[table->slots[slot] - 1];
        if (memcmp(&flow->tuple, tuple, sizeof *tuple) == 0)
            return flow;
    }
    table->flows[table->count] = (struct flow){.tuple = *tuple, .first_ns = UINT64_MAX};
    table->slots[slot] = (uint16_t)++table->count;
    return &table->flows[table->count - 1];
}

static void lap_count(const struct peer *peer, void *table, bool *kept)
{
    (void)kept;
    const struct corpus *packets = peer->corpus;
    for (uint32_t i = 0; i < LAP; i++) {
        struct tuple tuple;
        if (!tuple_read(&tuple, (const uint8_t *)packets->bytes + packets->starts[i],
                        corpus_size(packets, i)))
            continue;
        struct flow *flow = flow_find(table, &tuple);
        uint64_t time_ns = corpus_time_ns(i);
        flow->packets++;
        flow->bytes += MR_PACKET_LENGTH(packets->tags[i]);
        flow->first_ns = time_ns < flow->first_ns ? time_ns : flow->first_ns;
        flow->last_ns = time_ns > flow->last_ns ? time_ns : flow->last_ns;
    }
}

static void *table_make(const struct peer *peer)
{
    (void)peer;
    return peers_allocate(sizeof(struct table));
}

static void expect_line(mr_reader *reader, const char *start)
{
    struct mr_message line;
    must(mr_reader_borrow(reader, &line, 1, WAIT_MS));
    if (line.size < strlen(start) || memcmp(line.data, start, strlen(start)) != 0)
        die("flows reports %.*s where its peer has %s", (int)line.size, (const char *)line.data,
            start);
    mr_reader_release(reader);
}

/* Both sides list the flows in the order of their first packets. */
static void check_report(mr_reader *reader, const void *state, uint64_t laps)
{
    const struct table *table = state;
    char line[512], source[INET6_ADDRSTRLEN], destination[INET6_ADDRSTRLEN];
    for (const struct flow *flow = table->flows; flow < table->flows + table->count; flow++) {
        const struct tuple *tuple = &flow->tuple;
        inet_ntop(tuple->family, tuple->source, source, sizeof source);
        inet_ntop(tuple->family, tuple->destination, destination, sizeof destination);
        snprintf(line, sizeof line,
                 "{\"src\":\"%s\",\"dst\":\"%s\",\"protocol\":%u,\"src_port\":%u,\"dst_port\":%u,"
                 "\"packets\":%" PRIu64 ",\"bytes\":%" PRIu64 ",\"first_ns\":%" PRIu64
                 ",\"last_ns\":%" PRIu64 "}",
                 source, destination, tuple->protocol, ntohs(tuple->ports[0]),
                 ntohs(tuple->ports[1]), laps * flow->packets, laps * flow->bytes, flow->first_ns,
                 flow->last_ns);
        expect_line(reader, line);
    }
    snprintf(line, sizeof line, "{\"report\":0,\"flows\":%u,\"listed\":{\"packets\":%" PRIu64 ",",
             table->count, laps * LAP);
    expect_line(reader, line);
}

void contest_flows(const struct corpus *packets)
{
    struct peer peer = {packets, NULL, table_make, free, lap_count};
    contest_run(&(struct contest){"flows", "flows", &peer, check_report});
}
