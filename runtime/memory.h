/* Memory from any devices that is all given back together. */
#ifndef MILLRACE_RUNTIME_MEMORY_H
#define MILLRACE_RUNTIME_MEMORY_H

#include "backend.h"

struct mr_holdings {
    struct mr_holding *first;
    _Atomic uint64_t mapped_bytes;
};

/* `out` is the address of a pointer of any type. The memory is not cleared. */
int mr_holdings_add(struct mr_holdings *holdings, const struct mr_device *device,
                    enum mr_memory kind, size_t bytes, void *out);

/* Adds a copy on the device, or zeros if `from` is NULL. Needs the keeper's hold. */
int mr_holdings_upload(struct mr_holdings *holdings, const struct mr_device *device,
                       const void *from, size_t bytes, void *out);

/* Needs the keeper's hold. */
void mr_holdings_release(struct mr_holdings *holdings);

/* calloc() for a struct with cache-line alignment. */
void *mr_allocate_lines(size_t bytes);

#endif
