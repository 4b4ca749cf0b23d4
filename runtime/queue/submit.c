/* How a writer accepts what it has filled, and rings a doorbell for it.
 *
 * The messages are in the rings by then, and the producer can fetch them from there. A commit that
 * has time to spare also copies them into the slot of its doorbell, which saves that crossing. */
#include "reader.h"
#include "sentinel.h"
#include "space.h"

#include <stdlib.h>

#define SLOTS_BEFORE_CLEARING 24 /* by when the oldest has nearly always been released */
#define SHORT_VECTORS 14         /* with the slot's header, two reads of the link */

long mr_tune(const char *name, long fallback)
{
    const char *text = getenv(name);
    return text ? atol(text) : fallback;
}

static long QUIET_NS, BUSY_SLOTS, COPIES, LONE_NS, DEMOTES;

__attribute__((constructor)) static void tune(void)
{
    QUIET_NS = mr_tune("T_QUIET", 400);
    BUSY_SLOTS = mr_tune("T_BUSY", 8);
    COPIES = mr_tune("T_COPIES", 1);
    LONE_NS = mr_tune("T_LONE", 2000);
    DEMOTES = mr_tune("T_DEMOTE", 0);
}

static struct mr_submission_slot *slot_at(const struct mr_queue *queue, uint64_t number)
{
    return &queue->view.slots[number % MR_SUBMISSION_SLOTS];
}

/* Moves lines out of this core, to where the link reads them sooner. Processors that lack the
 * instruction take it for a no-op. */
static void demote(const void *start, size_t bytes)
{
#ifdef __x86_64__
    for (size_t at = 0; DEMOTES && at < bytes; at += 64)
        __asm__ volatile("cldemote %0" : : "m"(((const char *)start)[at]));
#else
    (void)start, (void)bytes;
#endif
}

static void ring(struct mr_submission_slot *slot, uint64_t doorbell, uint64_t hint)
{
    mr_store_relaxed(&slot->hint, hint);
    /* [submit] Publishes all the messages so far, and every slot that has been cleared. */
    mr_store_release(&slot->doorbell, doorbell);
}

/* Copies vectors from a free-running place in a ring of `mask + 1` of them. */
static struct mr_vector *copy_vectors(struct mr_vector *to, const void *ring, uint32_t mask,
                                      uint32_t first, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        mr_store_words(to++, ((const struct mr_vector *)ring)[(first + i) & mask]);
    return to;
}

/* Copies the messages from `first` on into the next slot, which is clear. */
static struct mr_submission_slot *fill_slot(const mr_writer *writer, struct mr_queue *queue,
                                            uint64_t first, uint32_t vectors)
{
    const struct mr_queue_view *view = &queue->view;
    struct mr_slot_use *use = &queue->slots[queue->slots_filled % MR_SUBMISSION_SLOTS];
    struct mr_submission_slot *slot = slot_at(queue, queue->slots_filled++);
    uint32_t count = (uint32_t)(queue->next.index - first), byte_vectors = vectors - 2 * count;
    struct mr_vector *to = copy_vectors(slot->vectors, view->descriptors, 2 * view->entry_mask + 1,
                                        2 * (uint32_t)first, 2 * count);
    copy_vectors(to, view->host_bytes, view->ring_bytes / 16 - 1,
                 queue->next.at / 16 - byte_vectors, byte_vectors);
    const struct mr_inline copy = {(uint8_t)vectors, (uint8_t)count,
                                   (uint16_t)mr_min(first - use->cleared, UINT16_MAX),
                                   (uint32_t)first};
    struct mr_vector words = {0, 0};
    memcpy(&words, &copy, sizeof copy);
    mr_store_words((struct mr_vector *)&slot->copy, words);
    use->end = writer->claimed;
    use->vectors = vectors;
    return slot;
}

static bool is_slot_clear(const struct mr_queue *queue, uint64_t number, uint64_t first)
{
    return number - queue->slots_cleared < MR_SUBMISSION_SLOTS &&
           queue->slots[number % MR_SUBMISSION_SLOTS].cleared <= first;
}

