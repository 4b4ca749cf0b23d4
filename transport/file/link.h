/* Link types. Files and tags hold LINKTYPE_ numbers; a few of libpcap's DLT_ numbers differ. */
#ifndef MILLRACE_TRANSPORT_LINK_H
#define MILLRACE_TRANSPORT_LINK_H

#include <stdbool.h>
#include <stdint.h>

#define MR_LINK_ETHERNET 1

uint16_t mr_link_from_dlt(int dlt);

/* Takes a number, "ethernet", or a name that tcpdump -L prints, in any case. */
int mr_link_parse(const char *text, uint16_t *out);

/* For messages. Never NULL. */
const char *mr_link_name(uint16_t link_type);

/* Whether its packets have fields in the byte order of the host that captured them. */
bool mr_link_has_host_order(uint16_t link_type);

#endif
