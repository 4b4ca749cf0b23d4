/* Reads and writes gzip and zstd. Such a file is a row of members (zstd calls them frames), each
 * of which can be decompressed without the others. */
#ifndef MILLRACE_TRANSPORT_COMPRESSION_H
#define MILLRACE_TRANSPORT_COMPRESSION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

enum mr_codec { MR_PLAIN, MR_GZIP, MR_ZSTD };

const char *mr_codec_name(enum mr_codec codec);

/* Returns the codec of a file that begins so, or MR_EAGAIN if its few bytes do not tell yet. */
int mr_codec_guess(const uint8_t *bytes, size_t size);

/* Returns the codec that a file's name asks for. For any other compression it fails, and gives the
 * pipe to use with the source or sink `kind`. */
int mr_codec_of_path(const char *path, const char *kind, bool is_output);

/* Whether a path ends so, in any case. */
bool mr_has_suffix(const char *path, const char *suffix);

/* ---- Reading ---- */

struct mr_decoder {
    enum mr_codec codec;
    z_stream gzip;
    ZSTD_DCtx *zstd;
    ZSTD_inBuffer input;
    uint64_t fed_bytes, made_bytes;
    bool is_in_member, may_hold_output;
    uint64_t member_offset, member_made_bytes; /* where the latest member began */
    uint64_t whole_offset;                     /* where the latest whole member ended */
    const char *damage;                        /* once it is found */
};

/* Close takes a struct that is zeroed, too. */
int mr_decoder_open(struct mr_decoder *decoder, enum mr_codec codec);
void mr_decoder_close(struct mr_decoder *decoder);

/* The bytes may be cut anywhere. They are in use until mr_decoder_read() returns 0. */
void mr_decoder_feed(struct mr_decoder *decoder, const uint8_t *bytes, size_t size);

/* Returns the bytes made, or 0 if it must be fed. Damage is MR_EINVAL, from the call after the one
 * that met it on. */
int64_t mr_decoder_read(struct mr_decoder *decoder, uint8_t *to, size_t capacity);

/* Whether all that it was fed has come out. */
static inline bool mr_decoder_is_idle(const struct mr_decoder *decoder)
{
    return !decoder->is_in_member && decoder->input.pos == decoder->input.size;
}

/* Fails if the data may not end here. */
int mr_decoder_end(const struct mr_decoder *decoder);

/* ---- Writing ---- */

struct mr_encoder {
    enum mr_codec codec;
    z_stream gzip;
    ZSTD_CCtx *zstd;
    uint64_t member_bytes; /* taken by the open member; set it to 0 to abandon that */
    uint8_t *data;         /* what the latest mr_encoder_pack() made */
    size_t size, capacity;
};

/* Close takes a struct that is zeroed, too. */
int mr_encoder_open(struct mr_encoder *encoder, enum mr_codec codec);
void mr_encoder_close(struct mr_encoder *encoder);

/* Holds nothing back, so a reader gets all of these bytes from what has been made so far. */
int mr_encoder_pack(struct mr_encoder *encoder, const uint8_t *bytes, size_t size,
                    bool ends_member);

#endif
