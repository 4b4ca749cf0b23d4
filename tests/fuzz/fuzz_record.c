/* Recordings. The first byte of an input gives the size of the pieces, and says whether to mend the
 * checksums, which chance would never get right. */
#include "pieces.h"

#include <kernels/layout.h>
#include <transport/file/bytes.h>
#include <transport/file/record.h>

#define MEND 0x80
#define LIMIT_BYTES 100

static struct mr_record_parser parser = {.limit_bytes = LIMIT_BYTES};

/* A message has one spelling, so writing it again gives the same bytes. */
static void check_round_trip(struct mr_message message, const uint8_t *bytes, size_t size)
{
    require(mr_record_message_bytes(&message) == size);
    uint8_t *entry = malloc(size);
    if (mr_get64(MR_LITTLE_ENDIAN, bytes + 8) == 0)
        message.time_ns = 0;
    mr_record_put_message(entry, &message);
    require(memcmp(entry, bytes, size) == 0);
    free(entry);
}

static int64_t parse(const uint8_t *bytes, size_t size)
{
    static struct mr_part parts[MR_MAX_PARTS];
    struct mr_message message;
    int64_t used = mr_record_parse(&parser, bytes, size, parts, &message);
    if (used > 0 && parser.has_begun) {
        uint8_t header[MR_RECORD_TYPED_HEADER_BYTES];
        require(mr_record_put_header(header, &parser.format) == (size_t)used);
        require(memcmp(header, bytes, (size_t)used) == 0);
        tell(bytes, (size_t)used);
    }
    if (used > 0 && message.size)
        tell_number(message.size);
    if (used > 0 && message.part_count) {
        require(message.time_ns != 0);
        check_round_trip(message, bytes, (size_t)used);
        tell(bytes, (size_t)used);
    }
    return used;
}

static int end(const uint8_t *bytes, size_t size)
{
    int rc = mr_record_end(&parser, bytes, size);
    parser = (struct mr_record_parser){.limit_bytes = LIMIT_BYTES};
    return rc;
}

static void put_checksum(uint8_t *to, const uint8_t *bytes, size_t size)
{
    mr_put32(MR_LITTLE_ENDIAN, to, (uint32_t)crc32_z(0, bytes, size));
}

static void mend(uint8_t *bytes, const uint8_t *end)
{
    while (end - bytes >= MR_RECORD_HEAD_BYTES) {
        if (memcmp(bytes, MR_RECORD_MAGIC, strlen(MR_RECORD_MAGIC)) == 0) {
            put_checksum(bytes + 12, bytes, 12);
            bool is_typed = bytes[8] == 2 && end - bytes >= MR_RECORD_TYPED_HEADER_BYTES;
            if (is_typed)
                put_checksum(bytes + 44, bytes, 44);
            bytes += is_typed ? MR_RECORD_TYPED_HEADER_BYTES : MR_RECORD_HEADER_BYTES;
            continue;
        }
        uint8_t *body = bytes + MR_RECORD_HEAD_BYTES;
        uint64_t size =
            UINT64_C(4) * mr_get32(MR_LITTLE_ENDIAN, bytes) + mr_get32(MR_LITTLE_ENDIAN, bytes + 4);
        size = mr_min(size, (uint64_t)(end - body));
        put_checksum(bytes + 24, body, size);
        put_checksum(bytes + 28, bytes, 28);
        bytes = body + size;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size-- == 0)
        return 0;
    uint8_t *bytes = copy_of(data + 1, size);
    if (data[0] & MEND)
        mend(bytes, bytes + size);
    compare_cuts((struct target){parse, end}, bytes, size, 1 + data[0] % MEND);
    free(bytes);
    return 0;
}
