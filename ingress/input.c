#include "input.h"

#include <runtime/claim.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define BUFFER_BYTES (1U << 20)
#define PEEK_BYTES 4096 /* enough for gzip's header and its first tables */
#define CHECK_BYTES 64

/* ---- Opening ---- */

/* Damage is left for the run to find, which first delivers what is whole. */
static int check_gzip(const struct mr_input *input, const uint8_t *packed, size_t size)
{
    struct mr_gzip gzip;
    int rc = mr_gzip_open(&gzip);
    if (rc < 0)
        return rc;
    uint8_t bytes[CHECK_BYTES];
    mr_gzip_feed(&gzip, packed, size);
    int64_t got = mr_gzip_read(&gzip, bytes, sizeof bytes);
    if (got == CHECK_BYTES || (size < PEEK_BYTES && !gzip.is_in_member))
        rc = input->format->check(bytes, (size_t)got);
    mr_gzip_close(&gzip);
    return rc;
}

/* A wrong file is found before any output is touched. */
static int check_ahead(const struct mr_input *input)
{
    if (!input->channel.is_regular || !input->format->check || input->is_verbatim)
        return 0;
    uint8_t bytes[PEEK_BYTES];
    ssize_t got = mr_channel_peek(&input->channel, bytes, sizeof bytes);
    if (got < 0)
        return (int)got;
    size_t size = (size_t)got;
    if (mr_gzip_guess(bytes, size) == MR_GZIP_YES)
        return check_gzip(input, bytes, size);
    return input->format->check(bytes, mr_min(size, CHECK_BYTES));
}

static int resize(struct mr_input *input)
{
    size_t capacity = mr_max(2 * input->filled, BUFFER_BYTES);
    uint8_t *buffer = realloc(input->buffer, capacity);
    if (!buffer)
        return mr_fail(MR_ENOMEM, "no memory for %s %" PRIu64, input->format->unit,
                       input->count + 1);
    input->buffer = buffer;
    input->capacity = capacity;
    return 0;
}

int mr_input_open(struct mr_port *port, const struct mr_spec *spec,
                  const struct mr_input_format *format, size_t self_bytes)
{
    struct mr_input *input = port->self = calloc(1, self_bytes);
    if (!input)
        return mr_fail(MR_ENOMEM, "no memory");
    input->format = format;
    int rc = mr_spec_flag(spec, "verbatim", &input->is_verbatim);
    rc = rc < 0 ? rc : mr_channel_open(&input->channel, port, spec->argument);
    rc = rc < 0 ? rc : check_ahead(input);
    input->may_be_gzip = !input->is_verbatim;
    port->is_replayable = input->channel.is_regular;
    port->total_bytes = input->channel.total_bytes;
    return rc < 0 ? rc : resize(input);
}

void mr_input_close(struct mr_port *port)
{
    struct mr_input *input = port->self;
    if (input->late_count)
        mr_port_note(port, "%" PRIu64 " messages that had been read were refused after the stop",
                     input->late_count);
    mr_channel_close(&input->channel);
    mr_gzip_close(&input->gzip);
    free(input->packed);
    free(input->buffer);
    free(input);
}

/* ---- Handing bytes to the format ---- */

/* An abort can leave hundreds of batches in the buffer, which get one note between them. */
void mr_input_deliver(struct mr_port *port)
{
    struct mr_input *input = port->self;
    if (mr_claim_check_open(port->writer) == 0) {
        mr_source_deliver(port, input->batch, input->batch_count);
    } else {
        port->writer->refused += input->batch_count;
        input->late_count += input->batch_count;
    }
    input->batch_count = 0;
}

void mr_input_refuse(struct mr_port *port, uint64_t size)
{
    struct mr_input *input = port->self;
    mr_source_refuse(port,
                     "%s %" PRIu64 ": its %" PRIu64 " bytes are over the limit of %" PRIu64
                     "; raise the max-message option",
                     input->format->unit, ++input->count, size,
                     port->pipeline->settings.max_message_bytes);
}

/* Ends a call of the format. Delivery may replace its error, whose offsets are not those of a
 * compressed file. */
static int conclude(struct mr_port *port, int64_t rc)
{
    const struct mr_input *input = port->self;
    char reason[MR_ERROR_BYTES];
    if (rc < 0)
        snprintf(reason, sizeof reason, "%s", mr_last_error());
    mr_input_deliver(port);
    return rc < 0 ? mr_fail((int)rc, "%s%s", input->packed ? "once decompressed, " : "", reason)
                  : 0;
}

