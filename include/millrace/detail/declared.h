/* Refuses memory that a stage uses and has not declared, which would lie over its outputs.
 * stage.h includes this last, so that each macro here stands in front of the function of its name.
 *
 * A size may be a sizeof of something that is defined after the #include, so it is checked where
 * the memory is used. */
#ifndef MILLRACE_DETAIL_DECLARED_H
#define MILLRACE_DETAIL_DECLARED_H

#include "settings.h"

#ifdef MR_CHECKED
#include "checked_calls.h"
#endif

/* A static assertion that is an expression. */
#ifdef __cplusplus
#define MR_REQUIRE(condition, text) ((void)[] { static_assert(condition, text); })
#else
#define MR_REQUIRE(condition, text)                                                                \
    ((void)sizeof(struct {                                                                         \
        _Static_assert(condition, text);                                                           \
        char unused;                                                                               \
    }))
#endif

#ifndef MR_STAGE_SETUP

#define MR_USE(kind, call)                                                                         \
    MR_REQUIRE((MR_STAGE_##kind##_BYTES) > 0, call "() needs MR_STAGE_" #kind "_BYTES")

#elif defined(__CUDACC__)

#define MR_USE(kind, call) ((void)0) /* the host's compiler sees the same source */

#else

/* A set-up may give the sizes, so they are checked when it has run. For that, a use has to leave a
 * trace outside its own function: it turns MR_USES_kind from 0 to the 1 that is pushed here. */
#define MR_USES_SCRATCH 1
#define MR_USES_WORKSPACE 1
#define MR_USES_SHARED_STATE 1
#define MR_USES_SOURCE_STATE 1
#define MR_USES_TASK_MEMORY 1
#pragma push_macro("MR_USES_SCRATCH")
#pragma push_macro("MR_USES_WORKSPACE")
#pragma push_macro("MR_USES_SHARED_STATE")
#pragma push_macro("MR_USES_SOURCE_STATE")
#pragma push_macro("MR_USES_TASK_MEMORY")
#undef MR_USES_SCRATCH
#undef MR_USES_WORKSPACE
#undef MR_USES_SHARED_STATE
#undef MR_USES_SOURCE_STATE
#undef MR_USES_TASK_MEMORY
enum {
    MR_USES_SCRATCH,
    MR_USES_WORKSPACE = 0,
    MR_USES_SHARED_STATE = 0,
    MR_USES_SOURCE_STATE = 0,
    MR_USES_TASK_MEMORY = 0
};

#define MR_PRAGMA(text) _Pragma(#text)
#define MR_RAISE(name) MR_PRAGMA(pop_macro(#name)) MR_PRAGMA(push_macro(#name))
#define MR_USE(kind, call) (MR_RAISE(MR_USES_##kind)(void) 0)

static inline int mr_check_declared(struct mr_setup *setup, bool scratch, bool workspace,
                                    bool shared_state, bool source_state, bool task_memory)
{
    const char *format = "it calls mr_%s(), but its set-up leaves %s_bytes at 0";
    if (scratch && !setup->bound.scratch_bytes)
        return setup->fail(setup, format, "scratch", "bound.scratch");
    if (workspace && !setup->workspace_bytes)
        return setup->fail(setup, format, "workspace", "workspace");
    if (shared_state && !setup->shared_state_bytes)
        return setup->fail(setup, format, "shared_state", "shared_state");
    if (source_state && !setup->source_state_bytes)
        return setup->fail(setup, format, "source_state", "source_state");
    if (task_memory && !setup->task_memory_bytes)
        return setup->fail(setup, format, "task_memory", "task_memory");
    return 0;
}

/* For the consumer, below the stage's source, once the set-up has succeeded. */
#define MR_CHECK_DECLARED(setup)                                                                   \
    mr_check_declared(setup, MR_USES_SCRATCH, MR_USES_WORKSPACE, MR_USES_SHARED_STATE,             \
                      MR_USES_SOURCE_STATE, MR_USES_TASK_MEMORY)

#endif

#define mr_scratch(call) (MR_USE(SCRATCH, "mr_scratch"), mr_scratch(call))
#define mr_workspace(call) (MR_USE(WORKSPACE, "mr_workspace"), mr_workspace(call))
#define mr_shared_state(call) (MR_USE(SHARED_STATE, "mr_shared_state"), mr_shared_state(call))

#ifdef MR_STAGE_STEP
#define mr_source_state(call) (MR_USE(SOURCE_STATE, "mr_source_state"), mr_source_state(call))
#else
#define mr_source_state(call)                                                                      \
    (MR_REQUIRE(0, "mr_source_state() needs MR_STAGE_STEP and MR_STAGE_SOURCE_STATE_BYTES"),       \
     mr_source_state(call))
#endif

#ifdef MR_STAGE_TASKS
#define mr_task_memory(call) (MR_USE(TASK_MEMORY, "mr_task_memory"), mr_task_memory(call))
#endif

#ifdef MR_STAGE_KEYS
#define mr_key_state(call)                                                                         \
    (MR_REQUIRE((MR_STAGE_KEY_STATE_BYTES) > 0, "mr_key_state() needs MR_STAGE_KEY_STATE_BYTES"),  \
     mr_key_state(call))
#else
#define mr_key_state(call)                                                                         \
    (MR_REQUIRE(0, "mr_key_state() needs MR_STAGE_KEYS and MR_STAGE_KEY_STATE_BYTES"),             \
     mr_key_state(call))
#endif

#endif
