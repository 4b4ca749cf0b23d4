#include "record.h"

#include "bytes.h"
#include "magic.h"

#include <millrace/device.h>
#include <runtime/base/error.h>

#include <inttypes.h>
#include <math.h>
#include <zlib.h>

#define PLAIN_VERSION 1
#define TYPED_VERSION 2
#define ORDER MR_LITTLE_ENDIAN
#define MAGIC_BYTES (sizeof MR_RECORD_MAGIC - 1)
#define WORD_BYTES sizeof(uint32_t)

/* In the order of the file, where the head's own checksum follows. */
struct head {
    uint32_t part_count, payload_bytes;
    uint64_t time_ns, tag;
    uint32_t body_checksum;
};

static uint32_t checksum(const uint8_t *bytes, size_t size)
{
    return (uint32_t)crc32_z(0, bytes, size);
}

/* A header and a head each end with the checksum of the rest. */
static bool is_sealed(const uint8_t *bytes, size_t size)
{
    return mr_get32(ORDER, bytes + size - WORD_BYTES) == checksum(bytes, size - WORD_BYTES);
}

static void seal(uint8_t *bytes, size_t size)
{
    mr_put32(ORDER, bytes + size - WORD_BYTES, checksum(bytes, size - WORD_BYTES));
}

static size_t body_bytes(const struct head *head)
{
    return head->part_count * WORD_BYTES + head->payload_bytes;
}

/* ---- Reading ---- */

static int damage(const struct mr_record_parser *parser, const char *reason)
{
    return mr_fail(MR_EINVAL,
                   "the recording is damaged at offset %" PRIu64 ", after %" PRIu64 " messages: %s",
                   parser->offset, parser->messages, reason);
}

static int check_magic(const struct mr_record_parser *parser, const uint8_t *bytes, size_t size)
{
    if (size && memcmp(bytes, MR_RECORD_MAGIC, mr_min(size, MAGIC_BYTES)) == 0)
        return 0;
    return parser->offset ? damage(parser, "something else follows its end")
                          : mr_magic_refuse("a recording", bytes, size);
}

static struct mr_format get_format(const uint8_t *bytes)
{
    struct mr_format format = {.element = mr_get32(ORDER, bytes + 16),
                               .row_elements = mr_get32(ORDER, bytes + 20),
                               .sample_rate = mr_bits_double(mr_get64(ORDER, bytes + 24)),
                               .row_samples = mr_get32(ORDER, bytes + 32),
                               .image_width = mr_get16(ORDER, bytes + 40),
                               .spectrum = bytes[42],
                               .has_frames = bytes[43] != 0};
    uint32_t input_rate = mr_get32(ORDER, bytes + 36);
    memcpy(&format.input_rate, &input_rate, sizeof input_rate);
    return format;
}

/* A format is valid if it would be written so. */
static int64_t parse_format(const struct mr_record_parser *parser, const uint8_t *bytes,
                            size_t size, struct mr_format *format)
{
    uint8_t again[MR_RECORD_TYPED_HEADER_BYTES];
    if (size < sizeof again)
        return 0;
    if (!is_sealed(bytes, sizeof again))
        return damage(parser, "the header fails its checksum");
    *format = get_format(bytes);
    if (mr_record_put_header(again, format) != sizeof again ||
        memcmp(again, bytes, sizeof again) != 0)
        return damage(parser, "the header describes no possible stream");
    return sizeof again;
}

static int64_t parse_header(struct mr_record_parser *parser, const uint8_t *bytes, size_t size)
{
    if (size < MR_RECORD_HEADER_BYTES)
        return 0;
    int rc = check_magic(parser, bytes, size);
    if (rc < 0)
        return rc;
    uint32_t version = mr_get32(ORDER, bytes + MAGIC_BYTES);
    if (version != PLAIN_VERSION && version != TYPED_VERSION)
        return mr_fail(MR_EINVAL,
                       "the recording has format version %u, and only %d and %d can be read",
                       version, PLAIN_VERSION, TYPED_VERSION);
    if (!is_sealed(bytes, MR_RECORD_HEADER_BYTES))
        return damage(parser, "the header fails its checksum");
    struct mr_format format = {0};
    int64_t used = MR_RECORD_HEADER_BYTES;
    if (version == TYPED_VERSION)
        used = parse_format(parser, bytes, size, &format);
    if (used <= 0)
        return used;
    parser->format = format;
    parser->is_open = parser->has_begun = true;
    parser->earlier_messages = parser->messages;
    return used;
}

