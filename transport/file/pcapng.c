/* The pcapng format: blocks, each a type, a size, a body padded to 4 bytes, and the size again. */
#include "capture.h"

#include <runtime/base/thread.h>

#define BYTE_ORDER_MAGIC 0x1a2b3c4d
#define MAJOR_VERSION 1
#define BODY_AT 8
#define FRAME_BYTES 12
#define OPTION_HEADER_BYTES 4

enum type {
    INTERFACE = 1,
    OBSOLETE_PACKET = 2,
    SIMPLE_PACKET = 3,
    PACKET = 6,
    SECTION = 0x0a0d0d0a,
};

/* The fields that each body begins with. */
enum { SECTION_FIELDS = 16, INTERFACE_FIELDS = 8, PACKET_FIELDS = 20, SIMPLE_PACKET_FIELDS = 4 };

enum option { END_OF_OPTIONS = 0, TIME_RESOLUTION = 9, TIME_OFFSET = 14 };

struct block {
    uint32_t type, size; /* of the body */
    const uint8_t *body;
};

static size_t padded(size_t size)
{
    return (size + 3) & ~(size_t)3;
}

/* ---- Reading ---- */

static enum mr_order order_of(const uint8_t *section)
{
    return section[BODY_AT] == BYTE_ORDER_MAGIC >> 24 ? MR_BIG_ENDIAN : MR_LITTLE_ENDIAN;
}

bool mr_pcapng_is_header(const uint8_t *bytes)
{
    enum mr_order order = order_of(bytes);
    return mr_get32(order, bytes) == SECTION &&
           mr_get32(order, bytes + BODY_AT) == BYTE_ORDER_MAGIC;
}

static int parse_section(struct mr_capture_parser *parser, struct block block)
{
    if (mr_get32(parser->order, block.body) != BYTE_ORDER_MAGIC)
        return mr_capture_damage(parser, "a section states no byte order");
    unsigned major = mr_get16(parser->order, block.body + 4);
    if (major != MAJOR_VERSION)
        return mr_fail(MR_EINVAL, "it is pcapng of version %u, and only %d can be read", major,
                       MAJOR_VERSION);
    parser->earlier_interfaces += parser->interface_count;
    parser->interface_count = 0;
    parser->revision++;
    return 0;
}

/* A power of 10, or of 2 if the top bit is set. Returns 0 if that is too large. */
static uint64_t ticks_per_second(uint8_t resolution)
{
    uint64_t ticks = 1, base = resolution & 0x80 ? 2 : 10;
    for (int i = 0; i < (resolution & 0x7f); i++)
        if (__builtin_mul_overflow(ticks, base, &ticks))
            return 0;
    return ticks;
}

static int parse_interface(struct mr_capture_parser *parser, struct block block)
{
    enum mr_order order = parser->order;
    struct mr_interface interface = {.link_type = mr_get16(order, block.body),
                                     .snap_bytes = mr_get32(order, block.body + 4),
                                     .ticks_per_second = 1000000};
    for (size_t at = INTERFACE_FIELDS; at < block.size;) {
        const uint8_t *option = block.body + at, *value = option + OPTION_HEADER_BYTES;
        uint16_t code = mr_get16(order, option), size = mr_get16(order, option + 2);
        if (code == END_OF_OPTIONS)
            break;
        at += OPTION_HEADER_BYTES + padded(size);
        if (at > block.size || (code == TIME_RESOLUTION && size != 1) ||
            (code == TIME_OFFSET && size != 8))
            return mr_capture_damage(parser, "an interface's option %u claims %u bytes", code,
                                     size);
        if (code == TIME_RESOLUTION)
            interface.ticks_per_second = ticks_per_second(*value);
        if (code == TIME_OFFSET)
            interface.offset_s = (int64_t)mr_get64(order, value);
    }
    if (interface.ticks_per_second == 0)
        return mr_capture_damage(parser, "an interface's clock is too fine for 64 bits");
    return mr_capture_add_interface(parser, interface);
}

static int accept_packet(const struct mr_capture_parser *parser, struct block block,
                         struct mr_packet packet, struct mr_message *out)
{
    if (packet.interface >= parser->interface_count)
        return mr_capture_damage(parser, "a packet is from interface %u, which is not described",
                                 packet.interface);
    if (packet.size > block.body + block.size - (const uint8_t *)packet.data)
        return mr_capture_damage(parser, "a packet claims %u bytes, more than its block holds",
                                 packet.size);
    *out = mr_capture_message(parser, packet);
    return 0;
}

static int parse_packet(const struct mr_capture_parser *parser, struct block block,
                        struct mr_message *out)
{
    enum mr_order order = parser->order;
    const uint8_t *body = block.body;
    struct mr_packet packet = {
        .interface = block.type == PACKET ? mr_get32(order, body) : mr_get16(order, body),
        .ticks = (uint64_t)mr_get32(order, body + 4) << 32 | mr_get32(order, body + 8),
        .size = mr_get32(order, body + 12),
        .length = mr_get32(order, body + 16),
        .data = body + PACKET_FIELDS,
    };
    return accept_packet(parser, block, packet, out);
}