/* The buffer grows for a long message, and shrinks once they are short again. */
static int take(struct mr_port *port)
{
    struct mr_input *input = port->self;
    uint64_t first = input->count;
    int64_t taken = input->format->take(port, input->buffer, input->filled);
    int rc = conclude(port, taken);
    if (rc < 0)
        return rc;
    size_t used = (size_t)taken;
    input->filled -= used;
    if (used)
        memmove(input->buffer, input->buffer + used, input->filled);
    bool is_tight = input->capacity - input->filled < BUFFER_BYTES / 4;
    bool is_loose = input->capacity > BUFFER_BYTES && input->filled < BUFFER_BYTES / 2 &&
                    used < (input->count - first) * (BUFFER_BYTES / 8);
    return is_tight || is_loose ? resize(input) : 0;
}

static int take_the_rest(struct mr_port *port)
{
    struct mr_input *input = port->self;
    int rc = input->may_be_gzip ? take(port) : 0;
    return rc < 0 ? rc : conclude(port, input->format->end(port, input->buffer, input->filled));
}

/* ---- Reading ---- */

/* What has been read so far becomes the first of the compressed bytes. */
static int begin_gzip(struct mr_input *input)
{
    int rc = mr_gzip_open(&input->gzip);
    if (rc < 0)
        return rc;
    mr_gzip_feed(&input->gzip, input->buffer, input->filled);
    input->packed = input->buffer;
    input->buffer = NULL;
    input->filled = 0;
    return resize(input);
}

/* Takes note of bytes that the channel has read. Only the start of gzip's header is held back. */
static int receive(struct mr_port *port, size_t size)
{
    struct mr_input *input = port->self;
    port->read_bytes = input->channel.offset;
    if (input->packed) {
        mr_gzip_feed(&input->gzip, input->packed, size);
        return 0;
    }
    input->filled += size;
    enum mr_gzip_guess guess =
        input->may_be_gzip ? mr_gzip_guess(input->buffer, input->filled) : MR_GZIP_NO;
    input->may_be_gzip = guess == MR_GZIP_MAYBE;
    return guess == MR_GZIP_NO ? take(port) : guess == MR_GZIP_YES ? begin_gzip(input) : 0;
}

/* Raw samples can begin as gzip does, and then come to grief at once. */
static int blame_gzip(const struct mr_port *port, int rc)
{
    const struct mr_input *input = port->self;
    for (const char *const *option = port->kind->options; *option && !input->count; option++)
        if (strcmp(*option, "verbatim") == 0)
            return mr_fail(rc, "%s; if it is not gzip, add the option verbatim", mr_last_error());
    return rc;
}

/* Returns 1 if the compressed bytes at hand gave any more. */
static int decompress(struct mr_port *port)
{
    struct mr_input *input = port->self;
    if (!input->packed)
        return 0;
    int64_t got =
        mr_gzip_read(&input->gzip, input->buffer + input->filled, input->capacity - input->filled);
    if (got <= 0)
        return got == MR_EINVAL ? blame_gzip(port, (int)got) : (int)got;
    input->filled += (size_t)got;
    int rc = take(port);
    return rc < 0 ? rc : 1;
}

static int end(struct mr_port *port)
{
    struct mr_input *input = port->self;
    int rc = mr_gzip_end(&input->gzip);
    rc = rc < 0 ? blame_gzip(port, rc) : take_the_rest(port);
    return rc < 0 ? rc : MR_ECLOSED;
}

static int input_read(struct mr_port *port)
{
    struct mr_input *input = port->self;
    int rc = decompress(port);
    if (rc != 0)
        return rc;
    int64_t got = input->packed
                      ? mr_channel_transfer(&input->channel, input->packed, BUFFER_BYTES)
                      : mr_channel_transfer(&input->channel, input->buffer + input->filled,
                                            input->capacity - input->filled);
    if (got < 0)
        return got == MR_EAGAIN ? 0 : (int)got;
    rc = got ? receive(port, (size_t)got) : end(port);
    return rc < 0 ? rc : 1;
}

void mr_input_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct mr_input *)port->self)->channel, stop_fd, deadline_ns);
}

/* What has left a pipe cannot be read again, so it is delivered or counted. */
static int take_what_has_come(struct mr_port *port, size_t size)
{
    int rc = size ? receive(port, size) : 0;
    while (rc >= 0 && (rc = decompress(port)) > 0)
        continue;
    return rc;
}

static void input_interrupt(struct mr_port *port, bool was_quiet)
{
    struct mr_input *input = port->self;
    size_t got = mr_channel_cancel(&input->channel);
    int rc = port->is_replayable ? 0 : take_what_has_come(port, got);
    if (rc < 0)
        mr_port_fail(port, rc);
    else if (!was_quiet)
        mr_port_note(port, "stopped before the end of its input, at %s %" PRIu64,
                     input->format->unit, input->count + 1);
    else if (take_the_rest(port) < 0 && input->filled)
        mr_source_refuse(port, "%s %" PRIu64 ": only %zu bytes of it came before the stop",
                         input->format->unit, input->count + 1, input->filled);
}

const struct mr_source_ops mr_input_ops = {input_read, input_interrupt};
