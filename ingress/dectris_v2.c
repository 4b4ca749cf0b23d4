/* Stream V2, whose messages are each one CBOR map. libcbor only cuts that into tokens: its trees
 * would copy the pixels, and allocate whatever a length asks for. */
#include "dectris.h"

#ifdef MR_HAS_CBOR

#include <runtime/base/error.h>

#include <cbor.h>
#include <math.h>
#include <stdlib.h>

#define MOST_DEPTH 64
#define ITEM_BYTES 16 /* what an item counts as, towards the limit on metadata */
#define INDEFINITE UINT64_MAX

/* RFC 8746, and DECTRIS's own. */
#define TAG_SHAPED 40
#define TAG_FIRST_TYPED 64
#define TAG_LAST_TYPED 87
#define TAG_COMPRESSED 56500

enum kind { OTHER, UNSIGNED, NEGATIVE, REAL, BOOLEAN, NOTHING, TEXT, BYTES, LIST, MAP, TAG, BREAK };

struct token {
    enum kind kind;
    uint64_t number; /* or the items that are left of a list or a map */
    double real;
    struct mr_part bytes;
};

struct reader {
    const uint8_t *start, *at, *end;
    uint64_t metadata_bytes;
    struct mr_dectris_message *message;
};

/* ---- Tokens ---- */

#define ON(name, parameters, ...)                                                                  \
    static void on_##name parameters                                                               \
    {                                                                                              \
        *(struct token *)token = (struct token){__VA_ARGS__};                                      \
    }
