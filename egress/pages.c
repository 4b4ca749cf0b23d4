/* Gathers a file sink's messages in pages, and writes those: after a header where the file needs
 * one, and compressed where its name says so. */
#include "output.h"

#include <stdlib.h>

#define PAGE_BYTES (256U << 10)
#define MEMBER_BYTES (4U << 20) /* about the most that is compressed again after a crash */
#define DISK_GRACE_NS MR_SECOND
#define PIPE_GRACE_NS (100 * MR_MS)

static void free_page(struct mr_output_page *page)
{
    if (page->data)
        free(page->data - MR_MAX_HEADER_BYTES);
    page->data = NULL;
    page->capacity = 0;
}

void mr_pages_free(struct mr_output *output)
{
    free_page(&output->pages[0]);
    free_page(&output->pages[1]);
}

/* An empty page takes a message of any size. It keeps what space suits the next of that size. */
static int fit_page(struct mr_output_page *page, size_t size)
{
    size_t capacity = mr_max(size, PAGE_BYTES);
    if (page->size || (page->capacity >= capacity && page->capacity <= 16 * capacity))
        return 0;
    free_page(page);
    uint8_t *memory = malloc(MR_MAX_HEADER_BYTES + capacity + MR_MAX_TRAILER_BYTES);
    if (!memory)
        return mr_fail(MR_ENOMEM, "no memory for a message of %zu bytes", size);
    page->data = memory + MR_MAX_HEADER_BYTES;
    page->capacity = capacity;
    return 0;
}

/* ---- From a page to the bytes that are stored ---- */

static void save_header(struct mr_endpoint *endpoint, bool is_empty)
{
    struct mr_output *output = endpoint->self;
    if (output->format->put_header)
        output->header_size = output->format->put_header(endpoint, output->header, is_empty);
}

void mr_pages_begin_file(struct mr_endpoint *endpoint, uint64_t file_bytes)
{
    struct mr_output *output = endpoint->self;
    output->file_bytes = file_bytes;
    output->file_messages = 0;
    save_header(endpoint, false);
}

/* A file that logrotate's copytruncate has emptied begins again. Lines need no such care. */
static int notice_truncation(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    bool has_start = output->format->put_header || output->encoder.codec != MR_PLAIN;
    if (!has_start || !output->file_bytes || !mr_channel_is_named_file(&output->channel))
        return 0;
    struct stat file;
    int rc = mr_channel_stat(&output->channel, &file);
    if (rc < 0 || (uint64_t)file.st_size >= output->file_bytes)
        return rc;
    if (file.st_size)
        mr_endpoint_lose(
            endpoint, 0,
            "the file was truncated in the middle of a write, which spoils it; rotate it "
            "by renaming it and sending SIGHUP");
    output->file_bytes = (uint64_t)file.st_size;
    output->file_messages = 0;
    output->lacks_header = true;
    output->encoder.member_bytes = 0;
    return 0;
}

static int compress_stored(struct mr_output *output, bool is_last)
{
    struct mr_encoder *encoder = &output->encoder;
    bool ends_member = is_last || encoder->member_bytes + output->stored_size >= MEMBER_BYTES;
    int rc = mr_encoder_pack(encoder, output->stored, output->stored_size, ends_member);
    if (rc < 0)
        return rc;
    output->stored = encoder->data;
    output->stored_size = encoder->size;
    return 0;
}

/* Has the page that was being filled written next. The other must have been written. */
static int turn_page(struct mr_endpoint *endpoint, bool is_last)
{
    struct mr_output *output = endpoint->self;
    struct mr_output_page *page = output->filling;
    int rc = notice_truncation(endpoint);
    if (rc == 0)
        rc = fit_page(page, 0);
    if (rc < 0)
        return rc;
    output->filling = output->writing;
    output->filling->size = output->filling->count = 0;
    output->writing = page;

    if (is_last && output->lacks_header)
        save_header(endpoint, true);
    output->lead_bytes = output->lacks_header ? output->header_size : 0;
    output->lacks_header = false;
    output->stored = memcpy(page->data - output->lead_bytes, output->header, output->lead_bytes);
    save_header(endpoint, false);

    output->file_messages += page->count;
    if (is_last && output->format->put_trailer)
        page->size += output->format->put_trailer(page->data + page->size, output->file_messages);
    output->stored_size = output->lead_bytes + page->size;
    output->written = 0;
    return output->encoder.codec == MR_PLAIN ? 0 : compress_stored(output, is_last);
}

/* ---- Writing ---- */

