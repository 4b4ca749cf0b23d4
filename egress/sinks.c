/* The list of sinks. */
#include <runtime/endpoint/kinds.h>

extern const struct mr_kind mr_jetstream_sink, mr_jsonl_sink, mr_lines_sink, mr_npy_sink,
    mr_pcap_sink, mr_pub_sink, mr_push_sink, mr_raw_sink, mr_record_sink, mr_standard_sink,
    mr_tcp_sink, mr_udp_sink, mr_waterfall_sink;

const struct mr_kind *const mr_sink_kinds[] = {
    &mr_jetstream_sink, &mr_jsonl_sink,     &mr_lines_sink, &mr_npy_sink,    &mr_pcap_sink,
    &mr_pub_sink,       &mr_push_sink,      &mr_raw_sink,   &mr_record_sink, &mr_tcp_sink,
    &mr_udp_sink,       &mr_waterfall_sink, NULL,
};

int mr_egress_open(struct mr_endpoints *endpoints, const char *spec)
{
    if (spec && strcmp(spec, "-") == 0)
        return mr_endpoint_open(endpoints, (const struct mr_kind *[]){&mr_standard_sink, NULL},
                                "lines:-");
    return mr_endpoint_open(endpoints, mr_sink_kinds, spec);
}

int mr_egress_open_dead_letters(struct mr_endpoints *endpoints, const char *spec)
{
    return mr_endpoint_open_for_dead_letters(endpoints, mr_sink_kinds, spec);
}
