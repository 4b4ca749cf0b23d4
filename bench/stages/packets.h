/* The parts of the packet stages' contests. */
#ifndef MILLRACE_BENCH_PACKETS_H
#define MILLRACE_BENCH_PACKETS_H

#include "peers.h"

#define CONVERSATIONS 16384U /* the most flows in the corpus */
#define ETHERNET_BYTES 14
#define TYPE_IPV4 0x0800
#define TYPE_IPV6 0x86dd

void contest_flows(const struct corpus *packets);
/* `kept` says which packets the stage `spec` must pass. */
void measure_registered_packets(const struct corpus *packets, const char *spec, const bool *kept);

#endif
