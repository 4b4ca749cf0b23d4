/* The sinks that write one part of each message: lines:PATH with a newline, raw:PATH without. */
#include "output.h"

static int lines_open(struct mr_port *port, const struct mr_spec *spec)
{
    return mr_output_open(port, spec, sizeof(struct mr_output));
}

static int lines_send(struct mr_port *port, const struct mr_message *message)
{
    struct mr_part part = mr_output_part(port, message);
    if (!part.data)
        return 1;
    uint8_t *place;
    int rc = mr_output_reserve(port, part.size + 1, &place);
    if (rc > 0)
        *(char *)mempcpy(place, part.data, part.size) = '\n';
    return rc;
}

static int raw_send(struct mr_port *port, const struct mr_message *message)
{
    struct mr_part part = mr_output_part(port, message);
    if (part.size == 0)
        return 1;
    uint8_t *place;
    int rc = mr_output_reserve(port, part.size, &place);
    if (rc > 0)
        memcpy(place, part.data, part.size);
    return rc;
}

const struct mr_kind mr_lines_sink = {
    .name = "lines",
    .argument = "PATH, or lines:- for standard output",
    .options = (const char *const[]){"part", NULL},
    .open = lines_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink =
        &(const struct mr_sink_ops){mr_output_start, lines_send, mr_output_flush, mr_output_finish},
};

const struct mr_kind mr_raw_sink = {
    .name = "raw",
    .argument = "PATH, or raw:- for standard output",
    .options = (const char *const[]){"part", NULL},
    .open = lines_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink =
        &(const struct mr_sink_ops){mr_output_start, raw_send, mr_output_flush, mr_output_finish},
};
