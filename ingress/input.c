#include "input.h"

#include <runtime/base/file.h>
#include <transport/file/chunks.h>

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#define BUFFER_BYTES (1U << 20)
#define AHEAD_BYTES 4096 /* the least that is asked for when reading ahead */
#define CHECK_BYTES 64

#define CHUNK_BYTES (512U << 10) /* with its messages, it fits a core's second cache */
#define MIN_CHUNK_BYTES 64
#define MAX_CHUNK_BYTES (64U << 20)
#define HEADROOM_BYTES (256U << 10)
#define BYTES_PER_FOUND 32 /* where messages are shorter, take() finds the rest */
#define USEFUL_THREADS 6   /* more would only wait for their turns */

/* ---- Filling the buffer ---- */

static int resize_for(struct mr_input *input, size_t size)
{
    size_t capacity = mr_max(2 * size, BUFFER_BYTES);
    uint8_t *buffer = realloc(input->buffer, capacity);
    if (!buffer)
        return mr_fail(MR_ENOMEM, "no memory for %s %" PRIu64, input->format->unit,
                       input->count + 1);
    input->buffer = buffer;
    input->capacity = capacity;
    return 0;
}

static int resize(struct mr_input *input)
{
    return resize_for(input, input->filled);
}

static bool is_tight(const struct mr_input *input)
{
    return input->capacity - input->filled < BUFFER_BYTES / 4;
}

static int append(struct mr_input *input, const uint8_t *bytes, size_t size)
{
    if (input->capacity - input->filled < size + BUFFER_BYTES / 4) {
        int rc = resize_for(input, input->filled + size);
        if (rc < 0)
            return rc;
    }
    memcpy(input->buffer + input->filled, bytes, size);
    input->filled += size;
    return 0;
}

/* Where the channel reads to. */
static uint8_t *read_place(const struct mr_input *input, size_t *size)
{
    *size = input->packed ? BUFFER_BYTES : input->capacity - input->filled;
    return input->packed ? input->packed : input->buffer + input->filled;
}

/* What has been read so far becomes the first of the compressed bytes. */
static int begin_decoding(struct mr_input *input, enum mr_codec codec)
{
    int rc = mr_decoder_open(&input->decoder, codec);
    if (rc < 0)
        return rc;
    mr_decoder_feed(&input->decoder, input->buffer, input->filled);
    input->packed = input->buffer;
    input->buffer = NULL;
    input->filled = 0;
    return resize(input);
}

/* Takes note of bytes that the channel has read, or of the end if there are none. */
static int receive(struct mr_endpoint *endpoint, size_t size)
{
    struct mr_input *input = endpoint->self;
    endpoint->read_bytes = input->channel.offset;
    input->has_ended = size == 0;
    if (input->packed) {
        mr_decoder_feed(&input->decoder, input->packed, size);
        return 0;
    }
    input->filled += size;
    int codec = input->may_be_compressed ? mr_codec_guess(input->buffer, input->filled) : MR_PLAIN;
    input->may_be_compressed = codec == MR_EAGAIN && !input->has_ended;
    if (codec > 0)
        return begin_decoding(input, (enum mr_codec)codec);
    input->has_untaken = input->filled && !input->may_be_compressed;
    return 0;
}

/* Raw samples can begin as gzip does, and then fail to decompress at once. */
static int blame_codec(const struct mr_endpoint *endpoint, int rc)
{
    const struct mr_input *input = endpoint->self;
    for (const char *const *option = endpoint->kind->options; *option && !input->count; option++)
        if (strcmp(*option, "verbatim") == 0)
            return mr_fail(rc, "%s; if it is not %s, add the option verbatim", mr_last_error(),
                           mr_codec_name(input->decoder.codec));
    return rc;
}

/* Returns 1 if the compressed bytes at hand gave any more. */
static int decompress(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    if (!input->packed)
        return 0;
    int64_t got = mr_decoder_read(&input->decoder, input->buffer + input->filled,
                                  input->capacity - input->filled);
    if (got <= 0)
        return got == MR_EINVAL ? blame_codec(endpoint, (int)got) : (int)got;
    input->filled += (size_t)got;
    input->has_untaken = true;
    return 1;
}

/* ---- Before the start ---- */

