/* The source pcap:PATH, which reads pcap and pcapng. */
#include "input.h"

#include <transport/file/capture.h>
#include <transport/file/magic.h>

struct capture_reader {
    struct mr_input input;
    struct mr_capture_parser parser;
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

static int64_t capture_take(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct capture_reader *reader = endpoint->self;
    for (size_t at = 0;;) {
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

static int capture_end(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    return mr_capture_end(&((struct capture_reader *)endpoint->self)->parser, bytes, size);
}

static int capture_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_input_format format = {"packet", capture_check, capture_take,
                                                  capture_end};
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
    .options = (const char *const[]){NULL},
    .open = capture_open,
    .close = capture_close,
    .wait = mr_input_wait,
    .source = &mr_input_ops,
};
