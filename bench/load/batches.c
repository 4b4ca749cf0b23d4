/* Carries messages in ordinary CUDA, a batch for each launch. It is told nothing of where messages
 * begin, and it has no tags. Unless a flag ends each batch, its reader also knows the answers, and
 * polls for them. All of that flatters it. */
#include "carrier.h"

#include <stdatomic.h>
#include <stdlib.h>

#define BATCH_BYTES (1U << 20)

struct slot {
    _Alignas(APART) atomic_size_t count; /* of its batch, or 0 while it is free */
    struct flipper flipper;
};

struct batched {
    struct carrier carrier;
    bool flags;
    unsigned slot_count;
    uint32_t bytes;
    struct slot slots[MOST_SLOTS];
    _Alignas(APART) unsigned filling; /* the sender's */
    _Alignas(APART) unsigned reading; /* the receiver's, as are the rest */
    size_t taken, taken_bytes;
};

static void batched_begin(struct carrier *carrier, uint32_t bytes)
{
    struct batched *self = (struct batched *)carrier;
    self->bytes = bytes;
    self->filling = self->reading = 0;
}

/* Messages are made in pinned memory, so they are not copied on the host. */
static size_t batched_send(struct carrier *carrier, uint64_t first, size_t due)
{
    struct batched *self = (struct batched *)carrier;
    struct slot *slot = &self->slots[self->filling];
    /* [free] The receiver has seen every answer of the slot's last batch. */
    if (atomic_load_explicit(&slot->count, memory_order_acquire))
        return 0;
    const uint32_t bytes = self->bytes;
    char *input = slot->flipper.input;
    size_t count = 0, filled = 0;
    for (; count < due; count++) {
        size_t size = size_of_message(bytes, first + count);
        if (filled + size > BATCH_BYTES)
            break;
        make_message(input + filled, size, first + count);
        filled += size;
    }
    if (self->flags)
        __atomic_store_n(slot->flipper.flag, 0, __ATOMIC_RELAXED);
    /* [batch] Before the launch, since answers can come before that call returns. */
    atomic_store_explicit(&slot->count, count, memory_order_release);
    flipper_submit(slot->flipper, (filled + 15) / 16 * 16);
    self->filling = (self->filling + 1) % self->slot_count;
    return count;
}

/* A message has arrived once its bytes are right, so one that comes back wrong is a time-out. */
static size_t batched_receive(struct carrier *carrier, uint64_t first)
{
    struct batched *self = (struct batched *)carrier;
    struct slot *slot = &self->slots[self->reading];
    /* [batch] This also makes each call read the output afresh. */
    size_t left = atomic_load_explicit(&slot->count, memory_order_acquire) - self->taken;
    if (self->flags && !__atomic_load_n(slot->flipper.flag, __ATOMIC_ACQUIRE))
        return 0;
    size_t count = 0, at = self->taken_bytes;
    for (; count < left && count < MOST_RECEIVED; count++) {
        size_t size = size_of_message(self->bytes, first + count);
        if (!message_is(slot->flipper.output + at, size, first + count, FLIPPED))
            break;
        at += size;
    }
    self->taken += count;
    self->taken_bytes = at;
    if (count && count == left) {
        self->taken = self->taken_bytes = 0;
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
    self->carrier =
        (struct carrier){batched_begin, batched_send, batched_receive, batched_close, 0};
    self->flags = technique.flags;
    self->slot_count = MOST_SLOTS;
    for (size_t i = 0; i < MOST_SLOTS; i++)
        self->slots[i].flipper = flipper_open(technique, BATCH_BYTES);
    return &self->carrier;
}

void batch_carrier_set_slots(struct carrier *carrier, unsigned slots)
{
    ((struct batched *)carrier)->slot_count = slots;
}
