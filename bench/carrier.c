#include "carrier.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define WORDS (CARRIED_BYTES / 8)
#define BURST 256 /* the most that a pipeline is given, or that a reader takes, in one call */

static uint64_t blank[WORDS]; /* a message but for its stamps */

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* ---- A pipeline ---- */

struct piped {
    struct carrier carrier;
    struct rig rig;
    _Alignas(APART) uint64_t bodies[BURST][WORDS];
    struct mr_message messages[BURST];
};

static size_t piped_send(struct carrier *carrier, uint64_t first, size_t due)
{
    struct piped *self = (struct piped *)carrier;
    size_t count = least(due, BURST);
    for (size_t i = 0; i < count; i++)
        message_stamp(self->bodies[i], CARRIED_BYTES, first + i);
    int rc = mr_writer_write(self->rig.writer, self->messages, count, 0);
    return rc == MR_EAGAIN ? 0 : (size_t)must(rc);
}

static size_t piped_receive(struct carrier *carrier, uint64_t first, double *seen_ns)
{
    mr_reader *reader = ((struct piped *)carrier)->rig.reader;
    struct mr_message answers[BURST];
    int rc = mr_reader_borrow(reader, answers, BURST, 0);
    if (rc == MR_EAGAIN)
        return 0;
    *seen_ns = now_ns();
    size_t count = (size_t)must(rc);
    for (size_t i = 0; i < count; i++)
        if (answers[i].size != CARRIED_BYTES ||
            !message_is(answers[i].data, CARRIED_BYTES, first + i, FLIPPED))
            die("a message came back wrong");
    mr_reader_release(reader);
    return count;
}

static void piped_close(struct carrier *carrier)
{
    rig_end(((struct piped *)carrier)->rig);
    free(carrier);
}

struct carrier *pipeline_carrier(void)
{
    struct piped *self = allocate_apart(sizeof *self);
    self->carrier = (struct carrier){piped_send, piped_receive, piped_close, .next = 0};
    self->rig = rig_start("flip");
    message_fill(blank, CARRIED_BYTES, 0);
    for (size_t i = 0; i < BURST; i++) {
        memcpy(self->bodies[i], blank, CARRIED_BYTES);
        self->messages[i] = (struct mr_message){.data = self->bodies[i], .size = CARRIED_BYTES};
    }
    return &self->carrier;
}

/* ---- Batches ---- */

struct slot {
    _Alignas(APART) atomic_size_t count; /* of its batch, or 0 while it is free */
    struct flipper flipper;
};

struct batched {
    struct carrier carrier;
    unsigned slot_count;
    size_t limit;
    struct slot slots[MOST_SLOTS];
    _Alignas(APART) unsigned filling; /* the sender's */
    _Alignas(APART) unsigned reading; /* the receiver's, as is the next */
    size_t taken;
};

/* Messages are made in pinned memory, so they are not copied on the host. */
static size_t batched_send(struct carrier *carrier, uint64_t first, size_t due)
{
    struct batched *self = (struct batched *)carrier;
    struct slot *slot = &self->slots[self->filling];
    /* [free] The receiver has seen every answer of the slot's last batch. */
    if (atomic_load_explicit(&slot->count, memory_order_acquire))
        return 0;
    size_t count = least(due, self->limit);
    uint64_t *message = (uint64_t *)slot->flipper.input;
    for (size_t i = 0; i < count; i++, message += WORDS) {
        memcpy(message, blank, CARRIED_BYTES);
        message_stamp(message, CARRIED_BYTES, first + i);
    }
    /* [batch] Before the launch, since answers can come before that call returns. */
    atomic_store_explicit(&slot->count, count, memory_order_release);
    flipper_submit(slot->flipper, count * CARRIED_BYTES);
    self->filling = (self->filling + 1) % self->slot_count;
    return count;
}

/* A message has arrived once its bytes are right, so one that comes back wrong is a time-out. */
static size_t batched_receive(struct carrier *carrier, uint64_t first, double *seen_ns)
{
    struct batched *self = (struct batched *)carrier;
    struct slot *slot = &self->slots[self->reading];
    /* [batch] This also makes each call read the output afresh. */
    size_t batch = atomic_load_explicit(&slot->count, memory_order_acquire);
    const uint64_t *answers = (const uint64_t *)slot->flipper.output + self->taken * WORDS;
    size_t most = least(batch - self->taken, BURST), count = 1;
    if (most == 0 || !message_is(answers, CARRIED_BYTES, first, FLIPPED))
        return 0;
    *seen_ns = now_ns();
    while (count < most &&
           message_is(answers + count * WORDS, CARRIED_BYTES, first + count, FLIPPED))
        count++;
    self->taken += count;
    if (self->taken == batch) {
        self->taken = 0;
        self->reading = (self->reading + 1) % self->slot_count;
        /* [free] */
        atomic_store_explicit(&slot->count, 0, memory_order_release);
    }
    return count;
}

static void batched_close(struct carrier *carrier)
{
    for (size_t i = 0; i < MOST_SLOTS; i++)
        flipper_close(((struct batched *)carrier)->slots[i].flipper);
    free(carrier);
}

struct carrier *batch_carrier(struct technique technique)
{
    struct batched *self = allocate_apart(sizeof *self);
    self->carrier = (struct carrier){batched_send, batched_receive, batched_close, .next = 0};
    message_fill(blank, CARRIED_BYTES, 0);
    for (size_t i = 0; i < MOST_SLOTS; i++)
        self->slots[i].flipper = flipper_open(technique, MOST_BATCH * CARRIED_BYTES);
    return &self->carrier;
}

void batch_carrier_tune(struct carrier *carrier, unsigned slots, size_t limit)
{
    struct batched *self = (struct batched *)carrier;
    self->slot_count = slots;
    self->limit = limit;
    self->filling = self->reading = 0;
}
