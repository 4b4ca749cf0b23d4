/* The life of a sink's file: it is opened, emptied or continued, rotated and closed. */
#include "output.h"

#include <transport/file/magic.h>

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define MAGIC_BYTES 4

static int read_options(struct mr_output *output, const struct mr_spec *spec)
{
    int rc = mr_spec_part(spec, &output->part);
    if (rc == 0)
        rc = mr_spec_flag(spec, "append", &output->asks_to_append);
    if (rc == 0)
        rc = mr_spec_flag(spec, "overwrite", &output->asks_to_overwrite);
    if (rc == 0)
        rc = mr_spec_flag(spec, "verbatim", &output->is_verbatim);
    if (rc == 0 && output->asks_to_append && output->asks_to_overwrite)
        return mr_fail(MR_EINVAL, "it has both append and overwrite; choose one");
    return rc;
}

int mr_output_open(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                   const struct mr_output_format *format, size_t self_bytes)
{
    struct mr_output *output = endpoint->self = calloc(1, self_bytes);
    if (!output)
        return mr_fail(MR_ENOMEM, "no memory");
    output->format = format;
    output->filling = &output->pages[0];
    output->writing = &output->pages[1];
    int rc = read_options(output, spec);
    if (rc < 0)
        return rc;
    bool keeps_bytes = output->is_verbatim && strcmp(spec->kind, "raw") == 0;
    int codec = keeps_bytes ? MR_PLAIN : mr_codec_of_path(spec->argument, spec->kind, true);
    rc = codec > 0 ? mr_encoder_open(&output->encoder, (enum mr_codec)codec) : codec;
    if (rc < 0)
        return rc;
    rc = mr_channel_open(&output->channel, endpoint, spec->argument);
    /* A terminal that is opened by name may be a serial port. */
    output->is_terminal = rc == 0 && !output->is_verbatim && !output->channel.is_ours &&
                          output->channel.fd >= 0 && isatty(output->channel.fd);
    return rc;
}

/* After a run the channel is closed already. So only a start that failed leaves one to discard. */
void mr_output_close(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    mr_channel_discard(&output->channel);
    mr_channel_close(&output->channel);
    mr_encoder_close(&output->encoder);
    mr_pages_free(output);
    free(output);
}

void mr_output_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct mr_output *)endpoint->self)->channel, stop_fd, deadline_ns);
}

const char *mr_output_absence(struct mr_endpoint *endpoint)
{
    const struct mr_output *output = endpoint->self;
    return output->channel.fd < 0 ? "nothing has opened the pipe for reading yet" : NULL;
}

struct mr_part mr_output_part(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct mr_output *output = endpoint->self;
    return mr_choose_part(output->part, endpoint, message);
}

int mr_output_refuse_terminal(struct mr_endpoint *endpoint)
{
    if (!((struct mr_output *)endpoint->self)->is_terminal)
        return 0;
    return mr_fail(MR_EINVAL,
                   "binary output is not sent to a terminal; redirect it, or name a file");
}

/* ---- Appending ---- */

/* A run never erases what it could not make again. */
static bool appends(const struct mr_endpoint *endpoint)
{
    const struct mr_output *output = endpoint->self;
    if (output->asks_to_append || output->asks_to_overwrite)
        return output->asks_to_append;
    return mr_sink_takes_dead_letters(endpoint) || mr_endpoint_has_live_source(endpoint);
}

/* A file in which nothing is whole may be cut only if it is the start of one of ours. */
static int check_torn_header(struct mr_endpoint *endpoint, const struct mr_tail *tail)
{
    const struct mr_output *output = endpoint->self;
    uint8_t header[MR_MAX_HEADER_BYTES];
    output->format->put_header(endpoint, header, true);
    if (memcmp(header, tail->first, mr_min(tail->first_size, MAGIC_BYTES)) == 0)
        return 0;
    return mr_magic_refuse("a file of this kind", tail->first, tail->first_size);
}

static int examine(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    const struct mr_output_format *format = output->format;
    struct mr_tail *tail = &output->tail;
    int rc = mr_tail_read(tail, &output->channel, output->encoder.codec, &format->parser, endpoint);
    if (rc == 0 && tail->size && tail->whole_bytes == 0 && format->put_header)
        rc = check_torn_header(endpoint, tail);
    if (rc == 0 && tail->size)
        rc = format->resume(endpoint, tail);
    output->lacks_header = rc == 0;
    if (rc == MR_EINVAL)
        return mr_fail(rc, "cannot append to it: %s; move the file away, or add overwrite",
                       mr_last_error());
    return rc < 0 ? rc : 0;
}

