/* The source wav:PATH. One channel is real samples, and two are I and Q.
 *
 * libsndfile reads the header and widens odd sizes of sample, but only from memory. The file itself
 * is read as any other is, so it may be a pipe or compressed, and a stop is never held up. */
#include "samples.h"

#ifdef MR_HAS_SNDFILE

#include "wav_metadata.h"

#include <transport/file/magic.h>

#include <sndfile.h>
#include <stdlib.h>

#define ENDLESS_BYTES (INT64_C(1) << 60) /* else libsndfile would trim what the header states */
#define FMT_BYTES 16
#define MAX_PADDING_BYTES 7 /* after the samples; more zeros there are silence */

/* The bytes that libsndfile sees. Past them it meets the end of the file. */
struct window {
    const uint8_t *bytes;
    sf_count_t size, at;
};

struct header {
    SF_INFO info;
    size_t size;
    bool is_swapped;
    struct mr_wav_variant variant;
};

struct wav_reader {
    struct mr_sample_reader samples;
    struct header header;
    struct mr_wav_trailer trailer;
    size_t searched_bytes; /* of the untaken bytes, if no size is stated: the end is not in them */
    struct window window;
    SNDFILE *widener; /* reads the window as bare numbers */
    void *widened;
};

/* The encodings that take a fixed number of bytes for each sample. */
static const struct encoding {
    int subtype;
    uint32_t stored_bytes, element;
} encodings[] = {
    {SF_FORMAT_PCM_U8, 1, MR_I16}, {SF_FORMAT_ULAW, 1, MR_I16},   {SF_FORMAT_ALAW, 1, MR_I16},
    {SF_FORMAT_PCM_16, 2, MR_I16}, {SF_FORMAT_PCM_24, 3, MR_I32}, {SF_FORMAT_PCM_32, 4, MR_I32},
    {SF_FORMAT_FLOAT, 4, MR_F32},  {SF_FORMAT_DOUBLE, 8, MR_F64},
};

/* ---- The window ---- */

static sf_count_t window_length(void *context)
{
    (void)context;
    return ENDLESS_BYTES;
}

static sf_count_t window_tell(void *context)
{
    return ((struct window *)context)->at;
}

static sf_count_t window_seek(sf_count_t offset, int whence, void *context)
{
    struct window *window = context;
    sf_count_t base = whence == SEEK_END ? ENDLESS_BYTES : 0;
    if (whence == SEEK_CUR)
        base = window->at;
    if (offset < -base || offset > ENDLESS_BYTES - base)
        offset = ENDLESS_BYTES - base;
    return window->at = base + offset;
}

/* A read that falls short moves to the end, which is how libsndfile knows to give up. */
static sf_count_t window_read(void *to, sf_count_t count, void *context)
{
    struct window *window = context;
    sf_count_t left = window->at < window->size ? window->size - window->at : 0;
    sf_count_t given = count < left ? count : left;
    if (given > 0)
        memcpy(to, window->bytes + window->at, (size_t)given);
    window->at = given == count ? window->at + count : ENDLESS_BYTES;
    return given;
}

static SNDFILE *window_open(struct window *window, SF_INFO *info)
{
    static SF_VIRTUAL_IO calls = {window_length, window_seek, window_read, NULL, window_tell};
    window->at = 0;
    return sf_open_virtual(&calls, SFM_READ, info, window);
}

/* ---- The header ---- */

/* libsndfile cannot say that it needs more bytes, so any failure may mean that. */
static int parse_header(const uint8_t *bytes, size_t size, struct header *header)
{
    struct window window = {bytes, (sf_count_t)size, 0};
    *header = (struct header){0};
    SNDFILE *file = window_open(&window, &header->info);
    if (!file)
        return mr_fail(MR_EINVAL, "its header cannot be read: %s", sf_strerror(NULL));
    sf_seek(file, 0, SEEK_SET);
    header->size = (size_t)window.at;
    header->is_swapped = sf_command(file, SFC_RAW_DATA_NEEDS_ENDSWAP, NULL, 0) == SF_TRUE;
    header->variant.is_wave64 = (header->info.format & SF_FORMAT_TYPEMASK) == SF_FORMAT_W64;
    header->variant.order = memcmp(bytes, "RIFX", 4) == 0 ? MR_BIG_ENDIAN : MR_LITTLE_ENDIAN;
    sf_close(file);
    return window.at <= window.size ? 0 : mr_fail(MR_EINVAL, "it is cut short in its header");
}

