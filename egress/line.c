/* Packets are kept from sinks that write lines, since escaping their newlines would change them. */
#include "line.h"

#define SPOILS_PACKETS "which lines would spoil; %s, or add the option verbatim"

static bool gets_inputs(const struct mr_endpoint *sink)
{
    return !mr_sink_takes_dead_letters(sink) && mr_sink_gets_inputs(sink);
}

/* A capture in a pipe has no link type yet. */
int mr_lines_refuse_packets(const struct mr_endpoint *sink, const char *remedy)
{
    bool has_packets = sink->format.has_link_type;
    for (const struct mr_endpoint *each = sink->all->first; each; each = each->next)
        has_packets |= each->kind->source && strcmp(each->kind->name, "pcap") == 0;
    if (!has_packets || !gets_inputs(sink))
        return 0;
    return mr_fail(MR_EINVAL, "the stream holds packets, " SPOILS_PACKETS, remedy);
}

/* The tag alone does not tell, since the text that a stage makes of a packet keeps its tag. */
bool mr_lines_reject_packet(struct mr_endpoint *sink, const struct mr_message *message,
                            struct mr_part part, const char *remedy)
{
    if (!mr_endpoint_has_packet_tag(sink, message) || !gets_inputs(sink) ||
        !memchr(part.data, 0, part.size))
        return false;
    mr_sink_reject(sink, message, "a message is a packet, " SPOILS_PACKETS, remedy);
    return true;
}
