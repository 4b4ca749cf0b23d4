/* Reads the header of NumPy's .npy format, versions 1 to 3: a magic, a length, and the text of a
 * Python dictionary. The array's bytes follow it. Host code, for the library and for set-ups. */
#ifndef MILLRACE_DETAIL_NPY_H
#define MILLRACE_DETAIL_NPY_H

#include "../device.h"
#include "../format.h"

#include <stdio.h>
#include <strings.h>

#define MR_NPY_MAGIC "\x93NUMPY"
#define MR_NPY_MAGIC_BYTES (sizeof MR_NPY_MAGIC - 1)
#define MR_NPY_LENGTH_AT 8
#define MR_NPY_PREFIX_BYTES 12 /* these tell a header's size */
#define MR_NPY_MAX_TEXT_BYTES (1U << 20)
#define MR_NPY_MAX_DIMENSIONS 64
#define MR_NPY_WORD_BYTES 32
#define MR_NPY_HOST_MARK (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? '>' : '<')

struct mr_npy {
    uint32_t element; /* an enum mr_element */
    bool is_swapped;  /* its numbers are not in the host's byte order */
    bool is_column_major;
    uint32_t dimensions;
    uint64_t shape[MR_NPY_MAX_DIMENSIONS];
    uint64_t data_bytes;
    char problem[160]; /* why it could not be read */
};

#define MR_NPY_FAIL(array, ...)                                                                    \
    (snprintf((array)->problem, sizeof(array)->problem, __VA_ARGS__), -1)

/* ---- Python's literals ---- */

struct mr_npy_text {
    const uint8_t *at, *end;
};

static inline void mr_npy_skip_space(struct mr_npy_text *text)
{
    while (text->at < text->end && (*text->at == ' ' || *text->at == '\n' || *text->at == '\t'))
        text->at++;
}

static inline bool mr_npy_take(struct mr_npy_text *text, const char *token)
{
    size_t size = strlen(token);
    mr_npy_skip_space(text);
    if ((size_t)(text->end - text->at) < size || memcmp(text->at, token, size) != 0)
        return false;
    text->at += size;
    return true;
}

/* A long string is cut, and then matches no word that matters here. */
static inline bool mr_npy_take_string(struct mr_npy_text *text, char word[MR_NPY_WORD_BYTES])
{
    if (!mr_npy_take(text, "'") && !mr_npy_take(text, "\""))
        return false;
    const uint8_t *close = memchr(text->at, text->at[-1], (size_t)(text->end - text->at));
    if (!close)
        return false;
    size_t size = mr_min((size_t)(close - text->at), MR_NPY_WORD_BYTES - 1);
    for (size_t i = 0; i < size; i++)
        word[i] = (char)(text->at[i] >= ' ' && text->at[i] <= '~' ? text->at[i] : '?');
    word[size] = '\0';
    text->at = close + 1;
    return true;
}

static inline bool mr_npy_take_number(struct mr_npy_text *text, uint64_t *number)
{
    mr_npy_skip_space(text);
    const uint8_t *start = text->at;
    for (*number = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9'; text->at++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *text->at - '0', number))
            return false;
    if (text->at == start)
        return false;
    mr_npy_take(text, "L"); /* Python 2 */
    return true;
}

/* After an item: whether a comma or the closing bracket comes. The bracket is left. */
static inline bool mr_npy_take_separator(struct mr_npy_text *text, const char *close)
{
    struct mr_npy_text ahead = *text;
    return mr_npy_take(text, ",") || mr_npy_take(&ahead, close);
}

/* ---- Reading ---- */

static inline int mr_npy_damage(struct mr_npy *array, const char *what)
{
    return MR_NPY_FAIL(array, "its header is damaged: %s cannot be read", what);
}

static inline int mr_npy_parse_type(const char *word, struct mr_npy *array)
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
    array->is_swapped = (*word == '<' || *word == '>') && *word != MR_NPY_HOST_MARK;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        array->element = types[i].element;
        if (strcmp(code, types[i].code) == 0)
            return 0;
    }
    return MR_NPY_FAIL(
        array,
        "its dtype is '%s', and only numbers of up to 64 bits, real or complex, can be "
        "read; convert it with astype()",
        word);
}

