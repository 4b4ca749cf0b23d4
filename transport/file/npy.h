/* The header of NumPy's .npy format, for sources and sinks. */
#ifndef MILLRACE_TRANSPORT_NPY_H
#define MILLRACE_TRANSPORT_NPY_H

#include <millrace/detail/npy.h>

#define MR_NPY_HEADER_BYTES 128 /* hold that of any array that can be written */

/* The size of the header that `bytes` begin with. It fails if they are no .npy file. */
int mr_npy_header_size(const uint8_t *bytes, size_t size);

/* Returns the same, and fails if the header is not all there. */
int mr_npy_parse(const uint8_t *bytes, size_t size, struct mr_npy *array);

/* Fills `size` bytes, at least MR_NPY_HEADER_BYTES, for an array in the host's byte order. It has
 * one or two dimensions, or three if its numbers are real. */
void mr_npy_put_header(uint8_t *to, size_t size, const struct mr_npy *array);

#endif
