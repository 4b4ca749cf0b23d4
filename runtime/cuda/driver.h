/* The CUDA driver, found at run time, and the primary context of the first visible GPU. */
#ifndef MILLRACE_RUNTIME_CUDA_DRIVER_H
#define MILLRACE_RUNTIME_CUDA_DRIVER_H

#include <cuda.h>

/* cuda.h maps some of these names to versioned symbols, in this list as everywhere. */
#define MR_DRIVER_CALLS(X)                                                                         \
    X(cuInit)                                                                                      \
    X(cuGetErrorString)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetName)                                                                             \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuCtxPushCurrent)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuCtxGetStreamPriorityRange)                                                                 \
    X(cuThreadExchangeStreamCaptureMode)                                                           \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemFreeHost)                                                                               \
    X(cuMemcpyHtoDAsync)                                                                           \
    X(cuMemcpyDtoHAsync)                                                                           \
    X(cuMemsetD8Async)                                                                             \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleUnload)                                                                              \
    X(cuModuleGetFunction)                                                                         \
    X(cuFuncSetAttribute)                                                                          \
    X(cuStreamCreateWithPriority)                                                                  \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamQuery)                                                                               \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamIsCapturing)                                                                         \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventRecord)                                                                               \
    X(cuEventQuery)                                                                                \
    X(cuLaunchKernel)

#define MR_DRIVER_FIELD(name) __typeof__(name) *(name);

struct mr_driver {
    MR_DRIVER_CALLS(MR_DRIVER_FIELD)
    CUdevice device;
    CUcontext context; /* kept for the life of the process: making one takes a third of a second */
};

/* Valid once mr_driver_open() has succeeded. */
extern struct mr_driver mr_driver;

int mr_driver_open(void);

/* Each gives a value, or an error. An architecture is such as 90, for sm_90. */
int mr_driver_architecture(void);
int mr_driver_attribute(CUdevice_attribute which);

struct mr_symbol {
    const char *name;
    size_t offset; /* of its pointer in a table */
};

int mr_bind_symbols(void *library, const char *title, const struct mr_symbol *symbols, size_t count,
                    void *table);

/* Makes the context current, and keeps this thread's calls from breaking a graph capture that
 * another thread has begun. mr_driver_leave() puts both back. */
CUstreamCaptureMode mr_driver_enter(void);
void mr_driver_leave(CUstreamCaptureMode before);

/* Returns 0 or an MR_E*, with a message that starts "cannot `what`". */
int mr_driver_check(CUresult result, const char *what);

#endif
