/* Captures. The first byte of an input gives the size of the pieces, and says whether to mend the
 * closing size of each pcapng block, which chance would seldom get right. */
#include "pieces.h"

#include <transport/file/capture.h>

#define MEND 0x80

static struct mr_capture_parser parser;

/* What was read can be written, and reads the same again. */
static void check_round_trip(const struct mr_capture_format *format, const struct mr_message *sent,
                             uint64_t time_ns)
{
    struct mr_packet packet = {
        sent->data, (uint32_t)sent->size, MR_PACKET_LENGTH(sent->tag), time_ns, 0, false};
    size_t size =
        format->section_bytes + format->interface_bytes + format->packet_bytes(packet.size);
    uint8_t *file = malloc(size), *to = format->put_section(parser.order, file);
    to = format->put_interface(parser.order, to, MR_PACKET_LINK_TYPE(sent->tag), packet.size);
    require(format->put_packet(parser.order, to, &packet) == file + size);
    struct mr_capture_parser second = {0};
    struct mr_message got = {0};
    while (second.offset < size)
        require(mr_capture_parse(&second, file + second.offset, size - second.offset, &got) > 0);
    require(got.data && got.size == sent->size && memcmp(got.data, sent->data, got.size) == 0);
    require(got.time_ns == time_ns);
    require(got.tag ==
            mr_capture_tag(packet.length, MR_PACKET_LINK_TYPE(sent->tag), 0, parser.order));
    mr_capture_parser_free(&second);
    free(file);
}

static int64_t parse(const uint8_t *bytes, size_t size)
{
    struct mr_message packet;
    int64_t used = mr_capture_parse(&parser, bytes, size, &packet);
    if (used <= 0 || !packet.data)
        return used;
    require((const uint8_t *)packet.data + packet.size <= bytes + used && packet.time_ns != 0);
    tell(packet.data, packet.size);
    tell_number(packet.tag);
    tell_number(packet.time_ns);
    check_round_trip(&mr_pcapng_format, &packet, packet.time_ns - (packet.time_ns == MR_TIME_ZERO));
    check_round_trip(&mr_pcap_format, &packet, packet.time_ns >> 3 | 1);
    return used;
}

static int end(const uint8_t *bytes, size_t size)
{
    int rc = mr_capture_end(&parser, bytes, size);
    mr_capture_parser_free(&parser);
    parser = (struct mr_capture_parser){0};
    return rc;
}

static void mend(uint8_t *bytes, size_t size)
{
    for (size_t at = 0, total; size - at >= 12; at += total) {
        total = mr_get32(bytes[at + 4] ? MR_LITTLE_ENDIAN : MR_BIG_ENDIAN, bytes + at + 4);
        if (total < 12 || total > size - at)
            return;
        memcpy(bytes + at + total - 4, bytes + at + 4, 4);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size-- == 0)
        return 0;
    uint8_t *bytes = copy_of(data + 1, size);
    if (data[0] & MEND)
        mend(bytes, size);
    compare_cuts((struct target){parse, end}, bytes, size, 1 + data[0] % MEND);
    free(bytes);
    return 0;
}
