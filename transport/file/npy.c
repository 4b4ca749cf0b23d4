#include "npy.h"

#include "bytes.h"
#include "magic.h"

#include <millrace/device.h>
#include <millrace/format.h>
#include <runtime/base/error.h>

#include <inttypes.h>
#include <stdio.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES (sizeof MAGIC - 1)
#define LENGTH_AT 8
#define MAX_TEXT_BYTES (1U << 20)
#define WORD_BYTES 32
#define HOST_MARK (MR_HOST_ORDER == MR_BIG_ENDIAN ? '>' : '<')

/* ---- Python's literals ---- */

struct text {
    const uint8_t *at, *end;
};

static void skip_space(struct text *text)
{
    while (text->at < text->end && (*text->at == ' ' || *text->at == '\n' || *text->at == '\t'))
        text->at++;
}

static bool take(struct text *text, const char *token)
{
    size_t size = strlen(token);
    skip_space(text);
    if ((size_t)(text->end - text->at) < size || memcmp(text->at, token, size) != 0)
        return false;
    text->at += size;
    return true;
}

/* A long string is cut, and then matches no word that matters here. */
static bool take_string(struct text *text, char word[WORD_BYTES])
{
    if (!take(text, "'") && !take(text, "\""))
        return false;
    const uint8_t *close = memchr(text->at, text->at[-1], (size_t)(text->end - text->at));
    if (!close)
        return false;
    size_t size = mr_min((size_t)(close - text->at), WORD_BYTES - 1);
    for (size_t i = 0; i < size; i++)
        word[i] = (char)(text->at[i] >= ' ' && text->at[i] <= '~' ? text->at[i] : '?');
    word[size] = '\0';
    text->at = close + 1;
    return true;
}

static bool take_number(struct text *text, uint64_t *number)
{
    skip_space(text);
    const uint8_t *start = text->at;
    for (*number = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9'; text->at++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *text->at - '0', number))
            return false;
    if (text->at == start)
        return false;
    take(text, "L"); /* Python 2 */
    return true;
}

/* After an item: whether a comma or the closing bracket comes. The bracket is left. */
static bool take_separator(struct text *text, const char *close)
{
    struct text ahead = *text;
    return take(text, ",") || take(&ahead, close);
}

/* ---- Reading ---- */

static int damage(const char *what)
{
    return mr_fail(MR_EINVAL, "its header is damaged: %s cannot be read", what);
}

static int parse_type(const char *word, struct mr_npy *array)
{
    static const struct {
        const char *code;
        uint32_t element;
    } types[] = {
        {"b1", MR_U8},  {"i1", MR_I8},  {"i2", MR_I16},  {"i4", MR_I32},   {"i8", MR_I64},
        {"u1", MR_U8},  {"u2", MR_U16}, {"u4", MR_U32},  {"u8", MR_U64},   {"f2", MR_F16},
        {"f4", MR_F32}, {"f8", MR_F64}, {"c8", MR_CF32}, {"c16", MR_CF64},
    };
    const char *code = *word && strchr("<>|=", *word) ? word + 1 : word;
    array->is_swapped = (*word == '<' || *word == '>') && *word != HOST_MARK;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        array->element = types[i].element;
        if (strcmp(code, types[i].code) == 0)
            return 0;
    }
    return mr_fail(MR_EINVAL,
                   "its dtype is '%s', and only numbers of up to 64 bits, real or complex, can be "
                   "read; convert it with astype()",
                   word);
}

static bool take_field(struct text *text, char *name, char *type)
{
    return take(text, "(") && take_string(text, name) && take(text, ",") &&
           take_string(text, type) && take(text, ")") && take_separator(text, "]");
}

/* NumPy has no complex integers, so those are kept as two fields. */
static int parse_fields(struct text *text, struct mr_npy *array)
{
    static const char *const pairs[][2] = {{"re", "im"}, {"real", "imag"}, {"r", "i"}, {"i", "q"}};
    char names[2][WORD_BYTES], types[2][WORD_BYTES];
    bool is_pair = take_field(text, names[0], types[0]) && take_field(text, names[1], types[1]) &&
                   take(text, "]") && strcmp(types[0], types[1]) == 0;
    for (size_t i = 0; is_pair && i < sizeof pairs / sizeof *pairs; i++) {
        if (strcasecmp(names[0], pairs[i][0]) != 0 || strcasecmp(names[1], pairs[i][1]) != 0)
            continue;
        int rc = parse_type(types[0], array);
        if (rc == 0 && array->element & MR_COMPLEX)
            break;
        array->element |= MR_COMPLEX;
        return rc;
    }
    return mr_fail(MR_EINVAL, "its dtype has fields, other than a pair such as 're' and 'im'; save "
                              "one field as an array of its own");
}

static int parse_descr(struct text *text, struct mr_npy *array)
{
    char word[WORD_BYTES];
    if (take(text, "["))
        return parse_fields(text, array);
    return take_string(text, word) ? parse_type(word, array) : damage("'descr'");
}

static int parse_order(struct text *text, struct mr_npy *array)
{
    array->is_column_major = take(text, "True");
    return array->is_column_major || take(text, "False") ? 0 : damage("'fortran_order'");
}

static int parse_shape(struct text *text, struct mr_npy *array)
{
    if (!take(text, "("))
        return damage("'shape'");
    for (array->dimensions = 0; !take(text, ")"); array->dimensions++)
        if (array->dimensions == MR_NPY_MAX_DIMENSIONS ||
            !take_number(text, &array->shape[array->dimensions]) || !take_separator(text, ")"))
            return damage("'shape'");
    return 0;
}