#define ON_INTEGERS(bits)                                                                          \
    ON(uint##bits, (void *token, uint##bits##_t number), .kind = UNSIGNED, .number = number)       \
    ON(negint##bits, (void *token, uint##bits##_t number), .kind = NEGATIVE, .number = number)

ON_INTEGERS(8)
ON_INTEGERS(16)
ON_INTEGERS(32)
ON_INTEGERS(64)
ON(float, (void *token, float real), .kind = REAL, .real = real)
ON(double, (void *token, double real), .kind = REAL, .real = real)
ON(boolean, (void *token, bool flag), .kind = BOOLEAN, .number = flag)
ON(nothing, (void *token), .kind = NOTHING)
ON(text, (void *token, cbor_data data, size_t size), .kind = TEXT, .bytes = {data, size})
ON(bytes, (void *token, cbor_data data, size_t size), .kind = BYTES, .bytes = {data, size})
ON(list, (void *token, size_t count), .kind = LIST, .number = count)
ON(map, (void *token, size_t count), .kind = MAP, .number = count)
ON(open_list, (void *token), .kind = LIST, .number = INDEFINITE)
ON(open_map, (void *token), .kind = MAP, .number = INDEFINITE)
ON(tag, (void *token, uint64_t number), .kind = TAG, .number = number)
ON(break, (void *token), .kind = BREAK)
ON(other, (void *token), .kind = OTHER)

static const struct cbor_callbacks callbacks = {
    .uint8 = on_uint8,
    .uint16 = on_uint16,
    .uint32 = on_uint32,
    .uint64 = on_uint64,
    .negint8 = on_negint8,
    .negint16 = on_negint16,
    .negint32 = on_negint32,
    .negint64 = on_negint64,
    .float2 = on_float,
    .float4 = on_float,
    .float8 = on_double,
    .boolean = on_boolean,
    .null = on_nothing,
    .undefined = on_nothing,
    .string = on_text,
    .byte_string = on_bytes,
    .string_start = on_other,
    .byte_string_start = on_other,
    .array_start = on_list,
    .map_start = on_map,
    .indef_array_start = on_open_list,
    .indef_map_start = on_open_map,
    .tag = on_tag,
    .indef_break = on_break,
};

static int unexpected(const struct reader *reader, const char *expected)
{
    return mr_fail(MR_EINVAL, "it is not the CBOR of Stream V2: near offset %td it lacks %s",
                   reader->at - reader->start, expected);
}

static int take(struct reader *reader, struct token *token)
{
    size_t left = (size_t)(reader->end - reader->at);
    *token = (struct token){0};
    if (!left)
        return unexpected(reader, "its end");
    struct cbor_decoder_result result = cbor_stream_decode(reader->at, left, &callbacks, token);
    if (result.status != CBOR_DECODER_FINISHED || token->bytes.size >= left)
        return unexpected(reader, "a whole item");
    reader->at += result.read;
    reader->metadata_bytes += ITEM_BYTES + (token->kind == TEXT ? token->bytes.size : 0);
    if (reader->metadata_bytes > MR_DECTRIS_MOST_METADATA_BYTES)
        return mr_fail(MR_EINVAL, "its metadata is over the limit of 4 MiB");
    return 0;
}

static int take_a(struct reader *reader, enum kind kind, struct token *token)
{
    static const char *const names[BREAK + 1] = {[UNSIGNED] = "an unsigned integer",
                                                 [TEXT] = "a text",
                                                 [BYTES] = "a byte string",
                                                 [LIST] = "an array",
                                                 [MAP] = "a map",
                                                 [BREAK] = "the end of an array"};
    int rc = take(reader, token);
    return rc == 0 && token->kind != kind ? unexpected(reader, names[kind]) : rc;
}

/* Takes the first token of the next item of a list, or a map's next key. Returns 0 at the end. */
static int take_next(struct reader *reader, struct token *container, struct token *token)
{
    if (container->number == 0)
        return 0;
    int rc = take(reader, token);
    if (rc < 0)
        return rc;
    if (container->number == INDEFINITE)
        return token->kind != BREAK;
    container->number--;
    return 1;
}

static int begin_tuple(struct reader *reader, uint64_t count, struct token *list)
{
    int rc = take_a(reader, LIST, list);
    if (rc == 0 && list->number != count && list->number != INDEFINITE)
        return unexpected(reader, count == 2 ? "an array of two" : "an array of three");
    return rc;
}

static int end_tuple(struct reader *reader, struct token list)
{
    return list.number == INDEFINITE ? take_a(reader, BREAK, &list) : 0;
}

static bool is_tag(struct token token, uint64_t first, uint64_t last)
{
    return token.kind == TAG && token.number >= first && token.number <= last;
}

static bool is_text(struct token token, const char *text)
{
    return token.kind == TEXT && token.bytes.size == strlen(text) &&
           memcmp(token.bytes.data, text, token.bytes.size) == 0;
}

/* ---- Arrays ---- */

static bool begins_array(struct token token)
{
    return token.kind == BYTES || is_tag(token, TAG_SHAPED, TAG_SHAPED) ||
           is_tag(token, TAG_FIRST_TYPED, TAG_LAST_TYPED) ||
           is_tag(token, TAG_COMPRESSED, TAG_COMPRESSED);
}

/* The tag's bits say: floating, signed, little-endian, and then the size. */
static uint32_t element_of(uint64_t tag)
{
    bool is_floating = tag & 16, is_signed = tag & 8, is_little_endian = tag & 4;
    uint32_t bytes = (is_floating ? 2U : 1U) << (tag & 3);
    if ((bytes > 1 && !is_little_endian) || bytes > 8)
        return MR_UNTYPED;
    if (is_floating)
        return MR_FLOATING | bytes;
    return (is_signed ? MR_SIGNED : MR_UNSIGNED) | bytes;
}

static int take_compressed(struct reader *reader, struct mr_dectris_array *array)
{
    struct token list, algorithm, modifier, bytes;
    int rc = begin_tuple(reader, 3, &list);
    if (rc < 0 || (rc = take_a(reader, TEXT, &algorithm)) < 0)
        return rc;
    if (!is_text(algorithm, "bslz4") && !is_text(algorithm, "lz4"))
        return mr_fail(
            MR_EINVAL,
            "its compression is neither bslz4 nor lz4; set the detector to one of those");
    if ((rc = take_a(reader, UNSIGNED, &modifier)) < 0 || (rc = take_a(reader, BYTES, &bytes)) < 0)
        return rc;
    array->encoding = is_text(algorithm, "lz4") ? MR_LZ4 : MR_BSLZ4;
    array->shuffled_by = modifier.number;
    array->bytes = bytes.bytes;
    return end_tuple(reader, list);
}

static int take_flat(struct reader *reader, struct token token, struct mr_dectris_array *array)
{
    if (is_tag(token, TAG_FIRST_TYPED, TAG_LAST_TYPED)) {
        array->element = element_of(token.number);
        int rc = take(reader, &token);
        if (rc < 0)
            return rc;
    }
    if (is_tag(token, TAG_COMPRESSED, TAG_COMPRESSED))
        return take_compressed(reader, array);
    array->bytes = token.bytes;
    return token.kind == BYTES ? 0 : unexpected(reader, "an array's bytes");
}

static int take_array(struct reader *reader, struct token token, struct mr_dectris_array *array)
{
    *array = (struct mr_dectris_array){0};
    if (!is_tag(token, TAG_SHAPED, TAG_SHAPED))
        return take_flat(reader, token, array);
    struct token list, shape, height, width;
    int rc = begin_tuple(reader, 2, &list);
    if (rc < 0 || (rc = begin_tuple(reader, 2, &shape)) < 0 ||
        (rc = take_a(reader, UNSIGNED, &height)) < 0 ||
        (rc = take_a(reader, UNSIGNED, &width)) < 0 || (rc = end_tuple(reader, shape)) < 0 ||
        (rc = take(reader, &token)) < 0 || (rc = take_flat(reader, token, array)) < 0)
        return rc;
    array->height = height.number;
    array->width = width.number;
    return end_tuple(reader, list);
}

/* A name comes into notes, so it is kept to plain characters. */
static int take_channel(struct reader *reader, struct token name,
                        struct mr_dectris_channel *channel)
{
    const char *text = name.bytes.data;
    if (name.kind != TEXT || !name.bytes.size || name.bytes.size >= sizeof channel->name)
        return unexpected(reader, "a channel's name, of 1 to 63 bytes");
    for (size_t i = 0; i < name.bytes.size; i++)
        channel->name[i] = (char)(text[i] >= ' ' && text[i] <= '~' ? text[i] : '?');
    channel->name[name.bytes.size] = '\0';
    struct token token;
    int rc = take(reader, &token);
    if (rc < 0)
        return rc;
    return take_array(reader, token, &channel->pixels);
}

static int take_channels(struct reader *reader)
{
    struct mr_dectris_message *message = reader->message;
    struct token map, name;
    int rc = take_a(reader, MAP, &map);
    while (rc == 0 && (rc = take_next(reader, &map, &name)) > 0) {
        if (message->channel_count == MR_DECTRIS_MOST_CHANNELS)
            return mr_fail(MR_EINVAL, "it has more than %d channels", MR_DECTRIS_MOST_CHANNELS);
        rc = take_channel(reader, name, &message->channels[message->channel_count++]);
    }
    return rc;
}

/* ---- The rest, as JSON ---- */

static int take_value(struct reader *reader, struct token token, int depth, json_t **out);

/* NOLINTBEGIN(misc-no-recursion): down to MOST_DEPTH */
static int take_list(struct reader *reader, struct token list, int depth, json_t *array)
{
    struct token token;
    int rc;
    while ((rc = take_next(reader, &list, &token)) > 0) {
        json_t *item = NULL;
        rc = take_value(reader, token, depth, &item);
        if (json_array_append_new(array, item) < 0 && rc == 0)
            rc = mr_fail(MR_ENOMEM, "no memory for its metadata");
        if (rc < 0)
            return rc;
    }
    return rc;
}

/* JSON has only text for keys, so a number is spelt out. */
static int take_field(struct reader *reader, struct token token, int depth, json_t *object)
{
    json_t *key = NULL, *value = NULL;
    char *spelt = NULL;
    int rc = take_value(reader, token, depth, &key);
    if (rc == 0)
        rc = take(reader, &token);
    if (rc == 0)
        rc = take_value(reader, token, depth, &value);
    if (rc == 0 && json_is_number(key))
        spelt = json_dumps(key, JSON_ENCODE_ANY);
    if (rc == 0 && !spelt && !json_is_string(key))
        rc = unexpected(reader, "a key that is text or a number");
    if (rc == 0)
        rc = mr_dectris_set(object, spelt ? spelt : json_string_value(key), json_incref(value));
    free(spelt);
    json_decref(key);
    json_decref(value);
    return rc;
}

static int take_map(struct reader *reader, struct token map, int depth, json_t *object)
{
    struct token key;
    int rc = 0;
    while (rc == 0 && (rc = take_next(reader, &map, &key)) > 0)
        rc = depth == 0 && is_text(key, "data") ? take_channels(reader)
                                                : take_field(reader, key, depth, object);
    return rc;
}

static json_t *number_of(struct token token)
{
    if (token.kind == REAL)
        return isfinite(token.real) ? json_real(token.real) : json_null();
    if (token.number > INT64_MAX)
        return json_real(token.kind == NEGATIVE ? -1 - (double)token.number : (double)token.number);
    json_int_t number = (json_int_t)token.number;
    return json_integer(token.kind == NEGATIVE ? -1 - number : number);
}

/* The caller releases *out, even after a failure. Other tags, such as a date's, are dropped. */
static int take_value(struct reader *reader, struct token token, int depth, json_t **out)
{
    struct mr_dectris_array array;
    int rc = 0;
    if (depth == MOST_DEPTH)
        return mr_fail(MR_EINVAL, "its metadata is nested more than %d deep", MOST_DEPTH);
    while (rc == 0 && token.kind == TAG && !begins_array(token))
        rc = take(reader, &token);
    if (rc < 0)
        return rc;
    switch (token.kind) {
    case UNSIGNED:
    case NEGATIVE:
    case REAL: *out = number_of(token); return 0;
    case BOOLEAN: *out = json_boolean(token.number); return 0;
    case NOTHING: *out = json_null(); return 0;
    case TEXT: return mr_dectris_keep_text(reader->message, token.bytes, out);
    case LIST: return take_list(reader, token, depth + 1, *out = json_array());
    case MAP: return take_map(reader, token, depth + 1, *out = json_object());
    case TAG:
    case BYTES:
        rc = take_array(reader, token, &array);
        if (rc < 0)
            return rc;
        return mr_dectris_keep_array(reader->message, &array, out);
    default: return unexpected(reader, "a value, with any string in one piece");
    }
}
/* NOLINTEND(misc-no-recursion) */

int mr_dectris_parse_v2(struct mr_part received, struct mr_dectris_message *out)
{
    const uint8_t *start = received.data;
    struct reader reader = {start, start, start + received.size, 0, out};
    struct token token;
    int rc = take(&reader, &token);
    if (rc == 0 && token.kind == TAG) /* which says that this is CBOR */
        rc = take(&reader, &token);
    if (rc == 0)
        rc = token.kind == MAP ? take_map(&reader, token, 0, out->metadata)
                               : unexpected(&reader, "a map");
    return rc == 0 && reader.at < reader.end ? unexpected(&reader, "its end") : rc;
}

#endif
