/* For lines:PATH each line is a message, less its newline. The spec "-" is lines:- or raw:-,
 * whichever suits the first stage. */
#include "samples.h"

#include <transport/file/magic.h>
#include <transport/file/text.h>

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>

struct line_reader {
    struct mr_input input;
    const struct mr_encoding *encoding; /* NULL until the first bytes have told */
    size_t searched_bytes;              /* of the unfinished line */
    uint64_t skipped_bytes;             /* of it, once it is past the limit */

    /* For text that is not UTF-8: */
    iconv_t converter;
    char *converted; /* the lines of the batch */
    size_t converted_capacity, converted_size;
};

static int lines_check(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    const char *description = mr_magic_describe(bytes, size, MR_HOLDS_ANYTHING);
    if (!description || ((struct mr_input *)endpoint->self)->is_verbatim)
        return 0;
    return mr_fail(MR_EINVAL,
                   "it looks like %s; to cut it into lines as it is, add the option "
                   "verbatim",
                   description);
}

/* Returns the size of the byte order mark, or MR_EAGAIN. */
static int choose_encoding(struct line_reader *reader, const uint8_t *bytes, size_t size,
                           bool is_all)
{
    const struct mr_encoding *encoding = reader->input.is_verbatim
                                             ? mr_encoding_of(bytes, 0, true)
                                             : mr_encoding_of(bytes, size, is_all);
    if (!encoding)
        return MR_EAGAIN;
    if (encoding->unit_bytes > 1) {
        iconv_t converter = iconv_open("UTF-8", encoding->name);
        if (converter == (iconv_t)-1)
            return mr_fail(MR_EIO, "cannot convert %s: %s", encoding->name, mr_strerror(errno));
        reader->converter = converter;
    }
    reader->encoding = encoding;
    return (int)encoding->mark_bytes;
}

/* Two bytes make at most three of UTF-8. */
static int make_conversion_space(struct line_reader *reader, size_t size)
{
    size_t capacity = size / 2 * 3 + 1;
    reader->converted_size = 0;
    if (!reader->converter || capacity <= reader->converted_capacity)
        return 0;
    free(reader->converted);
    reader->converted = malloc(capacity);
    reader->converted_capacity = reader->converted ? capacity : 0;
    return reader->converted ? 0 : mr_fail(MR_ENOMEM, "no memory to convert a line");
}

static bool convert(struct line_reader *reader, struct mr_message *line)
{
    char *from = (char *)line->data, *start = reader->converted + reader->converted_size;
    char *to = start;
    size_t left = line->size, space = reader->converted_capacity - reader->converted_size;
    if (iconv(reader->converter, &from, &left, &to, &space) == (size_t)-1)
        return false;
    *line = (struct mr_message){.data = start, .size = (size_t)(to - start)};
    reader->converted_size += line->size;
    return true;
}

static void add_line(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct line_reader *reader = endpoint->self;
    struct mr_message line = {.data = bytes, .size = size};
    if (reader->skipped_bytes)
        mr_input_refuse(endpoint, reader->skipped_bytes + size);
    else if (reader->converter && !convert(reader, &line))
        mr_source_refuse(endpoint, "line %" PRIu64 ": it is not valid %s", ++reader->input.count,
                         reader->encoding->name);
    else if (line.size > endpoint->run->settings.max_message_bytes)
        mr_input_refuse(endpoint, line.size);
    else
        mr_input_add(endpoint, line);
    reader->skipped_bytes = 0;
}

static const uint8_t *find_newline(const struct line_reader *reader, const uint8_t *from,
                                   const uint8_t *end)
{
    if (reader->converter)
        return mr_find_newline(reader->encoding, from, end);
    return memchr(from, '\n', (size_t)(end - from));
}

/* It knows only the newline of UTF-8. */
static void lines_find(struct mr_found *found, const uint8_t *bytes, size_t size,
                       uint64_t most_bytes)
{
    const uint8_t *end = bytes + size, *newline = memchr(bytes, '\n', size);
    if (!newline)
        return;
    const uint8_t *line = found->begin = newline + 1;
    struct mr_message *next = found->messages, *last = next + found->capacity;
    while (next < last && (newline = memchr(line, '\n', (size_t)(end - line))) &&
           (size_t)(newline - line) <= most_bytes) {
        *next++ = (struct mr_message){.data = line, .size = (size_t)(newline - line)};
        line = newline + 1;
    }
    found->count = (size_t)(next - found->messages);
    found->end = line;
}

