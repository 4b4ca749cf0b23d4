/* Counts TCP packets and those that begin an HTTP/1 request or response, on any port, and gives one
 * JSON line at the end.
 *
 *     millrace run --in pcap:day.pcap --stage custom:tcp.c */
#define MR_STAGE_GROWTH 0
#define MR_STAGE_SHARED_STATE_BYTES sizeof(struct counts)
#define MR_STAGE_FLUSH
#define MR_STAGE_FLUSH_BYTES MR_TEXT_BYTES

#include <millrace/headers.h>
#include <millrace/text.h>

struct counts {
    uint64_t packets, requests, responses;
};

MR_FN bool starts_with(struct mr_bytes bytes, const char *word)
{
    for (uint64_t i = 0; word[i]; i++)
        if (i == bytes.size || bytes.data[i] != (uint8_t)word[i])
            return false;
    return true;
}

MR_FN bool is_request(struct mr_bytes payload)
{
    return starts_with(payload, "GET ") || starts_with(payload, "HEAD ") ||
           starts_with(payload, "POST ") || starts_with(payload, "PUT ") ||
           starts_with(payload, "DELETE ") || starts_with(payload, "PATCH ") ||
           starts_with(payload, "OPTIONS ") || starts_with(payload, "CONNECT ");
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes packet = mr_input(call);
    struct mr_headers headers = mr_headers_parse(packet, mr_link_type(call, MR_LINK_ETHERNET));
    if (headers.protocol != MR_TCP)
        return MR_FILTER;

    struct counts *counts = (struct counts *)mr_shared_state(call);
    struct mr_bytes payload = {packet.data + headers.payload_at, headers.end - headers.payload_at};
    mr_atomic_add(&counts->packets, 1);
    if (headers.has_ports && is_request(payload))
        mr_atomic_add(&counts->requests, 1);
    if (headers.has_ports && starts_with(payload, "HTTP/1."))
        mr_atomic_add(&counts->responses, 1);
    return MR_ABSORB;
}

/* Each source has a flush, but they share the counts. */
MR_FN int mr_stage_flush(struct mr_call *call)
{
    const struct counts *counts = (const struct counts *)mr_shared_state(call);
    struct mr_text line = {0};
    mr_text_number(&line, "{\"tcp_packets\":", counts->packets);
    mr_text_number(&line, ",\"http_requests\":", counts->requests);
    mr_text_number(&line, ",\"http_responses\":", counts->responses);
    mr_text_add(&line, "}");
    if (mr_source(call) == 0)
        mr_text_emit(call, &line);
    return MR_PASS;
}
