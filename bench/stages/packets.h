/* The parts of the packet stages' contests. */
#ifndef MILLRACE_BENCH_PACKETS_H
#define MILLRACE_BENCH_PACKETS_H

#include "peers.h"

#define CONVERSATIONS 16384U /* the most flows in the corpus */
#define ETHERNET_BYTES 14
#define TYPE_IPV4 0x0800
#define TYPE_IPV6 0x86dd

void contest_flows(const struct corpus *packets);

#endif
