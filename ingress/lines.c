/* The sources that read a file or a pipe. For lines:PATH each line is a message, less its newline.
 * For raw:PATH each record of size= bytes is one, and so is what is left at the end. */
#include <transport/channel.h>

#include <inttypes.h>
#include <stdlib.h>

#define BUFFER_BYTES (1U << 20)
#define BATCH 256
#define DEFAULT_RECORD_BYTES (64U << 10)

struct line_reader {
    struct mr_channel channel;
    uint8_t *buffer; /* starts with the unfinished line */
    size_t capacity, filled;
    uint64_t line;          /* its number, from 1 */
    uint64_t skipped_bytes; /* of it, once it is past the limit */
    uint64_t record_bytes;  /* 0 for lines */
};

static void lines_close(struct mr_port *port)
{
    struct line_reader *reader = port->self;
    mr_channel_close(&reader->channel);
    free(reader->buffer);
    free(reader);
}

static int lines_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct line_reader *reader = port->self = calloc(1, sizeof *reader);
    if (!reader)
        return mr_fail(MR_ENOMEM, "no memory");
    reader->line = 1;
    int rc = mr_channel_open(&reader->channel, port, spec->argument);
    port->is_replayable = reader->channel.is_regular;
    return rc;
}

static int raw_open(struct mr_port *port, const struct mr_spec *spec)
{
    uint64_t limit = port->pipeline->settings.max_message_bytes;
    uint64_t size = mr_min(DEFAULT_RECORD_BYTES, limit);
    int rc = mr_spec_size(spec, "size", &size);
    if (rc == 0 && (size == 0 || size > limit))
        rc = mr_fail(MR_EINVAL,
                     "size: %" PRIu64 " is not from 1 to %" PRIu64 ", the max-message option", size,
                     limit);
    rc = rc < 0 ? rc : lines_open(port, spec);
    if (rc == 0)
        ((struct line_reader *)port->self)->record_bytes = size;
    return rc;
}

/* Returns whether the line is within the limit; if not, it is refused. */
static bool admit(struct mr_port *port, size_t size)
{
    struct line_reader *reader = port->self;
    uint64_t bytes = reader->skipped_bytes + size,
             limit = port->pipeline->settings.max_message_bytes;
    if (bytes > limit)
        mr_source_refuse(port,
                         "line %" PRIu64 ": its %" PRIu64 " bytes are over the limit of %" PRIu64
                         "; raise the max-message option",
                         reader->line, bytes, limit);
    reader->skipped_bytes = 0;
    reader->line++;
    return bytes <= limit;
}

/* Delivers the lines that `added` more bytes complete. */
static void take_lines(struct mr_port *port, size_t added)
{
    struct line_reader *reader = port->self;
    struct mr_message lines[BATCH];
    size_t count = 0;
    uint8_t *start = reader->buffer, *from = start + reader->filled, *end = from + added, *newline;
    for (; (newline = memchr(from, '\n', (size_t)(end - from))); start = from = newline + 1) {
        lines[count] = (struct mr_message){.data = start, .size = (size_t)(newline - start)};
        count += admit(port, lines[count].size);
        if (count == BATCH) {
            mr_source_deliver(port, lines, count);
            count = 0;
        }
    }
    mr_source_deliver(port, lines, count);
    reader->filled = (size_t)(end - start);
    if (reader->skipped_bytes + reader->filled > port->pipeline->settings.max_message_bytes) {
        reader->skipped_bytes += reader->filled;
        reader->filled = 0;
    }
    if (start != reader->buffer)
        memmove(reader->buffer, start, reader->filled);
}

static void take_records(struct mr_port *port, size_t added)
{
    struct line_reader *reader = port->self;
    struct mr_message records[BATCH];
    size_t size = reader->record_bytes;
    uint8_t *start = reader->buffer;
    for (reader->filled += added; reader->filled >= size;) {
        size_t count = mr_min(reader->filled / size, BATCH);
        for (size_t i = 0; i < count; i++, start += size)
            records[i] = (struct mr_message){.data = start, .size = size};
        mr_source_deliver(port, records, count);
        reader->filled -= count * size;
        reader->line += count;
    }
    if (start != reader->buffer)
        memmove(reader->buffer, start, reader->filled);
}

static void take(struct mr_port *port, size_t added)
{
    const struct line_reader *reader = port->self;
    (reader->record_bytes ? take_records : take_lines)(port, added);
}

static void take_last_line(struct mr_port *port)
{
    struct line_reader *reader = port->self;
    struct mr_message line = {.data = reader->buffer, .size = reader->filled};
    if ((reader->filled || reader->skipped_bytes) && admit(port, line.size))
        mr_source_deliver(port, &line, 1);
}

/* The buffer grows for a long line, and shrinks after it. */
static int fit_buffer(struct line_reader *reader)
{
    bool is_tight = reader->capacity - reader->filled < BUFFER_BYTES / 4;
    bool is_loose = reader->capacity > BUFFER_BYTES && reader->filled < BUFFER_BYTES / 2 &&
                    !reader->record_bytes;
    if (!is_tight && !is_loose)
        return 0;
    size_t capacity = mr_max(2 * reader->filled, BUFFER_BYTES);
    uint8_t *buffer = realloc(reader->buffer, capacity);
    if (!buffer)
        return mr_fail(MR_ENOMEM, "no memory for line %" PRIu64, reader->line);
    reader->buffer = buffer;
    reader->capacity = capacity;
    return 0;
}

static int lines_read(struct mr_port *port)
{
    struct line_reader *reader = port->self;
    int64_t got = fit_buffer(reader);
    if (got == 0)
        got = mr_channel_transfer(&reader->channel, reader->buffer + reader->filled,
                                  reader->capacity - reader->filled);
    if (got < 0)
        return got == MR_EAGAIN ? 0 : (int)got;
    if (got > 0)
        take(port, (size_t)got);
    else
        take_last_line(port);
    return got > 0 ? 1 : MR_ECLOSED;
}

static void lines_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct line_reader *)port->self)->channel, stop_fd, deadline_ns);
}

static void lines_interrupt(struct mr_port *port, bool was_quiet)
{
    struct line_reader *reader = port->self;
    size_t got = mr_channel_cancel(&reader->channel);
    if (got && !port->is_replayable)
        take(port, got);
    if (was_quiet)
        take_last_line(port);
    else
        mr_port_note(port, "stopped before the end of its input, at %s %" PRIu64,
                     reader->record_bytes ? "record" : "line", reader->line);
}

const struct mr_kind mr_lines_source = {
    .name = "lines",
    .argument = "PATH, or lines:- for standard input",
    .options = (const char *const[]){NULL},
    .open = lines_open,
    .close = lines_close,
    .wait = lines_wait,
    .source = &(const struct mr_source_ops){lines_read, lines_interrupt},
};

const struct mr_kind mr_raw_source = {
    .name = "raw",
    .argument = "PATH, or raw:- for standard input",
    .options = (const char *const[]){"size", NULL},
    .open = raw_open,
    .close = lines_close,
    .wait = lines_wait,
    .source = &(const struct mr_source_ops){lines_read, lines_interrupt},
};
