#include "wav_metadata.h"

#include <millrace/device.h>
#include <transport/file/magic.h>

#include <string.h>

#define MAX_STRAY_BYTES 3 /* at the end of the file, such as a newline */

bool mr_is_wav(const uint8_t *bytes, size_t size)
{
    return mr_magic_describe(bytes, size, MR_HOLDS_SAMPLES) && (*bytes == 'R' || *bytes == 'r');
}

/* The size of the ID3 or APE tag that the bytes begin with, or 0. */
static uint64_t tag_bytes(const uint8_t *bytes, size_t size)
{
    if (size >= 4 && memcmp(bytes, "TAG", 3) == 0)
        return bytes[3] == '+' ? 227 : 128;
    if (size >= 16 && memcmp(bytes, "APETAGEX", 8) == 0)
        return 32 + (uint64_t)mr_get32(MR_LITTLE_ENDIAN, bytes + 12);
    if (size < 10 || memcmp(bytes, "ID3", 3) != 0 || bytes[3] > 4)
        return 0;
    uint64_t body_bytes = 0;
    for (size_t i = 6; i < 10; i++)
        body_bytes = body_bytes << 7 | bytes[i];
    bool has_footer = bytes[5] & 0x10;
    return body_bytes + (has_footer ? 20 : 10);
}

uint64_t mr_wav_metadata_bytes(struct mr_wav_variant variant, const uint8_t *bytes, size_t size)
{
    uint64_t tagged = tag_bytes(bytes, size);
    if (tagged)
        return tagged;
    if (size < (variant.is_wave64 ? MR_WAVE64_CHUNK_HEAD_BYTES : MR_WAV_CHUNK_HEAD_BYTES) ||
        bytes[0] == ' ')
        return 0;
    for (size_t i = 0; i < 4; i++)
        if (bytes[i] < ' ' || bytes[i] > '~')
            return 0;
    static const char *const with_samples[] = {"RIFF", "RIFX", "RF64", "riff", "data"};
    for (size_t i = 0; i < sizeof with_samples / sizeof *with_samples; i++)
        if (memcmp(bytes, with_samples[i], 4) == 0)
            return 0;
    if (variant.is_wave64)
        return mr_get64(MR_LITTLE_ENDIAN, bytes + 16);
    return MR_WAV_CHUNK_HEAD_BYTES + (uint64_t)mr_get32(variant.order, bytes + 4);
}

/* Samples can look like the name of a chunk, so the sizes must lead to the end of the file. */
int64_t mr_wav_follow_metadata(struct mr_wav_variant variant, struct mr_wav_trailer *trailer,
                               const uint8_t *bytes, size_t size, bool is_end)
{
    for (size_t at = 0;;) {
        size_t passed = mr_min(trailer->left_bytes, size - at);
        trailer->left_bytes -= passed;
        at += passed;
        if (is_end && trailer->left_bytes)
            return -1;
        if (size - at <= (is_end ? MAX_STRAY_BYTES : MR_WAV_LONGEST_HEAD_BYTES))
            return (int64_t)at;
        uint64_t next_bytes = mr_wav_metadata_bytes(variant, bytes + at, size - at);
        if (next_bytes)
            *trailer = (struct mr_wav_trailer){next_bytes, UINT64_MAX, next_bytes % 2};
        else if (trailer->is_odd || (bytes[at] == 0 && trailer->padding_bytes))
            *trailer = (struct mr_wav_trailer){1, trailer->padding_bytes - 1, false};
        else
            return -1;
    }
}

/* Whether the bytes, so far as they go, begin like a tag, a usual chunk or a WAV file. */
static bool has_known_name(const uint8_t *bytes, size_t size)
{
    static const char *const names[] = {"LIST", "cue ", "id3 ", "ID3",  "TAG",  "APET", "smpl",
                                        "inst", "acid", "bext", "cart", "iXML", "axml", "_PMX",
                                        "PEAK", "JUNK", "RIFF", "RIFX", "RF64", "riff"};
    /* A quick way out for most samples: each name begins with two bytes from 0x40 to 0x7f. */
    if (size >= 2 && (mr_get16(MR_LITTLE_ENDIAN, bytes) & 0xc0c0) != 0x4040)
        return false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (*bytes == (uint8_t)*names[i] &&
            memcmp(bytes, names[i], mr_min(size, strlen(names[i]))) == 0)
            return true;
    return false;
}

bool mr_wav_may_follow_samples(struct mr_wav_variant variant, const uint8_t *bytes, size_t size,
                               bool is_end)
{
    if (!has_known_name(bytes, size) || (is_end && size < MR_WAV_CHUNK_HEAD_BYTES))
        return false;
    if (mr_is_wav(bytes, size))
        return true;
    struct mr_wav_trailer trailer = {0};
    return mr_wav_follow_metadata(variant, &trailer, bytes, size, is_end) >= 0 &&
           size + trailer.left_bytes <= MR_WAV_MAX_METADATA_BYTES;
}
