/* A stand-in for the CUDA driver, so that the cuda back end's host code runs with no GPU. Kernels
 * run on the cpu back end. It keeps to the driver's rules, and notes a caller that does not. */
#ifndef MILLRACE_TESTS_FAULTS_DRIVER_H
#define MILLRACE_TESTS_FAULTS_DRIVER_H

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>

struct stand_in {
    atomic_int resources;          /* allocations, modules, streams and events */
    const char *_Atomic offence;   /* the latest call that broke a rule, or NULL */
    const char *_Atomic waited_in; /* the latest that had to wait for a kernel, or NULL */
};

extern struct stand_in stand_in;

/* One of the application's streams. */
struct CUstream_st {
    atomic_bool is_busy, is_capturing;
    struct mr_program *program; /* of its latest launch */
    unsigned side;
};

/* The calling thread's. */
CUcontext current_context(void);
CUstreamCaptureMode current_capture_mode(void);

#endif
