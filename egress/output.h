/* What the sinks that write a file or a pipe share. Their port->self begins with an mr_output. */
#ifndef MILLRACE_EGRESS_OUTPUT_H
#define MILLRACE_EGRESS_OUTPUT_H

#include "part.h"

#include <transport/file/channel.h>

#define MR_PAGE_MESSAGES 8192

struct mr_output_page {
    uint8_t *data;
    size_t capacity, size, written;
    uint32_t count;
    uint32_t ends[MR_PAGE_MESSAGES]; /* so that a failed write loses an exact number of messages */
};

/* One page is filled while the other is written. */
struct mr_output {
    struct mr_channel channel;
    struct mr_output_page pages[2], *filling, *writing;
    struct mr_part_choice part;
    bool has_failed;
};

/* Makes port->self, of `self_bytes` that are zero past the output. It heeds the option part. */
int mr_output_open(struct mr_port *port, const struct mr_spec *spec, size_t self_bytes);

/* The operations of a kind and of its sink. */
void mr_output_close(struct mr_port *port);
void mr_output_wait(struct mr_port *port, int stop_fd, uint64_t deadline_ns);
const char *mr_output_absence(struct mr_port *port);
int mr_output_start(struct mr_port *port, bool is_final);
int64_t mr_output_flush(struct mr_port *port);
uint64_t mr_output_finish(struct mr_port *port, uint64_t deadline_ns, int *rc);

/* Finishes a file that must end with these bytes. They are left out if any before them are. */
uint64_t mr_output_finish_with(struct mr_port *port, const void *bytes, size_t size,
                               uint64_t deadline_ns, int *rc);

/* Lends space for one message, to be filled at once. Returns what send() does. */
int mr_output_reserve(struct mr_port *port, size_t size, uint8_t **place);

/* Adds a few bytes that are no message, while nothing is held. */
int mr_output_put(struct mr_port *port, const void *bytes, size_t size);

/* The part that the option names. See mr_choose_part() for one that is missing. */
struct mr_part mr_output_part(struct mr_port *port, const struct mr_message *message);

/* Whether a path ends so, in any case. */
bool mr_has_suffix(const char *path, const char *suffix);

#endif
