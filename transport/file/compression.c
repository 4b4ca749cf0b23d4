#include "compression.h"

#include <millrace/device.h>
#include <runtime/base/error.h>

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <zstd_errors.h>

#define GZIP_WINDOW_BITS (MAX_WBITS + 16) /* the 16 asks for gzip's header and checksum */
#define GZIP_MEMORY_LEVEL 8
#define ZSTD_LONGEST_WINDOW_BITS 31 /* of zstd --long=31 */
#define MAGIC_BYTES 4
#define SPARE_BYTES 4096 /* for a member's header, its end and a flush */

const char *mr_codec_name(enum mr_codec codec)
{
    return (const char *[]){"uncompressed", "gzip", "zstd"}[codec];
}

int mr_codec_guess(const uint8_t *bytes, size_t size)
{
    static const struct {
        enum mr_codec codec;
        uint8_t magic[MAGIC_BYTES], mask[MAGIC_BYTES];
    } starts[] = {
        {MR_GZIP, {0x1f, 0x8b, Z_DEFLATED, 0}, {0xff, 0xff, 0xff, 0xe0}}, /* the reserved flags */
        {MR_ZSTD, {0x28, 0xb5, 0x2f, 0xfd}, {0xff, 0xff, 0xff, 0xff}},
        {MR_ZSTD, {0x50, 0x2a, 0x4d, 0x18}, {0xf0, 0xff, 0xff, 0xff}}, /* a skippable frame */
    };
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++) {
        size_t at = 0;
        while (at < size && at < MAGIC_BYTES &&
               (bytes[at] & starts[i].mask[at]) == starts[i].magic[at])
            at++;
        if (at == MAGIC_BYTES)
            return (int)starts[i].codec;
        if (at == size)
            return MR_EAGAIN;
    }
    return MR_PLAIN;
}

bool mr_has_suffix(const char *path, const char *suffix)
{
    size_t length = strlen(path), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(path + length - suffix_length, suffix) == 0;
}

int mr_codec_of_path(const char *path, const char *kind, bool is_output)
{
    static const struct {
        const char *suffix, *packer, *unpacker;
    } others[] = {
        {".xz", "xz", "xzcat"},          {".lzma", "lzma", "lzcat"},
        {".bz2", "bzip2", "bzcat"},      {".lz4", "lz4", "lz4cat"},
        {".lz", "lzip", "lzip -dc"},     {".lzo", "lzop", "lzop -dc"},
        {".br", "brotli", "brotli -dc"}, {".zip", "zip", "unzip -p"},
        {".7z", "7z a -si", "7z x -so"},
    };
    if (mr_has_suffix(path, ".gz"))
        return MR_GZIP;
    if (mr_has_suffix(path, ".zst") || mr_has_suffix(path, ".zstd"))
        return MR_ZSTD;
    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        if (!mr_has_suffix(path, others[i].suffix))
            continue;
        if (is_output)
            return mr_fail(MR_EINVAL, "a sink writes .gz and .zst, not %s; pipe %s:- through %s",
                           others[i].suffix, kind, others[i].packer);
        return mr_fail(MR_EINVAL,
                       "a source reads gzip and zstd, not %s; pipe it through %s to %s:-",
                       others[i].suffix, others[i].unpacker, kind);
    }
    return MR_PLAIN;
}

static int lack_memory(enum mr_codec codec)
{
    return mr_fail(MR_ENOMEM, "no memory for %s", mr_codec_name(codec));
}

/* ---- Reading ---- */

int mr_decoder_open(struct mr_decoder *decoder, enum mr_codec codec)
{
    *decoder = (struct mr_decoder){.codec = codec};
    if (codec == MR_GZIP)
        return inflateInit2(&decoder->gzip, GZIP_WINDOW_BITS) == Z_OK ? 0 : lack_memory(codec);
    decoder->zstd = ZSTD_createDCtx();
    if (!decoder->zstd)
        return lack_memory(codec);
    ZSTD_DCtx_setParameter(decoder->zstd, ZSTD_d_windowLogMax, ZSTD_LONGEST_WINDOW_BITS);
    return 0;
}

