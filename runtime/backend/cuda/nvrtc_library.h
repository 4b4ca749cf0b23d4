/* Finds a copy of NVRTC that suits the driver and the GPU. */
#ifndef MILLRACE_RUNTIME_BACKEND_CUDA_NVRTC_LIBRARY_H
#define MILLRACE_RUNTIME_BACKEND_CUDA_NVRTC_LIBRARY_H

#include "driver.h"

#include <nvrtc.h>

#define MR_NVRTC_CALLS(X)                                                                          \
    X(nvrtcVersion)                                                                                \
    X(nvrtcGetNumSupportedArchs)                                                                   \
    X(nvrtcGetSupportedArchs)                                                                      \
    X(nvrtcCreateProgram)                                                                          \
    X(nvrtcDestroyProgram)                                                                         \
    X(nvrtcCompileProgram)                                                                         \
    X(nvrtcGetProgramLogSize)                                                                      \
    X(nvrtcGetProgramLog)                                                                          \
    X(nvrtcGetCUBINSize)                                                                           \
    X(nvrtcGetCUBIN)                                                                               \
    X(nvrtcGetPTXSize)                                                                             \
    X(nvrtcGetPTX)

struct mr_nvrtc {
    MR_NVRTC_CALLS(MR_DRIVER_FIELD)
    /* For the result of -dlto. Their names changed in version 12. */
    nvrtcResult (*get_ir_size)(nvrtcProgram program, size_t *size);
    nvrtcResult (*get_ir)(nvrtcProgram program, char *ir);
    void *library;
    int version;           /* such as 12040, as the driver's is */
    uint64_t file_bytes;   /* which tells one patch release from another */
    uint32_t architecture; /* the GPU's, or else the newest before it that this copy knows */
};

/* The driver must be open. The library stays loaded for the life of the process. */
int mr_nvrtc_open(uint32_t architecture, struct mr_nvrtc *out);

#endif