static inline bool mr_npy_take_field(struct mr_npy_text *text, char *name, char *type)
{
    return mr_npy_take(text, "(") && mr_npy_take_string(text, name) && mr_npy_take(text, ",") &&
           mr_npy_take_string(text, type) && mr_npy_take(text, ")") &&
           mr_npy_take_separator(text, "]");
}

/* NumPy has no complex integers, so those are kept as two fields. */
static inline int mr_npy_parse_fields(struct mr_npy_text *text, struct mr_npy *array)
{
    static const char *const pairs[][2] = {{"re", "im"}, {"real", "imag"}, {"r", "i"}, {"i", "q"}};
    char names[2][MR_NPY_WORD_BYTES], types[2][MR_NPY_WORD_BYTES];
    bool is_pair = mr_npy_take_field(text, names[0], types[0]) &&
                   mr_npy_take_field(text, names[1], types[1]) && mr_npy_take(text, "]") &&
                   strcmp(types[0], types[1]) == 0;
    for (size_t i = 0; is_pair && i < sizeof pairs / sizeof *pairs; i++) {
        if (strcasecmp(names[0], pairs[i][0]) != 0 || strcasecmp(names[1], pairs[i][1]) != 0)
            continue;
        int rc = mr_npy_parse_type(types[0], array);
        if (rc == 0 && array->element & MR_COMPLEX)
            break;
        array->element |= MR_COMPLEX;
        return rc;
    }
    return MR_NPY_FAIL(array, "its dtype has fields, other than a pair such as 're' and 'im'; save "
                              "one field as an array of its own");
}

static inline int mr_npy_parse_descr(struct mr_npy_text *text, struct mr_npy *array)
{
    char word[MR_NPY_WORD_BYTES];
    if (mr_npy_take(text, "["))
        return mr_npy_parse_fields(text, array);
    return mr_npy_take_string(text, word) ? mr_npy_parse_type(word, array)
                                          : mr_npy_damage(array, "'descr'");
}

static inline int mr_npy_parse_order(struct mr_npy_text *text, struct mr_npy *array)
{
    array->is_column_major = mr_npy_take(text, "True");
    return array->is_column_major || mr_npy_take(text, "False")
               ? 0
               : mr_npy_damage(array, "'fortran_order'");
}

static inline int mr_npy_parse_shape(struct mr_npy_text *text, struct mr_npy *array)
{
    if (!mr_npy_take(text, "("))
        return mr_npy_damage(array, "'shape'");
    for (array->dimensions = 0; !mr_npy_take(text, ")"); array->dimensions++)
        if (array->dimensions == MR_NPY_MAX_DIMENSIONS ||
            !mr_npy_take_number(text, &array->shape[array->dimensions]) ||
            !mr_npy_take_separator(text, ")"))
            return mr_npy_damage(array, "'shape'");
    return 0;
}

static inline int mr_npy_parse_dictionary(struct mr_npy_text *text, struct mr_npy *array)
{
    static const struct {
        const char *key;
        int (*parse)(struct mr_npy_text *text, struct mr_npy *array);
    } entries[] = {{"descr", mr_npy_parse_descr},
                   {"fortran_order", mr_npy_parse_order},
                   {"shape", mr_npy_parse_shape}};
    enum { COUNT = sizeof entries / sizeof *entries };
    unsigned seen = 0;
    if (!mr_npy_take(text, "{"))
        return mr_npy_damage(array, "its dictionary");
    while (!mr_npy_take(text, "}")) {
        char key[MR_NPY_WORD_BYTES];
        if (!mr_npy_take_string(text, key) || !mr_npy_take(text, ":"))
            return mr_npy_damage(array, "a key");
        unsigned i = 0;
        while (i < COUNT && strcmp(key, entries[i].key) != 0)
            i++;
        int rc = i < COUNT ? entries[i].parse(text, array) : mr_npy_damage(array, "a key");
        if (rc < 0)
            return rc;
        if (!mr_npy_take_separator(text, "}"))
            return mr_npy_damage(array, "its dictionary");
        seen |= 1U << i;
    }
    mr_npy_skip_space(text);
    return seen == (1U << COUNT) - 1 && text->at == text->end
               ? 0
               : mr_npy_damage(array, "its dictionary");
}