static int read_header(struct mr_endpoint *endpoint, struct header *header)
{
    const struct mr_input *input = endpoint->self;
    int rc = mr_input_read_ahead(endpoint, MR_MAGIC_BYTES);
    if (rc < 0)
        return rc;
    if (!mr_is_wav(input->buffer, input->filled))
        return mr_magic_refuse("a WAV file", input->buffer, input->filled);
    for (;;) {
        /* With a few bytes of samples behind it, the header is sure to be whole. */
        rc = parse_header(input->buffer, input->filled, header);
        if (input->has_ended || input->filled > MR_WAV_MAX_METADATA_BYTES ||
            (rc == 0 && input->filled >= header->size + MR_WAV_LONGEST_HEAD_BYTES))
            return rc;
        rc = mr_input_read_ahead(endpoint, input->filled + input->filled / 8);
        if (rc < 0)
            return rc;
    }
}

/* Gives the fields of the chunk "fmt ", which are known by what libsndfile has read there. */
static const uint8_t *find_fmt(const uint8_t *bytes, const struct header *header)
{
    size_t head_bytes =
        header->variant.is_wave64 ? MR_WAVE64_CHUNK_HEAD_BYTES : MR_WAV_CHUNK_HEAD_BYTES;
    for (size_t at = 0; at + head_bytes + FMT_BYTES <= header->size; at++) {
        const uint8_t *fields = bytes + at + head_bytes;
        if (memcmp(bytes + at, "fmt ", 4) == 0 &&
            mr_get16(header->variant.order, fields + 2) == header->info.channels &&
            mr_get32(header->variant.order, fields + 4) == (uint32_t)header->info.samplerate)
            return fields;
    }
    return NULL;
}

/* libsndfile ignores the block align, or guesses from the samples. One that is too small can only
 * be a slip, but in a larger one programs differ in where they put the bits. */
static int check_packing(const struct mr_input *input, const struct header *header,
                         uint32_t stored_bytes)
{
    const uint8_t *fields = find_fmt(input->buffer, header);
    if (!fields)
        return mr_fail(MR_EINVAL, "its header has no fmt chunk ahead of the samples");
    uint32_t align = mr_get16(header->variant.order, fields + 12),
             bits = mr_get16(header->variant.order, fields + 14);
    if (align <= stored_bytes * (uint32_t)header->info.channels &&
        (stored_bytes == 1 || stored_bytes == (bits + 7) / 8))
        return 0;
    return mr_fail(MR_EINVAL,
                   "its header leaves open how samples of %u bits lie in a block align of %u "
                   "bytes; if you know, read it as raw: with offset=%zu and format=",
                   bits, align, header->size);
}

/* ---- What follows the samples ---- */

static int64_t pass_metadata(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size,
                             bool is_end)
{
    struct wav_reader *reader = endpoint->self;
    return mr_wav_follow_metadata(reader->header.variant, &reader->trailer, bytes, size, is_end);
}

/* For a header that states no samples. Returns 1 if another WAV file or a whole chunk follows. */
static int is_truly_empty(struct mr_endpoint *endpoint, const struct header *header)
{
    const struct mr_input *input = endpoint->self;
    const uint8_t *bytes = input->buffer + header->size;
    size_t size = input->filled - header->size;
    if (mr_is_wav(bytes, size))
        return 1;
    uint64_t next_bytes = mr_wav_metadata_bytes(header->variant, bytes, size);
    if (next_bytes == 0 || next_bytes > MR_WAV_MAX_METADATA_BYTES)
        return 0;
    int rc = mr_input_read_ahead(endpoint, header->size + next_bytes);
    return rc < 0 ? rc : input->filled >= header->size + next_bytes;
}

/* ---- The end of samples whose size is not stated ---- */

/* Returns how many of the bytes are sure to come before the end. */
static size_t find_end(struct wav_reader *reader, const uint8_t *bytes, size_t size, bool is_end)
{
    size_t at = reader->searched_bytes, frame_bytes = reader->samples.frame_bytes;
    size_t step = frame_bytes % 2 ? 1 : frame_bytes; /* an odd size may be followed by padding */
    while (at < size &&
           !mr_wav_may_follow_samples(reader->header.variant, bytes + at, size - at, is_end))
        at += step;
    reader->searched_bytes = at;
    return mr_min(at, size);
}

