/* Faults of the cpu back end: a stage that has crashed, or that its checker has stopped.
 *
 * The thread at fault stops for good, and its launch never ends. So the pipeline's memory is never
 * freed under the other threads of its block, which wait for it. */
#ifndef MILLRACE_RUNTIME_BACKEND_CPU_H
#define MILLRACE_RUNTIME_BACKEND_CPU_H

#include "backend.h"

struct mr_cpu_fault {
    const char *finding; /* the checker's words, or NULL for a crash */
    int signal;
    const void *address; /* that could not be accessed */
    bool has_message;
    uint32_t queue;
    uint64_t sequence;
};

/* The first fault of a program of this back end, or NULL. Any thread. */
const struct mr_cpu_fault *mr_cpu_fault_of(const struct mr_program *program);

/* These two are for a kernel's threads. The first gives the kernel as it was given to load(). The
 * second fails the run, and `finding` must last. */
const struct mr_kernel *mr_cpu_own_kernel(void);
_Noreturn void mr_cpu_stop_for(const char *finding);

#endif
