/* The flag-in-data path: a small message that travels inside a doorbell.
 *
 * Every word carries seven bytes and a lap number, so the message is whole once all its words show
 * the head's lap. That takes one read of the link and no fence. A writer sends one only when all
 * earlier messages of its lane have been released, so a bell is never rewritten before it is read.
 * Lap 0 marks a word as unused: stale words are cleared, and cannot pass for new ones. */
#ifndef MILLRACE_KERNELS_EXPRESS_H
#define MILLRACE_KERNELS_EXPRESS_H

#include "layout.h"

#define MR_EXPRESS_FIRST_PAYLOAD 6U
#define MR_EXPRESS_MAX_BYTES ((MR_BELL_WORDS - MR_EXPRESS_FIRST_PAYLOAD) * 7)
#define MR_EXPRESS_ROOM_BYTES 4096U
/* Payloads move a word at a time, so their buffers reach this far past them. */
#define MR_EXPRESS_BUFFER_BYTES (MR_EXPRESS_MAX_BYTES + 10)

struct mr_express {
    uint64_t tag, time_ns;
    uint32_t at, room_at, size; /* as in the descriptor */
    struct mr_result result;    /* its one part, if it has one, is the payload */
};

MR_FN bool mr_express_fits(struct mr_result result)
{
    return result.parts <= 1 && result.span.size <= MR_EXPRESS_MAX_BYTES &&
           (result.span.at & ~MR_IN_ROOM) < MR_EXPRESS_ROOM_BYTES;
}

MR_FN uint32_t mr_express_next_lap(uint32_t lap)
{
    return lap == 255 ? 1 : lap + 1;
}

/* Words of the bell that a payload of this size fills, the head included. */
MR_FN uint32_t mr_express_words(uint32_t size)
{
    return MR_EXPRESS_FIRST_PAYLOAD + (size + 6) / 7;
}

MR_FN uint64_t mr_express_header(const struct mr_express *express, uint32_t index)
{
    struct mr_result result = express->result;
    uint64_t summary = result.span.size | express->size << 8 | (result.span.at & 0xfff) << 16 |
                       (result.span.at >> 31) << 28 | (uint64_t)result.parts << 29 |
                       (uint64_t)result.status << 32 | (express->tag >> 56) << 40 |
                       (express->time_ns >> 56) << 48;
    uint64_t places = express->at / 16 | (uint64_t)(express->room_at / 16) << 28;
    return index == 1   ? summary
           : index == 2 ? express->tag
           : index == 3 ? express->time_ns
           : index == 4 ? places
                        : result.word;
}

/* Word `index` of the bell, from 1. */
MR_FN uint64_t mr_express_word(const struct mr_express *express, const uint8_t *payload,
                               uint32_t lap, uint32_t index)
{
    uint32_t size = express->result.span.size, at = (index - MR_EXPRESS_FIRST_PAYLOAD) * 7;
    if (index < MR_EXPRESS_FIRST_PAYLOAD)
        return mr_express_header(express, index) << 8 | lap;
    if (at >= size)
        return 0;
    uint64_t bytes;
    memcpy(&bytes, payload + at, sizeof bytes);
    if (size - at < 7)
        bytes &= ((uint64_t)1 << 8 * (size - at)) - 1;
    return bytes << 8 | lap;
}

/* Words that the message in this copy of a bell claims to fill. */
MR_FN uint32_t mr_express_length(const uint64_t *words)
{
    return (uint32_t)mr_min(mr_express_words((words[1] >> 8) & 0xff), MR_BELL_WORDS);
}

MR_FN bool mr_express_is_whole(struct mr_group group, const uint64_t *words)
{
    bool torn = false;
    for (uint32_t i = group.lane; i < mr_express_length(words); i += group.width)
        torn |= mr_head_lap(words[i]) != mr_head_lap(words[0]);
    return !mr_group_any(group, torn);
}

MR_FN struct mr_express mr_express_read_header(const uint64_t *words)
{
    uint64_t summary = words[1] >> 8;
    struct mr_express express;
    express.tag = words[2] >> 8 | (summary >> 40) << 56;
    express.time_ns = words[3] >> 8 | (summary >> 48) << 56;
    express.at = (uint32_t)(words[4] >> 8) * 16;
    express.room_at = (uint32_t)(words[4] >> 36) * 16;
    express.size = (summary >> 8) & 0xff;
    express.result.span.at = (uint32_t)((summary >> 16) & 0xfff) | (uint32_t)(summary >> 28) << 31;
    express.result.span.size = summary & 0xff;
    express.result.word = (uint32_t)(words[5] >> 8);
    express.result.parts = (summary >> 29) & 1;
    express.result.status = (summary >> 32) & 0xf;
    return express;
}

MR_FN void mr_express_read_payload(struct mr_group group, const uint64_t *words, uint8_t *to)
{
    uint32_t length = mr_express_length(words);
    for (uint32_t i = MR_EXPRESS_FIRST_PAYLOAD + group.lane; i < length; i += group.width) {
        uint64_t bytes = words[i] >> 8;
        memcpy(to + (uint64_t)(i - MR_EXPRESS_FIRST_PAYLOAD) * 7, &bytes, 7);
    }
}

#endif
