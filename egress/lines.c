/* The sinks that write one part of each message: lines:PATH as a line, raw:PATH as it is. The
 * spec "-" is whichever of them suits the stream, on standard output. */
#include "line.h"
#include "output.h"

#include <transport/file/magic.h>
#include <transport/file/text.h>

extern const struct mr_kind mr_lines_sink, mr_raw_sink;

/* Like grep, it takes a NUL for the sign of binary data. */
static bool is_kept_from_terminal(struct mr_port *port, struct mr_part part)
{
    if (!((struct mr_output *)port->self)->is_terminal || !memchr(part.data, 0, part.size))
        return false;
    mr_port_lose(port, 1,
                 "a message is binary, and is not sent to a terminal; redirect the output, or add "
                 "the option verbatim");
    return true;
}

static int check_kind(const struct mr_port *port, const struct mr_tail *tail)
{
    const char *description = mr_magic_describe(tail->first, tail->first_size, MR_HOLDS_ANYTHING);
    if (!description || ((struct mr_output *)port->self)->is_verbatim)
        return 0;
    return mr_fail(MR_EINVAL, "it looks like %s", description);
}

/* ---- lines ---- */

static int lines_prepare(struct mr_port *port)
{
    uint32_t element = port->format.element;
    if (element != MR_UNTYPED && !((struct mr_output *)port->self)->is_verbatim)
        return mr_fail(MR_EINVAL,
                       "the stream holds %s samples, which lines would spoil; use raw: or npy:",
                       mr_element_name(element));
    return port->format.has_link_type ? mr_output_refuse_terminal(port) : 0;
}

static int lines_resume(struct mr_port *port, struct mr_tail *tail)
{
    const struct mr_encoding *encoding = mr_encoding_of(tail->first, tail->first_size, true);
    if (encoding->unit_bytes > 1 && !((struct mr_output *)port->self)->is_verbatim)
        return mr_fail(MR_EINVAL, "it is %s text", encoding->name);
    if (tail->last[MR_TAIL_LAST_BYTES - 1] != '\n')
        tail->patch[tail->patch_size++] = '\n';
    return check_kind(port, tail);
}

static const struct mr_output_format lines_format = {lines_prepare, .resume = lines_resume};

static int lines_open(struct mr_port *port, const struct mr_spec *spec)
{
    return mr_output_open(port, spec, &lines_format, sizeof(struct mr_output));
}

static int lines_send(struct mr_port *port, const struct mr_message *message)
{
    struct mr_part part = mr_output_part(port, message);
    if (!part.data || is_kept_from_terminal(port, part))
        return 1;
    struct mr_line line = mr_line_of(part, ((struct mr_output *)port->self)->is_verbatim);
    uint8_t *place;
    int rc = mr_output_reserve(port, mr_line_bytes(line), &place);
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

static int raw_prepare(struct mr_port *port)
{
    return port->format.element != MR_UNTYPED ? mr_output_refuse_terminal(port) : 0;
}

/* Half a sample would shift all that follow it. Nothing proves it torn, so it is not removed. */
static int raw_resume(struct mr_port *port, struct mr_tail *tail)
{
    uint64_t unit_bytes = MR_ELEMENT_BYTES(port->format.element);
    unit_bytes *= mr_max(port->format.row_elements, 1);
    if (unit_bytes && tail->size % unit_bytes)
        tail->zero_bytes = unit_bytes - tail->size % unit_bytes;
    return check_kind(port, tail);
}

static const struct mr_output_format raw_format = {raw_prepare, .resume = raw_resume};

static int raw_open(struct mr_port *port, const struct mr_spec *spec)
{
    return mr_output_open(port, spec, &raw_format, sizeof(struct mr_output));
}

static int raw_send(struct mr_port *port, const struct mr_message *message)
{
    struct mr_part part = mr_output_part(port, message);
    if (part.size == 0 || is_kept_from_terminal(port, part))
        return 1;
    uint8_t *place;
    int rc = mr_output_reserve(port, part.size, &place);
    if (rc > 0)
        memcpy(place, part.data, part.size);
    return rc;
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
static int standard_start(struct mr_port *port, bool is_final)
{
    port->kind = &mr_lines_sink;
    if (port->format.element != MR_UNTYPED || mr_port_feeds_samples(port)) {
        port->kind = &mr_raw_sink;
        ((struct mr_output *)port->self)->format = &raw_format;
        memcpy(port->spec, "raw:-", sizeof "raw:-");
        memcpy(port->name, "raw:-", sizeof "raw:-");
    }
    return mr_output_start(port, is_final);
}

const struct mr_kind mr_standard_sink = {
    .name = "lines",
    .options = (const char *const[]){NULL},
    .open = lines_open,
    .close = mr_output_close,
    .sink = &(const struct mr_sink_ops){standard_start},
};
