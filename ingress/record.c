/* The source record:PATH, which replays what the sink of that name saved. */
#include "input.h"

#include <millrace/frame.h>
#include <millrace/packet.h>
#include <transport/file/record.h>

#include <inttypes.h>

_Static_assert(MR_RECORD_MAX_PARTS == MR_MAX_PARTS, "any message can be recorded and replayed");

struct record_reader {
    struct mr_input input;
    struct mr_record_parser parser;
    struct mr_part parts[2 * MR_RECORD_MAX_PARTS]; /* the batch's, and space for any message */
};

static int record_check(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct mr_record_parser parser = {0};
    struct mr_message message;
    int64_t rc = mr_record_parse(&parser, bytes, size, NULL, &message);
    if (rc == 0)
        return mr_record_end(&parser, bytes, size);
    if (rc < 0)
        return (int)rc;
    if (size >= MR_RECORD_HEADER_BYTES + MR_RECORD_HEAD_BYTES) {
        uint64_t tag = mr_record_tag(bytes + MR_RECORD_HEADER_BYTES);
        endpoint->format.has_frames = MR_IS_START_OR_END(tag) || MR_IS_FRAME(tag);
    }
    return 0;
}

static int64_t record_take(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct record_reader *reader = endpoint->self;
    for (size_t at = 0, part_count = 0;;) {
        struct mr_message message;
        int64_t used = mr_record_parse(&reader->parser, bytes + at, size - at,
                                       reader->parts + part_count, &message);
        if (used <= 0)
            return used < 0 ? used : (int64_t)at;
        at += (size_t)used;
        if (reader->parser.lost_an_end)
            mr_endpoint_lose(endpoint, 0,
                             "a recording is cut short at offset %" PRIu64 ", where another begins",
                             reader->parser.offset - (uint64_t)used);
        if (message.tag & MR_PACKET && !endpoint->packet_tag)
            endpoint->packet_tag = message.tag;
        if (message.part_count)
            mr_input_add(endpoint, message);
        else if (message.size)
            mr_input_refuse(endpoint, message.size);
        part_count += message.part_count;
        if (part_count > MR_RECORD_MAX_PARTS) {
            mr_input_deliver(endpoint);
            part_count = 0;
        }
    }
}

static int record_end(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    return mr_record_end(&((struct record_reader *)endpoint->self)->parser, bytes, size);
}

static int record_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_input_format format = {"message", record_check, record_take, record_end};
    endpoint->format.has_packets = true;
    int rc = mr_input_open(endpoint, spec, &format, sizeof(struct record_reader));
    if (rc == 0)
        ((struct record_reader *)endpoint->self)->parser.limit_bytes =
            endpoint->run->settings.max_message_bytes;
    return rc;
}

const struct mr_kind mr_record_source = {
    .name = "record",
    .argument = "PATH, or record:- for standard input",
    .options = (const char *const[]){NULL},
    .open = record_open,
    .close = mr_input_close,
    .wait = mr_input_wait,
    .source = &mr_input_ops,
};