static int64_t parse_last_entry(struct mr_record_parser *parser, const struct head *head)
{
    if (head->payload_bytes || head->tag != parser->messages - parser->earlier_messages)
        return damage(parser, "its end states another number of messages");
    parser->is_open = false;
    return MR_RECORD_HEAD_BYTES;
}

static int parse_body(const struct mr_record_parser *parser, const struct head *head,
                      const uint8_t *body, struct mr_part *parts)
{
    if (checksum(body, body_bytes(head)) != head->body_checksum)
        return damage(parser, "a message fails its checksum");
    const uint8_t *payload = body + head->part_count * WORD_BYTES;
    uint64_t at = 0;
    for (uint32_t i = 0; i < head->part_count && at <= head->payload_bytes; i++) {
        parts[i] = (struct mr_part){payload + at, mr_get32(ORDER, body + i * WORD_BYTES)};
        at += parts[i].size;
    }
    return at == head->payload_bytes ? 0 : damage(parser, "a message's parts do not add up");
}

static struct head get_head(const uint8_t *bytes)
{
    return (struct head){mr_get32(ORDER, bytes), mr_get32(ORDER, bytes + 4),
                         mr_get64(ORDER, bytes + 8), mr_get64(ORDER, bytes + 16),
                         mr_get32(ORDER, bytes + 24)};
}

static int64_t parse_entry(struct mr_record_parser *parser, const uint8_t *bytes, size_t size,
                           struct mr_part *parts, struct mr_message *message)
{
    if (size < MR_RECORD_HEAD_BYTES)
        return 0;
    /* No entry begins as a header does: it would have too many parts. */
    if (memcmp(bytes, MR_RECORD_MAGIC, MAGIC_BYTES) == 0) {
        parser->lost_an_end = true;
        return parse_header(parser, bytes, size);
    }
    struct head head = get_head(bytes);
    if (!is_sealed(bytes, MR_RECORD_HEAD_BYTES))
        return damage(parser, "an entry's head fails its checksum");
    if (head.part_count == 0)
        return parse_last_entry(parser, &head);
    if (head.part_count > MR_RECORD_MAX_PARTS)
        return damage(parser, "a message has too many parts");
    if (head.payload_bytes > parser->limit_bytes) {
        message->size = head.payload_bytes;
        parser->skip_bytes = body_bytes(&head);
        return MR_RECORD_HEAD_BYTES;
    }
    if (size < MR_RECORD_HEAD_BYTES + body_bytes(&head))
        return 0;
    int rc = parse_body(parser, &head, bytes + MR_RECORD_HEAD_BYTES, parts);
    if (rc < 0)
        return rc;
    *message = (struct mr_message){.parts = parts,
                                   .part_count = head.part_count,
                                   .tag = head.tag,
                                   .time_ns = head.time_ns ? head.time_ns : MR_TIME_ZERO};
    return (int64_t)(MR_RECORD_HEAD_BYTES + body_bytes(&head));
}

static int64_t skip(struct mr_record_parser *parser, size_t size)
{
    size = mr_min(size, parser->skip_bytes);
    parser->skip_bytes -= size;
    return (int64_t)size;
}

static int64_t parse_unit(struct mr_record_parser *parser, const uint8_t *bytes, size_t size,
                          struct mr_part *parts, struct mr_message *message)
{
    if (parser->skip_bytes)
        return skip(parser, size);
    if (parser->is_open)
        return parse_entry(parser, bytes, size, parts, message);
    return parse_header(parser, bytes, size);
}

int64_t mr_record_parse(struct mr_record_parser *parser, const uint8_t *bytes, size_t size,
                        struct mr_part *parts, struct mr_message *message)
{
    *message = (struct mr_message){0};
    parser->lost_an_end = parser->has_begun = false;
    int64_t used = parse_unit(parser, bytes, size, parts, message);
    if (used > 0) {
        parser->offset += (uint64_t)used;
        parser->messages += message->part_count || message->size;
    }
    return used;
}

uint64_t mr_record_tag(const uint8_t *bytes)
{
    return get_head(bytes).tag;
}

