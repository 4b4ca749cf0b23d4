/* The flag-in-data path: a small message that travels inside a doorbell.
 *
 * Every word carries seven bytes and a lap number, so the message is whole once all its words show
 * the head's lap. That takes one read of the link and no fence. A writer sends one only when all
 * earlier messages of its lane have been released, so a bell is never rewritten before it is read.
 * A stale word cannot pass for a new one: a kernel writes every word each time, and a writer clears
 * those that it no longer uses to lap 0. */
#ifndef MILLRACE_KERNELS_EXPRESS_H
#define MILLRACE_KERNELS_EXPRESS_H

#include "layout.h"

#define MR_EXPRESS_FIRST_PAYLOAD 6U
#define MR_EXPRESS_MAX_BYTES ((MR_BELL_WORDS - MR_EXPRESS_FIRST_PAYLOAD) * 7)
#define MR_EXPRESS_ROOM_BYTES 4096U
#define MR_EXPRESS_NO_WORD 0x100U /* neither a cleared word nor a filled one */
/* Payloads move in whole words, so their buffers are aligned to 8 and are always this long. */
#define MR_EXPRESS_PAYLOAD_WORDS ((MR_EXPRESS_MAX_BYTES + 7) / 8)
#define MR_EXPRESS_BUFFER_WORDS (MR_EXPRESS_PAYLOAD_WORDS + 1)

struct mr_express {
    uint64_t tag, time_ns;
    uint32_t at, room_at, size; /* as in the descriptor */
    struct mr_result result;    /* its one part, if it has one, is the payload */
};

MR_FN bool mr_express_fits(struct mr_result result)
{
    return result.parts <= 1 && result.span.size <= MR_EXPRESS_MAX_BYTES &&
           (result.span.at & ~MR_IN_ROOM) < MR_EXPRESS_ROOM_BYTES &&
           (result.span.at % 8 == 0 || result.parts == 0);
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

/* The header's words, less their lap. A stage changes only the first two. */
enum mr_express_field {
    MR_EXPRESS_RESULT = 1, /* size (8 bits), offset (12), in the room, parts, status (3), branch */
    MR_EXPRESS_WORD,       /* word (32), accepted size (8), and the top bytes of tag and time */
    MR_EXPRESS_TAG,
    MR_EXPRESS_TIME,
    MR_EXPRESS_PLACES, /* at and room_at, in units of 16 bytes (28 each) */
};

MR_FN uint32_t mr_express_pack_result(struct mr_result result)
{
    return result.span.size | (result.span.at & 0xfff) << 8 | (result.span.at >> 31) << 20 |
           (uint32_t)result.parts << 21 | (uint32_t)result.status << 22 |
           (uint32_t)result.branch << 25;
}

MR_FN struct mr_result mr_express_unpack_result(uint32_t packed, uint32_t word)
{
    struct mr_result result = {{((packed >> 8) & 0xfff) | (packed >> 20) << 31, packed & 0xff},
                               word,
                               (packed >> 21) & 1,
                               (packed >> 22) & 7,
                               (packed >> 25) & 31};
    return result;
}

MR_FN uint64_t mr_express_pack_places(uint32_t at, uint32_t room_at)
{
    return at / 16 | (uint64_t)(room_at / 16) << 28;
}

MR_FN void mr_express_write_header(const struct mr_express *express, uint32_t lap, uint64_t *words)
{
    uint64_t rest = express->size | (express->tag >> 56) << 8 | (express->time_ns >> 56) << 16;
    uint64_t places = mr_express_pack_places(express->at, express->room_at);
    words[MR_EXPRESS_RESULT] = (uint64_t)mr_express_pack_result(express->result) << 8 | lap;
    words[MR_EXPRESS_WORD] = (express->result.word | rest << 32) << 8 | lap;
    words[MR_EXPRESS_TAG] = express->tag << 8 | lap;
    words[MR_EXPRESS_TIME] = express->time_ns << 8 | lap;
    words[MR_EXPRESS_PLACES] = places << 8 | lap;
}

MR_FN struct mr_express mr_express_read_header(const uint64_t *words)
{
    uint64_t rest = words[MR_EXPRESS_WORD] >> 40;
    struct mr_express express;
    express.tag = words[MR_EXPRESS_TAG] >> 8 | (rest >> 8) << 56;
    express.time_ns = words[MR_EXPRESS_TIME] >> 8 | (rest >> 16) << 56;
    express.at = (uint32_t)(words[MR_EXPRESS_PLACES] >> 8) * 16;
    express.room_at = (uint32_t)(words[MR_EXPRESS_PLACES] >> 36) * 16;
    express.size = rest & 0xff;
    express.result = mr_express_unpack_result((uint32_t)(words[MR_EXPRESS_RESULT] >> 8),
                                              (uint32_t)(words[MR_EXPRESS_WORD] >> 8));
    return express;
}

/* Word `index` of the bell, from MR_EXPRESS_FIRST_PAYLOAD. No branch: a GPU pays dearly for one. */
MR_FN uint64_t mr_express_payload_word(const mr_word_t *payload, uint32_t size, uint32_t lap,
                                       uint32_t index)
{
    uint32_t at = (index - MR_EXPRESS_FIRST_PAYLOAD) * 7, shift = at % 8 * 8;
    uint64_t bytes = payload[at / 8] >> shift | payload[at / 8 + 1] << 1 << (63 - shift);
    uint32_t spare_bits = 64 - 8 * (size - at < 7 ? size - at : 7);
    uint64_t word = bytes << spare_bits % 64 >> (spare_bits - 8) | lap;
    return at < size ? word : lap;
}

/* Whether the message in this copy of a bell fills word `index`. */
MR_FN bool mr_express_fills(const uint64_t *words, uint32_t index)
{
    uint32_t size = (words[MR_EXPRESS_RESULT] >> 8) & 0xff;
    return index * 7 < size + MR_EXPRESS_FIRST_PAYLOAD * 7;
}

MR_FN bool mr_express_is_whole(struct mr_group group, const uint64_t *words, uint32_t lap)
{
    bool torn = false;
    MR_FOR_EACH (group, i, MR_BELL_WORDS)
        torn |= (int)mr_express_fills(words, i) & (mr_head_lap(words[i]) != lap);
    return !mr_group_any(group, torn);
}

/* Unpacks the payload. What lies past its size is rubbish. */
MR_FN void mr_express_read_payload(struct mr_group group, const uint64_t *words, mr_word_t *to)
{
    MR_FOR_EACH (group, i, MR_EXPRESS_PAYLOAD_WORDS) {
        const uint64_t *from = words + MR_EXPRESS_FIRST_PAYLOAD + i * 8 / 7;
        uint32_t shift = i * 8 % 7 * 8;
        uint64_t next = from[i + 1 < MR_EXPRESS_PAYLOAD_WORDS];
        to[i] = from[0] >> 8 >> shift | next >> 8 << (56 - shift);
    }
}

#endif
