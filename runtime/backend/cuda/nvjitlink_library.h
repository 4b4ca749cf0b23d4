/* nvJitLink, found at run time. Toolkits before version 12 lack its header, so the little that is
 * used of its ABI is declared here. Every call returns 0 on success. */
#ifndef MILLRACE_RUNTIME_BACKEND_CUDA_NVJITLINK_LIBRARY_H
#define MILLRACE_RUNTIME_BACKEND_CUDA_NVJITLINK_LIBRARY_H

#include <stddef.h>
#include <stdint.h>

#define MR_NVJITLINK_PTX 2
#define MR_NVJITLINK_LTOIR 3
#define MR_NVJITLINK_FATBIN 4

struct mr_link;

struct mr_link_product {
    int (*get_size)(struct mr_link *link, size_t *size);
    int (*get)(struct mr_link *link, void *bytes);
};

struct mr_nvjitlink {
    int (*get_version)(unsigned *major, unsigned *minor);
    int (*create)(struct mr_link **out, uint32_t option_count, const char **options);
    int (*destroy)(struct mr_link **link);
    int (*add)(struct mr_link *link, int type, const void *bytes, size_t size, const char *name);
    int (*complete)(struct mr_link *link);
    struct mr_link_product cubin, ptx, error_log;
    void *library;
    int version; /* such as 12040, as the driver's is */
};

/* Finds a copy that can read the IR of this version of NVRTC. The library stays loaded for the life
 * of the process. */
int mr_nvjitlink_open(int nvrtc_version, struct mr_nvjitlink *out);

#endif
