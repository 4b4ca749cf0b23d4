/* The header of a NumPy array. An input is the text of its dictionary, or a whole file if it begins
 * as one. */
#include <millrace/format.h>
#include <transport/file/npy.h>

#include <stdlib.h>

#define PREFIX_BYTES 10
#define MOST_DATA_BYTES 4096

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* What is written for an array is read as the same array. */
static void check_round_trip(const struct mr_npy *array)
{
    uint8_t header[MR_NPY_HEADER_BYTES];
    struct mr_npy again;
    mr_npy_put_header(header, sizeof header, array);
    require(mr_npy_parse(header, sizeof header, &again) == sizeof header);
    require(again.element == array->element && again.data_bytes == array->data_bytes);
    require(memcmp(again.shape, array->shape, array->dimensions * sizeof *again.shape) == 0);
}

/* Reordering twice, the second time with the shape reversed, gives the first order. */
static void check_reordering(const struct mr_npy *array)
{
    size_t size = array->data_bytes;
    uint8_t *first = malloc(size), *second = malloc(size), *third = malloc(size);
    struct mr_npy reversed = *array;
    for (uint32_t i = 0; i < array->dimensions; i++)
        reversed.shape[i] = array->shape[array->dimensions - 1 - i];
    for (size_t i = 0; i < size; i++)
        first[i] = (uint8_t)(i % 251);
    mr_npy_reorder(array, first, second);
    mr_npy_reorder(&reversed, second, third);
    require(memcmp(first, third, size) == 0);
    free(first);
    free(second);
    free(third);
}

static void check(const uint8_t *bytes, size_t size)
{
    struct mr_npy array;
    int header_size = mr_npy_parse(bytes, size, &array);
    if (header_size < 0)
        return;
    require((size_t)header_size <= size && MR_ELEMENT_BYTES(array.element) > 0);
    if (array.dimensions == 1 || (array.dimensions == 2 && array.shape[1] <= UINT32_MAX))
        check_round_trip(&array);
    if (array.data_bytes && array.data_bytes <= MOST_DATA_BYTES)
        check_reordering(&array);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    check(data, size);
    uint8_t *file = malloc(PREFIX_BYTES + size);
    const uint8_t prefix[PREFIX_BYTES] = {0x93, 'N', 'U', 'M',           'P',
                                          'Y',  1,   0,   (uint8_t)size, (uint8_t)(size >> 8)};
    memcpy(mempcpy(file, prefix, sizeof prefix), data, size);
    check(file, PREFIX_BYTES + size);
    free(file);
    return 0;
}
