/* What the sinks that write a file or a pipe share. Their endpoint->self begins with an mr_output.
 *
 * One sink may write several files, as logs are rotated, and each must be readable alone. So a kind
 * does not write a header or a trailer itself. It is asked for one when a file begins or ends. */
#ifndef MILLRACE_EGRESS_OUTPUT_H
#define MILLRACE_EGRESS_OUTPUT_H

#include "part.h"

#include <transport/file/tail.h>

#define MR_PAGE_MESSAGES 8192
#define MR_MAX_HEADER_BYTES (9U << 10)
#define MR_MAX_TRAILER_BYTES 32

/* Any operation may be NULL. */
struct mr_output_format {
    /* Checks the stream's format, at the start and before any file is made. */
    int (*prepare)(struct mr_endpoint *endpoint);
    /* Writes what a new file needs ahead of the next message, or needs if it `is_empty` for good.
     * Returns its size. */
    size_t (*put_header)(struct mr_endpoint *endpoint, uint8_t *to, bool is_empty);
    /* The same for its end, after `count` messages. */
    size_t (*put_trailer)(uint8_t *to, uint64_t count);
    /* Called after each write, for a header that states the file's size. */
    int (*update_header)(struct mr_endpoint *endpoint);

    /* For appending. The parser's context is the endpoint. */
    struct mr_tail_parser parser;
    /* Fails unless it may write on in a file that has this tail, and says how to mend that. Returns
     * 1 if the file's header serves for what follows. */
    int (*resume)(struct mr_endpoint *endpoint, struct mr_tail *tail);
};

struct mr_output_page {
    uint8_t *data; /* has space ahead of it for a header, and past its capacity for a trailer */
    size_t capacity, size;
    uint32_t count;
    uint32_t ends[MR_PAGE_MESSAGES]; /* so that a failed write loses an exact number of messages */
};

struct mr_output {
    const struct mr_output_format *format;
    struct mr_channel channel;
    struct mr_encoder encoder;
    int32_t part;
    bool asks_to_append, asks_to_overwrite, is_verbatim, is_terminal, has_failed;

    /* One page is filled while the other is written, in the form of `stored`. */
    struct mr_output_page pages[2], *filling, *writing;
    uint8_t *stored;
    size_t stored_size, written, lead_bytes; /* the last are a header's */

    /* The file: */
    struct mr_tail tail; /* as it was found; all zeros unless it is appended to */
    bool lacks_header;
    uint64_t file_bytes;    /* its size, unless another program has changed that */
    uint64_t file_messages; /* since its header */
    size_t header_size;
    uint8_t header[MR_MAX_HEADER_BYTES]; /* for a file that begins with the page being filled */
};

/* Makes endpoint->self, of `self_bytes` that are zero past the output. It heeds the options part,
 * append, overwrite and verbatim. */
int mr_output_open(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                   const struct mr_output_format *format, size_t self_bytes);

/* The operations of a kind and of its sink. */
void mr_output_close(struct mr_endpoint *endpoint);
void mr_output_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns);
const char *mr_output_absence(struct mr_endpoint *endpoint);
int mr_output_start(struct mr_endpoint *endpoint, bool is_final);
int64_t mr_output_flush(struct mr_endpoint *endpoint);
uint64_t mr_output_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc);
int mr_output_reopen(struct mr_endpoint *endpoint);

#define MR_OUTPUT_OPS(send)                                                                        \
    &(const struct mr_sink_ops)                                                                    \
    {                                                                                              \
        mr_output_start, send, mr_output_flush, mr_output_finish, mr_output_reopen                 \
    }

/* Lends space for one message, to be filled at once. Returns what send() does. */
int mr_output_reserve(struct mr_endpoint *endpoint, size_t size, uint8_t **place);

/* The same, and fills it with a copy. */
static inline int mr_output_write(struct mr_endpoint *endpoint, const void *data, size_t size)
{
    uint8_t *place;
    int rc = mr_output_reserve(endpoint, size, &place);
    if (rc > 0)
        memcpy(place, data, size);
    return rc;
}

/* The part that the option names. See mr_choose_part() for one that is missing. */
struct mr_part mr_output_part(struct mr_endpoint *endpoint, const struct mr_message *message);

/* For prepare(), where the output is binary: fails if it would go to the user's terminal. */
int mr_output_refuse_terminal(struct mr_endpoint *endpoint);

/* ---- Between output.c, which looks after the file, and pages.c, which writes it ---- */

/* Takes up a file of `file_bytes`. */
void mr_pages_begin_file(struct mr_endpoint *endpoint, uint64_t file_bytes);

/* Writes all that is held and the file's trailer, or fails at the deadline. */
int mr_pages_end_file(struct mr_endpoint *endpoint, uint64_t deadline_ns);

/* Stops writing, at the end of a message if that can be done at once. Returns how many are left. */
uint64_t mr_pages_abandon(struct mr_endpoint *endpoint);

void mr_pages_free(struct mr_output *output);

#endif
