/* Linux takes a packet's outer VLAN tag off before a live capture's filter runs, and libpcap puts
 * it back afterwards. So `udp` selects tagged UDP from an interface, though not from a file, and
 * the first `vlan` of an expression tests that tag without moving later offsets. */
#ifndef MILLRACE_STAGES_BPF_LIVE_H
#define MILLRACE_STAGES_BPF_LIVE_H

#include "machine.h"

#define LIVE_ETHERNET_TAG_AT 12
#define LIVE_SLL_TAG_AT 14
#define LIVE_SLL_BYTES 16
#define LIVE_SLL2_BYTES 20

MR_FN uint32_t live_find_tag(struct mr_bytes packet, uint32_t at)
{
    uint32_t type = mr_big_endian(packet, at, FILTER_TAG_BYTES) >> 16;
    return type == 0x8100 || type == 0x88a8 ? at : 0;
}

/* The packet as the kernel's filter would have it. A cooked header is no part of its length. */
MR_FN struct filter_packet live_view(struct filter_packet packet, uint32_t link_type)
{
    uint32_t unseen_bytes = 0;
    if (link_type == MR_LINK_ETHERNET) {
        packet.tag_at = live_find_tag(packet.bytes, LIVE_ETHERNET_TAG_AT);
    } else if (link_type == MR_LINK_SLL) {
        packet.tag_at = live_find_tag(packet.bytes, LIVE_SLL_TAG_AT);
        unseen_bytes = LIVE_SLL_BYTES;
    } else if (link_type == MR_LINK_SLL2) {
        unseen_bytes = LIVE_SLL2_BYTES;
    }
    unseen_bytes += packet.tag_at ? FILTER_TAG_BYTES : 0;
    packet.wire_length -= (uint32_t)mr_min(packet.wire_length, unseen_bytes);
    return packet;
}

#ifndef __CUDACC__
#include <ctype.h>
#include <stdio.h>

/* After `geneve`, the word is about the tunnelled frame. */
static const char *live_find_vlan(const char *expression)
{
    for (const char *word = expression; *word;) {
        size_t length = 0;
        while (word[length] && (isalnum((uint8_t)word[length]) || strchr("-_.:\\", word[length])))
            length++;
        if (length == strlen("vlan") && strncmp(word, "vlan", length) == 0)
            return word;
        if (length == strlen("geneve") && strncmp(word, "geneve", length) == 0)
            return NULL;
        word += mr_max(length, 1);
    }
    return NULL;
}

/* The expression for a packet whose tag is hidden, given its first `vlan`. The caller frees it. It
 * is NULL for want of memory. */
static char *live_rewrite(const char *expression, const char *vlan)
{
    const char *rest = vlan + strlen("vlan"), *next = rest + strspn(rest, " \t\r\n");
    bool has_number = isdigit((uint8_t)*next) || *next == '(';
    char *text;
    if (asprintf(&text, "%.*s link[%d:2] & 0xfff %s %s", (int)(vlan - expression), expression,
                 FILTER_TCI_AT, has_number ? "=" : ">= 0", rest) < 0)
        return NULL;
    return text;
}
#endif

#endif