static int read_more_now(struct mr_endpoint *endpoint, size_t wanted)
{
    struct mr_input *input = endpoint->self;
    int rc = is_tight(input) ? resize(input) : 0;
    if (rc == 0)
        rc = decompress(endpoint);
    if (rc != 0)
        return rc;
    size_t size;
    uint8_t *place = read_place(input, &size);
    size = mr_min(size, mr_max(wanted, AHEAD_BYTES));
    int64_t got = mr_channel_read_now(&input->channel, endpoint, place, size);
    return got < 0 ? (int)got : receive(endpoint, (size_t)got);
}

int mr_input_read_ahead(struct mr_endpoint *endpoint, size_t size)
{
    struct mr_input *input = endpoint->self;
    while (!input->has_ended && (input->filled < size || input->may_be_compressed)) {
        int rc = read_more_now(endpoint, size - mr_min(size, input->filled));
        if (rc < 0)
            return rc;
    }
    return input->filled < size ? mr_decoder_end(&input->decoder) : 0;
}

/* The files of /proc have no size, and some lose what is read from them. Damage to compressed data
 * is left for the run to find, which first delivers what is whole. */
int mr_input_check(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    if (!input->channel.is_regular || !input->format->check || input->is_verbatim)
        return 0;
    int rc = input->channel.total_bytes ? mr_input_read_ahead(endpoint, CHECK_BYTES) : 0;
    if (rc < 0)
        return rc == MR_EINVAL ? 0 : rc;
    return input->format->check(endpoint, input->buffer, mr_min(input->filled, CHECK_BYTES));
}

int64_t mr_input_seek(struct mr_endpoint *endpoint, uint64_t size)
{
    struct mr_input *input = endpoint->self;
    if (size == 0 || size > input->channel.total_bytes)
        return 0;
    int rc = mr_input_read_ahead(endpoint, 0);
    if (rc < 0)
        return rc;
    if (input->packed || size <= input->filled)
        return 0;
    rc = mr_channel_skip(&input->channel, size - input->filled);
    if (rc < 0)
        return rc;
    input->filled = 0;
    return (int64_t)size;
}

