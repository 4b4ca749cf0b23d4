/* Defaults for the settings that a stage leaves out, and the struct of its options. */
#ifndef MILLRACE_DETAIL_SETTINGS_H
#define MILLRACE_DETAIL_SETTINGS_H

#include "../setup.h"

#ifndef MR_STAGE_HELP
#define MR_STAGE_HELP ""
#endif
#ifndef MR_STAGE_REASONS
#define MR_STAGE_REASONS ""
#endif
#ifndef MR_STAGE_GROUP
#define MR_STAGE_GROUP MR_THREAD
#endif
#ifndef MR_STAGE_THREADS
#define MR_STAGE_THREADS 512
#endif

#ifndef MR_STAGE_OUTPUTS
#define MR_STAGE_OUTPUTS 1
#endif
#ifndef MR_STAGE_GROWTH
#define MR_STAGE_GROWTH 1
#endif
#ifndef MR_STAGE_EXTRA_BYTES
#define MR_STAGE_EXTRA_BYTES 0
#endif
#ifndef MR_STAGE_BYTES_PER_OUTPUT
#define MR_STAGE_BYTES_PER_OUTPUT 0
#endif
#ifndef MR_STAGE_EXTRA_PARTS
#define MR_STAGE_EXTRA_PARTS 0
#endif
#ifndef MR_STAGE_FLUSH_BYTES
#define MR_STAGE_FLUSH_BYTES 0
#endif
#ifndef MR_STAGE_FLUSH_OUTPUTS
#define MR_STAGE_FLUSH_OUTPUTS 0
#endif

#ifndef MR_STAGE_SCRATCH_BYTES
#define MR_STAGE_SCRATCH_BYTES 0
#endif
#ifndef MR_STAGE_WORKSPACE_BYTES
#define MR_STAGE_WORKSPACE_BYTES 0
#endif
#ifndef MR_STAGE_SHARED_STATE_BYTES
#define MR_STAGE_SHARED_STATE_BYTES 0
#endif

#ifndef MR_STAGE_TASK_MEMORY_BYTES
#define MR_STAGE_TASK_MEMORY_BYTES 0
#endif
#if defined(MR_STAGE_TASKS) && MR_STAGE_GROUP != MR_BLOCK
#error "MR_STAGE_TASKS needs MR_STAGE_GROUP to be MR_BLOCK"
#endif

#if defined(MR_STAGE_STEP_ABOVE) && !defined(MR_STAGE_STEP)
#define MR_STAGE_STEP
#endif

#ifndef MR_STAGE_SOURCE_STATE_BYTES
#define MR_STAGE_SOURCE_STATE_BYTES 0
#elif !defined(MR_STAGE_STEP)
#error "MR_STAGE_SOURCE_STATE_BYTES needs MR_STAGE_STEP: only steps run in order for each source"
#endif

#ifndef MR_STAGE_KEY_STATE_BYTES
#define MR_STAGE_KEY_STATE_BYTES 0
#endif

#if defined(MR_STAGE_KEYS) && defined(MR_STAGE_STEP)
#error "a stage cannot have both keys and a step"
#endif
#if MR_STAGE_THREADS < 32 || MR_STAGE_THREADS > 1024 || (MR_STAGE_THREADS & (MR_STAGE_THREADS - 1))
#error "MR_STAGE_THREADS must be a power of two from 32 to 1024"
#endif

#ifndef MR_STAGE_OPTIONS
#define MR_STAGE_OPTIONS(X)
#endif
#ifndef MR_STAGE_METRICS
#define MR_STAGE_METRICS(X)
#endif
#ifndef MR_STAGE_ARGUMENT
#define MR_STAGE_ARGUMENT ""
#endif

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it is a term of a sum */
#define MR_OPTION_ONE(type, name, fallback, help) +1
#if (0 MR_STAGE_OPTIONS(MR_OPTION_ONE)) > 32 /* MR_MAX_OPTIONS */
#error "MR_STAGE_OPTIONS has more than the limit of 32 options"
#endif

#define MR_OPTION_TYPE_flag int64_t
#define MR_OPTION_TYPE_int int64_t
#define MR_OPTION_TYPE_choice int64_t
#define MR_OPTION_TYPE_float float
#define MR_OPTION_TYPE_double double
#define MR_OPTION_TYPE_duration uint64_t
#define MR_OPTION_TYPE_size uint64_t
#define MR_OPTION_TYPE_text struct mr_bytes
#define MR_OPTION_TYPE_file struct mr_bytes
#define MR_OPTION_TYPE_text_file struct mr_bytes
#define MR_OPTION_TYPE_table struct mr_bytes

/* Every option takes 16 bytes, so the runtime finds one from its place in the list. */
#define MR_OPTION_FIELD(type, name, fallback, help) MR_OPTION_TYPE_##type name MR_ALIGNED(16);

struct mr_stage_options {
    MR_STAGE_OPTIONS(MR_OPTION_FIELD)
    char mr_end MR_ALIGNED(16);
};

/* The kind is part of each name, so that to count a gauge or set a counter does not compile. */
#define MR_METRIC_NUMBER(kind, name, help) mr_##kind##_named_##name,

enum { MR_STAGE_METRICS(MR_METRIC_NUMBER) MR_METRIC_COUNT };

#endif
