/* What the sources that read a file or a pipe share: the buffer, decompression, progress and
 * batching. Their endpoint->self begins with a struct mr_input. */
#ifndef MILLRACE_INGRESS_INPUT_H
#define MILLRACE_INGRESS_INPUT_H

#include <transport/file/channel.h>
#include <transport/file/compression.h>

#define MR_INPUT_BATCH 256

/* Messages that were found in a chunk of a file before the bytes ahead of it had been taken. They
 * are only a guess until take(), in its own way through the file, arrives at `begin`. */
struct mr_found {
    const uint8_t *begin, *end;
    void *state; /* the format's, which goes with one thread from chunk to chunk; zero at first */
    size_t count, capacity;
    struct mr_message messages[];
};

/* The bytes that these are given have been decompressed, and lie in a buffer of the input's. */
struct mr_input_format {
    const char *unit; /* what a message is called */
    /* Fails if a file that begins so is of the wrong kind. It is given a few dozen bytes, or all
     * that the file has, before the start. Pipes are not checked then. May be NULL. */
    int (*check)(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size);
    /* Adds the whole messages, and returns the bytes that it has no more use for. The rest come
     * again, with more behind them. */
    int64_t (*take)(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size);
    /* Adds what is left at the end, or fails. */
    int (*end)(struct mr_endpoint *endpoint, const uint8_t *bytes, size_t size);
    /* Finds a row of whole messages, of up to `most_bytes` each, in bytes from anywhere in a file.
     * It runs on several threads, beside take(). May be NULL. */
    void (*find)(struct mr_found *found, const uint8_t *bytes, size_t size, uint64_t most_bytes);
    size_t found_state_bytes;
};

struct mr_input {
    const struct mr_input_format *format;
    struct mr_channel channel;
    bool is_verbatim, may_be_compressed;
    bool has_untaken; /* bytes that were read ahead, which the format has not seen */
    bool has_ended;
    bool is_cut; /* it ends because of a stop, so its last bytes may be half a message */
    struct mr_decoder decoder;
    uint8_t *packed; /* what was read, if that is compressed; else NULL */
    uint8_t *buffer; /* starts with the unfinished message */
    size_t capacity, filled;
    uint32_t threads;       /* that read a regular file in chunks; 0: as the cores allow */
    size_t chunk_bytes;     /* 0 once they have */
    struct mr_found *found; /* in the bytes that take() is given; or NULL */
    uint64_t count;         /* messages added or refused */
    uint64_t late_count;    /* of those, added once the writer was closed */
    size_t batch_count;
    struct mr_message batch[MR_INPUT_BATCH];
};

/* Makes endpoint->self, of `self_bytes` that are zero past the input. It heeds the options
 * verbatim, threads and chunk. */
int mr_input_open(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                  const struct mr_input_format *format, size_t self_bytes);
void mr_input_close(struct mr_endpoint *endpoint);
void mr_input_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns);

/* ---- Before the start ---- */

/* Reads until the buffer holds `size` bytes or the input has ended. It waits for a pipe. */
int mr_input_read_ahead(struct mr_endpoint *endpoint, size_t size);

/* Calls the format's check(), as mr_input_open() does. */
int mr_input_check(struct mr_endpoint *endpoint);

/* Passes over as many of the first `size` bytes as it can without reading them, and returns that
 * count. */
int64_t mr_input_seek(struct mr_endpoint *endpoint, uint64_t size);

/* ---- The run ---- */

int mr_input_read(struct mr_endpoint *endpoint);
void mr_input_interrupt(struct mr_endpoint *endpoint, bool was_quiet);

extern const struct mr_source_ops mr_input_ops;

/* Delivers the batch, which also happens after each take() and end(). */
void mr_input_deliver(struct mr_endpoint *endpoint);

static inline void mr_input_add(struct mr_endpoint *endpoint, struct mr_message message)
{
    struct mr_input *input = endpoint->self;
    input->count++;
    input->batch[input->batch_count++] = message;
    if (input->batch_count == MR_INPUT_BATCH)
        mr_input_deliver(endpoint);
}

/* Adds the messages of input->found, and returns the place after them. */
const uint8_t *mr_input_add_found(struct mr_endpoint *endpoint);

/* Counts and names the next message, which is over the max-message option. */
void mr_input_refuse(struct mr_endpoint *endpoint, uint64_t size);

#endif
