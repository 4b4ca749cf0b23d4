/* The list of sources. */
#include <runtime/endpoint/kinds.h>

extern const struct mr_kind mr_dectris_source, mr_jetstream_source, mr_lines_source, mr_live_source,
    mr_npy_source, mr_pcap_source, mr_pull_source, mr_raw_source, mr_record_source, mr_sigmf_source,
    mr_standard_source, mr_sub_source, mr_tcp_source, mr_udp_source, mr_wav_source;

const struct mr_kind *const mr_source_kinds[] = {
    &mr_dectris_source, &mr_jetstream_source, &mr_lines_source, &mr_live_source,   &mr_npy_source,
    &mr_pcap_source,    &mr_pull_source,      &mr_raw_source,   &mr_record_source, &mr_sigmf_source,
    &mr_sub_source,     &mr_tcp_source,       &mr_udp_source,   &mr_wav_source,    NULL,
};

int mr_ingress_open(struct mr_endpoints *endpoints, const char *spec)
{
    if (spec && strcmp(spec, "-") == 0)
        return mr_endpoint_open(endpoints, (const struct mr_kind *[]){&mr_standard_source, NULL},
                                "lines:-");
    return mr_endpoint_open(endpoints, mr_source_kinds, spec);
}
