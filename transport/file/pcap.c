/* The pcap format. The header is: magic, version (two halves), two unused words, snap length, link
 * type. Each packet follows its seconds, their fraction, its captured size and its length. */
#include "capture.h"

#include <runtime/base/thread.h>

#define NANOSECOND_MAGIC 0xa1b23c4d
#define SECTION_BYTES 16
#define HEADER_BYTES 24
#define PACKET_HEADER_BYTES 16
#define MAJOR_VERSION 2
#define MINOR_VERSION 4

static const struct dialect {
    uint32_t magic, ticks_per_second, packet_header_bytes;
} dialects[] = {
    {MR_PCAP_MICROSECOND_MAGIC, 1000000, PACKET_HEADER_BYTES},
    {NANOSECOND_MAGIC, 1000000000, PACKET_HEADER_BYTES},
    {0xa1b2cd34, 1000000, PACKET_HEADER_BYTES + 8}, /* "modified", as some routers write it */
};

static enum mr_order order_of(const uint8_t *header)
{
    return header[0] == NANOSECOND_MAGIC >> 24 ? MR_BIG_ENDIAN : MR_LITTLE_ENDIAN;
}

static const struct dialect *dialect_of(const uint8_t *header)
{
    for (size_t i = 0; i < sizeof dialects / sizeof *dialects; i++)
        if (mr_get32(order_of(header), header) == dialects[i].magic)
            return &dialects[i];
    return NULL;
}

bool mr_pcap_is_header(const uint8_t *bytes)
{
    return dialect_of(bytes) != NULL;
}

static int64_t parse_header(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size)
{
    if (size < HEADER_BYTES)
        return 0;
    const struct dialect *dialect = dialect_of(bytes);
    enum mr_order order = parser->order = order_of(bytes);
    unsigned major = mr_get16(order, bytes + 4), minor = mr_get16(order, bytes + 6);
    if (major != MAJOR_VERSION || minor < MINOR_VERSION)
        return mr_fail(MR_EINVAL, "it is pcap of version %u.%u, and only %d.%d can be read", major,
                       minor, MAJOR_VERSION, MINOR_VERSION);
    struct mr_interface interface = {.link_type = (uint16_t)mr_get32(order, bytes + 20),
                                     .snap_bytes = mr_get32(order, bytes + 16),
                                     .ticks_per_second = dialect->ticks_per_second};
    parser->packet_header_bytes = dialect->packet_header_bytes;
    parser->interface_count = 0;
    int rc = mr_capture_add_interface(parser, interface);
    return rc < 0 ? rc : HEADER_BYTES;
}

/* Files may be joined end to end. A header reads as a packet of no length, which none has. */
static bool is_next_file(const uint8_t *bytes)
{
    return mr_get64(MR_HOST_ORDER, bytes + 8) == 0 && mr_pcap_is_header(bytes);
}

int64_t mr_pcap_parse(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size,
                      struct mr_message *packet)
{
    if (size < PACKET_HEADER_BYTES)
        return 0;
    if (parser->offset == 0 || is_next_file(bytes))
        return parse_header(parser, bytes, size);
    const struct mr_interface *interface = parser->interfaces;
    enum mr_order order = parser->order;
    uint32_t captured = mr_get32(order, bytes + 8);
    /* Some writers state a snap length and then exceed it. */
    if (captured > mr_max(interface->snap_bytes, MR_CAPTURE_SNAP_BYTES) ||
        captured > MR_CAPTURE_MAX_BYTES)
        return mr_capture_damage(parser, "a packet claims %u bytes", captured);
    if (size < parser->packet_header_bytes + captured)
        return 0;
    uint64_t ticks =
        mr_get32(order, bytes) * interface->ticks_per_second + mr_get32(order, bytes + 4);
    *packet = mr_capture_message(parser,
                                 (struct mr_packet){bytes + parser->packet_header_bytes, captured,
                                                    mr_get32(order, bytes + 12), ticks, 0, false});
    return parser->packet_header_bytes + captured;
}

bool mr_pcap_is_packet(const uint8_t *bytes)
{
    return !is_next_file(bytes);
}

size_t mr_pcap_guess_packet(const struct mr_capture_parser *parser, const uint8_t *bytes)
{
    uint32_t captured = mr_get32(parser->order, bytes + 8);
    uint32_t length = mr_get32(parser->order, bytes + 12);
    if (captured == 0 || captured > length || length > MR_CAPTURE_SNAP_BYTES ||
        mr_get32(parser->order, bytes + 4) >= parser->interfaces->ticks_per_second)
        return 0;
    return parser->packet_header_bytes + captured;
}

bool mr_pcap_may_be_continued(const struct mr_capture_parser *parser)
{
    return parser->format == MR_CAPTURE_PCAP && parser->packet_header_bytes == PACKET_HEADER_BYTES;
}

static size_t packet_bytes(uint32_t size)
{
    return PACKET_HEADER_BYTES + (size_t)size;
}

static uint8_t *put_section(enum mr_order order, uint8_t *to)
{
    to = mr_put32(order, to, NANOSECOND_MAGIC);
    to = mr_put16(order, to, MAJOR_VERSION);
    to = mr_put16(order, to, MINOR_VERSION);
    return mr_put64(order, to, 0);
}

static uint8_t *put_interface(enum mr_order order, uint8_t *to, uint16_t link_type,
                              uint32_t snap_bytes)
{
    to = mr_put32(order, to, snap_bytes);
    return mr_put32(order, to, link_type);
}

static uint8_t *put_packet(enum mr_order order, uint8_t *to, const struct mr_packet *packet)
{
    to = mr_put32(order, to, (uint32_t)(packet->ticks / MR_SECOND));
    uint32_t fraction_ns = (uint32_t)(packet->ticks % MR_SECOND);
    to = mr_put32(order, to, packet->is_in_microseconds ? fraction_ns / MR_US : fraction_ns);
    to = mr_put32(order, to, packet->size);
    to = mr_put32(order, to, packet->length);
    return mempcpy(to, packet->data, packet->size);
}

const struct mr_capture_format mr_pcap_format = {
    SECTION_BYTES, HEADER_BYTES - SECTION_BYTES, packet_bytes, put_section, put_interface,
    put_packet,
};
