/* For lines:PATH each line is a message, less its newline. For raw:PATH each block of size= bytes
 * is one, and so is what is left at the end. */
#include "input.h"

#include <transport/file/magic.h>

#include <inttypes.h>

#define DEFAULT_BLOCK_BYTES (64U << 10)

struct line_reader {
    struct mr_input input;
    size_t searched_bytes;  /* of the unfinished line */
    uint64_t skipped_bytes; /* of it, once it is past the limit */
};

struct raw_reader {
    struct mr_input input;
    size_t block_bytes;
};

static int lines_check(const uint8_t *bytes, size_t size)
{
    const char *description = mr_magic_describe(bytes, size);
    if (!description)
        return 0;
    return mr_fail(MR_EINVAL,
                   "it looks like %s; to cut it into lines as it is, add the option "
                   "verbatim",
                   description);
}

static void add_line(struct mr_port *port, const uint8_t *line, size_t size)
{
    struct line_reader *reader = port->self;
    if (reader->skipped_bytes + size > port->pipeline->settings.max_message_bytes)
        mr_input_refuse(port, reader->skipped_bytes + size);
    else
        mr_input_add(port, (struct mr_message){.data = line, .size = size});
    reader->skipped_bytes = 0;
}

static int64_t lines_take(struct mr_port *port, const uint8_t *bytes, size_t size)
{
    struct line_reader *reader = port->self;
    bool is_start = reader->input.count == 0 && reader->skipped_bytes == 0;
    int rc = is_start && !reader->input.is_verbatim ? lines_check(bytes, size) : 0;
    if (rc < 0)
        return rc;
    const uint8_t *line = bytes, *from = bytes + reader->searched_bytes, *end = bytes + size;
    for (const uint8_t *newline; (newline = memchr(from, '\n', (size_t)(end - from)));) {
        add_line(port, line, (size_t)(newline - line));
        line = from = newline + 1;
    }
    size_t rest = (size_t)(end - line);
    if (reader->skipped_bytes + rest > port->pipeline->settings.max_message_bytes) {
        reader->skipped_bytes += rest;
        rest = 0;
    }
    reader->searched_bytes = rest;
    return (int64_t)(size - rest);
}

static int lines_end(struct mr_port *port, const uint8_t *bytes, size_t size)
{
    if (size || ((struct line_reader *)port->self)->skipped_bytes)
        add_line(port, bytes, size);
    return 0;
}

static int lines_open(struct mr_port *port, const struct mr_spec *spec)
{
    static const struct mr_input_format format = {"line", lines_check, lines_take, lines_end};
    return mr_input_open(port, spec, &format, sizeof(struct line_reader));
}

static int64_t raw_take(struct mr_port *port, const uint8_t *bytes, size_t size)
{
    size_t block_bytes = ((struct raw_reader *)port->self)->block_bytes, used = 0;
    for (; size - used >= block_bytes; used += block_bytes)
        mr_input_add(port, (struct mr_message){.data = bytes + used, .size = block_bytes});
    return (int64_t)used;
}

static int raw_end(struct mr_port *port, const uint8_t *bytes, size_t size)
{
    if (size)
        mr_input_add(port, (struct mr_message){.data = bytes, .size = size});
    return 0;
}

static int raw_open(struct mr_port *port, const struct mr_spec *spec)
{
    static const struct mr_input_format format = {"block", NULL, raw_take, raw_end};
    uint64_t limit = port->pipeline->settings.max_message_bytes;
    uint64_t size = mr_min(DEFAULT_BLOCK_BYTES, limit);
    int rc = mr_spec_size(spec, "size", &size);
    if (rc == 0 && (size == 0 || size > limit))
        rc = mr_fail(MR_EINVAL,
                     "size: %" PRIu64 " is not from 1 to %" PRIu64 ", the max-message option", size,
                     limit);
    rc = rc < 0 ? rc : mr_input_open(port, spec, &format, sizeof(struct raw_reader));
    if (rc == 0)
        ((struct raw_reader *)port->self)->block_bytes = size;
    return rc;
}

const struct mr_kind mr_lines_source = {
    .name = "lines",
    .argument = "PATH, or lines:- for standard input",
    .options = (const char *const[]){"verbatim", NULL},
    .open = lines_open,
    .close = mr_input_close,
    .wait = mr_input_wait,
    .source = &mr_input_ops,
};

const struct mr_kind mr_raw_source = {
    .name = "raw",
    .argument = "PATH, or raw:- for standard input",
    .options = (const char *const[]){"size", "verbatim", NULL},
    .open = raw_open,
    .close = mr_input_close,
    .wait = mr_input_wait,
    .source = &mr_input_ops,
};