/* It has no time, and belongs to the first interface, whose snap length gives its size. */
static int parse_simple_packet(const struct mr_capture_parser *parser, struct block block,
                               struct mr_message *out)
{
    uint32_t length = mr_get32(parser->order, block.body);
    uint32_t snap_bytes = parser->interface_count ? parser->interfaces->snap_bytes : 0;
    struct mr_packet packet = {.data = block.body + SIMPLE_PACKET_FIELDS,
                               .size = snap_bytes && snap_bytes < length ? snap_bytes : length,
                               .length = length};
    int rc = accept_packet(parser, block, packet, out);
    out->time_ns = MR_TIME_ZERO;
    return rc;
}

static int parse_block(struct mr_capture_parser *parser, struct block block,
                       struct mr_message *packet)
{
    switch (block.type) {
    case SECTION: return parse_section(parser, block);
    case INTERFACE: return parse_interface(parser, block);
    case OBSOLETE_PACKET:
    case PACKET: return parse_packet(parser, block, packet);
    case SIMPLE_PACKET: return parse_simple_packet(parser, block, packet);
    default: return 0;
    }
}

static uint32_t field_bytes(uint32_t type)
{
    switch (type) {
    case SECTION: return SECTION_FIELDS;
    case INTERFACE: return INTERFACE_FIELDS;
    case OBSOLETE_PACKET:
    case PACKET: return PACKET_FIELDS;
    case SIMPLE_PACKET: return SIMPLE_PACKET_FIELDS;
    default: return 0;
    }
}

int64_t mr_pcapng_parse(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size,
                        struct mr_message *packet)
{
    if (size < FRAME_BYTES)
        return 0;
    uint32_t type = mr_get32(parser->order, bytes); /* a section's reads the same either way */
    if (type == SECTION)
        parser->order = order_of(bytes);
    uint32_t total = mr_get32(parser->order, bytes + 4);
    if (total % 4 || total < FRAME_BYTES + field_bytes(type) || total > MR_CAPTURE_MAX_BYTES)
        return mr_capture_damage(parser, "a block of type %#x claims %u bytes", type, total);
    if (size < total)
        return 0;
    if (mr_get32(parser->order, bytes + total - 4) != total)
        return mr_capture_damage(parser, "a block's two sizes differ");
    int rc =
        parse_block(parser, (struct block){type, total - FRAME_BYTES, bytes + BODY_AT}, packet);
    return rc < 0 ? rc : (int64_t)total;
}

bool mr_pcapng_is_packet(const struct mr_capture_parser *parser, const uint8_t *bytes)
{
    return mr_get32(parser->order, bytes) == PACKET;
}

size_t mr_pcapng_guess_packet(const struct mr_capture_parser *parser, const uint8_t *bytes)
{
    uint32_t total = mr_get32(parser->order, bytes + 4);
    bool is_likely = mr_pcapng_is_packet(parser, bytes) && total % 4 == 0 &&
                     total >= FRAME_BYTES + PACKET_FIELDS && total <= MR_CAPTURE_MAX_BYTES;
    return is_likely ? total : 0;
}

/* ---- Writing ---- */

#define SECTION_BYTES (FRAME_BYTES + SECTION_FIELDS)
#define INTERFACE_BYTES (FRAME_BYTES + INTERFACE_FIELDS + 2 * OPTION_HEADER_BYTES + 4)

static size_t packet_bytes(uint32_t size)
{
    return FRAME_BYTES + PACKET_FIELDS + padded(size);
}

static uint8_t *begin_block(enum mr_order order, uint8_t *to, enum type type, uint32_t total)
{
    return mr_put32(order, mr_put32(order, to, type), total);
}

static uint8_t *put_section(enum mr_order order, uint8_t *to)
{
    to = begin_block(order, to, SECTION, SECTION_BYTES);
    to = mr_put32(order, to, BYTE_ORDER_MAGIC);
    to = mr_put16(order, to, MAJOR_VERSION);
    to = mr_put16(order, to, 0);
    to = mr_put64(order, to, UINT64_MAX); /* the section's size is not known */
    return mr_put32(order, to, SECTION_BYTES);
}

static uint8_t *put_interface(enum mr_order order, uint8_t *to, uint16_t link_type,
                              uint32_t snap_bytes)
{
    static const uint8_t nanoseconds[4] = {9};
    to = begin_block(order, to, INTERFACE, INTERFACE_BYTES);
    to = mr_put16(order, to, link_type);
    to = mr_put16(order, to, 0);
    to = mr_put32(order, to, snap_bytes);
    to = mr_put16(order, to, TIME_RESOLUTION);
    to = mr_put16(order, to, 1);
    to = mempcpy(to, nanoseconds, sizeof nanoseconds);
    to = mr_put32(order, to, END_OF_OPTIONS);
    return mr_put32(order, to, INTERFACE_BYTES);
}

static uint8_t *put_packet(enum mr_order order, uint8_t *to, const struct mr_packet *packet)
{
    uint32_t total = (uint32_t)packet_bytes(packet->size);
    to = begin_block(order, to, PACKET, total);
    to = mr_put32(order, to, packet->interface);
    to = mr_put32(order, to, (uint32_t)(packet->ticks >> 32));
    to = mr_put32(order, to, (uint32_t)packet->ticks);
    to = mr_put32(order, to, packet->size);
    to = mr_put32(order, to, packet->length);
    mr_put32(order, mempcpy(to, packet->data, packet->size), 0); /* the size covers what is spare */
    return mr_put32(order, to + padded(packet->size), total);
}

const struct mr_capture_format mr_pcapng_format = {
    SECTION_BYTES, INTERFACE_BYTES, packet_bytes, put_section, put_interface, put_packet,
};
