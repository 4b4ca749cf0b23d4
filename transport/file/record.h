/* Recordings, in the format that docs/reference/files.md describes. This code only turns bytes into
 * messages and back. */
#ifndef MILLRACE_TRANSPORT_RECORD_H
#define MILLRACE_TRANSPORT_RECORD_H

#include <millrace/format.h>
#include <millrace/millrace.h>

#include <stdbool.h>

#define MR_RECORD_MAGIC "\x89MRREC\r\n"
#define MR_RECORD_MAX_PARTS 65536
#define MR_RECORD_HEADER_BYTES 16       /* in version 1 */
#define MR_RECORD_TYPED_HEADER_BYTES 48 /* in version 2, which adds the stream's format */
#define MR_RECORD_HEAD_BYTES 32         /* of each entry, and all of the last */

/* Whether a header would save the same of both formats. */
bool mr_record_is_same_format(const struct mr_format *one, const struct mr_format *other);

/* Whether a header would save anything of it. */
static inline bool mr_record_has_format(const struct mr_format *format)
{
    return !mr_record_is_same_format(format, &(struct mr_format){0});
}

/* ---- Reading ---- */

/* Start it zeroed, but for limit_bytes. A file is a row of units: headers and entries. */
struct mr_record_parser {
    uint64_t limit_bytes; /* a larger message is passed over, not held */
    uint64_t offset, messages;
    bool is_open;              /* between a header and its last entry */
    uint64_t earlier_messages; /* of the recordings that this one is joined to */
    bool lost_an_end;          /* the latest unit is a header that came in place of a last entry */
    bool has_begun;            /* the latest unit is a header */
    struct mr_format format;   /* as the latest header has it */
    uint64_t skip_bytes;       /* still to be passed over */
};

/* Parses the unit that `bytes` begin with, and returns its size, or 0 if it is not all there.
 * `parts` has space for MR_RECORD_MAX_PARTS. If the unit is no message, part_count is 0; then
 * `size` is that of a message over the limit, or 0. */
int64_t mr_record_parse(struct mr_record_parser *parser, const uint8_t *bytes, size_t size,
                        struct mr_part *parts, struct mr_message *message);

/* The tag of the entry that begins with these MR_RECORD_HEAD_BYTES. Nothing is checked. */
uint64_t mr_record_tag(const uint8_t *bytes);

/* Whether these MR_RECORD_HEAD_BYTES are a last entry. */
bool mr_record_is_end(const uint8_t *bytes);

/* Fails if the file may not end here, with these bytes left over. */
int mr_record_end(const struct mr_record_parser *parser, const uint8_t *bytes, size_t size);

/* ---- Writing ---- */

/* Returns its size. It is of version 1 unless there is a format to save. */
size_t mr_record_put_header(uint8_t *to, const struct mr_format *format);

/* These take a message as a reader lends it. */
size_t mr_record_message_bytes(const struct mr_message *message);
void mr_record_put_message(uint8_t *to, const struct mr_message *message);

void mr_record_put_end(uint8_t *to, uint64_t message_count);

#endif
