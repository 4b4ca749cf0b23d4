#include "output.h"

#include <stdlib.h>

#define PAGE_BYTES (256U << 10)
#define DISK_GRACE_NS MR_SECOND

bool mr_has_suffix(const char *path, const char *suffix)
{
    size_t length = strlen(path), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(path + length - suffix_length, suffix) == 0;
}

int mr_output_open(struct mr_port *port, const struct mr_spec *spec, size_t self_bytes)
{
    if (mr_has_suffix(spec->argument, ".gz"))
        return mr_fail(MR_EINVAL, "a sink does not compress; pipe %s:- through gzip", spec->kind);
    struct mr_output *output = port->self = calloc(1, self_bytes);
    if (!output)
        return mr_fail(MR_ENOMEM, "no memory");
    output->filling = &output->pages[0];
    output->writing = &output->pages[1];
    int rc = mr_spec_part(spec, &output->part.index);
    return rc < 0 ? rc : mr_channel_open(&output->channel, port, spec->argument);
}

void mr_output_close(struct mr_port *port)
{
    struct mr_output *output = port->self;
    mr_channel_close(&output->channel);
    free(output->pages[0].data);
    free(output->pages[1].data);
    free(output);
}

void mr_output_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct mr_output *)port->self)->channel, stop_fd, deadline_ns);
}

const char *mr_output_absence(struct mr_port *port)
{
    const struct mr_output *output = port->self;
    return output->channel.fd < 0 ? "nothing has opened the pipe for reading yet" : NULL;
}

int mr_output_start(struct mr_port *port, bool is_final)
{
    struct mr_channel *channel = &((struct mr_output *)port->self)->channel;
    return is_final ? mr_channel_empty(channel) : mr_channel_create(channel, port);
}

/* ---- Writing ---- */

static uint64_t unwritten_messages(const struct mr_output *output)
{
    const struct mr_output_page *page = output->writing;
    uint32_t low = 0, high = page->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (page->ends[middle] <= page->written)
            low = middle + 1;
        else
            high = middle;
    }
    return page->count - low + output->filling->count;
}

/* Returns 0 once all is written, or MR_EAGAIN. */
static int write_pages(struct mr_output *output)
{
    for (;;) {
        struct mr_output_page *page = output->writing;
        if (page->written == page->size) {
            if (output->filling->size == 0)
                return 0;
            page->size = page->written = page->count = 0;
            output->writing = output->filling;
            output->filling = page;
            continue;
        }
        int64_t moved = mr_channel_transfer(&output->channel, page->data + page->written,
                                            page->size - page->written);
        if (moved < 0) {
            output->has_failed = moved != MR_EAGAIN;
            return (int)moved;
        }
        page->written += (size_t)moved;
    }
}

int64_t mr_output_flush(struct mr_port *port)
{
    int rc = write_pages(port->self);
    return rc == MR_EAGAIN ? (int64_t)unwritten_messages(port->self) : rc;
}

uint64_t mr_output_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    (void)deadline_ns;
    struct mr_output *output = port->self;
    output->writing->written += mr_channel_cancel(&output->channel);
    *rc = mr_channel_close(&output->channel);
    return unwritten_messages(output);
}

/* A disk is given a moment even in an abort, so that the file is left whole. */
static uint64_t soonest_deadline_ns(const struct mr_output *output)
{
    return mr_clock_ns() + (output->channel.is_regular ? DISK_GRACE_NS : 0);
}

/* A slow reader that has been waited for so far is waited for to the end. */
static uint64_t ending_deadline_ns(const struct mr_port *port, uint64_t deadline_ns)
{
    const struct mr_output *output = port->self;
    if (output->channel.fd >= 0 && port->full == MR_FULL_BLOCK && deadline_ns > mr_clock_ns())
        return MR_NEVER;
    return mr_max(deadline_ns, soonest_deadline_ns(output));
}

static int write_pages_by(struct mr_port *port, uint64_t deadline_ns)
{
    struct mr_output *output = port->self;
    int rc;
    while ((rc = write_pages(output)) == MR_EAGAIN) {
        bool is_halting = port->pipeline->phase >= MR_HALTING;
        if (is_halting)
            deadline_ns = mr_min(deadline_ns, soonest_deadline_ns(output));
        if (mr_clock_ns() >= deadline_ns) {
            const char *absence = mr_output_absence(port);
            return mr_fail(MR_EDEADLINE, "cannot end the file: %s",
                           absence ? absence : "its last bytes were not taken in time");
        }
        mr_output_wait(port, is_halting ? -1 : port->pipeline->halting.fd, deadline_ns);
    }
    return rc;
}

uint64_t mr_output_finish_with(struct mr_port *port, const void *bytes, size_t size,
                               uint64_t deadline_ns, int *rc)
{
    const struct mr_output *output = port->self;
    deadline_ns = ending_deadline_ns(port, deadline_ns);
    int ending_rc = output->has_failed ? MR_EIO : write_pages_by(port, deadline_ns);
    ending_rc = ending_rc < 0 ? ending_rc : mr_output_put(port, bytes, size);
    ending_rc = ending_rc < 0 ? ending_rc : write_pages_by(port, deadline_ns);
    uint64_t unsent = mr_output_finish(port, deadline_ns, rc);
    *rc = *rc < 0 ? *rc : ending_rc;
    return unsent;
}

/* ---- Filling ---- */

static bool has_space(const struct mr_output_page *page, size_t size)
{
    return page->size == 0 || (page->size + size <= PAGE_BYTES && page->count < MR_PAGE_MESSAGES);
}

/* An empty page takes a message of any size. It keeps what space suits the next of that size. */
static int extend(struct mr_output_page *page, size_t size, uint8_t **place)
{
    size_t capacity = mr_max(size, PAGE_BYTES);
    if (page->size == 0 && (page->capacity < capacity || page->capacity > 16 * capacity)) {
        free(page->data);
        page->data = malloc(capacity);
        page->capacity = page->data ? capacity : 0;
        if (!page->data)
            return mr_fail(MR_ENOMEM, "no memory for a message of %zu bytes", size);
    }
    *place = page->data + page->size;
    page->size += size;
    return 0;
}

int mr_output_reserve(struct mr_port *port, size_t size, uint8_t **place)
{
    struct mr_output *output = port->self;
    if (!has_space(output->filling, size)) {
        int64_t rc = mr_output_flush(port);
        if (rc < 0 || !has_space(output->filling, size))
            return rc < 0 ? (int)rc : 0;
    }
    struct mr_output_page *page = output->filling;
    int rc = extend(page, size, place);
    if (rc < 0)
        return rc;
    page->ends[page->count++] = (uint32_t)page->size;
    return 1;
}

int mr_output_put(struct mr_port *port, const void *bytes, size_t size)
{
    uint8_t *place;
    int rc = extend(((struct mr_output *)port->self)->filling, size, &place);
    if (rc == 0)
        memcpy(place, bytes, size);
    return rc;
}

struct mr_part mr_output_part(struct mr_port *port, const struct mr_message *message)
{
    struct mr_output *output = port->self;
    return mr_choose_part(&output->part, port, message);
}
