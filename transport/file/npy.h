/* The header of NumPy's .npy format, versions 1 to 3: a magic, a length, and the text of a Python
 * dictionary. The array's bytes follow it. */
#ifndef MILLRACE_TRANSPORT_NPY_H
#define MILLRACE_TRANSPORT_NPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MR_NPY_MAX_DIMENSIONS 64
#define MR_NPY_PREFIX_BYTES 12  /* these tell a header's size */
#define MR_NPY_HEADER_BYTES 128 /* hold that of any array that can be written */

struct mr_npy {
    uint32_t element; /* an enum mr_element */
    bool is_swapped;  /* its numbers are not in the host's byte order */
    bool is_column_major;
    uint32_t dimensions;
    uint64_t shape[MR_NPY_MAX_DIMENSIONS];
    uint64_t data_bytes;
};

/* The size of the header that `bytes` begin with. It fails if they are no .npy file. */
int mr_npy_header_size(const uint8_t *bytes, size_t size);

/* Returns the same, and fails if the header is not all there. */
int mr_npy_parse(const uint8_t *bytes, size_t size, struct mr_npy *array);

/* Fills `size` bytes, at least MR_NPY_HEADER_BYTES, for an array in the host's byte order. It has
 * one or two dimensions, or three if its numbers are real. */
void mr_npy_put_header(uint8_t *to, size_t size, const struct mr_npy *array);

/* Copies the data of a column-major array in row-major order. */
void mr_npy_reorder(const struct mr_npy *array, const uint8_t *from, uint8_t *to);

#endif
