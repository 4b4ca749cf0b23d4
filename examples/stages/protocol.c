/* A branch's test: passes the packets of one IP protocol, behind any VLAN tags or IPv6 options.
 *
 *     millrace run --in pcap:day.pcap --branch custom:protocol.c,is=tcp --out pcap:tcp.pcap */
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_OPTIONS(X) X(choice, is, "udp|tcp|icmp", "the protocol to pass")

#include <millrace/headers.h>

/* A choice is its place in the option's list. */
MR_FN int64_t choice_for(uint32_t protocol)
{
    switch (protocol) {
    case MR_UDP: return 0;
    case MR_TCP: return 1;
    case MR_ICMP:
    case MR_ICMPV6: return 2;
    default: return -1;
    }
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    uint32_t link_type = mr_link_type(call, MR_LINK_ETHERNET);
    uint32_t protocol = mr_headers_parse(mr_input(call), link_type).protocol;
    return choice_for(protocol) == mr_option(call, is) ? MR_PASS : MR_FILTER;
}
