/* What the stage's source has declared, with stand-ins for the hooks that it lacks. */
#ifndef MILLRACE_KERNELS_HOOKS_H
#define MILLRACE_KERNELS_HOOKS_H

#include <millrace/stage.h>

#ifdef MR_STAGE_STEP
#define MR_HAS_STEP true
#else
#define MR_HAS_STEP false
enum { mr_stage_step };  /* this hook needs MR_STAGE_STEP */
#define mr_stage_step(call) MR_PASS
#endif

#if defined(MR_STAGE_STEP) && !defined(MR_STAGE_STEP_ABOVE)
#define MR_STEPS_IN_ORDER true
#else
#define MR_STEPS_IN_ORDER false
#endif

#ifndef MR_STAGE_JOIN
enum { mr_stage_join }; /* this hook needs MR_STAGE_JOIN */
#define mr_stage_join(call) MR_PASS
#endif

#ifdef MR_STAGE_FLUSH
#define MR_HAS_FLUSH true
#else
#define MR_HAS_FLUSH false
enum { mr_stage_flush }; /* this hook needs MR_STAGE_FLUSH */
#define mr_stage_flush(call) MR_PASS
#endif

#ifdef MR_STAGE_KEYS
#define MR_HAS_KEYS true
#else
#define MR_HAS_KEYS false
#define MR_STAGE_KEYS 0
enum { mr_stage_key };   /* this hook needs MR_STAGE_KEYS */
#define mr_stage_key(call) ((void)(call), 0)
#endif

#ifdef MR_STAGE_SETUP
#define MR_HAS_SETUP true
#else
#define MR_HAS_SETUP false
#endif

#define MR_KEEPS_ORDER (MR_STEPS_IN_ORDER || MR_HAS_KEYS)
#define MR_STAGE_WRITES (MR_STAGE_OUTPUTS || MR_STAGE_BYTES_PER_OUTPUT)

#define MR_DECLARED_BOUND                                                                          \
    {                                                                                              \
        (uint32_t)((MR_STAGE_GROWTH)*256.0 + 0.999), MR_STAGE_EXTRA_BYTES, MR_STAGE_OUTPUTS,       \
            MR_STAGE_BYTES_PER_OUTPUT, MR_STAGE_EXTRA_PARTS, MR_STAGE_SCRATCH_BYTES,               \
            MR_STAGE_FLUSH_BYTES, MR_STAGE_FLUSH_OUTPUTS                                           \
    }

MR_FN bool mr_size_needs_step(uint64_t bytes)
{
#ifdef MR_STAGE_STEP_ABOVE
    return bytes > (MR_STAGE_STEP_ABOVE);
#else
    (void)bytes;
    return MR_HAS_STEP;
#endif
}

#endif