static int read_options(struct mr_input *input, const struct mr_spec *spec)
{
    int64_t threads = 0;
    uint64_t chunk_bytes = CHUNK_BYTES;
    int rc = mr_spec_flag(spec, "verbatim", &input->is_verbatim);
    if (rc == 0)
        rc = mr_spec_integer(spec, "threads", 1, MR_MAX_CHUNK_THREADS, &threads);
    if (rc == 0)
        rc = mr_spec_size(spec, "chunk", &chunk_bytes);
    if (rc == 0 && (chunk_bytes < MIN_CHUNK_BYTES || chunk_bytes > MAX_CHUNK_BYTES))
        return mr_fail(MR_EINVAL, "chunk: %" PRIu64 " is not from %d to %u", chunk_bytes,
                       MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
    input->threads = (uint32_t)threads;
    input->chunk_bytes = chunk_bytes;
    return rc;
}

int mr_input_open(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                  const struct mr_input_format *format, size_t self_bytes)
{
    struct mr_input *input = endpoint->self = calloc(1, self_bytes);
    if (!input)
        return mr_fail(MR_ENOMEM, "no memory");
    input->format = format;
    int rc = read_options(input, spec);
    if (rc == 0 && !input->is_verbatim)
        rc = mr_codec_of_path(spec->argument, spec->kind, false);
    if (rc < 0)
        return rc;
    rc = mr_channel_open(&input->channel, endpoint, spec->argument);
    if (rc < 0)
        return rc;
    input->may_be_compressed = !input->is_verbatim;
    endpoint->is_replayable = input->channel.is_regular;
    endpoint->is_live = input->channel.is_live;
    endpoint->total_bytes = input->channel.total_bytes;
    rc = resize(input);
    if (rc < 0)
        return rc;
    return mr_input_check(endpoint);
}

void mr_input_close(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    if (input->late_count)
        mr_endpoint_note(endpoint,
                         "%" PRIu64 " messages that had been read were refused after the stop",
                         input->late_count);
    mr_channel_close(&input->channel);
    mr_decoder_close(&input->decoder);
    free(input->packed);
    free(input->buffer);
    free(input);
}

/* ---- Handing bytes to the format ---- */

/* An abort can leave hundreds of batches in the buffer, which get one note between them. */
static void deliver(struct mr_endpoint *endpoint, const struct mr_message *messages, size_t count)
{
    struct mr_input *input = endpoint->self;
    if (mr_source_is_open(endpoint)) {
        mr_source_deliver(endpoint, messages, count);
    } else {
        mr_source_count_refused(endpoint, count);
        input->late_count += count;
    }
}

void mr_input_deliver(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    deliver(endpoint, input->batch, input->batch_count);
    input->batch_count = 0;
}

const uint8_t *mr_input_add_found(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    mr_input_deliver(endpoint);
    input->count += input->found->count;
    deliver(endpoint, input->found->messages, input->found->count);
    return input->found->end;
}

void mr_input_refuse(struct mr_endpoint *endpoint, uint64_t size)
{
    struct mr_input *input = endpoint->self;
    mr_source_refuse(endpoint,
                     "%s %" PRIu64 ": its %" PRIu64 " bytes are over the limit of %" PRIu64
                     "; raise the max-message option",
                     input->format->unit, ++input->count, size,
                     endpoint->run->settings.max_message_bytes);
}

/* Ends a call of the format. Delivery may replace its error, whose offsets are not those of a
 * compressed file. */
static int conclude(struct mr_endpoint *endpoint, int64_t rc)
{
    const struct mr_input *input = endpoint->self;
    char reason[MR_ERROR_BYTES];
    if (rc < 0)
        snprintf(reason, sizeof reason, "%s", mr_last_error());
    mr_input_deliver(endpoint);
    if (rc >= 0)
        return 0;
    return mr_fail((int)rc, "%s%s", input->packed ? "once decompressed, " : "", reason);
}

/* The buffer grows for a long message, and shrinks once they are short again. */
static int take(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    uint64_t first = input->count;
    input->has_untaken = false;
    int64_t taken = input->format->take(endpoint, input->buffer, input->filled);
    int rc = conclude(endpoint, taken);
    if (rc < 0)
        return rc;
    size_t used = (size_t)taken;
    input->filled -= used;
    if (used)
        memmove(input->buffer, input->buffer + used, input->filled);
    bool is_loose = input->capacity > BUFFER_BYTES && input->filled < BUFFER_BYTES / 2 &&
                    used < (input->count - first) * (BUFFER_BYTES / 8);
    return is_tight(input) || is_loose ? resize(input) : 0;
}

/* Returns 1 if there was anything to take without reading. */
static int take_what_is_held(struct mr_endpoint *endpoint)
{
    const struct mr_input *input = endpoint->self;
    int rc = input->has_untaken ? 1 : decompress(endpoint);
    if (rc <= 0)
        return rc;
    rc = take(endpoint);
    return rc < 0 ? rc : 1;
}

/* ---- A regular file, in chunks ---- */

struct chunking {
    struct mr_endpoint *endpoint;
    const struct mr_input_format *format;
    size_t chunk_bytes, found_capacity;
};

static void find_in_chunk(void *context, const uint8_t *bytes, void *scratch)
{
    const struct chunking *chunking = context;
    struct mr_found *found = scratch;
    *found = (struct mr_found){.state = found->messages + chunking->found_capacity,
                               .capacity = chunking->found_capacity};
    if (chunking->format->find)
        chunking->format->find(found, bytes, chunking->chunk_bytes,
                               chunking->endpoint->run->settings.max_message_bytes);
}

/* The unfinished message moves to the chunk's headroom, and the next one back to the buffer. */
static int take_in_place(struct mr_endpoint *endpoint, uint8_t *chunk, size_t chunk_bytes,
                         struct mr_found *found)
{
    struct mr_input *input = endpoint->self;
    const uint8_t *bytes = memcpy(chunk - input->filled, input->buffer, input->filled);
    size_t size = input->filled + chunk_bytes;
    input->filled = 0;
    input->found = found;
    int64_t taken = input->format->take(endpoint, bytes, size);
    input->found = NULL;
    int rc = conclude(endpoint, taken);
    if (rc < 0)
        return rc;
    return append(input, bytes + taken, size - (size_t)taken);
}

static int take_in_buffer(struct mr_endpoint *endpoint, const uint8_t *chunk, size_t chunk_bytes)
{
    int rc = append(endpoint->self, chunk, chunk_bytes);
    if (rc < 0)
        return rc;
    return take(endpoint);
}

static int take_chunk(void *context, uint8_t *bytes, void *scratch)
{
    const struct chunking *chunking = context;
    struct mr_endpoint *endpoint = chunking->endpoint;
    const struct mr_input *input = endpoint->self;
    if (endpoint->run->asked_phase >= MR_DRAINING)
        return 0;
    endpoint->read_bytes += chunking->chunk_bytes;
    bool has_long_messages = input->filled > HEADROOM_BYTES || input->capacity > BUFFER_BYTES;
    int rc = has_long_messages ? take_in_buffer(endpoint, bytes, chunking->chunk_bytes)
                               : take_in_place(endpoint, bytes, chunking->chunk_bytes, scratch);
    return rc < 0 ? rc : 1;
}

/* A container sees its own cgroup here, as "QUOTA PERIOD" or "max PERIOD". */
static uint64_t cores_in_quota(void)
{
    struct mr_contents text;
    if (mr_file_read("/sys/fs/cgroup/cpu.max", &text) < 0)
        return UINT64_MAX;
    char *rest;
    uint64_t quota_us = strtoull((char *)text.data, &rest, 10);
    uint64_t period_us = strtoull(rest, NULL, 10);
    free(text.data);
    return period_us ? quota_us / period_us : UINT64_MAX;
}

/* The run's files share half of the cores that this thread may use. */
static uint32_t choose_threads(const struct mr_endpoint *endpoint)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) < 0)
        return 1;
    uint64_t cores = mr_min((uint64_t)CPU_COUNT(&cpus), cores_in_quota()), files = 1;
    for (const struct mr_endpoint *other = endpoint->all->first; other; other = other->next)
        files += other != endpoint && other->is_replayable;
    return (uint32_t)mr_max(mr_min(cores / 2 / files, USEFUL_THREADS), 1);
}

