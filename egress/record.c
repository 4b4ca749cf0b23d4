/* The sink record:PATH, which saves whole messages for the source of that name. */
#include "output.h"

#include <transport/file/record.h>

struct record_writer {
    struct mr_output output;
    uint64_t count;
};

static int record_open(struct mr_port *port, const struct mr_spec *spec)
{
    uint8_t header[MR_RECORD_HEADER_BYTES];
    mr_record_put_header(header);
    int rc = mr_output_open(port, spec, sizeof(struct record_writer));
    return rc < 0 ? rc : mr_output_put(port, header, sizeof header);
}

static int record_send(struct mr_port *port, const struct mr_message *message)
{
    uint8_t *place;
    int rc = mr_output_reserve(port, mr_record_message_bytes(message), &place);
    if (rc > 0) {
        mr_record_put_message(place, message);
        ((struct record_writer *)port->self)->count++;
    }
    return rc;
}

static uint64_t record_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    uint8_t end[MR_RECORD_HEAD_BYTES];
    mr_record_put_end(end, ((struct record_writer *)port->self)->count);
    return mr_output_finish_with(port, end, sizeof end, deadline_ns, rc);
}

const struct mr_kind mr_record_sink = {
    .name = "record",
    .argument = "PATH, or record:- for standard output",
    .options = (const char *const[]){NULL},
    .open = record_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink =
        &(const struct mr_sink_ops){mr_output_start, record_send, mr_output_flush, record_finish},
};
