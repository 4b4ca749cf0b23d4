/* What the formats pcap and pcapng share. */
#include "capture.h"

#include "magic.h"

#include <runtime/base/thread.h>

#include <inttypes.h>
#include <stdlib.h>

int mr_capture_snaplen(const struct mr_spec *spec, uint32_t most_bytes, uint32_t *out_bytes)
{
    uint64_t bytes = 0;
    int rc = mr_spec_size(spec, "snaplen", &bytes);
    if (rc == 0 && bytes > most_bytes)
        return mr_fail(MR_EINVAL, "snaplen: %" PRIu64 " is over the limit of %u", bytes,
                       most_bytes);
    *out_bytes = bytes ? (uint32_t)bytes : MR_CAPTURE_SNAP_BYTES;
    return rc;
}

static int recognise(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size)
{
    if (mr_pcap_is_header(bytes))
        parser->format = MR_CAPTURE_PCAP;
    else if (mr_pcapng_is_header(bytes))
        parser->format = MR_CAPTURE_PCAPNG;
    else
        return mr_magic_refuse("a pcap or pcapng capture", bytes, size);
    return 0;
}

int64_t mr_capture_parse(struct mr_capture_parser *parser, const uint8_t *bytes, size_t size,
                         struct mr_message *packet)
{
    packet->data = NULL;
    if (parser->format == MR_CAPTURE_UNKNOWN) {
        int rc = size < MR_MAGIC_BYTES ? 0 : recognise(parser, bytes, size);
        if (parser->format == MR_CAPTURE_UNKNOWN)
            return rc;
    }
    int64_t used = (parser->format == MR_CAPTURE_PCAP ? mr_pcap_parse : mr_pcapng_parse)(
        parser, bytes, size, packet);
    if (used > 0) {
        parser->offset += (uint64_t)used;
        parser->packets += packet->data != NULL;
    }
    return used;
}

bool mr_capture_is_packet(const struct mr_capture_parser *parser, const uint8_t *bytes, size_t size)
{
    if (size < MR_CAPTURE_GUESS_BYTES)
        return false;
    return parser->format == MR_CAPTURE_PCAP ? mr_pcap_is_packet(bytes)
                                             : mr_pcapng_is_packet(parser, bytes);
}

size_t mr_capture_guess_packet(const struct mr_capture_parser *parser, const uint8_t *bytes,
                               size_t size)
{
    if (size < MR_CAPTURE_GUESS_BYTES)
        return 0;
    return parser->format == MR_CAPTURE_PCAP ? mr_pcap_guess_packet(parser, bytes)
                                             : mr_pcapng_guess_packet(parser, bytes);
}

int mr_capture_end(const struct mr_capture_parser *parser, const uint8_t *bytes, size_t size)
{
    if (parser->format == MR_CAPTURE_UNKNOWN && size == 0)
        return mr_magic_refuse("a capture", bytes, size);
    if (parser->format == MR_CAPTURE_UNKNOWN)
        return mr_fail(MR_EINVAL, "its %zu bytes are too few for a capture", size);
    if (size == 0)
        return 0;
    return mr_fail(MR_EINVAL,
                   "the capture is cut short at offset %" PRIu64 "; its %" PRIu64
                   " whole packets end by offset %" PRIu64,
                   parser->offset + size, parser->packets, parser->offset);
}

void mr_capture_parser_free(struct mr_capture_parser *parser)
{
    free(parser->interfaces);
}

int mr_capture_add_interface(struct mr_capture_parser *parser, struct mr_interface interface)
{
    size_t count = parser->interface_count;
    if (count == MR_CAPTURE_MAX_INTERFACES)
        return mr_capture_damage(parser, "a section has over %zu interfaces", count);
    bool is_full = (count & (count - 1)) == 0; /* the table doubles */
    if (is_full) {
        void *table = realloc(parser->interfaces, mr_max(2 * count, 1) * sizeof interface);
        if (!table)
            return mr_fail(MR_ENOMEM, "no memory for an interface");
        parser->interfaces = table;
    }
    parser->interfaces[parser->interface_count++] = interface;
    parser->revision++;
    return 0;
}

/* A time that a message cannot hold becomes the nearest that it can. */
static uint64_t message_time_ns(const struct mr_interface *interface, uint64_t ticks)
{
    __int128 time_ns = (__int128)ticks * MR_SECOND / interface->ticks_per_second +
                       (__int128)interface->offset_s * MR_SECOND;
    if (time_ns <= 0)
        return MR_TIME_ZERO;
    return time_ns < MR_TIME_ZERO ? (uint64_t)time_ns : MR_TIME_ZERO - 1;
}

struct mr_message mr_capture_message(const struct mr_capture_parser *parser,
                                     struct mr_packet packet)
{
    const struct mr_interface *interface = &parser->interfaces[packet.interface];
    uint32_t number = parser->earlier_interfaces + packet.interface;
    return (struct mr_message){
        .data = packet.data,
        .size = packet.size,
        .tag = mr_capture_tag(packet.length, interface->link_type, number, parser->order),
        .time_ns = message_time_ns(interface, packet.ticks),
    };
}

int mr_capture_damage(const struct mr_capture_parser *parser, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    mr_describe_failure_v(format, arguments);
    va_end(arguments);
    return mr_fail(MR_EINVAL,
                   "the capture is damaged at offset %" PRIu64 ", after %" PRIu64 " packets: %s",
                   parser->offset, parser->packets, mr_last_error());
}
