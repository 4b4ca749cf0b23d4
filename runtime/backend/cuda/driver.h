/* The CUDA driver, found at run time, and the primary contexts of the GPUs in use. */
#ifndef MILLRACE_RUNTIME_BACKEND_CUDA_DRIVER_H
#define MILLRACE_RUNTIME_BACKEND_CUDA_DRIVER_H

#include <runtime/backend/device_info.h>

#include <cuda.h>

#define MR_ATTRIBUTE_MPS_ENABLED 133 /* which older toolkits and drivers lack */

/* cuda.h maps some of these names to versioned symbols, in this list as everywhere. */
#define MR_DRIVER_CALLS(X)                                                                         \
    X(cuInit)                                                                                      \
    X(cuDriverGetVersion)                                                                          \
    X(cuGetErrorString)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGetUuid_v2)                                                                          \
    X(cuDeviceTotalMem)                                                                            \
    X(cuDevicePrimaryCtxGetState)                                                                  \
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
    X(cuMemHostRegister)                                                                           \
    X(cuMemHostUnregister)                                                                         \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemCreate)                                                                                 \
    X(cuMemRelease)                                                                                \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAddressFree)                                                                            \
    X(cuMemMap)                                                                                    \
    X(cuMemUnmap)                                                                                  \
    X(cuMemSetAccess)                                                                              \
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
    bool is_open;
    int version; /* the newest CUDA that it knows, such as 12040 for 12.4 */
    /* Kept for the life of the process: making one takes a third of a second. */
    CUcontext contexts[MR_MAX_GPUS];
};

/* Valid once mr_driver_open() has succeeded. */
extern struct mr_driver mr_driver;

int mr_driver_open(void);

/* Fails if the build has only PTX for this GPU, and the driver is too old to compile that. */
int mr_driver_check_architecture(uint32_t architecture);

/* Makes the context of the GPU with this index, unless that has been done. */
int mr_driver_connect(uint32_t index);

/* What the driver says of one GPU, or of all. Neither makes a context. */
int mr_driver_describe(uint32_t index, struct mr_gpu *out);
int mr_driver_device_info(bool with_load, struct mr_device_info *out);

struct mr_symbol {
    const char *name;
    size_t offset; /* of its pointer in a table */
};

int mr_bind_symbols(void *library, const char *title, const struct mr_symbol *symbols, size_t count,
                    void *table);

/* Makes a GPU's context current, and keeps this thread's calls from breaking a graph capture that
 * another thread has begun. mr_driver_leave() puts both back. */
CUstreamCaptureMode mr_driver_enter(uint32_t index);
void mr_driver_leave(CUstreamCaptureMode before);

/* Returns 0 or an MR_E*, with a message that starts "cannot `what`". */
int mr_driver_check(CUresult result, const char *what);

#endif
