/* The header that GNU Radio's ZeroMQ blocks put before the samples, in the same frame, when Pass
 * Tags is on:
 *
 *     16 bits  0x5ff0
 *      8 bits  the version, 1
 *     64 bits  the offset: how many items the stream has had before these
 *     64 bits  how many tags follow
 *
 * These are little-endian. A tag is a 64-bit offset, and then its key, its value and its source.
 * Each of those is a PMT, GNU Radio's own serialisation, which is big-endian. Nothing gives the
 * size of the whole, so the samples are found only by walking through the tags. */
#ifndef MILLRACE_TRANSPORT_TAG_HEADER_H
#define MILLRACE_TRANSPORT_TAG_HEADER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MR_TAG_HEADER_BYTES 19 /* with no tags */

/* Whether the frame starts as a header does. Samples hardly ever do: ten of its bytes are known. */
bool mr_tag_header_is_likely(const uint8_t *frame, size_t size);

/* Returns the size of the header with its tags, or 0 if the frame does not start with a whole one.
 */
size_t mr_tag_header_parse(const uint8_t *frame, size_t size, uint64_t *offset);

/* Writes one with no tags, and returns the place after it. */
uint8_t *mr_tag_header_put(uint8_t *to, uint64_t offset);

/* Follows the offsets of a stream. They count items, whose size the header does not give: one may
 * be a vector of samples. So that is learned from the first two messages. Start it zeroed, but for
 * `unit_bytes`. */
struct mr_tag_offsets {
    uint64_t unit_bytes;    /* an item is a multiple of this, which is at least 1 */
    uint64_t item_bytes;    /* or 0 until it is known */
    uint64_t offset, bytes; /* of the latest message */
    bool has_begun;
};

/* Takes in the next message, and returns whether it follows on from the latest. */
bool mr_tag_offsets_advance(struct mr_tag_offsets *offsets, uint64_t offset, uint64_t bytes);

#endif
