/* The source npy:PATH. A 1-D array is a stream of samples, and a row of a larger one is a message.
 */
#include "samples.h"

#include <transport/file/npy.h>

#include <inttypes.h>
#include <stdlib.h>

#define MAX_COLUMN_MAJOR_BYTES (1U << 30)

struct array_reader {
    struct mr_sample_reader samples;
    struct mr_npy array;
};

/* Returns its size. */
static int read_header(struct mr_endpoint *endpoint, struct mr_npy *array)
{
    const struct mr_input *input = endpoint->self;
    int rc = mr_input_read_ahead(endpoint, MR_NPY_PREFIX_BYTES);
    if (rc < 0)
        return rc;
    int size = mr_npy_header_size(input->buffer, input->filled);
    if (size < 0)
        return size;
    rc = mr_input_read_ahead(endpoint, (size_t)size);
    if (rc < 0)
        return rc;
    return mr_npy_parse(input->buffer, input->filled, array);
}

/* Every row is spread over the whole file, as numpy.save leaves a transposed array. */
static int reorder(struct mr_endpoint *endpoint, const struct mr_npy *array, size_t header_size)
{
    const struct mr_input *input = endpoint->self;
    if (array->data_bytes > MAX_COLUMN_MAJOR_BYTES)
        return mr_fail(MR_EINVAL,
                       "it is in Fortran order, which can be read up to 1 GiB, and has %" PRIu64
                       " bytes; save numpy.ascontiguousarray() of it",
                       array->data_bytes);
    int rc = mr_input_read_ahead(endpoint, header_size + array->data_bytes);
    if (rc < 0)
        return rc;
    if (input->filled < header_size + array->data_bytes)
        return mr_fail(MR_EINVAL, "it is cut short, and in Fortran order no row is whole");
    uint8_t *rows = malloc(array->data_bytes);
    if (!rows)
        return mr_fail(MR_ENOMEM, "no memory to put its rows in order");
    mr_npy_reorder(array, input->buffer + header_size, rows);
    memcpy(input->buffer + header_size, rows, array->data_bytes);
    free(rows);
    return 0;
}

static int take_rows(struct mr_endpoint *endpoint, const struct mr_npy *array, size_t header_size)
{
    static const struct mr_input_format rows = {"row", NULL, mr_samples_take, mr_samples_end};
    ((struct mr_input *)endpoint->self)->format = &rows;
    uint64_t elements = 1;
    for (uint32_t i = 1; i < array->dimensions; i++)
        if (__builtin_mul_overflow(elements, array->shape[i], &elements) || elements > UINT32_MAX)
            return mr_fail(MR_EINVAL, "its rows are too long for any message");
    if (elements == 0 && array->shape[0])
        return mr_fail(MR_EINVAL, "its rows hold nothing");
    endpoint->format.row_elements = (uint32_t)elements;
    if (array->dimensions == 3 && array->shape[2] <= UINT16_MAX)
        endpoint->format.image_width = (uint16_t)array->shape[2];
    return array->is_column_major && array->data_bytes ? reorder(endpoint, array, header_size) : 0;
}

static int npy_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    int rc = mr_input_open(endpoint, spec, &mr_samples_format, sizeof(struct array_reader));
    if (rc < 0)
        return rc;
    struct array_reader *reader = endpoint->self;
    struct mr_npy *array = &reader->array;
    int header_size = read_header(endpoint, array);
    if (header_size < 0)
        return header_size;
    endpoint->format.element = array->element;
    reader->samples.is_swapped = array->is_swapped;
    rc = array->dimensions > 1 ? take_rows(endpoint, array, (size_t)header_size) : 0;
    if (rc == 0)
        rc = mr_samples_add_span(endpoint, (uint64_t)header_size, array->data_bytes);
    if (rc < 0)
        return rc;
    return mr_samples_begin(endpoint, spec);
}

static int npy_start(struct mr_endpoint *endpoint)
{
    const struct mr_npy *array = &((struct array_reader *)endpoint->self)->array;
    int rc = mr_samples_start(endpoint);
    if (rc < 0 || array->dimensions < 3)
        return rc;
    return mr_source_check_shape(endpoint, array->shape + 1, array->dimensions - 1);
}

const struct mr_kind mr_npy_source = {
    .name = "npy",
    .argument = "PATH, or npy:- for standard input",
    .options = (const char *const[]){"size", NULL},
    .open = npy_open,
    .close = mr_samples_close,
    .wait = mr_input_wait,
    .source = &(const struct mr_source_ops){mr_input_read, mr_input_interrupt, npy_start},
};
