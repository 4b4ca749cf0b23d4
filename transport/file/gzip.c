#include "gzip.h"

#include <runtime/error.h>

#include <inttypes.h>
#include <limits.h>

#define GZIP_WINDOW_BITS (MAX_WBITS + 16) /* the 16 asks for gzip's header and checksum */

enum mr_gzip_guess mr_gzip_guess(const uint8_t *bytes, size_t size)
{
    /* The magic, the only method, and the flags that must be clear. */
    static const uint8_t header[] = {0x1f, 0x8b, Z_DEFLATED, 0}, mask[] = {0xff, 0xff, 0xff, 0xe0};
    for (size_t i = 0; i < sizeof header; i++) {
        if (i == size)
            return MR_GZIP_MAYBE;
        if ((bytes[i] & mask[i]) != header[i])
            return MR_GZIP_NO;
    }
    return MR_GZIP_YES;
}

int mr_gzip_open(struct mr_gzip *gzip)
{
    *gzip = (struct mr_gzip){0};
    if (inflateInit2(&gzip->stream, GZIP_WINDOW_BITS) != Z_OK)
        return mr_fail(MR_ENOMEM, "no memory to read gzip");
    return 0;
}

void mr_gzip_close(struct mr_gzip *gzip)
{
    inflateEnd(&gzip->stream);
}

void mr_gzip_feed(struct mr_gzip *gzip, const uint8_t *bytes, size_t size)
{
    gzip->stream.next_in = bytes;
    gzip->stream.avail_in = (uInt)size;
    gzip->fed_bytes += size;
}

/* Zeros may follow a member, as on tape. Returns whether there is one to go on with. */
static bool find_member(struct mr_gzip *gzip)
{
    z_stream *stream = &gzip->stream;
    if (gzip->is_in_member)
        return true;
    for (; stream->avail_in && *stream->next_in == 0; stream->avail_in--)
        stream->next_in++;
    gzip->is_in_member = stream->avail_in && inflateReset(stream) == Z_OK;
    return gzip->is_in_member;
}

int64_t mr_gzip_read(struct mr_gzip *gzip, uint8_t *to, size_t capacity)
{
    z_stream *stream = &gzip->stream;
    stream->next_out = to;
    stream->avail_out = capacity < UINT_MAX ? (uInt)capacity : UINT_MAX;
    while (!gzip->damage && find_member(gzip)) {
        int rc = inflate(stream, Z_NO_FLUSH);
        if (rc == Z_OK || rc == Z_BUF_ERROR)
            break;
        if (rc == Z_MEM_ERROR)
            return mr_fail(MR_ENOMEM, "no memory to read gzip");
        if (rc == Z_STREAM_END)
            gzip->is_in_member = false;
        else
            gzip->damage = stream->msg ? stream->msg : zError(rc);
    }
    if (stream->next_out == to && gzip->damage)
        return mr_fail(MR_EINVAL, "the gzip data is damaged before offset %" PRIu64 ": %s",
                       gzip->fed_bytes - stream->avail_in, gzip->damage);
    return stream->next_out - to;
}

int mr_gzip_end(const struct mr_gzip *gzip)
{
    if (gzip->is_in_member)
        return mr_fail(MR_EINVAL, "the gzip data is cut short at offset %" PRIu64, gzip->fed_bytes);
    return 0;
}