void mr_decoder_close(struct mr_decoder *decoder)
{
    inflateEnd(&decoder->gzip);
    ZSTD_freeDCtx(decoder->zstd);
}

void mr_decoder_feed(struct mr_decoder *decoder, const uint8_t *bytes, size_t size)
{
    decoder->input = (ZSTD_inBuffer){bytes, size, 0};
    decoder->fed_bytes += size;
}

static size_t unread_bytes(const struct mr_decoder *decoder)
{
    return decoder->input.size - decoder->input.pos;
}

/* Zeros may follow a member, as on tape. Returns whether a step can make progress: zstd takes
 * several that cannot for an error. */
static bool has_work(struct mr_decoder *decoder)
{
    if (decoder->is_in_member)
        return unread_bytes(decoder) || decoder->may_hold_output;
    const uint8_t *bytes = decoder->input.src;
    while (unread_bytes(decoder) && bytes[decoder->input.pos] == 0)
        decoder->input.pos++;
    if (!unread_bytes(decoder))
        return false;
    if (decoder->codec == MR_GZIP)
        inflateReset(&decoder->gzip);
    decoder->is_in_member = true;
    decoder->member_offset = decoder->fed_bytes - unread_bytes(decoder);
    decoder->member_made_bytes = decoder->made_bytes;
    return true;
}

/* These return 1 at the end of a member. */
static int step_gzip(struct mr_decoder *decoder, ZSTD_outBuffer *output)
{
    z_stream *stream = &decoder->gzip;
    stream->next_in = (const uint8_t *)decoder->input.src + decoder->input.pos;
    stream->avail_in = (uInt)unread_bytes(decoder);
    stream->next_out = (uint8_t *)output->dst + output->pos;
    stream->avail_out = (uInt)(output->size - output->pos);
    int rc = inflate(stream, Z_NO_FLUSH);
    decoder->input.pos = decoder->input.size - stream->avail_in;
    output->pos = output->size - stream->avail_out;
    if (rc == Z_MEM_ERROR)
        return lack_memory(MR_GZIP);
    if (rc != Z_OK && rc != Z_BUF_ERROR && rc != Z_STREAM_END)
        decoder->damage = stream->msg ? stream->msg : zError(rc);
    return rc == Z_STREAM_END;
}

static int step_zstd(struct mr_decoder *decoder, ZSTD_outBuffer *output)
{
    size_t rc = ZSTD_decompressStream(decoder->zstd, output, &decoder->input);
    if (ZSTD_getErrorCode(rc) == ZSTD_error_memory_allocation)
        return lack_memory(MR_ZSTD);
    if (ZSTD_isError(rc))
        decoder->damage = ZSTD_getErrorName(rc);
    return rc == 0;
}

int64_t mr_decoder_read(struct mr_decoder *decoder, uint8_t *to, size_t capacity)
{
    ZSTD_outBuffer output = {to, mr_min(capacity, UINT_MAX), 0};
    while (!decoder->damage && output.pos < output.size && has_work(decoder)) {
        size_t before = output.pos;
        int rc = (decoder->codec == MR_GZIP ? step_gzip : step_zstd)(decoder, &output);
        if (rc < 0)
            return rc;
        decoder->made_bytes += output.pos - before;
        decoder->may_hold_output = output.pos == output.size;
        decoder->is_in_member = rc == 0;
        if (!decoder->is_in_member)
            decoder->whole_offset = decoder->fed_bytes - unread_bytes(decoder);
    }
    if (output.pos == 0 && decoder->damage)
        return mr_fail(MR_EINVAL, "the %s data is damaged near offset %" PRIu64 ": %s",
                       mr_codec_name(decoder->codec), decoder->fed_bytes - unread_bytes(decoder),
                       decoder->damage);
    return (int64_t)output.pos;
}