static inline size_t mr_npy_text_offset(const uint8_t *bytes)
{
    return MR_NPY_LENGTH_AT +
           (bytes[MR_NPY_MAGIC_BYTES] == 1 ? sizeof(uint16_t) : sizeof(uint32_t));
}

static inline int mr_npy_cut_short(struct mr_npy *array)
{
    return MR_NPY_FAIL(array, "it is cut short in its header");
}

static inline bool mr_npy_has_magic(const uint8_t *bytes, size_t size)
{
    return size && memcmp(bytes, MR_NPY_MAGIC, mr_min(size, MR_NPY_MAGIC_BYTES)) == 0;
}

/* The size of the header that `bytes` begin with, or -1 and array->problem. */
static inline int mr_npy_measure(const uint8_t *bytes, size_t size, struct mr_npy *array)
{
    if (!mr_npy_has_magic(bytes, size))
        return MR_NPY_FAIL(array, "it is not a NumPy array; write one with numpy.save");
    if (size < MR_NPY_PREFIX_BYTES)
        return mr_npy_cut_short(array);
    unsigned version = bytes[MR_NPY_MAGIC_BYTES];
    if (version < 1 || version > 3)
        return MR_NPY_FAIL(array, "it has format version %u, and only 1 to 3 can be read", version);
    uint32_t length = 0;
    for (size_t i = mr_npy_text_offset(bytes); i-- > MR_NPY_LENGTH_AT;)
        length = length << 8 | bytes[i];
    if (length > MR_NPY_MAX_TEXT_BYTES)
        return MR_NPY_FAIL(array, "its header claims %u bytes, over the limit of %u", length,
                           MR_NPY_MAX_TEXT_BYTES);
    return (int)(mr_npy_text_offset(bytes) + length);
}

/* The same, and fills `array`. It fails if the header is not all there. */
static inline int mr_npy_read(const uint8_t *bytes, size_t size, struct mr_npy *array)
{
    *array = (struct mr_npy){0};
    int header_size = mr_npy_measure(bytes, size, array);
    if (header_size < 0)
        return header_size;
    if (size < (size_t)header_size)
        return mr_npy_cut_short(array);
    int rc = mr_npy_parse_dictionary(
        &(struct mr_npy_text){bytes + mr_npy_text_offset(bytes), bytes + header_size}, array);
    if (rc < 0)
        return rc;
    array->data_bytes = MR_ELEMENT_BYTES(array->element);
    for (uint32_t i = 0; i < array->dimensions; i++)
        if (__builtin_mul_overflow(array->data_bytes, array->shape[i], &array->data_bytes) ||
            array->data_bytes > INT64_MAX)
            return MR_NPY_FAIL(array, "its shape is too large for any file");
    return header_size;
}

/* Copies the data of a column-major array in row-major order. */
static inline void mr_npy_reorder(const struct mr_npy *array, const uint8_t *from, uint8_t *to)
{
    size_t element_bytes = MR_ELEMENT_BYTES(array->element), at = 0;
    uint64_t index[MR_NPY_MAX_DIMENSIONS] = {0}, strides[MR_NPY_MAX_DIMENSIONS];
    for (uint32_t i = 0; i < array->dimensions; i++)
        strides[i] = i ? strides[i - 1] * array->shape[i - 1] : element_bytes;
    for (const uint8_t *end = to + array->data_bytes; to < end; to += element_bytes) {
        memcpy(to, from + at, element_bytes);
        for (uint32_t i = array->dimensions; i-- > 0;) {
            at += strides[i];
            if (++index[i] < array->shape[i])
                break;
            at -= strides[i] * array->shape[i];
            index[i] = 0;
        }
    }
}

#endif
