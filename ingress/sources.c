/* The list of sources. */
#include <runtime/port.h>

extern const struct mr_kind mr_lines_source, mr_live_source, mr_pcap_source, mr_pull_source,
    mr_raw_source, mr_record_source, mr_sub_source, mr_tcp_source, mr_udp_source;

const struct mr_kind *const mr_source_kinds[] = {
    &mr_lines_source,  &mr_live_source, &mr_pcap_source, &mr_pull_source, &mr_raw_source,
    &mr_record_source, &mr_sub_source,  &mr_tcp_source,  &mr_udp_source,  NULL,
};

int mr_source_open(mr_pipeline *pipeline, const char *spec)
{
    return mr_port_open(pipeline, mr_source_kinds, spec);
}