static int64_t unsized_take(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct wav_reader *reader = endpoint->self;
    size_t end = find_end(reader, bytes, size, false);
    if (size - end > MR_WAV_LONGEST_HEAD_BYTES && mr_is_wav(bytes + end, size - end)) {
        struct mr_sample_span *span = reader->samples.spans;
        span->bytes = end - span->gap_bytes;
        return mr_samples_take(endpoint, bytes, size); /* which fails after the samples */
    }
    int64_t used = mr_samples_take(endpoint, bytes, end);
    if (used > 0)
        reader->searched_bytes -= (size_t)used;
    return used;
}

static int unsized_end(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size)
{
    struct wav_reader *reader = endpoint->self;
    size_t end = find_end(reader, bytes, size, true), frame_bytes = reader->samples.frame_bytes;
    int64_t used = mr_samples_take(endpoint, bytes, end);
    if (used < 0)
        return (int)used;
    size_t left = end - (size_t)used;
    bool is_padded = end < size && frame_bytes % 2 && left % frame_bytes == 1;
    return mr_samples_end(endpoint, bytes + used, left - is_padded);
}

/* ---- Samples ---- */

/* A program that writes to a pipe, or that was killed, leaves 0 or a large round number in place of
 * the size. These are those of GStreamer, SoX, many recorders, arecord and FFmpeg. */
static uint64_t stated_bytes(const struct mr_input *input, const struct header *header,
                             uint64_t frame_bytes)
{
    static const uint32_t unknown[] = {0x7fff0000, 0x7ffff000, 0x7fffffff, 0x80000000, 0xffffffff};
    uint64_t frames = (uint64_t)header->info.frames;
    /* libsndfile takes what follows the samples of a Wave64 file for more of them. */
    if (header->variant.is_wave64) {
        uint64_t size = mr_get64(MR_LITTLE_ENDIAN, input->buffer + header->size - sizeof size);
        frames = (size - mr_min(size, MR_WAVE64_CHUNK_HEAD_BYTES)) / frame_bytes;
    }
    for (size_t i = 0; i < sizeof unknown / sizeof *unknown; i++)
        if (frames == unknown[i] / frame_bytes ||
            frames == (unknown[i] + UINT64_C(1)) / frame_bytes)
            return MR_TO_THE_END;
    if (frames >= ENDLESS_BYTES / 2 / frame_bytes)
        return MR_TO_THE_END;
    return frames * frame_bytes;
}

static int add_samples(struct mr_endpoint *endpoint, const struct header *header,
                       uint64_t frame_bytes)
{
    struct wav_reader *reader = endpoint->self;
    uint64_t bytes = stated_bytes(&reader->samples.input, header, frame_bytes);
    if (bytes == 0) {
        int rc = is_truly_empty(endpoint, header);
        if (rc < 0)
            return rc;
        bytes = rc ? 0 : MR_TO_THE_END;
    }
    static const struct mr_input_format unsized = {"block", NULL, unsized_take, unsized_end};
    if (bytes == MR_TO_THE_END)
        reader->samples.input.format = &unsized;
    reader->searched_bytes = header->size;
    reader->header = *header;
    reader->trailer = (struct mr_wav_trailer){0, MAX_PADDING_BYTES, bytes % 2};
    reader->samples.pass_metadata = pass_metadata;
    return mr_samples_add_span(endpoint, header->size, bytes);
}

static int widen(struct mr_endpoint *endpoint, const uint8_t *elements, size_t count)
{
    struct wav_reader *reader = endpoint->self;
    uint32_t element = endpoint->format.element;
    size_t size = count * MR_ELEMENT_BYTES(element);
    sf_count_t numbers = (sf_count_t)(size / MR_NUMBER_BYTES(element));
    reader->window =
        (struct window){elements, (sf_count_t)(count * reader->samples.stored_bytes), 0};
    sf_count_t got = MR_NUMBER_BYTES(element) == sizeof(short)
                         ? sf_read_short(reader->widener, reader->widened, numbers)
                         : sf_read_int(reader->widener, reader->widened, numbers);
    if (got != numbers)
        return mr_fail(MR_EIO, "cannot convert its samples: %s", sf_strerror(reader->widener));
    mr_input_add(endpoint, (struct mr_message){.data = reader->widened, .size = size});
    mr_input_deliver(endpoint);
    return 0;
}

