/* What a checked build of a stage shares with its checker, which is in runtime/stage/custom/.
 *
 * The compiler instruments such a build as it would for a sanitizer, and kernels/instrumentation.h
 * passes each access on to the checker. A `frame` is __builtin_frame_address(0) of the function
 * that the stage has called, from which the checker finds the stage's line. */
#ifndef MILLRACE_DETAIL_CHECKED_H
#define MILLRACE_DETAIL_CHECKED_H

#include "standard.h"

struct mr_call;
struct mr_launch;
struct mr_group;

enum mr_hook {
    MR_HOOK_RUN,
    MR_HOOK_STEP,
    MR_HOOK_JOIN,
    MR_HOOK_FLUSH,
    MR_HOOK_KEY,
    MR_HOOK_TASK,
    MR_HOOK_BATCH_END,
};

/* An access is a set of these. */
enum mr_access { MR_READS = 0, MR_WRITES = 1, MR_IS_ATOMIC = 2, MR_ACQUIRES = 4, MR_RELEASES = 8 };

struct mr_checker_calls {
    /* Calls `run`, which calls the stage's `function`. */
    uint64_t (*hook)(enum mr_hook hook, struct mr_call *call, uint64_t (*run)(struct mr_call *),
                     uintptr_t function);
    void (*access)(const void *address, size_t size, unsigned access, void *frame);
    void (*after_atomic)(const void *address);
    void (*tick)(void *frame); /* at each basic block */
    void (*misaligned)(const void *address, size_t alignment, const char *type, void *frame);
    void (*bad_index)(int64_t index, const char *type, void *frame);
    void (*bad_division)(void *frame);

    void (*sync)(void *frame);
    void (*pause)(uint32_t spins, void *frame);
    /* For a call that all lanes must make alike. */
    void (*agree)(const char *name, uint64_t argument, uint64_t other_arguments, void *frame);
    bool (*should_yield)(bool is_due); /* lane 0 asks for all */
    void (*fork)(void (*run)(void *), void *argument, void *frame);
    void (*pass_barrier)(void);
};

/* Exported as mr_checked_module. */
struct mr_checked_module {
    const struct mr_checker_calls **calls; /* for the checker to set */
    uint64_t key_state_bytes;
    bool has_batch_end;
    void (*kernel)(const struct mr_launch *launch, struct mr_group group, void *memory);
};

#ifdef MR_CHECKED

extern __attribute__((visibility("hidden"))) const struct mr_checker_calls *mr_checker;

/* MR_FN is this in Millrace's own functions, which use memory that a stage may not. */
#define MR_UNCHECKED_FN static inline __attribute__((no_sanitize("thread", "undefined")))
#define MR_FRAME __builtin_frame_address(0)

/* For a GPU a stage is compiled as C++, which refuses these. */
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wpointer-sign"
#ifndef __clang__
#pragma GCC diagnostic error "-Wdiscarded-qualifiers"
#endif

#endif

#endif
