#include "fill.h"

#include "claim.h"
#include "pour.h"

#define SHORT_BYTES 16384
#define MOST_ALIKE 256
#define PREFETCH_SHEAVES 8
#define COLD_BYTES (512U << 10) /* a writer that rewinds keeps no more of its ring in the cache */
#define LEAST_POUR_BYTES 6144   /* fewer do not pay for the fence */

/* memcpy() spends longer choosing a method than a short copy takes, and waits for each line that
 * it writes. Over long copies the processor does better by itself. */
static inline void copy_bytes(uint8_t *restrict to, const uint8_t *restrict from, size_t size)
{
    if (size < 16 || size > SHORT_BYTES) {
        if (size)
            memcpy(to, from, size);
        return;
    }
    size_t at = 0;
    for (; at + MR_LINE_BYTES <= size; at += MR_LINE_BYTES) {
        mr_prefetch_line(to + at);
        memcpy(to + at, from + at, MR_LINE_BYTES);
    }
    if (at == size)
        return;
    mr_prefetch_line(to + at);
    for (; at + 16 < size; at += 16)
        memcpy(to + at, from + at, 16);
    memcpy(to + size - 16, from + size - 16, 16);
}

static bool should_pour(const mr_writer *writer, size_t bytes)
{
    uint32_t offset = writer->next.at & (writer->lane.shared.ring_bytes - 1);
    return bytes >= LEAST_POUR_BYTES && mr_max(offset, bytes) >= COLD_BYTES;
}

/* ---- One message ---- */

static inline void fill_part(const mr_writer *writer, uint8_t *to, struct mr_part part)
{
    if (!should_pour(writer, part.size)) {
        copy_bytes(to, part.data, part.size);
        return;
    }
    mr_pour(to, part.data, part.size);
    mr_pour_end();
}

void mr_fill(const mr_writer *writer, uint8_t *data, const struct mr_message *message,
             uint64_t parts)
{
    if (parts == 1) {
        bool has_list = message->parts && message->part_count;
        fill_part(writer, data,
                  has_list ? *message->parts : (struct mr_part){message->data, message->size});
        return;
    }
    struct mr_span *table = (struct mr_span *)data;
    uint64_t at = parts * sizeof *table;
    for (uint64_t i = 0; i < parts; i++) {
        struct mr_part part = message->parts[i];
        at = mr_padded(at);
        table[i] = (struct mr_span){(uint32_t)at, (uint32_t)part.size};
        fill_part(writer, data + at, part);
        at += part.size;
    }
    table[parts - 1].size |= MR_LAST_PART;
}

/* ---- Messages that are alike ----
 * Each loop keeps its addresses in registers. Where a processor does not speculate past stores, as
 * under some hypervisors, an address that is loaded holds up every later load. */

/* The descriptor of the message so many after the writer's next. */
static inline struct mr_descriptor descriptor_for(const mr_writer *writer,
                                                  const struct mr_message *message, size_t index)
{
    return (struct mr_descriptor){
        .tag = message->tag,
        .time_ns = mr_message_time(message, writer->time_ns),
        .at = writer->next.at + (uint32_t)(index * mr_padded(writer->last_size)),
        .size = (uint32_t)writer->last_size,
        .room_at = writer->next.room_at + (uint32_t)(index * writer->last_room_bytes),
        .parts = 1,
    };
}

__attribute__((noinline)) static void describe_each(const mr_writer *restrict writer,
                                                    const struct mr_message *restrict messages,
                                                    size_t first, size_t end)
{
    struct mr_descriptor *restrict to = mr_writer_descriptor(writer, writer->next.sequence);
    for (size_t i = first; i < end; i++) {
        to[i] = descriptor_for(writer, &messages[i], i);
        mr_prefetch_descriptor(&to[i]);
    }
}

