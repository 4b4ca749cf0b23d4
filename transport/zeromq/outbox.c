#include "outbox.h"

#include <errno.h>
#include <stdlib.h>

#define CHUNK_BYTES 65536
#define LINE_BYTES 64
#define PREFETCH_BYTES 512
#define INLINE_BYTES 32    /* libzmq keeps so few in the frame itself */
#define OVERHEAD_BYTES 128 /* what it adds to a queued message */

/* The sender fills it while libzmq's thread returns frames, so each keeps to lines of its own. */
struct mr_chunk {
    size_t used;
    int64_t lent;
    uint8_t gap[LINE_BYTES];
    struct mr_outbox *outbox;
    size_t size;
    _Atomic int64_t holders; /* at or below 0 until the chunk is full */
    uint8_t another_gap[LINE_BYTES];
    uint8_t data[];
};

static void add_holders(struct mr_chunk *chunk, int64_t count)
{
    if (atomic_fetch_add(&chunk->holders, count) + count != 0)
        return;
    chunk->outbox->bytes -= chunk->size;
    free(chunk);
}

/* libzmq calls these on any thread. */
static void return_frame(void *data, void *chunk)
{
    (void)data;
    add_holders(chunk, -1);
}

static void count_as_left(struct mr_outbox_tally *tally)
{
    if (tally && !tally->is_closed)
        ++*tally->count;
}

static void return_last_frame(void *data, void *chunk)
{
    struct mr_outbox *outbox = ((struct mr_chunk *)chunk)->outbox;
    return_frame(data, chunk);
    count_as_left(outbox->tally);
    outbox->returned++;
}

/* A message can be returned before it has been counted. */
uint64_t mr_outbox_pending(const struct mr_outbox *outbox)
{
    uint64_t wrapped = outbox->wrapped;
    return wrapped - mr_min(wrapped, outbox->returned);
}

void mr_outbox_close(struct mr_outbox *outbox)
{
    if (outbox->chunk)
        add_holders(outbox->chunk, outbox->chunk->lent);
    outbox->chunk = NULL;
}

static struct mr_chunk *new_chunk(struct mr_outbox *outbox, size_t size)
{
    struct mr_chunk *chunk = malloc(sizeof *chunk + size);
    if (!chunk)
        return NULL;
    *chunk = (struct mr_chunk){.outbox = outbox, .size = size};
    outbox->bytes += size;
    return chunk;
}

/* Makes a frame of a copy of `part`. A message counts as gone when its last frame is. */
static int lend(struct mr_outbox *outbox, struct mr_part part, bool is_last, zmq_msg_t *frame)
{
    bool is_shared = part.size <= CHUNK_BYTES / 4;
    if (is_shared && (!outbox->chunk || outbox->chunk->used + part.size > CHUNK_BYTES)) {
        mr_outbox_close(outbox);
        outbox->chunk = new_chunk(outbox, CHUNK_BYTES);
    }
    struct mr_chunk *chunk = is_shared ? outbox->chunk : new_chunk(outbox, part.size);
    int rc = -1;
    if (chunk) {
        uint8_t *copy = memcpy(chunk->data + chunk->used, part.data, part.size);
        __builtin_prefetch(copy + PREFETCH_BYTES, 1); /* libzmq's thread was the last to read it */
        rc = zmq_msg_init_data(frame, copy, part.size, is_last ? return_last_frame : return_frame,
                               chunk);
        chunk->used += part.size;
        chunk->lent += rc == 0;
        if (!is_shared)
            add_holders(chunk, chunk->lent);
    }
    return rc < 0 ? mr_fail(MR_ENOMEM, "no memory to queue %zu bytes", part.size) : 0;
}

static int copy_plainly(struct mr_part part, zmq_msg_t *frame)
{
    if (zmq_msg_init_size(frame, part.size) < 0)
        return mr_fail(MR_ENOMEM, "no memory to queue %zu bytes", part.size);
    memcpy(zmq_msg_data(frame), part.data, part.size);
    return 0;
}

static int send_frame(struct mr_socket *socket, zmq_msg_t *frame, bool is_last)
{
    int rc, flags = ZMQ_DONTWAIT | (is_last ? 0 : ZMQ_SNDMORE);
    while ((rc = zmq_msg_send(frame, socket->handle, flags)) < 0 && errno == EINTR)
        continue;
    if (rc >= 0)
        return 1;
    int error = errno;
    zmq_msg_close(frame);
    errno = error;
    return error == EAGAIN || error == EHOSTUNREACH ? 0 : mr_socket_fail(MR_EIO, "send");
}

int mr_outbox_send(struct mr_outbox *outbox, struct mr_socket *socket, const struct mr_part *parts,
                   size_t count, bool is_end)
{
    int rc = 1;
    socket->was_all_out = false;
    for (size_t i = 0; rc > 0 && i < count; i++) {
        bool is_last = is_end && i + 1 == count;
        zmq_msg_t frame;
        if (socket->is_inproc || (!is_last && parts[i].size <= INLINE_BYTES))
            rc = copy_plainly(parts[i], &frame);
        else
            rc = lend(outbox, parts[i], is_last, &frame);
        if (rc < 0)
            return rc;
        rc = send_frame(socket, &frame, is_last);
        socket->sends += is_last && rc > 0;
        if (is_last && socket->is_inproc && rc > 0)
            count_as_left(outbox->tally);
        else if (is_last && !socket->is_inproc)
            atomic_store_explicit(&outbox->wrapped, outbox->wrapped + 1, memory_order_release);
    }
    return rc;
}

static bool fits(const struct mr_outbox *outbox, uint64_t bytes, uint64_t limit_bytes)
{
    uint64_t messages = outbox->wrapped - outbox->known_returned;
    return outbox->bytes + bytes + messages * OVERHEAD_BYTES <= limit_bytes;
}

/* The count of returns can change with every message, on another core, so it is read only if need
 * be. */
bool mr_outbox_has_room(struct mr_outbox *outbox, const struct mr_part *parts, size_t count,
                        uint64_t limit_bytes)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += parts[i].size;
    if (fits(outbox, bytes, limit_bytes))
        return true;
    uint64_t pending = mr_outbox_pending(outbox);
    outbox->known_returned = outbox->wrapped - pending;
    return pending == 0 || fits(outbox, bytes, limit_bytes);
}