/* The messages of the page being written that have left. Compressed ones leave together. */
static uint32_t written_messages(const struct mr_output *output)
{
    const struct mr_output_page *page = output->writing;
    if (output->encoder.codec != MR_PLAIN)
        return output->written == output->stored_size ? page->count : 0;
    uint32_t low = 0, high = page->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (output->lead_bytes + page->ends[middle] <= output->written)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static uint64_t unwritten_messages(const struct mr_output *output)
{
    return output->writing->count - written_messages(output) + output->filling->count;
}

static int write_stored(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    int64_t moved = mr_channel_transfer(&output->channel, output->stored + output->written,
                                        output->stored_size - output->written);
    if (moved < 0)
        return (int)moved;
    output->written += (size_t)moved;
    output->file_bytes += (uint64_t)moved;
    return output->format->update_header ? output->format->update_header(endpoint) : 0;
}

/* Returns 0 once all is written, or MR_EAGAIN. */
static int write_pages(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    int rc = 0;
    while (rc == 0) {
        if (output->written < output->stored_size)
            rc = write_stored(endpoint);
        else if (output->filling->size || (output->lacks_header && output->header_size))
            rc = turn_page(endpoint, false);
        else
            return 0;
    }
    output->has_failed = rc != MR_EAGAIN;
    return rc;
}

int64_t mr_output_flush(struct mr_endpoint *endpoint)
{
    int rc = write_pages(endpoint);
    return rc == MR_EAGAIN ? (int64_t)unwritten_messages(endpoint->self) : rc;
}

/* A disk is given a moment even in an abort, so that the file is left whole. */
static uint64_t soonest_deadline_ns(const struct mr_output *output)
{
    return mr_clock_ns() + (output->channel.is_regular ? DISK_GRACE_NS : 0);
}

static int write_pages_by(struct mr_endpoint *endpoint, uint64_t deadline_ns)
{
    struct mr_output *output = endpoint->self;
    deadline_ns = mr_max(deadline_ns, soonest_deadline_ns(output));
    int rc;
    while ((rc = write_pages(endpoint)) == MR_EAGAIN) {
        bool is_halting = endpoint->run->phase >= MR_HALTING;
        if (is_halting)
            deadline_ns = mr_min(deadline_ns, soonest_deadline_ns(output));
        if (mr_clock_ns() >= deadline_ns) {
            const char *absence = mr_output_absence(endpoint);
            return mr_fail(MR_EDEADLINE, "cannot end the file: %s",
                           absence ? absence : "its last bytes were not taken in time");
        }
        mr_output_wait(endpoint, is_halting ? -1 : endpoint->run->halting.fd, deadline_ns);
    }
    return rc;
}

int mr_pages_end_file(struct mr_endpoint *endpoint, uint64_t deadline_ns)
{
    struct mr_output *output = endpoint->self;
    int rc = write_pages_by(endpoint, deadline_ns);
    if (rc < 0)
        return rc;
    rc = turn_page(endpoint, true);
    output->has_failed = rc < 0;
    if (rc == 0)
        rc = write_pages_by(endpoint, deadline_ns);
    if (rc < 0 || !output->format->update_header)
        return rc;
    return output->format->update_header(endpoint); /* the file may have been mended, and no more */
}

/* Where the message that is partly written ends in `stored`, or 0 if there is none. */
static size_t end_of_open_message(const struct mr_output *output)
{
    const struct mr_output_page *page = output->writing;
    uint32_t index = written_messages(output);
    if (output->encoder.codec != MR_PLAIN || index == page->count)
        return 0;
    size_t start = output->lead_bytes + (index ? page->ends[index - 1] : 0);
    return output->written > start ? output->lead_bytes + page->ends[index] : 0;
}

/* A reader would take half a line for a whole one. It has stalled, so its pipe is made larger. */
static void finish_message(struct mr_endpoint *endpoint, size_t end)
{
    struct mr_output *output = endpoint->self;
    uint64_t deadline_ns = mr_max(soonest_deadline_ns(output), mr_clock_ns() + PIPE_GRACE_NS);
    output->stored_size = end;
    mr_channel_make_room(&output->channel, end - output->written);
    while (output->written < end) {
        bool is_last_try = mr_clock_ns() >= deadline_ns;
        int rc = write_stored(endpoint);
        if (rc == MR_EAGAIN && !is_last_try)
            mr_output_wait(endpoint, -1, deadline_ns);
        else if (rc < 0)
            break;
    }
    output->written += mr_channel_cancel(&output->channel);
    if (output->written < end)
        mr_endpoint_lose(endpoint, 0, "its reader stalled, and the output ends inside a message");
}

uint64_t mr_pages_abandon(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    output->written += mr_channel_cancel(&output->channel);
    size_t end = end_of_open_message(output);
    if (end && !output->has_failed)
        finish_message(endpoint, end);
    return unwritten_messages(output);
}

/* ---- Filling ---- */

static bool has_space(const struct mr_output_page *page, size_t size)
{
    return page->size == 0 || (page->size + size <= PAGE_BYTES && page->count < MR_PAGE_MESSAGES);
}

int mr_output_reserve(struct mr_endpoint *endpoint, size_t size, uint8_t **place)
{
    struct mr_output *output = endpoint->self;
    if (!has_space(output->filling, size)) {
        int64_t held = mr_output_flush(endpoint);
        if (held < 0)
            return (int)held;
        if (!has_space(output->filling, size))
            return 0;
    }
    struct mr_output_page *page = output->filling;
    int rc = fit_page(page, size);
    if (rc < 0)
        return rc;
    *place = page->data + page->size;
    page->size += size;
    page->ends[page->count++] = (uint32_t)page->size;
    return 1;
}
