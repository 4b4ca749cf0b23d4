/* Reads the messages of a DECTRIS detector, in either version of its stream. This code only turns
 * bytes into metadata and arrays, and trusts none of them. */
#ifndef MILLRACE_INGRESS_DECTRIS_H
#define MILLRACE_INGRESS_DECTRIS_H

#include <millrace/frame.h>
#include <millrace/millrace.h>

#include <jansson.h>

#define MR_DECTRIS_MOST_CHANNELS 16
#define MR_DECTRIS_MOST_ARRAYS 126
#define MR_DECTRIS_NAME_BYTES 64
#define MR_DECTRIS_MOST_METADATA_BYTES (4U << 20)

enum mr_dectris_type { MR_DECTRIS_START, MR_DECTRIS_IMAGE, MR_DECTRIS_END };

/* Bytes of the message that was received, and what it says of them. */
struct mr_dectris_array {
    struct mr_part bytes;
    uint32_t element;
    uint32_t encoding;      /* an mr_frame_encoding */
    uint64_t shuffled_by;   /* the size of an element, as bitshuffle was told it */
    uint64_t height, width; /* 0 unless it has two dimensions */
};

struct mr_dectris_channel {
    char name[MR_DECTRIS_NAME_BYTES]; /* empty in Stream V1 */
    struct mr_dectris_array pixels;
    uint64_t tag;
};

struct mr_dectris_message {
    enum mr_dectris_type type;
    json_t *metadata; /* in the words of Stream V2 */
    uint32_t channel_count, array_count;
    struct mr_dectris_channel channels[MR_DECTRIS_MOST_CHANNELS];
    struct mr_part arrays[MR_DECTRIS_MOST_ARRAYS]; /* other than pixels: a mask, a flat field */
};

/* The caller releases out->metadata, which may be partial or NULL after a failure. */
int mr_dectris_parse(const struct mr_message *received, struct mr_dectris_message *out);

/* The JSON of a start or an end, or of one channel of an image. The caller frees it. */
char *mr_dectris_describe(struct mr_dectris_message *message,
                          const struct mr_dectris_channel *channel);

/* ---- Between that and the two versions ---- */

int mr_dectris_parse_v1(const struct mr_message *received, struct mr_dectris_message *out);
int mr_dectris_parse_v2(struct mr_part received, struct mr_dectris_message *out);

/* Both give the JSON that stands for their input. Text that is not UTF-8 is kept as an array. */
int mr_dectris_keep_array(struct mr_dectris_message *message, const struct mr_dectris_array *array,
                          json_t **out);
int mr_dectris_keep_text(struct mr_dectris_message *message, struct mr_part text, json_t **out);

/* Takes over `value`, which is NULL for want of memory. */
int mr_dectris_set(json_t *object, const char *key, json_t *value);

#endif
