/* Stream V1, whose messages have several parts. Most are JSON, and say what they are in "htype". */
#include "dectris.h"

#ifdef MR_HAS_CBOR

#include <runtime/base/error.h>

#include <stdio.h>

struct reader {
    const struct mr_message *received;
    uint32_t next;
    struct mr_dectris_message *message;
};

static bool has_more(const struct reader *reader)
{
    return reader->next < reader->received->part_count;
}

static int take_part(struct reader *reader, struct mr_part *part)
{
    if (!has_more(reader))
        return mr_fail(MR_EINVAL, "it ends after %u parts", reader->next);
    *part = reader->received->parts[reader->next++];
    return 0;
}

static int take_object(struct reader *reader, json_t **object)
{
    struct mr_part part = {0};
    int rc = take_part(reader, &part);
    if (rc < 0)
        return rc;
    if (part.size > MR_DECTRIS_MOST_METADATA_BYTES)
        return mr_fail(MR_EINVAL, "its metadata is over the limit of 4 MiB");
    *object = json_loadb(part.data, part.size, 0, NULL);
    if (!json_is_object(*object))
        return mr_fail(MR_EINVAL, "part %u is not the JSON of Stream V1", reader->next - 1);
    return 0;
}

/* Its fields join the metadata. */
static int take_fields(struct reader *reader)
{
    json_t *object = NULL;
    int rc = take_object(reader, &object);
    if (rc == 0 && json_object_update_missing(reader->message->metadata, object) < 0)
        rc = mr_fail(MR_ENOMEM, "no memory for its metadata");
    json_decref(object);
    return rc;
}

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static int rename_field(json_t *object, const char *key, const char *new_key)
{
    json_t *value = json_object_get(object, key);
    int rc = value ? mr_dectris_set(object, new_key, json_incref(value)) : 0;
    json_object_del(object, key);
    return rc;
}

static int read_encoding(const char *name, struct mr_dectris_array *array)
{
    static const struct {
        const char *name;
        uint32_t encoding, shuffled_by;
    } encodings[] = {
        {"", MR_UNCOMPRESSED, 0},  {"<", MR_UNCOMPRESSED, 0},  {"lz4<", MR_LZ4, 0},
        {"bs8-lz4<", MR_BSLZ4, 1}, {"bs16-lz4<", MR_BSLZ4, 2}, {"bs32-lz4<", MR_BSLZ4, 4},
    };
    for (size_t i = 0; i < sizeof encodings / sizeof *encodings; i++) {
        array->encoding = encodings[i].encoding;
        array->shuffled_by = encodings[i].shuffled_by;
        if (strcmp(name, encodings[i].name) == 0)
            return 0;
    }
    return mr_fail(MR_EINVAL, "its encoding is not little-endian bitshuffle-LZ4, LZ4 or none");
}

/* A type is named as in NumPy, and a shape has the width first. */
static int read_header(json_t *header, struct mr_dectris_array *array)
{
    const char *type = text_of(header, "type");
    char name[8];
    snprintf(name, sizeof name, "%.1s%.4s", type, type + strcspn(type, "0123456789"));
    array->element = mr_element_parse(name);
    json_t *shape = json_object_get(header, "shape");
    json_int_t width = json_integer_value(json_array_get(shape, 0));
    json_int_t height = json_integer_value(json_array_get(shape, 1));
    if (width <= 0 || height <= 0)
        return mr_fail(MR_EINVAL, "an array's shape is not a width and a height");
    array->width = (uint64_t)width;
    array->height = (uint64_t)height;
    return read_encoding(text_of(header, "encoding"), array);
}

/* Two parts: a header, and the bytes. */
static int take_array(struct reader *reader, struct mr_dectris_array *array)
{
    json_t *header = NULL;
    *array = (struct mr_dectris_array){0};
    int rc = take_object(reader, &header);
    if (rc == 0)
        rc = read_header(header, array);
    json_decref(header);
    if (rc < 0)
        return rc;
    return take_part(reader, &array->bytes);
}

static int take_table(struct reader *reader, const char *key)
{
    struct mr_dectris_array array;
    json_t *value = NULL;
    int rc = take_array(reader, &array);
    if (rc == 0)
        rc = mr_dectris_keep_array(reader->message, &array, &value);
    if (rc == 0)
        return mr_dectris_set(reader->message->metadata, key, value);
    json_decref(value);
    return rc;
}

/* The key for the table whose header comes next, or NULL. */
static const char *next_table(struct reader reader)
{
    static const char *const tables[][2] = {{"dflatfield-1.0", "flatfield"},
                                            {"dpixelmask-1.0", "pixel_mask"},
                                            {"dcountrate_table-1.0", "countrate_table"}};
    const char *key = NULL;
    json_t *header = NULL;
    if (has_more(&reader) && take_object(&reader, &header) == 0)
        for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
            if (strcmp(text_of(header, "htype"), tables[i][0]) == 0)
                key = tables[i][1];
    json_decref(header);
    return key;
}

static int take_start(struct reader *reader)
{
    bool has_settings = strcmp(text_of(reader->message->metadata, "header_detail"), "none") != 0;
    int rc = has_settings && has_more(reader) ? take_fields(reader) : 0;
    for (const char *key; rc == 0 && (key = next_table(*reader));)
        rc = take_table(reader, key);
    return rc;
}

static int take_image(struct reader *reader)
{
    struct mr_dectris_channel *channel = reader->message->channels;
    *channel->name = '\0';
    reader->message->channel_count = 1;
    int rc = rename_field(reader->message->metadata, "frame", "image_id");
    if (rc == 0)
        rc = take_array(reader, &channel->pixels);
    if (rc < 0 || !has_more(reader))
        return rc;
    return take_fields(reader);
}

/* A last part holds whatever the user has given the detector to send along. */
static int take_appendix(struct reader *reader)
{
    struct mr_part part = reader->received->parts[reader->next++];
    json_t *value = NULL;
    if (has_more(reader))
        return mr_fail(MR_EINVAL, "it has %u parts, where %u were expected at most",
                       reader->received->part_count, reader->next);
    if (part.size > MR_DECTRIS_MOST_METADATA_BYTES)
        return mr_fail(MR_EINVAL, "its appendix is over the limit of 4 MiB");
    int rc = mr_dectris_keep_text(reader->message, part, &value);
    if (rc == 0)
        return mr_dectris_set(reader->message->metadata, "user_data", value);
    json_decref(value);
    return rc;
}

int mr_dectris_parse_v1(const struct mr_message *received, struct mr_dectris_message *out)
{
    static const struct {
        const char *htype, *type;
        int (*take)(struct reader *reader);
    } types[] = {{"dheader-1.0", "start", take_start},
                 {"dimage-1.0", "image", take_image},
                 {"dseries_end-1.0", "end", NULL}};
    enum { COUNT = sizeof types / sizeof *types };
    struct reader reader = {received, 0, out};
    int rc = take_fields(&reader);
    if (rc < 0)
        return rc;
    size_t i = 0;
    while (i < COUNT && strcmp(text_of(out->metadata, "htype"), types[i].htype) != 0)
        i++;
    if (i == COUNT)
        return mr_fail(MR_EINVAL, "its htype is not dheader-1.0, dimage-1.0 or dseries_end-1.0");
    rc = mr_dectris_set(out->metadata, "type", json_string(types[i].type));
    if (rc == 0)
        rc = rename_field(out->metadata, "series", "series_id");
    if (rc == 0 && types[i].take)
        rc = types[i].take(&reader);
    if (rc < 0 || !has_more(&reader))
        return rc;
    return take_appendix(&reader);
}

#endif
