/* Counts UDP packets and the DNS messages among them, and gives one JSON line at the end.
 *
 *     millrace run --in pcap:day.pcap --stage custom:udp.c */
#define MR_STAGE_GROWTH 0
#define MR_STAGE_SHARED_STATE_BYTES sizeof(struct counts)
#define MR_STAGE_FLUSH
#define MR_STAGE_FLUSH_BYTES MR_TEXT_BYTES

#include <millrace/headers.h>
#include <millrace/text.h>

#define DNS_PORT 53
#define DNS_HEADER_BYTES 12

struct counts {
    uint64_t packets, queries, responses;
};

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes packet = mr_input(call);
    struct mr_headers headers = mr_headers_parse(packet, mr_link_type(call, MR_LINK_ETHERNET));
    if (headers.protocol != MR_UDP)
        return MR_FILTER;

    struct counts *counts = (struct counts *)mr_shared_state(call);
    mr_atomic_add(&counts->packets, 1);
    bool is_dns = headers.source_port == DNS_PORT || headers.destination_port == DNS_PORT;
    if (is_dns && headers.end - headers.payload_at >= DNS_HEADER_BYTES) {
        bool is_response = packet.data[headers.payload_at + 2] & 0x80;
        mr_atomic_add(is_response ? &counts->responses : &counts->queries, 1);
    }
    return MR_ABSORB;
}

/* Each source has a flush, but they share the counts. */
MR_FN int mr_stage_flush(struct mr_call *call)
{
    const struct counts *counts = (const struct counts *)mr_shared_state(call);
    struct mr_text line = {0};
    mr_text_number(&line, "{\"udp_packets\":", counts->packets);
    mr_text_number(&line, ",\"dns_queries\":", counts->queries);
    mr_text_number(&line, ",\"dns_responses\":", counts->responses);
    mr_text_add(&line, "}");
    if (mr_source(call) == 0)
        mr_text_emit(call, &line);
    return MR_PASS;
}
