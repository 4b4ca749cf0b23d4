/* The sinks that write one part of each message: lines:PATH as a line, raw:PATH as it is. The
 * spec "-" is whichever of them suits the stream, on standard output. */
#include "line.h"
#include "output.h"

#include <transport/file/magic.h>
#include <transport/file/text.h>

extern const struct mr_kind mr_lines_sink, mr_raw_sink;

/* Like grep, it takes a NUL for the sign of binary data. */
static bool is_kept_from_terminal(struct mr_endpoint *endpoint, const struct mr_message *message,
                                  struct mr_part part)
{
    if (!((struct mr_output *)endpoint->self)->is_terminal || !memchr(part.data, 0, part.size))
        return false;
    mr_sink_reject(
        endpoint, message,
        "a message is binary, and is not sent to a terminal; redirect the output, or add "
        "the option verbatim");
    return true;
}

static int check_kind(const struct mr_endpoint *endpoint, const struct mr_tail *tail)
{
    const char *description = mr_magic_describe(tail->first, tail->first_size, MR_HOLDS_ANYTHING);
    if (!description || ((struct mr_output *)endpoint->self)->is_verbatim)
        return 0;
    return mr_fail(MR_EINVAL, "it looks like %s", description);
}

/* ---- lines ---- */

#define FOR_PACKETS "use pcap:, as in --out pcap:-"

static int lines_prepare(struct mr_endpoint *endpoint)
{
    const struct mr_output *output = endpoint->self;
    uint32_t element = endpoint->format.element;
    if (endpoint->format.has_frames && output->part == 0)
        return 0;
    if (endpoint->format.has_frames && element == MR_UNTYPED && !output->is_verbatim)
        return mr_fail(MR_EINVAL, "the stream holds pixels, which lines would spoil; use raw: or "
                                  "npy:, or add part=0 for the metadata");
    if (element != MR_UNTYPED && !output->is_verbatim)
        return mr_fail(MR_EINVAL,
                       "the stream holds %s samples, which lines would spoil; use raw: or npy:",
                       mr_element_name(element));
    if (output->is_verbatim || output->channel.is_null)
        return 0;
    int rc = mr_lines_refuse_packets(endpoint, FOR_PACKETS);
    if (rc < 0 || (rc = mr_sink_require_one_type(endpoint)) < 0)
        return rc;
    return endpoint->format.has_link_type ? mr_output_refuse_terminal(endpoint) : 0;
}

static int lines_resume(struct mr_endpoint *endpoint, struct mr_tail *tail)
{
    const struct mr_encoding *encoding = mr_encoding_of(tail->first, tail->first_size, true);
    if (encoding->unit_bytes > 1 && !((struct mr_output *)endpoint->self)->is_verbatim)
        return mr_fail(MR_EINVAL, "it is %s text", encoding->name);
    if (tail->last[MR_TAIL_LAST_BYTES - 1] != '\n')
        tail->patch[tail->patch_size++] = '\n';
    return check_kind(endpoint, tail);
}

static const struct mr_output_format lines_format = {lines_prepare, .resume = lines_resume};

static int lines_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    return mr_output_open(endpoint, spec, &lines_format, sizeof(struct mr_output));
}

static int lines_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    const struct mr_output *output = endpoint->self;
    struct mr_part part = mr_output_part(endpoint, message);
    bool takes_anything = output->is_verbatim || output->channel.is_null;
    if (!part.data ||
        (!takes_anything && mr_lines_reject_packet(endpoint, message, part, FOR_PACKETS)) ||
        is_kept_from_terminal(endpoint, message, part))
        return 1;
    struct mr_line line = mr_line_of(part, output->is_verbatim);
    uint8_t *place;
    int rc = mr_output_reserve(endpoint, mr_line_bytes(line), &place);
    if (rc > 0)
        mr_line_write(line, place);
    return rc;
}

const struct mr_kind mr_lines_sink = {
    .name = "lines",
    .argument = "PATH, or lines:- for standard output",
    .options = (const char *const[]){"part", "append", "overwrite", "verbatim", NULL},
    .open = lines_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink = MR_OUTPUT_OPS(lines_send),
};

/* ---- raw ---- */

static int raw_prepare(struct mr_endpoint *endpoint)
{
    const struct mr_output *output = endpoint->self;
    const struct mr_format *format = &endpoint->format;
    endpoint->takes_images_only = output->part != 0;
    int rc = output->channel.is_null ? 0 : mr_sink_require_one_stream(endpoint);
    if (rc < 0)
        return rc;
    bool is_binary = format->element || (format->has_frames && endpoint->takes_images_only);
    return is_binary ? mr_output_refuse_terminal(endpoint) : 0;
}

/* Half a sample would shift all that follow it. Nothing proves it torn, so it is not removed. */
static int raw_resume(struct mr_endpoint *endpoint, struct mr_tail *tail)
{
    uint64_t unit_bytes = MR_ELEMENT_BYTES(endpoint->format.element);
    unit_bytes *= mr_max(endpoint->format.row_elements, 1);
    if (unit_bytes && tail->size % unit_bytes)
        tail->zero_bytes = unit_bytes - tail->size % unit_bytes;
    return check_kind(endpoint, tail);
}

static const struct mr_output_format raw_format = {raw_prepare, .resume = raw_resume};

static int raw_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    return mr_output_open(endpoint, spec, &raw_format, sizeof(struct mr_output));
}

static int raw_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct mr_part part = mr_output_part(endpoint, message);
    if (part.size == 0 || is_kept_from_terminal(endpoint, message, part))
        return 1;
    return mr_output_write(endpoint, part.data, part.size);
}

const struct mr_kind mr_raw_sink = {
    .name = "raw",
    .argument = "PATH, or raw:- for standard output",
    .options = (const char *const[]){"part", "append", "overwrite", "verbatim", NULL},
    .open = raw_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink = MR_OUTPUT_OPS(raw_send),
};

/* ---- "-" ---- */

/* It is opened as lines:-, and becomes one of the two before its thread passes the gate. */
static int standard_start(struct mr_endpoint *endpoint, bool is_final)
{
    endpoint->kind = &mr_lines_sink;
    if (endpoint->format.element != MR_UNTYPED || endpoint->format.has_frames ||
        mr_endpoint_feeds_samples(endpoint)) {
        endpoint->kind = &mr_raw_sink;
        ((struct mr_output *)endpoint->self)->format = &raw_format;
        memcpy(endpoint->spec, "raw:-", sizeof "raw:-");
        memcpy(endpoint->name, "raw:-", sizeof "raw:-");
    }
    return mr_output_start(endpoint, is_final);
}

const struct mr_kind mr_standard_sink = {
    .name = "lines",
    .options = (const char *const[]){NULL},
    .open = lines_open,
    .close = mr_output_close,
    .sink = &(const struct mr_sink_ops){standard_start},
};