/* How many whole chunks are left of what a plain, regular file had when it was opened. */
static uint64_t count_chunks(const struct mr_input *input)
{
    const struct mr_channel *channel = &input->channel;
    if (!input->chunk_bytes || input->packed || input->may_be_compressed || channel->is_submitted)
        return 0;
    return (channel->total_bytes - mr_min(channel->total_bytes, channel->offset)) /
           input->chunk_bytes;
}

/* Whatever ends this, the channel goes on from there. It reads the file's tail and what has been
 * added, and meets again any failure or early end. */
static int read_in_chunks(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    const struct mr_input_format *format = input->format;
    struct chunking chunking = {endpoint, format, input->chunk_bytes,
                                format->find ? input->chunk_bytes / BYTES_PER_FOUND : 0};
    const struct mr_chunks chunks = {
        .fd = input->channel.fd,
        .offset = input->channel.start + input->channel.offset,
        .count = count_chunks(input),
        .chunk_bytes = input->chunk_bytes,
        .headroom_bytes = HEADROOM_BYTES,
        .scratch_bytes = sizeof(struct mr_found) + format->found_state_bytes +
                         chunking.found_capacity * sizeof(struct mr_message),
        .threads = input->threads ? input->threads : choose_threads(endpoint),
        .cpus = &endpoint->run->settings.cpus,
        .context = &chunking,
        .prepare = find_in_chunk,
        .take = take_chunk,
    };
    input->chunk_bytes = 0;
    endpoint->read_bytes = input->channel.offset;
    int64_t taken = mr_chunks_read(&chunks);
    if (taken < 0)
        return (int)taken;
    int rc = mr_channel_skip(&input->channel, (uint64_t)taken * chunks.chunk_bytes);
    return rc < 0 ? rc : 1;
}

/* ---- The end, and a stop ---- */

static int take_the_rest(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    int rc = mr_decoder_end(&input->decoder);
    if (rc < 0)
        return input->is_cut ? rc : blame_codec(endpoint, rc);
    return conclude(endpoint, input->format->end(endpoint, input->buffer, input->filled));
}

/* A pipe's writer may have been stopped by the same signal, anywhere in a message. Only the end of
 * a compressed member shows that it was not. */
static void end_at_stop(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    bool is_whole = input->packed && input->has_ended && !input->decoder.is_in_member;
    input->is_cut = !is_whole;
    bool has_had_nothing = input->channel.offset == 0 && !input->has_ended;
    if (has_had_nothing || take_the_rest(endpoint) == 0)
        return;
    if (input->filled)
        mr_source_refuse(endpoint, "%s %" PRIu64 ": only %zu bytes of it came before the stop",
                         input->format->unit, input->count + 1, input->filled);
    else
        mr_endpoint_lose(endpoint, 0, "at the stop, %s", mr_last_error());
}

/* Returns the bytes of a regular file that lie beyond what has been read, or MR_ELOST once it has
 * reported that the file shrank. */