static int parse_dictionary(struct text *text, struct mr_npy *array)
{
    static const struct {
        const char *key;
        int (*parse)(struct text *text, struct mr_npy *array);
    } entries[] = {{"descr", parse_descr}, {"fortran_order", parse_order}, {"shape", parse_shape}};
    enum { COUNT = sizeof entries / sizeof *entries };
    unsigned seen = 0;
    if (!take(text, "{"))
        return damage("its dictionary");
    while (!take(text, "}")) {
        char key[WORD_BYTES];
        if (!take_string(text, key) || !take(text, ":"))
            return damage("a key");
        unsigned i = 0;
        while (i < COUNT && strcmp(key, entries[i].key) != 0)
            i++;
        int rc = i < COUNT ? entries[i].parse(text, array) : damage("a key");
        if (rc < 0)
            return rc;
        if (!take_separator(text, "}"))
            return damage("its dictionary");
        seen |= 1U << i;
    }
    skip_space(text);
    return seen == (1U << COUNT) - 1 && text->at == text->end ? 0 : damage("its dictionary");
}

static size_t text_offset(const uint8_t *bytes)
{
    return LENGTH_AT + (bytes[MAGIC_BYTES] == 1 ? sizeof(uint16_t) : sizeof(uint32_t));
}

static int cut_short(void)
{
    return mr_fail(MR_EINVAL, "it is cut short in its header");
}

int mr_npy_header_size(const uint8_t *bytes, size_t size)
{
    if (size == 0 || memcmp(bytes, MAGIC, mr_min(size, MAGIC_BYTES)) != 0)
        return mr_magic_refuse("a NumPy array", bytes, size);
    if (size < MR_NPY_PREFIX_BYTES)
        return cut_short();
    unsigned version = bytes[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return mr_fail(MR_EINVAL, "it has format version %u, and only 1 to 3 can be read", version);
    uint32_t length = version == 1 ? mr_get16(MR_LITTLE_ENDIAN, bytes + LENGTH_AT)
                                   : mr_get32(MR_LITTLE_ENDIAN, bytes + LENGTH_AT);
    if (length > MAX_TEXT_BYTES)
        return mr_fail(MR_EINVAL, "its header claims %u bytes, over the limit of %u", length,
                       MAX_TEXT_BYTES);
    return (int)(text_offset(bytes) + length);
}

int mr_npy_parse(const uint8_t *bytes, size_t size, struct mr_npy *array)
{
    *array = (struct mr_npy){0};
    int header_size = mr_npy_header_size(bytes, size);
    if (header_size < 0)
        return header_size;
    if (size < (size_t)header_size)
        return cut_short();
    int rc =
        parse_dictionary(&(struct text){bytes + text_offset(bytes), bytes + header_size}, array);
    if (rc < 0)
        return rc;
    array->data_bytes = MR_ELEMENT_BYTES(array->element);
    for (uint32_t i = 0; i < array->dimensions; i++)
        if (__builtin_mul_overflow(array->data_bytes, array->shape[i], &array->data_bytes) ||
            array->data_bytes > INT64_MAX)
            return mr_fail(MR_EINVAL, "its shape is too large for any file");
    return header_size;
}

void mr_npy_reorder(const struct mr_npy *array, const uint8_t *from, uint8_t *to)
{
    size_t element_bytes = MR_ELEMENT_BYTES(array->element), at = 0;
    uint64_t index[MR_NPY_MAX_DIMENSIONS] = {0}, strides[MR_NPY_MAX_DIMENSIONS];
    for (uint32_t i = 0; i < array->dimensions; i++)
        strides[i] = i ? strides[i - 1] * array->shape[i - 1] : element_bytes;
    for (const uint8_t *end = to + array->data_bytes; to < end;) {
        to = mempcpy(to, from + at, element_bytes);
        for (uint32_t i = array->dimensions; i-- > 0;) {
            at += strides[i];
            if (++index[i] < array->shape[i])
                break;
            at -= strides[i] * array->shape[i];
            index[i] = 0;
        }
    }
}

/* ---- Writing ---- */

static void describe_type(char *to, size_t size, uint32_t element)
{
    unsigned bytes = MR_NUMBER_BYTES(element);
    int mark = bytes == 1 ? '|' : HOST_MARK, letter = element & MR_SIGNED ? 'i' : 'u';
    if (element & MR_FLOATING)
        letter = 'f';
    if (element == MR_CF32 || element == MR_CF64)
        snprintf(to, size, "'%cc%u'", mark, 2 * bytes);
    else if (element & MR_COMPLEX)
        snprintf(to, size, "[('re', '%c%c%u'), ('im', '%c%c%u')]", mark, letter, bytes, mark,
                 letter, bytes);
    else
        snprintf(to, size, "'%c%c%u'", mark, letter, bytes);
}

void mr_npy_put_header(uint8_t *to, size_t size, const struct mr_npy *array)
{
    char type[48], columns[32] = "", text[MR_NPY_HEADER_BYTES + 48];
    describe_type(type, sizeof type, array->element);
    if (array->dimensions == 2)
        snprintf(columns, sizeof columns, " %u", (uint32_t)array->shape[1]);
    if (array->dimensions == 3)
        snprintf(columns, sizeof columns, " %u, %u", (uint32_t)array->shape[1],
                 (uint32_t)array->shape[2]);
    int length = snprintf(text, sizeof text,
                          "{'descr': %s, 'fortran_order': False, 'shape': (%" PRIu64 ",%s), }",
                          type, array->shape[0], columns);
    memset(to, ' ', size);
    to[size - 1] = '\n';
    to = mempcpy(to, MAGIC "\1\0", LENGTH_AT);
    to = mr_put16(MR_LITTLE_ENDIAN, to, (uint16_t)(size - LENGTH_AT - sizeof(uint16_t)));
    memcpy(to, text, (size_t)length);
}
