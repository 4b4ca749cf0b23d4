/* How messages are marked off in a stream of bytes. The parser does no I/O, and its results do not
 * depend on how the stream is cut. */
#ifndef MILLRACE_TRANSPORT_FRAMING_H
#define MILLRACE_TRANSPORT_FRAMING_H

#include <runtime/spec.h>

#include <millrace/millrace.h>

enum mr_framing { MR_FRAMING_LINES, MR_FRAMING_U32BE };

/* frame=lines|u32be. It is lines if absent. */
int mr_spec_framing(const struct mr_spec *spec, enum mr_framing *out);

/* The bytes that a payload takes in the stream, and the writing of them. */
size_t mr_frame_bytes(enum mr_framing framing, size_t payload_bytes);
void mr_frame_write(enum mr_framing framing, struct mr_part payload, uint8_t *to);

/* Start it zeroed, but for the first two. */
struct mr_framer {
    enum mr_framing framing;
    uint64_t limit_bytes; /* of a payload */
    uint8_t *held;        /* the start of an unfinished frame */
    size_t held_bytes, capacity;
    uint64_t skip_bytes; /* left of a frame that is passed over; for a line, any but 0 */
};

enum mr_frame { MR_FRAME_NONE, MR_FRAME_WHOLE, MR_FRAME_TOO_BIG };

/* Takes the next frame off `input`, and returns an mr_frame or MR_ENOMEM. A whole payload is valid
 * until mr_framer_keep(). One that is too big has only a size, the least that it can be; it is
 * reported once, and passed over. */
int mr_framer_next(struct mr_framer *framer, struct mr_part *input, struct mr_part *payload);

/* Copies what is left of an input after MR_FRAME_NONE. Memory follows the bytes that have come,
 * whatever length a header claims. */
int mr_framer_keep(struct mr_framer *framer, struct mr_part rest);

/* The bytes of payload that it holds. If there are any, their frame can be passed over. */
size_t mr_framer_burden(const struct mr_framer *framer);
void mr_framer_pass_over(struct mr_framer *framer);

void mr_framer_free(struct mr_framer *framer);

#endif