int mr_decoder_end(const struct mr_decoder *decoder)
{
    if (decoder->is_in_member)
        return mr_fail(MR_EINVAL, "the %s data is cut short at offset %" PRIu64,
                       mr_codec_name(decoder->codec), decoder->fed_bytes);
    return 0;
}

/* ---- Writing ---- */

int mr_encoder_open(struct mr_encoder *encoder, enum mr_codec codec)
{
    *encoder = (struct mr_encoder){.codec = codec};
    if (codec == MR_GZIP) {
        int rc = deflateInit2(&encoder->gzip, Z_DEFAULT_COMPRESSION, Z_DEFLATED, GZIP_WINDOW_BITS,
                              GZIP_MEMORY_LEVEL, Z_DEFAULT_STRATEGY);
        return rc == Z_OK ? 0 : lack_memory(codec);
    }
    encoder->zstd = ZSTD_createCCtx();
    if (!encoder->zstd)
        return lack_memory(codec);
    ZSTD_CCtx_setParameter(encoder->zstd, ZSTD_c_checksumFlag, 1);
    return 0;
}

void mr_encoder_close(struct mr_encoder *encoder)
{
    deflateEnd(&encoder->gzip);
    ZSTD_freeCCtx(encoder->zstd);
    free(encoder->data);
}

/* These return 1 once all of the input has come out, or 0 if they need more space. */
static int pack_gzip(struct mr_encoder *encoder, ZSTD_inBuffer *input, bool ends_member)
{
    z_stream *stream = &encoder->gzip;
    stream->next_in = (const uint8_t *)input->src + input->pos;
    stream->avail_in = (uInt)(input->size - input->pos);
    stream->next_out = encoder->data + encoder->size;
    stream->avail_out = (uInt)mr_min(encoder->capacity - encoder->size, UINT_MAX);
    int rc = deflate(stream, ends_member ? Z_FINISH : Z_SYNC_FLUSH);
    input->pos = input->size - stream->avail_in;
    encoder->size = (size_t)(stream->next_out - encoder->data);
    return rc == Z_STREAM_END || stream->avail_out > 0;
}

static int pack_zstd(struct mr_encoder *encoder, ZSTD_inBuffer *input, bool ends_member)
{
    ZSTD_outBuffer output = {encoder->data, encoder->capacity, encoder->size};
    size_t left = ZSTD_compressStream2(encoder->zstd, &output, input,
                                       ends_member ? ZSTD_e_end : ZSTD_e_flush);
    encoder->size = output.pos;
    if (ZSTD_isError(left))
        return mr_fail(MR_ENOMEM, "cannot compress: %s", ZSTD_getErrorName(left));
    return left == 0;
}

static int make_space(struct mr_encoder *encoder, size_t size)
{
    size_t capacity = encoder->size + size + SPARE_BYTES;
    if (capacity <= encoder->capacity)
        return 0;
    uint8_t *data = realloc(encoder->data, capacity);
    if (!data)
        return lack_memory(encoder->codec);
    encoder->data = data;
    encoder->capacity = capacity;
    return 0;
}

int mr_encoder_pack(struct mr_encoder *encoder, const uint8_t *bytes, size_t size, bool ends_member)
{
    bool is_gzip = encoder->codec == MR_GZIP;
    if (encoder->member_bytes == 0 && is_gzip)
        deflateReset(&encoder->gzip);
    else if (encoder->member_bytes == 0)
        ZSTD_CCtx_reset(encoder->zstd, ZSTD_reset_session_only);
    encoder->member_bytes = ends_member ? 0 : encoder->member_bytes + size;
    encoder->size = 0;
    ZSTD_inBuffer input = {bytes, size, 0};
    int rc = 0;
    while (rc == 0 && (rc = make_space(encoder, size - input.pos)) == 0)
        rc = (is_gzip ? pack_gzip : pack_zstd)(encoder, &input, ends_member);
    return rc < 0 ? rc : 0;
}
