/* Packet captures, in the pcap and pcapng formats. This code only turns bytes into messages and
 * back. A packet is a message of one part, with the tag of <millrace/packet.h>. */
#ifndef MILLRACE_TRANSPORT_CAPTURE_H
#define MILLRACE_TRANSPORT_CAPTURE_H

#include "bytes.h"

#include <millrace/packet.h>
#include <runtime/base/error.h>
#include <runtime/base/spec.h>

#define MR_CAPTURE_SNAP_BYTES (256U << 10)  /* the most that tcpdump and Wireshark read */
#define MR_CAPTURE_MAX_BYTES (256U << 20)   /* a longer packet or block is taken for damage */
#define MR_CAPTURE_MAX_INTERFACES (1 << 14) /* in one section, as many as a tag tells apart */
#define MR_PCAP_MICROSECOND_MAGIC 0xa1b2c3d4

/* Where packets were captured. A pcap file has one. */
struct mr_interface {
    uint16_t link_type;
    uint32_t snap_bytes;
    uint64_t ticks_per_second;
    int64_t offset_s;
};

static inline uint64_t mr_capture_tag(uint32_t length, uint16_t link_type, uint32_t interface,
                                      enum mr_order order)
{
    return MR_PACKET_TAG(length, link_type, interface) |
           (order == MR_BIG_ENDIAN ? MR_PACKET_BIG_ENDIAN : 0);
}

/* Reads the option snaplen=, which is MR_CAPTURE_SNAP_BYTES if it is absent or 0. */
int mr_capture_snaplen(const struct mr_spec *spec, uint32_t most_bytes, uint32_t *out_bytes);

/* ---- Reading ---- */

/* Start it zeroed. A file is a row of units: headers, packets and other blocks. */
struct mr_capture_parser {
    enum { MR_CAPTURE_UNKNOWN, MR_CAPTURE_PCAP, MR_CAPTURE_PCAPNG } format;
    enum mr_order order;
    uint64_t offset, packets;
    uint64_t revision;               /* grows with each header that changes how packets are read */
    uint32_t packet_header_bytes;    /* of pcap */
    struct mr_interface *interfaces; /* of this section */
    uint32_t interface_count, earlier_interfaces;
};

/* Parses the unit that `bytes` begin with, and returns its size, or 0 if it is not all there.
 * packet->data points into the bytes, or is NULL if the unit is no packet. */
int64_t mr_capture_parse(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size,
                         struct mr_message *packet);

/* These two are for a parser that has an interface, and look at MR_CAPTURE_GUESS_BYTES. */
#define MR_CAPTURE_GUESS_BYTES 32

/* Whether a unit that begins so is a packet of the usual kind. To parse one changes only the
 * parser's offset and its count. */
bool mr_capture_is_packet(const struct mr_capture_parser *parser, const uint8_t *bytes,
                          size_t size);

/* For bytes from anywhere in the file. If they look like the start of such a packet, it returns the
 * size that its unit would have, and otherwise 0. */
size_t mr_capture_guess_packet(const struct mr_capture_parser *parser, const uint8_t *bytes,
                               size_t size);

/* Fails if the file may not end here, with these bytes left over. */
int mr_capture_end(const struct mr_capture_parser *parser, const uint8_t *bytes, size_t size);

void mr_capture_parser_free(struct mr_capture_parser *parser);

/* ---- Writing ---- */

struct mr_packet {
    const void *data;
    uint32_t size, length; /* as captured, and on the wire */
    uint64_t ticks;        /* of its interface's clock, which counts nanoseconds in what we write */
    uint32_t interface;    /* its place in the section */
    bool is_in_microseconds; /* write its time so, for a pcap file whose header says that */
};

/* Each function fills the bytes that its size says, and returns the place after them. */
struct mr_capture_format {
    size_t section_bytes, interface_bytes;
    size_t (*packet_bytes)(uint32_t size);
    uint8_t *(*put_section)(enum mr_order order, uint8_t *to);
    uint8_t *(*put_interface)(enum mr_order order, uint8_t *to, uint16_t link_type,
                              uint32_t snap_bytes);
    uint8_t *(*put_packet)(enum mr_order order, uint8_t *to, const struct mr_packet *packet);
};

/* A pcap file's header is one section and one interface, and it can have no others. */
extern const struct mr_capture_format mr_pcap_format, mr_pcapng_format;

/* Whether packets that mr_pcap_format writes may follow those that the parser has read. */
bool mr_pcap_may_be_continued(const struct mr_capture_parser *parser);

/* ---- Between capture.c and the file of each format ---- */

/* These look at MR_MAGIC_BYTES. */
bool mr_pcap_is_header(const uint8_t *bytes);
bool mr_pcapng_is_header(const uint8_t *bytes);

int64_t mr_pcap_parse(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size,
                      struct mr_message *packet);
int64_t mr_pcapng_parse(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size,
                        struct mr_message *packet);

bool mr_pcap_is_packet(const uint8_t *bytes);
bool mr_pcapng_is_packet(const struct mr_capture_parser *parser, const uint8_t *bytes);
size_t mr_pcap_guess_packet(const struct mr_capture_parser *parser, const uint8_t *bytes);
size_t mr_pcapng_guess_packet(const struct mr_capture_parser *parser, const uint8_t *bytes);

int mr_capture_add_interface(struct mr_capture_parser *parser, struct mr_interface interface);

struct mr_message mr_capture_message(const struct mr_capture_parser *parser,
                                     struct mr_packet packet);

/* Fails, with the offset and the reason. */
int mr_capture_damage(const struct mr_capture_parser *parser, const char *format, ...) MR_PRINTF(2);

#endif