static int begin_widening(struct mr_endpoint *endpoint, const struct header *header)
{
    struct wav_reader *reader = endpoint->self;
    bool is_big = header->is_swapped != (MR_HOST_ORDER == MR_BIG_ENDIAN);
    SF_INFO info = {.samplerate = 1, .channels = 1};
    info.format = SF_FORMAT_RAW | (header->info.format & SF_FORMAT_SUBMASK) |
                  (is_big ? SF_ENDIAN_BIG : SF_ENDIAN_LITTLE);
    reader->widener = window_open(&reader->window, &info);
    if (!reader->widener)
        return mr_fail(MR_EIO, "cannot convert its samples: %s", sf_strerror(NULL));
    reader->samples.convert = widen;
    return 0;
}

static int lay_out(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                   const struct header *header, const struct encoding *encoding)
{
    struct mr_sample_reader *reader = endpoint->self;
    int rc = check_packing(&reader->input, header, encoding->stored_bytes);
    if (rc < 0)
        return rc;
    uint32_t channels = (uint32_t)header->info.channels;
    bool is_complex = channels == 2 && !mr_spec_value(spec, "channel");
    endpoint->format.element = encoding->element | (is_complex ? MR_COMPLEX : 0);
    endpoint->format.sample_rate = header->info.samplerate;
    reader->channels = is_complex ? 1 : channels;
    reader->stored_bytes = encoding->stored_bytes << is_complex;
    reader->is_swapped = header->is_swapped;
    uint64_t frame_bytes = mr_max((uint64_t)encoding->stored_bytes * channels, 1);
    rc = add_samples(endpoint, header, frame_bytes);
    if (rc == 0)
        rc = mr_samples_begin(endpoint, spec);
    if (rc < 0 || encoding->stored_bytes == MR_NUMBER_BYTES(encoding->element))
        return rc;
    return begin_widening(endpoint, header);
}

static int wav_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct header header = {0};
    int rc = mr_input_open(endpoint, spec, &mr_samples_format, sizeof(struct wav_reader));
    if (rc == 0)
        rc = read_header(endpoint, &header);
    if (rc < 0)
        return rc;
    SF_FORMAT_INFO subtype = {.format = header.info.format & SF_FORMAT_SUBMASK, .name = "coded"};
    for (size_t i = 0; i < sizeof encodings / sizeof *encodings; i++)
        if (encodings[i].subtype == subtype.format)
            return lay_out(endpoint, spec, &header, &encodings[i]);
    sf_command(NULL, SFC_GET_FORMAT_INFO, &subtype, sizeof subtype);
    return mr_fail(MR_EINVAL,
                   "its samples are %s; pipe it through sox FILE -t wav -e float - to wav:-",
                   subtype.name);
}

/* The size of a message is known only now, since the first stage may ask for whole rows. */
static int wav_start(struct mr_endpoint *endpoint)
{
    struct wav_reader *reader = endpoint->self;
    int rc = mr_samples_start(endpoint);
    if (rc < 0 || !reader->widener)
        return rc;
    size_t count = reader->samples.block_bytes / reader->samples.frame_bytes;
    reader->widened = malloc(count * MR_ELEMENT_BYTES(endpoint->format.element));
    return reader->widened ? 0 : mr_fail(MR_ENOMEM, "no memory");
}

static void wav_close(struct mr_endpoint *endpoint)
{
    struct wav_reader *reader = endpoint->self;
    if (reader->widener)
        sf_close(reader->widener);
    free(reader->widened);
    mr_samples_close(endpoint);
}

#else

static int wav_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    (void)endpoint, (void)spec;
    return mr_fail(MR_EINVAL,
                   "this build has no libsndfile; install libsndfile1-dev and build again");
}

#define wav_start mr_samples_start
#define wav_close mr_samples_close

#endif

const struct mr_kind mr_wav_source = {
    .name = "wav",
    .argument = "PATH, or wav:- for standard input",
    .options = (const char *const[]){"size", "channel", NULL},
    .open = wav_open,
    .close = wav_close,
    .wait = mr_input_wait,
    .source = &(const struct mr_source_ops){mr_input_read, mr_input_interrupt, wav_start},
};
