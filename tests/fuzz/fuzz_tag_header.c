/* GNU Radio's tag header. An input is a whole frame, and also the rest of one after the magic. */
#include <transport/zeromq/tag_header.h>

#include <stdlib.h>
#include <string.h>

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* A header is the same without the samples behind it, and none without its last byte. */
static void check(const uint8_t *frame, size_t size)
{
    uint64_t offset, again;
    mr_tag_header_is_likely(frame, size);
    size_t header_bytes = mr_tag_header_parse(frame, size, &offset);
    if (!header_bytes)
        return;
    require(header_bytes >= MR_TAG_HEADER_BYTES && header_bytes <= size);
    require(mr_tag_header_parse(frame, header_bytes, &again) == header_bytes && again == offset);
    require(mr_tag_header_parse(frame, header_bytes - 1, &again) == 0);

    uint64_t bytes = size - header_bytes;
    struct mr_tag_offsets offsets = {.unit_bytes = 1};
    require(mr_tag_offsets_advance(&offsets, offset, 8 * bytes));
    require(mr_tag_offsets_advance(&offsets, offset + bytes, 8));
    require(!mr_tag_offsets_advance(&offsets, offset + bytes + 9, 0));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    check(data, size);
    if (size == 0)
        return 0;
    uint8_t *frame = malloc(MR_TAG_HEADER_BYTES + size - 1);
    memcpy(mr_tag_header_put(frame, size), data + 1, size - 1);
    frame[MR_TAG_HEADER_BYTES - 8] = data[0]; /* the number of tags */
    check(frame, MR_TAG_HEADER_BYTES + size - 1);
    free(frame);
    return 0;
}
