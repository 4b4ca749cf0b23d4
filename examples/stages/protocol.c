/* A branch's test: passes the packets of one IP protocol, behind any VLAN tags or IPv6 options.
 *
 *     millrace run --in pcap:day.pcap --branch custom:protocol.c,is=tcp --out pcap:tcp.pcap */
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_OPTIONS(X) X(choice, is, "udp|tcp|icmp", "the protocol to pass")

#include <millrace/headers.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    uint32_t link_type = mr_link_type(call, MR_LINK_ETHERNET);
    uint32_t protocol = mr_headers_parse(mr_input(call), link_type).protocol;
    int64_t kind = protocol == MR_UDP                             ? 0
                   : protocol == MR_TCP                           ? 1
                   : protocol == MR_ICMP || protocol == MR_ICMPV6 ? 2
                                                                  : -1;
    return kind == mr_option(call, is) ? MR_PASS : MR_FILTER;
}
