#include "tag_header.h"

#include <transport/file/bytes.h>

#define MAGIC 0x5ff0
#define VERSION 1
#define OFFSET_AT 3
#define COUNT_AT 11

enum pmt_type {
    PMT_TRUE,
    PMT_FALSE,
    PMT_SYMBOL,
    PMT_INT32,
    PMT_DOUBLE,
    PMT_COMPLEX,
    PMT_NULL,
    PMT_PAIR,
    PMT_VECTOR,
    PMT_DICT,
    PMT_UNIFORM_VECTOR,
    PMT_UINT64,
    PMT_TUPLE,
    PMT_INT64,
};

struct cursor {
    const uint8_t *at;
    size_t left;
};

/* Returns the bytes that it has passed, or NULL if there are too few. */
static const uint8_t *take(struct cursor *cursor, uint64_t bytes)
{
    if (bytes > cursor->left)
        return NULL;
    cursor->at += bytes;
    cursor->left -= bytes;
    return cursor->at - bytes;
}

/* It has the type of its elements, their count, and the length of the padding before them. */
static bool skip_uniform_vector(struct cursor *cursor)
{
    /* u8, s8, u16, s16, u32, s32, u64, s64, f32, f64, c32, c64 */
    static const uint8_t element_bytes[] = {1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16};
    const uint8_t *start = take(cursor, 6);
    if (!start || start[0] >= sizeof element_bytes)
        return false;
    uint64_t count = mr_get32(MR_BIG_ENDIAN, start + 1);
    return take(cursor, start[5] + count * element_bytes[start[0]]);
}

/* Passes a PMT, but for those that it contains, which it adds to *pending. */
static bool skip_value(struct cursor *cursor, uint64_t *pending)
{
    const uint8_t *type = take(cursor, 1), *count;
    if (!type)
        return false;
    switch (*type) {
    case PMT_TRUE:
    case PMT_FALSE:
    case PMT_NULL: return true;
    case PMT_INT32: return take(cursor, 4);
    case PMT_DOUBLE:
    case PMT_UINT64:
    case PMT_INT64: return take(cursor, 8);
    case PMT_COMPLEX: return take(cursor, 16);
    case PMT_SYMBOL:
        count = take(cursor, 2);
        return count && take(cursor, mr_get16(MR_BIG_ENDIAN, count));
    case PMT_PAIR:
    case PMT_DICT: *pending += 2; return true;
    case PMT_VECTOR:
    case PMT_TUPLE:
        count = take(cursor, 4);
        *pending += count ? mr_get32(MR_BIG_ENDIAN, count) : 0;
        return count;
    case PMT_UNIFORM_VECTOR: return skip_uniform_vector(cursor);
    default: return false;
    }
}

/* Values nest, but counting them needs no stack. Each takes a byte at least. */
static bool skip_tag(struct cursor *cursor)
{
    if (!take(cursor, 8))
        return false;
    for (uint64_t pending = 3; pending; pending--)
        if (pending > cursor->left || !skip_value(cursor, &pending))
            return false;
    return true;
}

static bool has_magic(const uint8_t *frame, size_t size)
{
    return size >= MR_TAG_HEADER_BYTES && mr_get16(MR_LITTLE_ENDIAN, frame) == MAGIC &&
           frame[2] == VERSION;
}

bool mr_tag_header_is_likely(const uint8_t *frame, size_t size)
{
    return has_magic(frame, size) && mr_get64(MR_LITTLE_ENDIAN, frame + OFFSET_AT) >> 56 == 0 &&
           mr_get64(MR_LITTLE_ENDIAN, frame + COUNT_AT) >> 16 == 0;
}

size_t mr_tag_header_parse(const uint8_t *frame, size_t size, uint64_t *offset)
{
    if (!has_magic(frame, size))
        return 0;
    struct cursor cursor = {frame + MR_TAG_HEADER_BYTES, size - MR_TAG_HEADER_BYTES};
    for (uint64_t tags = mr_get64(MR_LITTLE_ENDIAN, frame + COUNT_AT); tags; tags--)
        if (!skip_tag(&cursor))
            return 0;
    *offset = mr_get64(MR_LITTLE_ENDIAN, frame + OFFSET_AT);
    return size - cursor.left;
}

uint8_t *mr_tag_header_put(uint8_t *to, uint64_t offset)
{
    to = mr_put16(MR_LITTLE_ENDIAN, to, MAGIC);
    *to++ = VERSION;
    return mr_put64(MR_LITTLE_ENDIAN, mr_put64(MR_LITTLE_ENDIAN, to, offset), 0);
}

/* A gap between the first two messages can pass for smaller items. The next two that have no gap
 * then show it, and the true size. */
bool mr_tag_offsets_advance(struct mr_tag_offsets *offsets, uint64_t offset, uint64_t bytes)
{
    const struct mr_tag_offsets latest = *offsets;
    offsets->offset = offset;
    offsets->bytes = bytes;
    offsets->has_begun = true;
    uint64_t items = offset - latest.offset;
    if (!latest.has_begun || (items == 0 && latest.bytes == 0))
        return true;
    if (items == 0 || latest.bytes == 0 || latest.bytes % items)
        return false;
    uint64_t item_bytes = latest.bytes / items;
    if (item_bytes % latest.unit_bytes)
        return false;
    if (item_bytes > latest.item_bytes)
        offsets->item_bytes = item_bytes;
    return !latest.item_bytes || item_bytes == latest.item_bytes;
}
