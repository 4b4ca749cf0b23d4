/* A mock of the CUDA driver, so that the cuda back end's host code runs with no GPU. Kernels
 * run on the cpu back end. It keeps to the driver's rules, and notes a caller that does not. */
#ifndef MILLRACE_TESTS_FAULTS_DRIVER_H
#define MILLRACE_TESTS_FAULTS_DRIVER_H

#include <runtime/backend/cuda/nvml.h>

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>

struct mock_driver {
    atomic_int resources;          /* allocations, modules, streams and events */
    const char *_Atomic offence;   /* the latest call that broke a rule, or NULL */
    const char *_Atomic waited_in; /* the latest that had to wait for a kernel, or NULL */
    atomic_bool stalls_pinning;    /* until the test clears it */
    atomic_bool has_stalled;
    atomic_bool pins_after_kernels; /* as under compute-sanitizer */
};

extern struct mock_driver mock_driver;

#define MOCK_GPUS 4

/* A GPU, which is also its own primary context. Its UUID is GPU-abNN0000-0000-..., where NN is its
 * place in the machine. */
struct CUctx_st {
    int major, compute_mode, has_watchdog, has_mps;
    bool is_mig;
    unsigned load_percent, other_processes, free_mib;
    atomic_int retains, allocations;
    atomic_bool has_faulted;
};

#define MOCK_COMPILERS 2
#define MOCK_PTX ".version 0.0"

struct nvrtc_copy {
    const char *name; /* as dlopen is given it, or NULL */
    int version, newest_architecture;
};

/* NVML sees every GPU, and CUDA those that are visible. */
struct machine {
    struct CUctx_st gpus[MOCK_GPUS];
    int visible[MOCK_GPUS], visible_count;
    int driver_version;
    struct nvrtc_copy compilers[MOCK_COMPILERS]; /* with none, any name is the toolkit's own */
    bool lacks_nvml;
    int nvml_users;
};

extern struct machine machine;

/* Makes the first `count` idle GPUs visible, to a library that has not yet started CUDA. */
void machine_reset(int count);

bool is_primary(CUcontext context);

/* Whether the mock of NVRTC made it. */
bool is_compiled_image(const void *image);

/* One of the application's streams. */
struct CUstream_st {
    atomic_bool is_busy, is_capturing;
    struct mr_program *program; /* of its latest launch */
    unsigned side;
    CUcontext context;
};

/* What the mock's files share. */
CUresult admit(const char *name);
CUresult admit_after_kernels(const char *name);
void check_owner(CUcontext owner, const char *name);
void check_memory(const void *memory, const char *name);
void check_pinned(const void *memory, size_t bytes, const char *name);
void *acquire(size_t bytes);
CUresult release(void *memory, CUresult result);

/* The calling thread's. */
CUcontext current_context(void);
CUstreamCaptureMode current_capture_mode(void);

#endif
