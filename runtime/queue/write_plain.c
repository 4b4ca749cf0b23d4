/* One pass describes the messages and another copies them, so that each keeps all that it needs in
 * registers. Where a processor does not speculate past stores, as under some hypervisors, a spill
 * holds up every later load. */
#include "write_plain.h"

#include "copy.h"
#include "registered.h"

/* A message's one part, or one that is too long to be plain. */
static inline struct mr_part only_part(const struct mr_message *message)
{
    if (__builtin_expect(!mr_has_list(message), true))
        return (struct mr_part){message->data, message->size};
    return message->part_count == 1 ? *message->parts : (struct mr_part){message->data, SIZE_MAX};
}

/* Describes them for as long as `space` lasts, and returns what they take of it. */
__attribute__((noinline)) static struct mr_space describe_plain(const mr_writer *writer,
                                                                const struct mr_message *each,
                                                                struct mr_space space,
                                                                bool is_eager)
{
    const struct mr_queue *queue = writer->queue;
    struct mr_descriptor *descriptor = mr_next_descriptor(queue), *end = descriptor + space.entries;
    const uint64_t step = mr_output_word(16, 0, is_eager ? 16 : 0) / 16;
    uint64_t word = mr_output_word(queue->next.output_at, 1,
                                   is_eager ? writer->eager.at % MR_EAGER_RING_BYTES : 0);
    uint32_t at = queue->next.at;
    /* It stops short of a ring's end, where the word would carry from one field into the next. */
    int64_t bytes_left = space.bytes, outputs_left = space.output_bytes - 1LL;
    for (; descriptor < end; descriptor++, each++) {
        size_t size = only_part(each).size;
        if (size >= MR_KNOWN_SIZES)
            break;
        uint32_t output_bytes = writer->known_outputs[size] - 1;
        bytes_left -= (int64_t)mr_padded(size);
        outputs_left -= output_bytes;
        if ((bytes_left | outputs_left) < 0)
            break;
        mr_describe(descriptor, each->tag, mr_time_of(each, writer->time_ns), at, (uint32_t)size,
                    word);
        at += (uint32_t)mr_padded(size);
        word += output_bytes * step;
    }
    return (struct mr_space){(uint32_t)(descriptor - mr_next_descriptor(writer->queue)),
                             at - writer->queue->next.at,
                             (uint32_t)word - writer->queue->next.output_at};
}

__attribute__((always_inline)) static inline void
copy_plain(uint8_t *to, const struct mr_message *messages, size_t count, bool is_nontemporal)
{
    for (const struct mr_message *each = messages; each < messages + count; each++) {
        struct mr_part part = only_part(each);
        mr_copy_part(to, part, is_nontemporal);
        to += mr_padded(part.size);
    }
}

/* Returns how many of them lie in the writer's region. */
static uint32_t give_addresses(const mr_writer *writer, const struct mr_message *messages,
                               uint32_t count)
{
    const struct mr_queue *queue = writer->queue;
    const struct mr_region region = writer->region;
    const uint8_t **addresses =
        mr_queue_addresses(&queue->view) + (queue->next.index & writer->entry_mask);
    uint32_t i = 0;
    for (; i < count && mr_region_holds(region, only_part(&messages[i])); i++)
        addresses[i] = only_part(&messages[i]).data;
    return i;
}

size_t mr_put_plain(mr_writer *writer, const struct mr_message *messages, size_t count)
{
    struct mr_space space = writer->queue->space;
    uint32_t most_bytes = mr_commit_bytes(writer);
    bool is_eager = writer->eager.bytes >= MR_EAGER_MOST_BYTES;
    if (only_part(messages).size >= MR_KNOWN_SIZES)
        return 0;
    space.entries =
        (uint32_t)mr_min(mr_min(space.entries, count), most_bytes / sizeof(struct mr_descriptor));
    space.bytes = (uint32_t)mr_min(space.bytes, most_bytes);
    if (is_eager)
        space.output_bytes = (uint32_t)mr_min(space.output_bytes, writer->eager.bytes);
    struct mr_space taken = describe_plain(writer, messages, space, is_eager);
    uint8_t *to = mr_next_bytes(writer->queue);
    if (writer->region.memory) {
        space.entries = give_addresses(writer, messages, taken.entries);
        if (space.entries < taken.entries)
            taken = describe_plain(writer, messages, space, is_eager);
    } else if (taken.bytes >= MR_NONTEMPORAL_BYTES) {
        copy_plain(to, messages, taken.entries, true);
    } else {
        copy_plain(to, messages, taken.entries, false);
    }
    mr_take_space(writer, taken, is_eager);
    return taken.entries;
}
