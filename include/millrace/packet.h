/* The tag of a captured packet. Capture sources set it; packet stages and capture sinks read it.
 * A writer may set it too, if its format says has_packets. For hosts and stages alike. */
#ifndef MILLRACE_PACKET_H
#define MILLRACE_PACKET_H

#ifndef __CUDACC_RTC__
#include <stdint.h>
#endif

#define MR_PACKET ((uint64_t)1 << 63)            /* without it, the tag says nothing of a packet */
#define MR_PACKET_BIG_ENDIAN ((uint64_t)1 << 62) /* the byte order of the host that captured it */

/* `length` is the packet's size on the wire, `link_type` a LINKTYPE_ number as files hold them, and
 * `interface` counts from 0 in its source, up to 16,383. */
#define MR_PACKET_TAG(length, link_type, interface)                                                \
    (MR_PACKET | (uint64_t)((interface)&0x3fff) << 48 | (uint64_t)((link_type)&0xffff) << 32 |     \
     (uint32_t)(length))

#define MR_PACKET_LENGTH(tag) ((uint32_t)(tag))
#define MR_PACKET_LINK_TYPE(tag) ((uint32_t)((tag) >> 32) & 0xffff)
#define MR_PACKET_INTERFACE(tag) ((uint32_t)((tag) >> 48) & 0x3fff)

#endif
