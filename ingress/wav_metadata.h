/* Tells the chunks and tags that follow a WAV file's samples from more samples. */
#ifndef MILLRACE_INGRESS_WAV_METADATA_H
#define MILLRACE_INGRESS_WAV_METADATA_H

#include <transport/file/bytes.h>

#include <stdbool.h>
#include <stddef.h>

#define MR_WAV_MAX_METADATA_BYTES                                                                  \
    (16U << 20) /* that are held in memory, before the samples or after */
#define MR_WAV_CHUNK_HEAD_BYTES 8
#define MR_WAVE64_CHUNK_HEAD_BYTES 24
#define MR_WAV_LONGEST_HEAD_BYTES MR_WAVE64_CHUNK_HEAD_BYTES /* of any chunk or tag */

/* How a file's chunks state their sizes. */
struct mr_wav_variant {
    bool is_wave64;
    enum mr_order order;
};

/* How far the metadata after the samples has been read. */
struct mr_wav_trailer {
    uint64_t left_bytes;    /* of this chunk or tag */
    uint64_t padding_bytes; /* the zeros that may still come */
    bool is_odd;            /* a byte of padding is due, which may be anything or be missing */
};

bool mr_is_wav(const uint8_t *bytes, size_t size);

/* The size of the tag or the chunk of metadata that the bytes begin with, or 0. */
uint64_t mr_wav_metadata_bytes(struct mr_wav_variant variant, const uint8_t *bytes, size_t size);

/* Returns how many of the bytes it has passed, or -1 if they are not metadata. */
int64_t mr_wav_follow_metadata(struct mr_wav_variant variant, struct mr_wav_trailer *trailer,
                               const uint8_t *bytes, size_t size, bool is_end);

/* Whether the bytes are another WAV file or all metadata, or may yet prove to be. */
bool mr_wav_may_follow_samples(struct mr_wav_variant variant, const uint8_t *bytes, size_t size,
                               bool is_end);

#endif
