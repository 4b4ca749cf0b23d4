/* The source pcap:PATH, which reads pcap and pcapng. */
#include "input.h"

#include <transport/file/capture.h>
#include <transport/file/magic.h>

#define KNOWN_INTERFACES 64 /* packets from later ones are not found ahead */
#define CONVINCING_PACKETS 4
#define SEARCH_BYTES 4096 /* a chunk of longer packets has too few to be worth it */

struct capture_reader {
    struct mr_input input;
    struct mr_capture_parser parser;
};

/* The parser as it was at the end of a thread's latest chunk, by which it reads its next. */
struct known {
    struct mr_capture_parser parser;
    struct mr_interface interfaces[KNOWN_INTERFACES];
};

/* pcapng has its first link type in a later block, so all that has been read ahead is looked at.
 * Damage past the first header is left for the run to find. */
static int capture_check(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct mr_capture_parser parser = {0};
    struct mr_message packet;
    if (size < MR_MAGIC_BYTES)
        return mr_capture_end(&parser, bytes, size);
    size = ((struct mr_input *)endpoint->self)->filled;
    int64_t used = 1;
    while (used > 0 && !parser.interface_count)
        used = mr_capture_parse(&parser, bytes + parser.offset, size - parser.offset, &packet);
    endpoint->format.has_link_type = parser.interface_count > 0;
    if (endpoint->format.has_link_type)
        endpoint->format.link_type = parser.interfaces->link_type;
    mr_capture_parser_free(&parser);
    return used < 0 && parser.offset == 0 ? (int)used : 0;
}

/* ---- Finding packets ahead ---- */

static void remember(struct known *known, const struct mr_capture_parser *parser)
{
    if (known->parser.revision == parser->revision)
        return;
    known->parser = *parser;
    known->parser.interfaces = known->interfaces;
    known->parser.interface_count = (uint32_t)mr_min(parser->interface_count, KNOWN_INTERFACES);
    for (uint32_t i = 0; i < known->parser.interface_count; i++)
        known->interfaces[i] = parser->interfaces[i];
}

static bool looks_like_packets(const struct mr_capture_parser *parser, const uint8_t *bytes,
                               size_t size)
{
    size_t at = 0;
    for (int i = 0; i < CONVINCING_PACKETS; i++) {
        size_t unit_bytes = mr_capture_guess_packet(parser, bytes + at, size - at);
        if (unit_bytes == 0)
            return false;
        at += unit_bytes;
        if (at + MR_CAPTURE_GUESS_BYTES > size)
            return i > 0;
    }
    return true;
}

/* A capture does not mark where its packets begin, and a packet may well hold a capture. So this
 * guess can be wrong, which only costs time. */
static void capture_find(struct mr_found *found, const uint8_t *bytes, size_t size,
                         uint64_t most_bytes)
{
    struct mr_capture_parser *parser = &((struct known *)found->state)->parser;
    if (!parser->interface_count)
        return;
    size_t at = 0;
    while (!looks_like_packets(parser, bytes + at, size - at))
        if (++at == mr_min(size, SEARCH_BYTES))
            return;
    found->begin = bytes + at;
    for (; found->count < found->capacity; found->count++) {
        struct mr_message *packet = &found->messages[found->count];
        if (!mr_capture_is_packet(parser, bytes + at, size - at))
            break;
        int64_t used = mr_capture_parse(parser, bytes + at, size - at, packet);
        if (used <= 0 || packet->size > most_bytes)
            break;
        at += (size_t)used;
    }
    found->end = bytes + at;
}

/* Returns the bytes that the packets fill, or 0 unless they begin here and were read as the parser
 * would read them now. */
static size_t add_found(struct mr_endpoint *endpoint, const uint8_t *here)
{
    struct capture_reader *reader = endpoint->self;
    const struct mr_found *found = reader->input.found;
    if (!found || found->begin != here ||
        ((const struct known *)found->state)->parser.revision != reader->parser.revision)
        return 0;
    size_t size = (size_t)(mr_input_add_found(endpoint) - here);
    reader->parser.offset += size;
    reader->parser.packets += found->count;
    return size;
}

/* ---- Reading in order ---- */

static int64_t add_packets(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct capture_reader *reader = endpoint->self;
    for (size_t at = 0;;) {
        at += add_found(endpoint, bytes + at);
        struct mr_message packet;
        int64_t used = mr_capture_parse(&reader->parser, bytes + at, size - at, &packet);
        if (used <= 0)
            return used < 0 ? used : (int64_t)at;
        at += (size_t)used;
        if (!endpoint->packet_tag && reader->parser.interface_count)
            endpoint->packet_tag =
                mr_capture_tag(0, reader->parser.interfaces->link_type, 0, reader->parser.order);
        if (packet.data && packet.size > endpoint->run->settings.max_message_bytes)
            mr_input_refuse(endpoint, packet.size);
        else if (packet.data)
            mr_input_add(endpoint, packet);
    }
}

static int64_t capture_take(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct capture_reader *reader = endpoint->self;
    int64_t used = add_packets(endpoint, bytes, size);
    if (reader->input.found)
        remember(reader->input.found->state, &reader->parser);
    return used;
}

static int capture_end(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    return mr_capture_end(&((struct capture_reader *)endpoint->self)->parser, bytes, size);
}

static int capture_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_input_format format = {"packet",    capture_check, capture_take,
                                                  capture_end, capture_find,  sizeof(struct known)};
    endpoint->format.has_packets = true;
    return mr_input_open(endpoint, spec, &format, sizeof(struct capture_reader));
}

static void capture_close(struct mr_endpoint *endpoint)
{
    mr_capture_parser_free(&((struct capture_reader *)endpoint->self)->parser);
    mr_input_close(endpoint);
}

const struct mr_kind mr_pcap_source = {
    .name = "pcap",
    .argument = "PATH, or pcap:- for standard input",
    .options = (const char *const[]){"threads", "chunk", NULL},
    .open = capture_open,
    .close = capture_close,
    .wait = mr_input_wait,
    .source = &mr_input_ops,
};
