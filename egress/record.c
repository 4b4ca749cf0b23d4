/* The sink record:PATH, which saves whole messages for the source of that name. */
#include "output.h"

#include <transport/file/record.h>

/* The rest is for reading a file that is appended to. */
struct record_writer {
    struct mr_output output;
    struct mr_record_parser parser;
    struct mr_part parts[MR_RECORD_MAX_PARTS];
};

static int prepare(struct mr_endpoint *endpoint)
{
    int rc = mr_sink_require_one_type(endpoint);
    if (rc == 0)
        rc = mr_sink_require_typed_sources(endpoint);
    return rc < 0 ? rc : mr_output_refuse_terminal(endpoint);
}

static size_t put_header(struct mr_endpoint *endpoint, uint8_t *to, bool is_empty)
{
    (void)is_empty;
    return mr_record_put_header(to, &endpoint->format);
}

static size_t put_trailer(uint8_t *to, uint64_t count)
{
    mr_record_put_end(to, count);
    return MR_RECORD_HEAD_BYTES;
}

static int64_t parse(void *endpoint, const uint8_t *bytes, size_t size)
{
    struct record_writer *writer = ((struct mr_endpoint *)endpoint)->self;
    struct mr_message message;
    writer->parser.limit_bytes = UINT64_MAX;
    return mr_record_parse(&writer->parser, bytes, size, writer->parts, &message);
}

/* Returns whether the file begins with a whole header. */
static bool read_header(const struct mr_tail *tail, struct mr_format *format)
{
    struct mr_record_parser parser = {0};
    struct mr_message message;
    int64_t used = mr_record_parse(&parser, tail->first, tail->first_size, NULL, &message);
    *format = parser.format;
    return used > 0;
}

static bool is_whole(const struct mr_tail *tail)
{
    struct mr_format format;
    return read_header(tail, &format) && mr_record_is_end(tail->last);
}

/* The old recording is ended, and a new one follows it. A replay would stop where the format
 * changes. */
static int resume(struct mr_endpoint *endpoint, struct mr_tail *tail)
{
    struct mr_format saved;
    if (read_header(tail, &saved) && !mr_record_is_same_format(&saved, &endpoint->format))
        return mr_fail(MR_EINVAL, "it holds %s %s, and the stream has another type, shape or rate",
                       mr_element_name(saved.element), saved.element ? "samples" : "messages");
    struct mr_record_parser *parser = &((struct record_writer *)endpoint->self)->parser;
    if (parser->is_open)
        tail->patch_size = put_trailer(tail->patch, parser->messages - parser->earlier_messages);
    *parser = (struct mr_record_parser){0};
    return 0;
}

static int record_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_output_format format = {prepare, put_header, put_trailer,
                                                   .parser = {parse, is_whole}, resume};
    return mr_output_open(endpoint, spec, &format, sizeof(struct record_writer));
}

static int record_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    uint8_t *place;
    int rc = mr_output_reserve(endpoint, mr_record_message_bytes(message), &place);
    if (rc > 0)
        mr_record_put_message(place, message);
    return rc;
}

const struct mr_kind mr_record_sink = {
    .name = "record",
    .argument = "PATH, or record:- for standard output",
    .options = (const char *const[]){"append", "overwrite", NULL},
    .open = record_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink = MR_OUTPUT_OPS(record_send),
};
