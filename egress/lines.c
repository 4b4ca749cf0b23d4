/* The sinks that write one part of each message: lines:PATH with a newline, raw:PATH without. */
#include <transport/channel.h>

#include <stdlib.h>

#define PAGE_BYTES (256U << 10)
#define PAGE_LINES 8192

struct page {
    uint8_t *data;
    size_t capacity, size, written;
    uint32_t line_count;
    uint32_t ends[PAGE_LINES]; /* so that a failed write loses an exact number of messages */
};

/* One page is filled while the other is written. */
struct line_writer {
    struct mr_channel channel;
    int32_t part;
    struct page pages[2], *filling, *writing;
    bool is_raw, has_noted_part;
};

static void lines_close(struct mr_port *port)
{
    struct line_writer *writer = port->self;
    mr_channel_close(&writer->channel);
    free(writer->pages[0].data);
    free(writer->pages[1].data);
    free(writer);
}

static int lines_open(struct mr_port *port, const struct mr_spec *spec)
{
    struct line_writer *writer = port->self = calloc(1, sizeof *writer);
    if (!writer)
        return mr_fail(MR_ENOMEM, "no memory");
    writer->filling = &writer->pages[0];
    writer->writing = &writer->pages[1];
    int rc = mr_spec_part(spec, &writer->part);
    return rc < 0 ? rc : mr_channel_open(&writer->channel, port, spec->argument);
}

static int raw_open(struct mr_port *port, const struct mr_spec *spec)
{
    int rc = lines_open(port, spec);
    if (rc == 0)
        ((struct line_writer *)port->self)->is_raw = true;
    return rc;
}

static int lines_start(struct mr_port *port)
{
    return mr_channel_create(&((struct line_writer *)port->self)->channel, port);
}

static uint64_t unwritten_lines(const struct line_writer *writer)
{
    const struct page *page = writer->writing;
    uint32_t low = 0, high = page->line_count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (page->ends[middle] <= page->written)
            low = middle + 1;
        else
            high = middle;
    }
    return page->line_count - low + writer->filling->line_count;
}

static int64_t lines_flush(struct mr_port *port)
{
    struct line_writer *writer = port->self;
    for (;;) {
        struct page *page = writer->writing;
        if (page->written == page->size) {
            if (writer->filling->size == 0)
                return 0;
            page->size = page->written = page->line_count = 0;
            writer->writing = writer->filling;
            writer->filling = page;
            continue;
        }
        int64_t moved = mr_channel_transfer(&writer->channel, page->data + page->written,
                                            page->size - page->written);
        if (moved < 0)
            return moved == MR_EAGAIN ? (int64_t)unwritten_lines(writer) : moved;
        page->written += (size_t)moved;
    }
}

static bool has_space(const struct page *page, size_t size)
{
    return page->size == 0 || (page->size + size <= PAGE_BYTES && page->line_count < PAGE_LINES);
}

/* An empty page takes a line of any length. */
static int fit_page(struct page *page, size_t size)
{
    size_t capacity = mr_max(size, PAGE_BYTES);
    if (page->size || page->capacity == capacity)
        return 0;
    free(page->data);
    page->data = malloc(capacity);
    page->capacity = page->data ? capacity : 0;
    return page->data ? 0 : mr_fail(MR_ENOMEM, "no memory for a line of %zu bytes", size);
}

static struct mr_part chosen_part(struct mr_port *port, const struct mr_message *message)
{
    struct line_writer *writer = port->self;
    uint32_t index = (uint32_t)writer->part + (writer->part < 0 ? message->part_count : 0);
    if (index < message->part_count)
        return message->parts[index];
    if (!writer->has_noted_part)
        mr_port_note(port, "a message of %u parts has no part %d; such messages give %s",
                     message->part_count, writer->part,
                     writer->is_raw ? "no bytes" : "empty lines");
    writer->has_noted_part = true;
    return (struct mr_part){"", 0};
}

static int lines_send(struct mr_port *port, const struct mr_message *message)
{
    struct line_writer *writer = port->self;
    struct mr_part part = chosen_part(port, message);
    size_t size = part.size + !writer->is_raw;
    if (size == 0)
        return 1;
    if (!has_space(writer->filling, size)) {
        int64_t rc = lines_flush(port);
        if (rc < 0 || !has_space(writer->filling, size))
            return rc < 0 ? (int)rc : 0;
    }
    struct page *page = writer->filling;
    int rc = fit_page(page, size);
    if (rc < 0)
        return rc;
    memcpy(page->data + page->size, part.data, part.size);
    page->size += part.size;
    if (!writer->is_raw)
        page->data[page->size++] = '\n';
    page->ends[page->line_count++] = (uint32_t)page->size;
    return 1;
}

static void lines_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct line_writer *)port->self)->channel, stop_fd, deadline_ns);
}

static const char *lines_absence(struct mr_port *port)
{
    const struct line_writer *writer = port->self;
    return writer->channel.fd < 0 ? "nothing has opened the pipe for reading yet" : NULL;
}

static uint64_t lines_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    (void)deadline_ns;
    struct line_writer *writer = port->self;
    writer->writing->written += mr_channel_cancel(&writer->channel);
    *rc = mr_channel_close(&writer->channel);
    return unwritten_lines(writer);
}

const struct mr_kind mr_lines_sink = {
    .name = "lines",
    .argument = "PATH, or lines:- for standard output",
    .options = (const char *const[]){"part", NULL},
    .open = lines_open,
    .close = lines_close,
    .wait = lines_wait,
    .absence = lines_absence,
    .sink = &(const struct mr_sink_ops){lines_start, lines_send, lines_flush, lines_finish},
};

const struct mr_kind mr_raw_sink = {
    .name = "raw",
    .argument = "PATH, or raw:- for standard output",
    .options = (const char *const[]){"part", NULL},
    .open = raw_open,
    .close = lines_close,
    .wait = lines_wait,
    .absence = lines_absence,
    .sink = &(const struct mr_sink_ops){lines_start, lines_send, lines_flush, lines_finish},
};
