/* What the writer of a lane has to know of its layout, be that the host or a client's kernel.
 * A change here, to mailbox.h or to mr_result also raises MR_MAILBOX_LAYOUT, unless what a compiled
 * client writes keeps its meaning. */
#ifndef MILLRACE_DETAIL_SLOT_H
#define MILLRACE_DETAIL_SLOT_H

#include "call.h"

/* A head packs four free-running counts, so that one load gives a consistent view:
 * express laps (8 bits), large messages (8), messages (20) and 16-byte units of the ring (28). */
#define MR_HEAD_MESSAGE_MASK 0xfffffU

MR_FN uint64_t mr_head_make(uint32_t lap, uint32_t larges, uint64_t messages, uint32_t bytes)
{
    return lap | (larges & 0xffU) << 8 | (messages & MR_HEAD_MESSAGE_MASK) << 16 |
           (uint64_t)(bytes / 16) << 36;
}

MR_FN uint32_t mr_head_lap(uint64_t head)
{
    return head & 0xff;
}

MR_FN uint32_t mr_head_larges_past(uint64_t head, uint32_t larges)
{
    return ((uint32_t)(head >> 8) - larges) & 0xff;
}

MR_FN uint32_t mr_head_messages_past(uint64_t head, uint64_t sequence)
{
    return (uint32_t)((head >> 16) - sequence) & MR_HEAD_MESSAGE_MASK;
}

/* A lane holds far fewer messages than a head can count, so one that seems further on is behind. */
MR_FN bool mr_head_is_past(uint64_t head, uint64_t sequence)
{
    return mr_head_messages_past(head, sequence) - 1 < MR_HEAD_MESSAGE_MASK / 2;
}

MR_FN uint32_t mr_head_bytes_past(uint64_t head, uint32_t position)
{
    return (uint32_t)(head >> 36) * 16 - position;
}

/* What a writer says of one message. With several parts, its bytes start with their table.
 * With none, it asks for a flush, and its tag is a marker. */
struct MR_ALIGNED(32) mr_descriptor {
    uint64_t tag, time_ns;
    uint32_t at, size; /* a free-running position in the ring, and the bytes there */
    uint32_t room_at;  /* likewise in the ring of rooms; for a large message, its slot */
    uint32_t parts : 27;
    uint32_t seat : 4; /* the device that is dealt it, where there are several */
    uint32_t large : 1;
};

#endif