/* For messages that have one tag and one time too. */
static void describe_in_sheaves(const mr_writer *writer, const struct mr_message *messages,
                                size_t count)
{
    uint64_t sequence = writer->next.sequence;
    size_t i = mr_min(-sequence % MR_SHEAF_MESSAGES, count);
    describe_each(writer, messages, 0, i);
    for (; i + MR_SHEAF_MESSAGES <= count; i += MR_SHEAF_MESSAGES) {
        struct mr_sheaf *sheaf = mr_lane_sheaf(&writer->lane.shared, sequence + i);
        sheaf->first = descriptor_for(writer, messages, i);
        sheaf->band = (struct mr_band){mr_sheaf_end(sequence + i), writer->last_room_bytes};
        __builtin_prefetch(sheaf + PREFETCH_SHEAVES, 1);
    }
    describe_each(writer, messages, i, count);
}

static size_t count_alike(const struct mr_message *messages, size_t most, size_t size)
{
    size_t count = 0;
    while (count < most && mr_message_is_like(&messages[count], size))
        count++;
    return count;
}

struct run {
    size_t count;
    uint64_t differences; /* 0 if they have one tag and one time */
};

/* Copying waits for memory, so comparing in the same loop is free. */
__attribute__((always_inline)) static inline struct run
fill_run(uint8_t *restrict to, size_t size, const struct mr_message *restrict messages, size_t most,
         bool pours)
{
    const struct mr_message *each = messages, *end = messages + most;
    uint64_t tag = messages->tag, time_ns = messages->time_ns, differences = 0;
    for (; each < end && mr_message_is_like(each, size); each++, to += mr_padded(size)) {
        differences |= (each->tag ^ tag) | (each->time_ns ^ time_ns);
        if (pours)
            mr_pour(to, each->data, size);
        else
            copy_bytes(to, each->data, size);
    }
    if (pours)
        mr_pour_end();
    return (struct run){(size_t)(each - messages), differences};
}

__attribute__((noinline)) static struct run copy_run(uint8_t *to, size_t size,
                                                     const struct mr_message *messages, size_t most)
{
    return fill_run(to, size, messages, most, false);
}

__attribute__((noinline)) static struct run pour_run(uint8_t *to, size_t size,
                                                     const struct mr_message *messages, size_t most)
{
    return fill_run(to, size, messages, most, true);
}

/* How many of `count` pieces of `bytes` fit from `at`, before the ring's end and what is in use. */
static size_t fitting(size_t count, uint32_t bytes, uint32_t at, uint32_t freed, uint32_t ring)
{
    uint32_t space = ring - (uint32_t)mr_max(at - freed, at & (ring - 1));
    return count * bytes <= space ? count : space / bytes;
}

size_t mr_fill_alike(mr_writer *writer, const struct mr_message *messages, size_t count)
{
    const struct mr_lane *lane = &writer->lane.shared;
    struct mr_position *next = &writer->next, freed = writer->freed;
    uint64_t size = writer->last_size;
    uint32_t bytes = (uint32_t)mr_padded(size), room = (uint32_t)writer->last_room_bytes;
    uint32_t ring = lane->ring_bytes;
    if (writer->last_parts != 1 ||
        mr_max(size, writer->last_room_bytes) > mr_min(ring / 4, SHORT_BYTES))
        return 0;
    size_t most = mr_min(count, MOST_ALIKE);
    most = most * bytes <= MR_COMMIT_BYTES ? most : MR_COMMIT_BYTES / bytes;
    most =
        fitting(most, 1, (uint32_t)next->sequence, (uint32_t)freed.sequence, lane->entry_mask + 1);
    most = fitting(most, bytes, next->at, freed.at, ring);
    most = fitting(most, room, next->room_at, freed.room_at, ring);
    bool pours = size >= 16 && should_pour(writer, most * bytes) &&
                 should_pour(writer, count_alike(messages, most, size) * bytes);
    struct run run = (pours ? pour_run : copy_run)(lane->host_bytes + (next->at & (ring - 1)), size,
                                                   messages, most);
    count = run.count;
    if (count >= MR_SHEAF_MESSAGES && !run.differences && lane->sheaves)
        describe_in_sheaves(writer, messages, count);
    else
        describe_each(writer, messages, 0, count);
    next->sequence += count;
    next->at += (uint32_t)count * bytes;
    next->room_at += (uint32_t)count * room;
    return count;
}