static int continue_file(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    struct mr_tail *tail = &output->tail;
    if (tail->whole_bytes < tail->size)
        mr_endpoint_note(endpoint,
                         "it ended in %" PRIu64 " bytes of a torn message, which are removed",
                         tail->size - tail->whole_bytes);
    else if (tail->patch_size || tail->zero_bytes || tail->is_in_member)
        mr_endpoint_note(endpoint, "it was left unfinished, and its end is mended");
    int rc = tail->stored_bytes ? mr_tail_mend(tail, &output->channel, &output->encoder) : 0;
    if (rc < 0)
        return rc;
    if (tail->stored_bytes)
        mr_endpoint_note(endpoint, "appending to its %" PRIu64 " bytes", tail->stored_bytes);
    mr_pages_begin_file(endpoint, tail->stored_bytes);
    return 0;
}

/* ---- Starting, rotating and finishing ---- */

static int prepare(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    int rc = output->format->prepare ? output->format->prepare(endpoint) : 0;
    if (rc < 0)
        return rc;
    rc = mr_channel_create(&output->channel, endpoint);
    if (rc < 0)
        return rc;
    output->lacks_header = true;
    return mr_channel_is_named_file(&output->channel) && appends(endpoint) ? examine(endpoint) : 0;
}

int mr_output_start(struct mr_endpoint *endpoint, bool is_final)
{
    struct mr_output *output = endpoint->self;
    if (!is_final)
        return prepare(endpoint);
    if (!mr_channel_is_named_file(&output->channel))
        mr_channel_follow_end(&output->channel);
    else if (!appends(endpoint) && mr_channel_cut(&output->channel, 0) < 0)
        return MR_EINVAL;
    return continue_file(endpoint);
}

static int move_to(struct mr_endpoint *endpoint, struct mr_channel *next)
{
    struct mr_output *output = endpoint->self;
    int rc = mr_pages_end_file(endpoint, MR_NEVER);
    if (rc < 0) {
        mr_channel_close(next);
        return rc;
    }
    rc = mr_channel_close(&output->channel);
    output->channel = *next;
    if (rc == 0)
        rc = examine(endpoint);
    if (rc < 0)
        return rc;
    return continue_file(endpoint);
}

/* Nothing is lost by writing on in the old file while the new one cannot be opened. */
int mr_output_reopen(struct mr_endpoint *endpoint)
{
    struct mr_output *output = endpoint->self;
    if (!mr_channel_is_named_file(&output->channel))
        return 0;
    mr_endpoint_clear_problem(endpoint);
    int rc = mr_channel_was_replaced(&output->channel);
    if (rc == 0)
        return 0;
    struct mr_channel next = {.fd = -1};
    if (rc < 0 || mr_channel_open_successor(&next, &output->channel) < 0) {
        mr_endpoint_set_problem(endpoint, "%s; it writes on in the file that had this name",
                                mr_last_error());
        mr_channel_close(&next);
        return 0;
    }
    rc = move_to(endpoint, &next);
    output->has_failed = rc < 0;
    return rc;
}

static void check_not_deleted(struct mr_endpoint *endpoint)
{
    const struct mr_output *output = endpoint->self;
    struct stat file;
    if (mr_channel_is_named_file(&output->channel) && output->file_messages &&
        !endpoint->must_reopen && mr_channel_stat(&output->channel, &file) == 0 &&
        file.st_nlink == 0)
        mr_endpoint_lose(endpoint, 0, "the file was deleted while it was written");
}

/* A slow reader that has been waited for so far is waited for to the end. */
static uint64_t ending_deadline_ns(const struct mr_endpoint *endpoint, uint64_t deadline_ns)
{
    const struct mr_output *output = endpoint->self;
    if (output->channel.fd >= 0 && endpoint->full == MR_FULL_BLOCK && deadline_ns > mr_clock_ns())
        return MR_NEVER;
    return deadline_ns;
}

uint64_t mr_output_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc)
{
    struct mr_output *output = endpoint->self;
    check_not_deleted(endpoint);
    bool has_ending = output->format->put_header || output->encoder.codec != MR_PLAIN;
    int ending_rc = 0;
    if (has_ending && !output->has_failed)
        ending_rc = mr_pages_end_file(endpoint, ending_deadline_ns(endpoint, deadline_ns));
    uint64_t unsent = mr_pages_abandon(endpoint);
    *rc = mr_channel_close(&output->channel);
    if (*rc == 0)
        *rc = ending_rc;
    return unsent;
}
