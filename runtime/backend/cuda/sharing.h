/* The cuda back end's operations on memory that another process maps too. */
#ifndef MILLRACE_RUNTIME_BACKEND_CUDA_SHARING_H
#define MILLRACE_RUNTIME_BACKEND_CUDA_SHARING_H

#include <runtime/backend/backend.h>

int mr_cuda_pin(const struct mr_device *device, const struct mr_region *region);
void mr_cuda_unpin(const struct mr_device *device, const struct mr_region *region);
int mr_cuda_share(const struct mr_device *device, size_t bytes, struct mr_region *out, int *fd);
void mr_cuda_unshare(const struct mr_device *device, struct mr_region *region);

#endif
