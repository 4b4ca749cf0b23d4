#include "fill.h"

#include "claim.h"
#include "nontemporal.h"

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

__attribute__((always_inline)) static inline void put_bytes(uint8_t *to, const uint8_t *from,
                                                            size_t size, bool pours)
{
    if (pours)
        mr_pour(to, from, size);
    else
        copy_bytes(to, from, size);
}

static bool should_pour(const mr_writer *writer, size_t bytes)
{
    uint32_t offset = writer->next.at & (writer->lane.shared.ring_bytes - 1);
    return bytes >= LEAST_POUR_BYTES && mr_max(offset, bytes) >= COLD_BYTES;
}

/* ---- One message ---- */

static inline void fill_part(const mr_writer *writer, uint8_t *to, struct mr_part part)
{
    put_bytes(to, part.data, part.size, should_pour(writer, part.size));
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
    bool pours;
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

/* Field by field, since a compiler would make the whole on the stack, and wait to read it back. */
static inline void describe(struct mr_descriptor *to, const struct mr_message *message,
                            uint64_t size, struct mr_position place, uint64_t now_ns)
{
    to->tag = message->tag;
    to->time_ns = mr_message_time(message, now_ns);
    to->at = place.at;
    to->size = (uint32_t)size;
    to->room_at = place.room_at;
    to->parts = 1;
    to->seat = to->large = 0;
}

/* Gives each message a descriptor, up to the end of their array at most. Returns how many. */
__attribute__((noinline)) static size_t fill_each(mr_writer *writer, struct space *whole,
                                                  const struct mr_message *messages, size_t count)
{
    struct mr_position next = writer->next;
    struct space space = *whole;
    struct mr_descriptor *descriptor = mr_writer_descriptor(writer, next.sequence);
    const struct mr_message *each = messages;
    uint64_t now_ns = mr_writer_time(writer);
    for (; each < messages + count; each++, descriptor++) {
        struct mr_part part = {each->data, each->size};
        if (__builtin_expect(each->parts && each->part_count, false))
            part = each->part_count == 1 ? *each->parts : (struct mr_part){NULL, UINT32_MAX};
        if (part.size > space.most_bytes)
            break;
        uint64_t bytes = mr_padded(part.size), room = mr_claim_room(writer, part.size, 1);
        if (bytes > space.bytes || room > mr_min(space.room_bytes, writer->lane.most_bytes))
            break;
        describe(descriptor, each, part.size, next, now_ns);
        mr_prefetch_descriptor(descriptor);
        put_bytes(space.to, part.data, part.size, space.pours);
        advance(&next, &space, 1, (uint32_t)bytes, (uint32_t)room);
    }
    writer->next = next;
    *whole = space;
    return (size_t)(each - messages);
}

static inline bool is_like(const struct mr_message *one, const struct mr_message *model)
{
    return !((one->size ^ model->size) | (one->tag ^ model->tag) | (one->time_ns ^ model->time_ns) |
             (uintptr_t)one->parts);
}

/* Copying waits for memory, so comparing in the same loop is free. Returns how many. */
__attribute__((always_inline)) static inline size_t
fill_while_alike(uint8_t *restrict to, const struct mr_message *restrict messages, size_t count,
                 size_t size, bool pours)
{
    const struct mr_message model = {
        .size = size, .tag = messages->tag, .time_ns = messages->time_ns};
    const struct mr_message *each = messages;
    for (; each < messages + count && is_like(each, &model); each++, to += mr_padded(size))
        put_bytes(to, each->data, size, pours);
    return (size_t)(each - messages);
}

__attribute__((noinline)) static size_t fill_alike(uint8_t *to, const struct mr_message *messages,
                                                   size_t count, bool pours)
{
    if (pours)
        return fill_while_alike(to, messages, count, messages->size, true);
    return fill_while_alike(to, messages, count, messages->size, false);
}

/* How many of `count` pieces of `bytes` fit. */
static inline size_t fitting(size_t count, uint64_t bytes, uint64_t space)
{
    return count * bytes <= space ? count : space / bytes;
}

/* Makes whole sheaves, from a place where one may begin. Returns how many messages. It may have
 * copied a few more, to where they will go again. */
static size_t fill_sheaves(mr_writer *writer, struct space *space,
                           const struct mr_message *messages, size_t count)
{
    size_t size = messages->size;
    if (count < MR_SHEAF_MESSAGES || !is_like(&messages[MR_SHEAF_MESSAGES - 1], messages) ||
        size > space->most_bytes)
        return 0;
    uint64_t bytes = mr_padded(size), room = mr_claim_room(writer, size, 1);
    count = fitting(count, bytes, mr_min(space->bytes, MR_COMMIT_BYTES));
    count = fitting(count, room, space->room_bytes);
    count = fill_alike(space->to, messages, count - count % MR_SHEAF_MESSAGES, space->pours);
    count -= count % MR_SHEAF_MESSAGES;
    for (size_t i = 0; i < count; i += MR_SHEAF_MESSAGES) {
        struct mr_sheaf *sheaf = mr_lane_sheaf(&writer->lane.shared, writer->next.sequence);
        describe(&sheaf->first, messages, size, writer->next, mr_writer_time(writer));
        sheaf->band = (struct mr_band){mr_sheaf_end(writer->next.sequence), room};
        __builtin_prefetch(sheaf + PREFETCH_SHEAVES, 1);
        advance(&writer->next, space, MR_SHEAF_MESSAGES, (uint32_t)(MR_SHEAF_MESSAGES * bytes),
                (uint32_t)(MR_SHEAF_MESSAGES * room));
    }
    return count;
}

static struct space space_for(const mr_writer *writer, const struct mr_message *first, size_t count)
{
    const struct mr_lane *lane = &writer->lane.shared;
    struct mr_position next = writer->next, freed = writer->freed;
    size_t size = first->parts && first->part_count ? first->parts->size : first->size;
    return (struct space){
        .to = lane->host_bytes + (next.at & (lane->ring_bytes - 1)),
        .bytes = space_in(lane->ring_bytes, next.at, freed.at),
        .room_bytes = space_in(lane->ring_bytes, next.room_at, freed.room_at),
        .most_bytes = (uint32_t)mr_min(mr_min(writer->lane.most_bytes, SHORT_BYTES),
                                       writer->pipeline->settings.max_message_bytes),
        .pours = should_pour(writer, count * mr_min(size, SHORT_BYTES)),
    };
}

size_t mr_fill_plain(mr_writer *writer, const struct mr_message *messages, size_t count)
{
    const struct mr_lane *lane = &writer->lane.shared;
    count = mr_min(count, mr_writer_spare_entries(writer));
    struct space space = space_for(writer, messages, count);
    const uint8_t *start = space.to;
    size_t done = 0;
    while (done < count && space.to - start < MR_COMMIT_BYTES) {
        size_t step = mr_sheaf_end(writer->next.sequence) - writer->next.sequence, taken = 0;
        if (step == MR_SHEAF_MESSAGES && lane->sheaves)
            taken = fill_sheaves(writer, &space, messages + done, count - done);
        if (!taken)
            taken = fill_each(writer, &space, messages + done, mr_min(step, count - done));
        done += taken;
        if (taken < step)
            break;
    }
    return done;
}