static int64_t lines_take(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct line_reader *reader = endpoint->self;
    bool is_start = reader->input.count == 0 && reader->skipped_bytes == 0;
    int rc = is_start ? lines_check(endpoint, bytes, size) : 0;
    if (rc < 0)
        return rc;
    int mark_bytes = reader->encoding ? 0 : choose_encoding(reader, bytes, size, false);
    if (mark_bytes < 0)
        return mark_bytes == MR_EAGAIN ? 0 : mark_bytes;
    rc = make_conversion_space(reader, size);
    if (rc < 0)
        return rc;
    size_t unit_bytes = reader->encoding->unit_bytes;
    const uint8_t *line = bytes + mark_bytes, *from = line + reader->searched_bytes;
    const uint8_t *end = bytes + size - size % unit_bytes;
    const struct mr_found *found = reader->converter ? NULL : reader->input.found;
    for (const uint8_t *newline; (newline = find_newline(reader, from, end));) {
        add_line(endpoint, line, (size_t)(newline - line));
        line = from = newline + unit_bytes;
        if (found && line == found->begin)
            line = from = mr_input_add_found(endpoint);
    }
    size_t rest = (size_t)(end - line);
    if (reader->skipped_bytes || rest / unit_bytes > endpoint->run->settings.max_message_bytes) {
        reader->skipped_bytes += rest;
        rest = 0;
    }
    reader->searched_bytes = rest;
    return end - rest - bytes;
}

/* Text with no newline at all, and CRs within it, has the line ends of the classic Mac OS. That is
 * known only at its end, when it is the one message of the batch. */
static void split_at_returns(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    if (input->is_verbatim || input->count != 1 || input->batch_count != 1)
        return;
    const char *line = input->batch->data, *end = line + input->batch->size;
    if (line == end || !memchr(line, '\r', (size_t)(end - line) - 1))
        return;
    input->count = input->batch_count = 0;
    while (line < end) {
        const char *stop = memchr(line, '\r', (size_t)(end - line));
        stop = stop ? stop : end;
        mr_input_add(endpoint, (struct mr_message){.data = line, .size = (size_t)(stop - line)});
        line = stop + (stop < end);
    }
}

static int lines_end(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct line_reader *reader = endpoint->self;
    int mark_bytes = reader->encoding ? 0 : choose_encoding(reader, bytes, size, true);
    if (mark_bytes < 0)
        return mark_bytes;
    size -= (size_t)mark_bytes;
    if (size == 0 && !reader->skipped_bytes)
        return 0;
    if (reader->input.is_cut && !reader->skipped_bytes)
        return mr_fail(MR_EINVAL, "its last line has no newline");
    int rc = make_conversion_space(reader, size);
    if (rc < 0)
        return rc;
    add_line(endpoint, bytes + mark_bytes, size);
    split_at_returns(endpoint);
    return 0;
}

static const struct mr_input_format lines_format = {"line", lines_check, lines_take, lines_end,
                                                    lines_find};

static int lines_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    return mr_input_open(endpoint, spec, &lines_format, sizeof(struct line_reader));
}

static int lines_start(struct mr_endpoint *endpoint)
{
    if (!mr_endpoint_feeds_samples(endpoint) || ((struct mr_input *)endpoint->self)->is_verbatim)
        return 0;
    return mr_fail(MR_EINVAL, "the first stage takes samples, and lines would lose each byte 0x0A "
                              "of them; use raw:");
}

static void lines_close(struct mr_endpoint *endpoint)
{
    struct line_reader *reader = endpoint->self;
    if (reader->converter)
        iconv_close(reader->converter);
    free(reader->converted);
    mr_input_close(endpoint);
}

const struct mr_kind mr_lines_source = {
    .name = "lines",
    .argument = "PATH, or lines:- for standard input",
    .options = (const char *const[]){"verbatim", "threads", "chunk", NULL},
    .open = lines_open,
    .close = lines_close,
    .wait = mr_input_wait,
    .source = &(const struct mr_source_ops){mr_input_read, mr_input_interrupt, lines_start},
};

/* ---- "-" ---- */

static int standard_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_input_format undecided = {"line"};
    size_t self_bytes = mr_max(sizeof(struct line_reader), sizeof(struct mr_sample_reader));
    return mr_input_open(endpoint, spec, &undecided, self_bytes);
}

/* It becomes one of the two before its thread passes the gate. */
static int standard_start(struct mr_endpoint *endpoint)
{
    int rc = mr_source_require_one_use(endpoint, "give --in raw:- or --in lines:-,verbatim");
    if (rc < 0)
        return rc;
    if (mr_endpoint_feeds_samples(endpoint)) {
        memcpy(endpoint->spec, "raw:-", sizeof "raw:-");
        memcpy(endpoint->name, "raw:-", sizeof "raw:-");
        return mr_raw_take_over(endpoint);
    }
    endpoint->kind = &mr_lines_source;
    ((struct mr_input *)endpoint->self)->format = &lines_format;
    return mr_input_check(endpoint);
}

const struct mr_kind mr_standard_source = {
    .name = "lines",
    .options = (const char *const[]){NULL},
    .open = standard_open,
    .close = mr_input_close,
    .source = &(const struct mr_source_ops){.start = standard_start},
};