/* Clears the oldest slots whose messages have been released, long before they are polled again. */
static void clear_slots(mr_writer *writer, struct mr_queue *queue)
{
    for (int n = 0; n < 4 && queue->slots_filled - queue->slots_cleared > SLOTS_BEFORE_CLEARING;
         n++) {
        struct mr_slot_use *use = &queue->slots[queue->slots_cleared % MR_SUBMISSION_SLOTS];
        if (use->end > writer->released &&
            (mr_look_at_readers(writer) < 0 || use->end > writer->released))
            return;
        mr_slot_clear(slot_at(queue, queue->slots_cleared++), use->vectors);
        use->cleared = queue->next.index + 1;
    }
}

/* The vectors of an inline copy of the messages from `first` on, or 0 if they do not fit. */
static uint32_t inline_vectors(const struct mr_queue *queue, uint64_t first)
{
    uint32_t at = queue->view.descriptors[first & queue->view.entry_mask].at;
    uint64_t vectors = 2 * (queue->next.index - first) + (queue->next.at - at) / 16;
    return vectors <= MR_INLINE_VECTORS ? (uint32_t)vectors : 0;
}

static void submit(mr_writer *writer, struct mr_queue *queue)
{
    uint64_t first = atomic_load_explicit(&queue->submitted, memory_order_relaxed);
    uint64_t count = queue->next.index, gap_ns = writer->time_ns - writer->last_commit_ns;
    if (count == first)
        return;
    uint32_t vectors = gap_ns >= (uint64_t)QUIET_NS ? inline_vectors(queue, first) : 0, copies = 0;
    /* The polls of neighbouring slots are out of step, so the first of several comes sooner. */
    uint32_t wanted =
        vectors <= SHORT_VECTORS && gap_ns >= (uint64_t)LONE_NS ? (uint32_t)COPIES : 1;
    while (vectors && copies < wanted && is_slot_clear(queue, queue->slots_filled + copies, first))
        copies++;

    queue->position += queue->next.at - queue->rung_at;
    queue->rung_at = queue->next.at;
    queue->hint_vectors -= (queue->hint_vectors + 31) / 32;
    queue->hint_vectors = (uint32_t)mr_max(queue->hint_vectors, copies ? 2 + vectors : 0);
    uint64_t hint = mr_hint_make(queue->position, queue->hint_vectors);
    uint64_t doorbell =
        mr_doorbell_make(count, (queue->slots_filled + copies) % MR_SUBMISSION_SLOTS);

    for (uint32_t i = 0; i < copies; i++) {
        struct mr_submission_slot *slot = fill_slot(writer, queue, first, vectors);
        ring(slot, doorbell, hint);
        demote(slot, (2 + vectors) * sizeof(struct mr_vector));
    }
    /* With no copy, whichever poller comes first may take the messages. */
    for (uint32_t i = 0; !copies && i < BUSY_SLOTS; i++)
        ring(slot_at(queue, queue->slots_filled + i), doorbell, hint);
    atomic_store_explicit(&queue->submitted, count, memory_order_release);
    if (vectors)
        clear_slots(writer, queue);
}

/* Forgets the messages that were claimed, and leaves no space for more. */
static int refuse_commit(mr_writer *writer)
{
    writer->claimed = writer->committed;
    writer->queue->space.entries = 0;
    return mr_writer_check_open(writer);
}

int mr_writer_commit(mr_writer *writer)
{
    struct mr_path *path = writer->path;
    struct mr_source_header *header = writer->header;
    uint64_t before = writer->committed;
    if (mr_is_inherited(path->run))
        return mr_require_own(path->run);
    if (writer->claimed == before)
        return 0;
    /* The swap is also the fence for non-temporal stores, and before the looks at sleepers. */
    if (!atomic_compare_exchange_strong(&header->accepted, &before, writer->claimed))
        return refuse_commit(writer);
    if (writer->time_ns - writer->last_probe_ns >= MR_PROBE_GAP_NS) {
        writer->last_probe_ns = writer->time_ns;
        mr_probes_set(&writer->probes, writer->claimed);
    }
    for (uint32_t i = 0; i < writer->queue_count; i++)
        submit(writer, &writer->queues[i]);
    writer->committed = writer->claimed;
    writer->last_commit_ns = writer->time_ns;
    /* [park] The launcher says that it is parking before its last look at `accepted`. */
    if (atomic_load(&header->is_parked) && atomic_exchange(&header->is_parked, false))
        path->wake_kernels(path->wake_context);
    mr_readers_expect_news(path);
    return (int)(writer->committed - before);
}
