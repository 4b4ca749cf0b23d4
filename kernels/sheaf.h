/* Where a message's sheaf would be, and how its descriptor follows from that. */
#ifndef MILLRACE_KERNELS_SHEAF_H
#define MILLRACE_KERNELS_SHEAF_H

#include "layout.h"

/* The next multiple of a sheaf's length, where one that held this message would end. */
MR_FN uint64_t mr_sheaf_end(uint64_t sequence)
{
    return (sequence | (MR_SHEAF_MESSAGES - 1)) + 1;
}

/* The place of such a sheaf, in a lane that has sheaves. */
MR_FN struct mr_sheaf *mr_lane_sheaf(const struct mr_lane *lane, uint64_t sequence)
{
    return &lane->sheaves[(sequence & lane->entry_mask) / MR_SHEAF_MESSAGES];
}

/* Turns the descriptor of a sheaf's first message into that of this one. */
MR_FN void mr_sheaf_step(struct mr_descriptor *message, struct mr_band band, uint64_t sequence)
{
    uint32_t index = sequence % MR_SHEAF_MESSAGES;
    message->at += index * (uint32_t)mr_padded(message->size);
    message->room_at += index * (uint32_t)band.room_bytes;
}

#endif
