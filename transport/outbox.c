#include "outbox.h"

#include <runtime/error.h>

#include <stdlib.h>

#define CHUNK_BYTES 65536

struct mr_chunk {
    struct mr_outbox *outbox;
    size_t size, used;
    int64_t lent;
    _Atomic int64_t holders MR_ALIGNED(16); /* at or below 0 until the chunk is full */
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

static void return_last_frame(void *data, void *chunk)
{
    struct mr_outbox *outbox = ((struct mr_chunk *)chunk)->outbox;
    return_frame(data, chunk);
    outbox->returned++;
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

int mr_outbox_wrap(struct mr_outbox *outbox, struct mr_part part, bool is_last, zmq_msg_t *frame)
{
    bool is_shared = part.size <= CHUNK_BYTES / 4;
    if (is_shared && (!outbox->chunk || outbox->chunk->used + part.size > CHUNK_BYTES)) {
        mr_outbox_close(outbox);
        outbox->chunk = new_chunk(outbox, CHUNK_BYTES);
    }
    struct mr_chunk *chunk = is_shared ? outbox->chunk : new_chunk(outbox, part.size);
    int rc = -1;
    if (chunk) {
        void *copy = memcpy(chunk->data + chunk->used, part.data, part.size);
        rc = zmq_msg_init_data(frame, copy, part.size, is_last ? return_last_frame : return_frame,
                               chunk);
        chunk->used += part.size;
        chunk->lent += rc == 0;
        if (!is_shared)
            add_holders(chunk, chunk->lent);
    }
    outbox->wrapped += rc == 0 && is_last;
    return rc < 0 ? mr_fail(MR_ENOMEM, "no memory to queue %zu bytes", part.size) : 0;
}
