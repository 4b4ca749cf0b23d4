/* How messages are marked off in a stream of bytes. The parser does no I/O. Its results do not
 * depend on how the stream is cut, but for raw bytes, which have no frames to find. */
#ifndef MILLRACE_TRANSPORT_FRAMING_H
#define MILLRACE_TRANSPORT_FRAMING_H

#include <runtime/base/spec.h>

#include <millrace/millrace.h>

enum mr_framing {
    MR_FRAMING_LINES,
    MR_FRAMING_U32BE,
    MR_FRAMING_SYSLOG, /* RFC 6587: written with octet counting, read with that or as lines */
    MR_FRAMING_RAW,
    MR_FRAMING_UNCHOSEN, /* until the start, when the stream's format is known */
};

/* Reads frame=. */
int mr_spec_framing(const struct mr_spec *spec, enum mr_framing *out);

/* The bytes that a payload takes in the stream, and the writing of them. Nothing is escaped. */
size_t mr_frame_bytes(enum mr_framing framing, size_t payload_bytes);
void mr_frame_write(enum mr_framing framing, struct mr_part payload, uint8_t *to);

/* Start it zeroed, but for the first three. */
struct mr_framer {
    enum mr_framing framing;
    uint64_t limit_bytes;   /* of a payload */
    uint32_t element_bytes; /* a raw payload is a multiple of this, which is not 0 */
    uint8_t *held;          /* the start of an unfinished frame */
    size_t held_bytes, capacity;
    uint64_t skip_bytes; /* left of a counted frame that is passed over */
    bool skips_line;
};

enum mr_frame {
    MR_FRAME_NONE,
    MR_FRAME_WHOLE,
    MR_FRAME_TOO_BIG,
    MR_FRAME_BLANK, /* a newline between syslog's frames, which is no message */
};

/* Takes the next frame off `input`, and returns an mr_frame or MR_ENOMEM. A whole payload is valid
 * until mr_framer_keep(). One that is too big has only a size, the least that it can be; it is
 * reported once, and passed over. */
int mr_framer_next(struct mr_framer *framer, struct mr_part *input, struct mr_part *payload);

/* Copies what is left of an input after MR_FRAME_NONE. Memory follows the bytes that have come,
 * whatever length a header claims. */
int mr_framer_keep(struct mr_framer *framer, struct mr_part rest);

/* Whether what is held, and then `input`, begins as octet-counted syslog does: "27 <13>". */
bool mr_framer_meets_octet_count(const struct mr_framer *framer, struct mr_part input);

/* Whether it holds a frame that a newline would finish. */
bool mr_framer_holds_line(const struct mr_framer *framer);

/* The bytes of payload that it holds. If there are any, their frame can be passed over. */
size_t mr_framer_burden(const struct mr_framer *framer);
void mr_framer_pass_over(struct mr_framer *framer);

void mr_framer_free(struct mr_framer *framer);

#endif
