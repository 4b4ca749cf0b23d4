#include "link.h"

#include <runtime/base/error.h>
#include <runtime/base/value.h>

#include <ctype.h>
#include <pcap/pcap.h>
#include <strings.h>

static const struct {
    int dlt;
    uint16_t link_type;
} renumbered[] = {
    {DLT_ATM_RFC1483, 100}, {DLT_RAW, 101},      {DLT_SLIP_BSDOS, 102},
    {DLT_PPP_BSDOS, 103},   {DLT_ATM_CLIP, 106},
};

uint16_t mr_link_from_dlt(int dlt)
{
    for (size_t i = 0; i < sizeof renumbered / sizeof *renumbered; i++)
        if (renumbered[i].dlt == dlt)
            return renumbered[i].link_type;
    return (uint16_t)dlt;
}

static int dlt_of(uint16_t link_type)
{
    for (size_t i = 0; i < sizeof renumbered / sizeof *renumbered; i++)
        if (renumbered[i].link_type == link_type)
            return renumbered[i].dlt;
    return link_type;
}

int mr_link_parse(const char *text, uint16_t *out)
{
    if (isdigit((unsigned char)*text)) {
        int64_t number = 0;
        int rc = mr_parse_integer("link", text, 0, UINT16_MAX, &number);
        *out = (uint16_t)number;
        return rc;
    }
    int dlt = strcasecmp(text, "ethernet") == 0 ? DLT_EN10MB : pcap_datalink_name_to_val(text);
    if (dlt < 0)
        return mr_fail(MR_EINVAL,
                       "link: '%s' is no link type; write a number, or a name such as ethernet, "
                       "raw or linux_sll",
                       text);
    *out = mr_link_from_dlt(dlt);
    return 0;
}

const char *mr_link_name(uint16_t link_type)
{
    const char *name = pcap_datalink_val_to_name(dlt_of(link_type));
    return name ? name : "unnamed";
}

bool mr_link_has_host_order(uint16_t link_type)
{
    switch (link_type) {
    case DLT_NULL:
    case DLT_ENC:
    case DLT_PFLOG:
    case DLT_USB_LINUX:
    case DLT_USB_LINUX_MMAPPED:
    case DLT_NFLOG: return true;
    default: return false;
    }
}
