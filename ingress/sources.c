/* The list of sources. */
#include <runtime/endpoint/endpoint.h>

extern const struct mr_kind mr_lines_source, mr_live_source, mr_npy_source, mr_pcap_source,
    mr_pull_source, mr_raw_source, mr_record_source, mr_sigmf_source, mr_standard_source,
    mr_sub_source, mr_tcp_source, mr_udp_source, mr_wav_source;

const struct mr_kind *const mr_source_kinds[] = {
    &mr_lines_source,
    &mr_live_source,
    &mr_npy_source,
    &mr_pcap_source,
    &mr_pull_source,
    &mr_raw_source,
    &mr_record_source,
    &mr_sigmf_source,
    &mr_sub_source,
    &mr_tcp_source,
    &mr_udp_source,
    &mr_wav_source,
    NULL,
};

int mr_source_open(mr_pipeline *pipeline, const char *spec)
{
    if (spec && strcmp(spec, "-") == 0)
        return mr_endpoint_open(pipeline, (const struct mr_kind *[]){&mr_standard_source, NULL},
                                "lines:-");
    return mr_endpoint_open(pipeline, mr_source_kinds, spec);
}
