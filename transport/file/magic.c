#include "magic.h"

#include "compression.h"
#include "record.h"

#include <runtime/base/error.h>

#include <stdbool.h>
#include <string.h>

#define CAPTURE MR_HOLDS_MESSAGES, "a packet capture, which pcap: reads"
#define WAV MR_HOLDS_SAMPLES, "a WAV file, which wav: reads"
#define PACKED(name, tool) MR_HOLDS_A_FILE, name " data; pipe it through " tool

/* '?' stands for any byte. No line of text begins as one of these does. */
static const struct {
    const char *magic;
    enum mr_content content;
    const char *description;
} formats[] = {
    {"\xa1\xb2\xc3\xd4", CAPTURE},
    {"\xd4\xc3\xb2\xa1", CAPTURE},
    {"\xa1\xb2\x3c\x4d", CAPTURE},
    {"\x4d\x3c\xb2\xa1", CAPTURE},
    {"\n\r\r\n????\x1a\x2b\x3c\x4d", CAPTURE},
    {"\n\r\r\n????\x4d\x3c\x2b\x1a", CAPTURE},
    {MR_RECORD_MAGIC, MR_HOLDS_MESSAGES, "a recording, which record: reads"},
    {"RIFF????WAVE", WAV},
    {"RIFX????WAVE", WAV},
    {"RF64????WAVE", WAV},
    {"riff\x2e\x91\xcf\x11", WAV},
    {"\x93NUMPY", MR_HOLDS_SAMPLES, "a NumPy array, which npy: reads"},
    {"\x28\xb5\x2f\xfd", PACKED("zstd", "zstdcat")},
    {"\xfd\x37zXZ", PACKED("xz", "xzcat")},
    {"BZh?1AY&SY", PACKED("bzip2", "bzcat")},
    {"\x04\x22\x4d\x18", PACKED("lz4", "lz4cat")},
    {"PK\x03\x04", PACKED("zip", "unzip -p")},
};

static bool begins_with(const char *magic, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; magic[i]; i++)
        if (i == size || (magic[i] != '?' && (uint8_t)magic[i] != bytes[i]))
            return false;
    return true;
}

const char *mr_magic_describe(const uint8_t *bytes, size_t size, unsigned contents)
{
    if (contents & MR_HOLDS_A_FILE && mr_codec_guess(bytes, size) == MR_GZIP)
        return "gzip data; pipe it through zcat";
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (formats[i].content & contents && begins_with(formats[i].magic, bytes, size))
            return formats[i].description;
    return NULL;
}

static bool is_text(const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size && i < MR_MAGIC_BYTES; i++)
        if (bytes[i] < ' ' && (bytes[i] < '\t' || bytes[i] > '\r'))
            return false;
    return true;
}

int mr_magic_refuse(const char *wanted, const uint8_t *bytes, size_t size)
{
    if (size == 0)
        return mr_fail(MR_EINVAL, "it is empty, and so not %s", wanted);
    const char *description = mr_magic_describe(bytes, size, MR_HOLDS_ANYTHING);
    if (!description)
        description = is_text(bytes, size) ? "text, which lines: reads" : "unknown binary data";
    return mr_fail(MR_EINVAL, "it is not %s: it looks like %s", wanted, description);
}