static int64_t measure_the_rest(struct mr_endpoint *endpoint)
{
    const struct mr_input *input = endpoint->self;
    const struct mr_channel *channel = &input->channel;
    struct stat file;
    int rc = mr_channel_stat(channel, &file);
    if (rc < 0)
        return rc;
    uint64_t size = (uint64_t)file.st_size, at = channel->start + channel->offset;
    if (size == 0 && channel->total_bytes == 0) /* it is empty, or a file of /proc */
        return channel->offset > 0 && !input->has_ended;
    uint64_t known = mr_max(at, channel->start + channel->total_bytes);
    if (size >= known)
        return (int64_t)(size - at);
    mr_endpoint_lose(endpoint, input->filled > 0,
                     "the file shrank from %" PRIu64 " to %" PRIu64
                     " bytes while it was read, at %s %" PRIu64,
                     known, size, input->format->unit, input->count + 1);
    return MR_ELOST;
}

static int end(struct mr_endpoint *endpoint)
{
    const struct mr_input *input = endpoint->self;
    if (!input->channel.is_regular && endpoint->run->asked_phase >= MR_DRAINING) {
        end_at_stop(endpoint);
        return MR_ECLOSED;
    }
    int64_t rc = input->channel.is_regular ? measure_the_rest(endpoint) : 0;
    if (rc >= 0)
        rc = take_the_rest(endpoint);
    return rc < 0 && rc != MR_ELOST ? (int)rc : MR_ECLOSED;
}

static void report_stop(struct mr_endpoint *endpoint)
{
    const struct mr_input *input = endpoint->self;
    mr_endpoint_lose(endpoint, 0, "stopped before the end of its input, at %s %" PRIu64,
                     input->format->unit, input->count + 1);
}

/* The stop may have come when nothing was left to do but to see the end. */
static int interrupt_file(struct mr_endpoint *endpoint, size_t late_bytes)
{
    const struct mr_input *input = endpoint->self;
    int64_t left = measure_the_rest(endpoint);
    if (left < 0)
        return left == MR_ELOST ? 0 : (int)left;
    if (left || late_bytes || !mr_decoder_is_idle(&input->decoder) || input->late_count) {
        report_stop(endpoint);
        return 0;
    }
    int rc = input->filled ? take(endpoint) : 0;
    if (rc < 0)
        return rc;
    return take_the_rest(endpoint);
}

/* What has left a pipe cannot be read again, so it is delivered or counted. */
static int interrupt_pipe(struct mr_endpoint *endpoint, size_t late_bytes, bool was_quiet)
{
    const struct mr_input *input = endpoint->self;
    int rc = late_bytes ? receive(endpoint, late_bytes) : 0;
    while (rc >= 0 && (rc = take_what_is_held(endpoint)) > 0)
        continue;
    if (rc == 0 && input->may_be_compressed)
        rc = take(endpoint);
    if (rc < 0)
        return rc;
    /* An abort does not wait to see whether the pipe is quiet. */
    if (endpoint->run->asked_phase >= MR_HALTING && !late_bytes)
        was_quiet |= !mr_poll_until(input->channel.fd, POLLIN, -1, 0);
    if (was_quiet || input->has_ended)
        end_at_stop(endpoint);
    else
        report_stop(endpoint);
    return 0;
}

void mr_input_interrupt(struct mr_endpoint *endpoint, bool was_quiet)
{
    struct mr_input *input = endpoint->self;
    size_t late_bytes = mr_channel_cancel(&input->channel);
    int rc = input->channel.is_regular ? interrupt_file(endpoint, late_bytes)
                                       : interrupt_pipe(endpoint, late_bytes, was_quiet);
    if (rc < 0)
        mr_endpoint_fail(endpoint, rc);
}

/* ---- Reading ---- */

int mr_input_read(struct mr_endpoint *endpoint)
{
    struct mr_input *input = endpoint->self;
    int rc = take_what_is_held(endpoint);
    if (rc != 0)
        return rc;
    if (input->has_ended)
        return end(endpoint);
    if (count_chunks(input))
        return read_in_chunks(endpoint);
    size_t size;
    uint8_t *place = read_place(input, &size);
    int64_t got = mr_channel_transfer(&input->channel, place, size);
    if (got < 0)
        return got == MR_EAGAIN ? 0 : (int)got;
    rc = receive(endpoint, (size_t)got);
    if (rc == 0)
        rc = take_what_is_held(endpoint);
    if (rc < 0)
        return rc;
    return input->has_ended ? end(endpoint) : 1;
}

void mr_input_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct mr_input *)endpoint->self)->channel, stop_fd, deadline_ns);
}

const struct mr_source_ops mr_input_ops = {mr_input_read, mr_input_interrupt};
