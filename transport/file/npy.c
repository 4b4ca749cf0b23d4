#include "npy.h"

#include "bytes.h"
#include "magic.h"

#include <runtime/base/error.h>

#include <inttypes.h>

/* ---- Reading ---- */

static int refuse(const uint8_t *bytes, size_t size, const struct mr_npy *array)
{
    if (!mr_npy_has_magic(bytes, size))
        return mr_magic_refuse("a NumPy array", bytes, size);
    return mr_fail(MR_EINVAL, "%s", array->problem);
}

int mr_npy_header_size(const uint8_t *bytes, size_t size)
{
    struct mr_npy array;
    int header_size = mr_npy_measure(bytes, size, &array);
    return header_size < 0 ? refuse(bytes, size, &array) : header_size;
}

int mr_npy_parse(const uint8_t *bytes, size_t size, struct mr_npy *array)
{
    int header_size = mr_npy_read(bytes, size, array);
    return header_size < 0 ? refuse(bytes, size, array) : header_size;
}

/* ---- Writing ---- */

static void describe_type(char *to, size_t size, uint32_t element)
{
    unsigned bytes = MR_NUMBER_BYTES(element);
    int mark = bytes == 1 ? '|' : MR_NPY_HOST_MARK, letter = element & MR_SIGNED ? 'i' : 'u';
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
    to = mempcpy(to, MR_NPY_MAGIC "\1\0", MR_NPY_LENGTH_AT);
    to = mr_put16(MR_LITTLE_ENDIAN, to, (uint16_t)(size - MR_NPY_LENGTH_AT - sizeof(uint16_t)));
    memcpy(to, text, (size_t)length);
}
