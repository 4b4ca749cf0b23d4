/* What the two versions of a DECTRIS stream share. */
#include "dectris.h"

#ifdef MR_HAS_CBOR

#include <runtime/base/error.h>

#include <inttypes.h>

#define MOST_FRAME_BYTES (1U << 30)

static int no_memory(void)
{
    return mr_fail(MR_ENOMEM, "no memory for its metadata");
}

int mr_dectris_set(json_t *object, const char *key, json_t *value)
{
    return json_object_set_new(object, key, value) < 0 ? no_memory() : 0;
}

static int describe_array(json_t *object, const struct mr_dectris_array *array)
{
    static const char *const encodings[] = {
        [MR_UNCOMPRESSED] = "none", [MR_BSLZ4] = "bslz4", [MR_LZ4] = "lz4"};
    int rc = mr_dectris_set(object, "encoding", json_string(encodings[array->encoding]));
    if (rc == 0 && array->element)
        rc = mr_dectris_set(object, "element", json_string(mr_element_name(array->element)));
    if (rc == 0 && array->width)
        rc = mr_dectris_set(object, "shape",
                            json_pack("[II]", (json_int_t)array->height, (json_int_t)array->width));
    return rc;
}

int mr_dectris_keep_array(struct mr_dectris_message *message, const struct mr_dectris_array *array,
                          json_t **out)
{
    if (message->array_count == MR_DECTRIS_MOST_ARRAYS)
        return mr_fail(MR_EINVAL, "it has more than %d arrays", MR_DECTRIS_MOST_ARRAYS);
    message->arrays[message->array_count++] = array->bytes;
    *out = json_pack("{s:i}", "part", (int)message->array_count);
    return *out ? describe_array(*out, array) : no_memory();
}

int mr_dectris_keep_text(struct mr_dectris_message *message, struct mr_part text, json_t **out)
{
    *out = json_stringn(text.size ? text.data : "", text.size);
    return *out ? 0
                : mr_dectris_keep_array(message, &(struct mr_dectris_array){.bytes = text}, out);
}

static int tag_channel(struct mr_dectris_channel *channel)
{
    const struct mr_dectris_array *pixels = &channel->pixels;
    uint32_t pixel_bytes = MR_ELEMENT_BYTES(pixels->element);
    if (!MR_IS_PIXEL_TYPE(pixels->element))
        return mr_fail(MR_EINVAL, "its pixels are %s, and not little-endian u8, u16 or u32",
                       mr_element_name(pixels->element));
    if (!pixels->width || !pixels->height || pixels->width > MR_FRAME_MOST_WIDTH ||
        pixels->height > MOST_FRAME_BYTES / pixel_bytes / pixels->width)
        return mr_fail(MR_EINVAL,
                       "it has %" PRIu64 " rows of %" PRIu64
                       " pixels; a frame has from 1 to %d in a row, and 1 GiB at most",
                       pixels->height, pixels->width, MR_FRAME_MOST_WIDTH);
    uint64_t bytes = pixels->height * pixels->width * pixel_bytes;
    if (pixels->encoding == MR_UNCOMPRESSED && pixels->bytes.size != bytes)
        return mr_fail(MR_EINVAL, "its pixels have %zu bytes, and its shape needs %" PRIu64,
                       pixels->bytes.size, bytes);
    if (pixels->encoding == MR_BSLZ4 && pixels->shuffled_by != pixel_bytes)
        return mr_fail(MR_EINVAL, "its pixels have %u bytes, and were shuffled as %" PRIu64,
                       pixel_bytes, pixels->shuffled_by);
    channel->tag = MR_FRAME_TAG(bytes, pixels->width, pixels->element, pixels->encoding);
    return 0;
}

static int find_type(struct mr_dectris_message *message)
{
    static const char *const types[] = {
        [MR_DECTRIS_START] = "start", [MR_DECTRIS_IMAGE] = "image", [MR_DECTRIS_END] = "end"};
    const char *type = json_string_value(json_object_get(message->metadata, "type"));
    for (int i = 0; type && i <= MR_DECTRIS_END; i++) {
        message->type = i;
        if (strcmp(type, types[i]) == 0)
            return 0;
    }
    return mr_fail(MR_EINVAL, "its type is not start, image or end");
}

int mr_dectris_parse(const struct mr_message *received, struct mr_dectris_message *out)
{
    out->channel_count = out->array_count = 0;
    out->metadata = json_object();
    if (!out->metadata)
        return no_memory();
    struct mr_part first = received->parts[0];
    bool is_v1 = received->part_count > 1 || (first.size && *(const char *)first.data == '{');
    int rc = is_v1 ? mr_dectris_parse_v1(received, out) : mr_dectris_parse_v2(first, out);
    if (rc == 0)
        rc = find_type(out);
    if (rc < 0)
        return rc;
    if ((out->type == MR_DECTRIS_IMAGE) != (out->channel_count > 0))
        return mr_fail(MR_EINVAL, "an image, and nothing else, must have pixels");
    for (uint32_t i = 0; rc == 0 && i < out->channel_count; i++)
        rc = tag_channel(&out->channels[i]);
    return rc;
}

char *mr_dectris_describe(struct mr_dectris_message *message,
                          const struct mr_dectris_channel *channel)
{
    if (channel && describe_array(message->metadata, &channel->pixels) < 0)
        return NULL;
    if (channel && *channel->name &&
        mr_dectris_set(message->metadata, "channel", json_string(channel->name)) < 0)
        return NULL;
    return json_dumps(message->metadata, JSON_COMPACT);
}

#endif
