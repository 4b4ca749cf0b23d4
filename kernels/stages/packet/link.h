/* The link= option of the packet stages. Host code. */
#ifndef MILLRACE_STAGES_PACKET_LINK_H
#define MILLRACE_STAGES_PACKET_LINK_H

#include <millrace/headers.h>

#include <pcap/pcap.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

/* Reads one of tcpdump's names, or a number as files hold it, into the table `out`: one uint32_t.
 */
static int link_read(struct mr_setup *setup, struct mr_bytes option, struct mr_bytes *out)
{
    char name[64], *end;
    snprintf(name, sizeof name, "%.*s", (int)option.size, (const char *)option.data);
    long type = strtol(name, &end, 10);
    if (end == name || *end) {
        type = strcasecmp(name, "ethernet") == 0 ? DLT_EN10MB : pcap_datalink_name_to_val(name);
        type = type == DLT_RAW ? MR_LINK_RAW : type;
    }
    if (type < 0 || type > UINT16_MAX)
        return setup->fail(setup, "link: '%s' is not a link type such as ethernet, raw or 113",
                           name);
    uint32_t *table = setup->allocate(setup, sizeof *table);
    if (!table)
        return setup->fail(setup, "no memory");
    *table = (uint32_t)type;
    *out = (struct mr_bytes){(const uint8_t *)table, sizeof *table};
    return 0;
}

#endif