bool mr_record_is_end(const uint8_t *bytes)
{
    return mr_get64(ORDER, bytes) == 0 && is_sealed(bytes, MR_RECORD_HEAD_BYTES);
}

int mr_record_end(const struct mr_record_parser *parser, const uint8_t *bytes, size_t size)
{
    if (!parser->is_open && parser->offset && size == 0)
        return 0;
    int rc = parser->is_open ? 0 : check_magic(parser, bytes, size);
    if (rc < 0)
        return rc;
    return mr_fail(MR_EINVAL,
                   "the recording is cut short at offset %" PRIu64 ", after %" PRIu64
                   " whole messages",
                   parser->offset + size, parser->messages - (parser->skip_bytes > 0));
}

/* ---- Writing ---- */

static double rate_or_zero(double rate)
{
    return isfinite(rate) && rate > 0 ? rate : 0;
}

/* A stage may declare anything. What means nothing is saved as unknown. */
size_t mr_record_put_header(uint8_t *to, const struct mr_format *format)
{
    uint32_t element = mr_element_parse(mr_element_name(format->element));
    double sample_rate = rate_or_zero(format->sample_rate);
    float input_rate = (float)rate_or_zero(format->input_rate);
    bool is_typed = element || format->row_elements || sample_rate > 0 || format->spectrum;
    mr_put32(ORDER, mempcpy(to, MR_RECORD_MAGIC, MAGIC_BYTES),
             is_typed ? TYPED_VERSION : PLAIN_VERSION);
    seal(to, MR_RECORD_HEADER_BYTES);
    if (!is_typed)
        return MR_RECORD_HEADER_BYTES;
    uint32_t input_rate_bits;
    memcpy(&input_rate_bits, &input_rate, sizeof input_rate);
    uint8_t *at = mr_put32(ORDER, to + MR_RECORD_HEADER_BYTES, element);
    at = mr_put32(ORDER, at, format->row_elements);
    at = mr_put64(ORDER, at, mr_double_bits(sample_rate));
    at = mr_put32(ORDER, at, format->row_samples);
    at = mr_put32(ORDER, at, input_rate_bits);
    at = mr_put16(ORDER, at, format->image_width);
    at[0] = format->spectrum;
    at[1] = format->has_frames;
    seal(to, MR_RECORD_TYPED_HEADER_BYTES);
    return MR_RECORD_TYPED_HEADER_BYTES;
}

bool mr_record_is_same_format(const struct mr_format *one, const struct mr_format *other)
{
    uint8_t first[MR_RECORD_TYPED_HEADER_BYTES], second[MR_RECORD_TYPED_HEADER_BYTES];
    size_t size = mr_record_put_header(first, one);
    return mr_record_put_header(second, other) == size && memcmp(first, second, size) == 0;
}

static void put_head(uint8_t *start, const struct head *head)
{
    uint8_t *to = mr_put32(ORDER, start, head->part_count);
    to = mr_put32(ORDER, to, head->payload_bytes);
    to = mr_put64(ORDER, to, head->time_ns);
    to = mr_put64(ORDER, to, head->tag);
    mr_put32(ORDER, to, head->body_checksum);
    seal(start, MR_RECORD_HEAD_BYTES);
}

size_t mr_record_message_bytes(const struct mr_message *message)
{
    size_t size = MR_RECORD_HEAD_BYTES;
    for (uint32_t i = 0; i < message->part_count; i++)
        size += WORD_BYTES + message->parts[i].size;
    return size;
}

void mr_record_put_message(uint8_t *to, const struct mr_message *message)
{
    struct head head = {message->part_count, 0, message->time_ns, message->tag, 0};
    uint8_t *body = to + MR_RECORD_HEAD_BYTES, *payload = body + head.part_count * WORD_BYTES;
    for (uint32_t i = 0; i < head.part_count; i++) {
        struct mr_part part = message->parts[i];
        mr_put32(ORDER, body + i * WORD_BYTES, (uint32_t)part.size);
        memcpy(payload + head.payload_bytes, part.data, part.size);
        head.payload_bytes += (uint32_t)part.size;
    }
    head.body_checksum = checksum(body, body_bytes(&head));
    put_head(to, &head);
}

void mr_record_put_end(uint8_t *to, uint64_t message_count)
{
    put_head(to, &(struct head){.tag = message_count});
}
