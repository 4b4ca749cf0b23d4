/* Memory that two processes map. */
#ifndef MILLRACE_RUNTIME_BASE_REGION_H
#define MILLRACE_RUNTIME_BASE_REGION_H

#include <stddef.h>

struct mr_region {
    void *memory; /* or NULL */
    size_t bytes;
};

/* Makes zeroed host memory, whose size nobody can change, and a descriptor for the other side. */
int mr_region_make(size_t bytes, struct mr_region *out, int *fd);

/* Maps the other side's. A forked child inherits neither kind. */
int mr_region_map(int fd, size_t bytes, struct mr_region *out);

void mr_region_unmap(struct mr_region *region);

/* calloc() for a struct with cache-line alignment. */
void *mr_allocate_lines(size_t bytes);

#endif
