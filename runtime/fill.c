#include "fill.h"

#include "claim.h"
#include "pour.h"

#define SHORT_BYTES 16384
#define PREFETCH_SHEAVES 8
#define COLD_BYTES (512U << 10) /* a writer that rewinds keeps no more of its ring in the cache */
#define LEAST_POUR_BYTES 4096   /* fewer do not pay for the wait at the commit */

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
    if (should_pour(writer, part.size))
        mr_pour(to, part.data, part.size);
    else
        copy_bytes(to, part.data, part.size);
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

/* ---- Plain messages ----
 * Each loop keeps its addresses in registers. Where a processor does not speculate past stores, as
 * under some hypervisors, an address that is loaded holds up every later load. */

/* The space after the writer's latest claim, up to the rings' ends and what is in use. */
struct space {
    uint8_t *to;
    uint32_t bytes, room_bytes;
    uint32_t most_bytes; /* of a plain message */
};

static uint32_t space_in(uint32_t ring_bytes, uint32_t at, uint32_t freed)
{
    return ring_bytes - (uint32_t)mr_max(at - freed, at & (ring_bytes - 1));
}

static inline void advance(struct mr_position *next, struct space *space, uint32_t count,
                           uint32_t bytes, uint32_t room_bytes)
{
    next->sequence += count;
    next->at += bytes;
    next->room_at += room_bytes;
    space->to += bytes;
    space->bytes -= bytes;
    space->room_bytes -= room_bytes;
}

static inline struct mr_descriptor descriptor_for(const struct mr_message *message, uint64_t size,
                                                  struct mr_position place, uint64_t now_ns)
{
    return (struct mr_descriptor){.tag = message->tag,
                                  .time_ns = mr_message_time(message, now_ns),
                                  .at = place.at,
                                  .size = (uint32_t)size,
                                  .room_at = place.room_at,
                                  .parts = 1};
}

/* Returns how many. */
__attribute__((always_inline)) static inline size_t fill_each(mr_writer *writer,
                                                              struct space *whole,
                                                              const struct mr_message *messages,
                                                              size_t count, bool pours)
{
    struct mr_position next = writer->next;
    struct space space = *whole;
    struct mr_descriptor *descriptor = mr_writer_descriptor(writer, next.sequence);
    const struct mr_message *each = messages;
    for (; each < messages + count; each++, descriptor++) {
        struct mr_part part = {each->data, each->size};
        if (__builtin_expect(each->parts && each->part_count, false))
            part = each->part_count == 1 ? *each->parts : (struct mr_part){NULL, UINT32_MAX};
        if (part.size > space.most_bytes)
            break;
        uint64_t bytes = mr_padded(part.size), room = mr_claim_room(writer, part.size, 1);
        if (bytes > space.bytes || room > mr_min(space.room_bytes, writer->lane.most_bytes))
            break;
        *descriptor = descriptor_for(each, part.size, next, writer->time_ns);
        mr_prefetch_descriptor(descriptor);
        if (pours)
            mr_pour(space.to, part.data, part.size);
        else
            copy_bytes(space.to, part.data, part.size);
        advance(&next, &space, 1, (uint32_t)bytes, (uint32_t)room);
    }
    writer->next = next;
    *whole = space;
    return (size_t)(each - messages);
}

static inline uint64_t difference(const struct mr_message *one, const struct mr_message *other)
{
    return (one->size ^ other->size) | (one->tag ^ other->tag) | (one->time_ns ^ other->time_ns) |
           (uintptr_t)other->parts;
}

/* Returns whether they made a sheaf. Otherwise it has done nothing. */
__attribute__((always_inline)) static inline bool
fill_sheaf(mr_writer *writer, struct space *space, const struct mr_message *messages, bool pours)
{
    const struct mr_message first = *messages, *end = messages + MR_SHEAF_MESSAGES;
    if (difference(&first, end - 1) || first.size > space->most_bytes)
        return false;
    uint64_t bytes = mr_padded(first.size), room = mr_claim_room(writer, first.size, 1);
    if (MR_SHEAF_MESSAGES * bytes > space->bytes || MR_SHEAF_MESSAGES * room > space->room_bytes)
        return false;
    for (const struct mr_message *each = messages; each < end; each++)
        if (difference(&first, each))
            return false;
    uint8_t *to = space->to;
    for (const struct mr_message *each = messages; each < end; each++, to += bytes) {
        if (pours)
            mr_pour(to, each->data, first.size);
        else
            copy_bytes(to, each->data, first.size);
    }
    struct mr_sheaf *sheaf = mr_lane_sheaf(&writer->lane.shared, writer->next.sequence);
    sheaf->first = descriptor_for(&first, first.size, writer->next, writer->time_ns);
    sheaf->band = (struct mr_band){mr_sheaf_end(writer->next.sequence), room};
    __builtin_prefetch(sheaf + PREFETCH_SHEAVES, 1);
    advance(&writer->next, space, MR_SHEAF_MESSAGES, (uint32_t)(MR_SHEAF_MESSAGES * bytes),
            (uint32_t)(MR_SHEAF_MESSAGES * room));
    return true;
}

/* Goes from one multiple of a sheaf's length to the next, so no step passes the last entry. */
__attribute__((always_inline)) static inline size_t fill_steps(mr_writer *writer,
                                                               struct space space,
                                                               const struct mr_message *messages,
                                                               size_t count, bool pours)
{
    const uint8_t *start = space.to;
    size_t done = 0;
    for (bool is_whole = true; is_whole && done < count && space.to - start < MR_COMMIT_BYTES;) {
        uint64_t sequence = writer->next.sequence;
        size_t step = mr_min(mr_sheaf_end(sequence) - sequence, count - done), taken = step;
        if (step < MR_SHEAF_MESSAGES || !writer->lane.shared.sheaves ||
            !fill_sheaf(writer, &space, messages + done, pours))
            taken = fill_each(writer, &space, messages + done, step, pours);
        is_whole = taken == step;
        done += taken;
    }
    return done;
}

size_t mr_fill_plain(mr_writer *writer, const struct mr_message *messages, size_t count)
{
    const struct mr_lane *lane = &writer->lane.shared;
    struct mr_position next = writer->next, freed = writer->freed;
    const struct space space = {
        .to = lane->host_bytes + (next.at & (lane->ring_bytes - 1)),
        .bytes = space_in(lane->ring_bytes, next.at, freed.at),
        .room_bytes = space_in(lane->ring_bytes, next.room_at, freed.room_at),
        .most_bytes = (uint32_t)mr_min(mr_min(writer->lane.most_bytes, SHORT_BYTES),
                                       writer->pipeline->settings.max_message_bytes),
    };
    count = mr_min(count, lane->entry_mask + 1 - (next.sequence - freed.sequence));
    size_t size = messages->parts && messages->part_count ? messages->parts->size : messages->size;
    if (should_pour(writer, count * mr_min(size, SHORT_BYTES)))
        return fill_steps(writer, space, messages, count, true);
    return fill_steps(writer, space, messages, count, false);
}
