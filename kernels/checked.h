/* In a checked build, has the checker call the stage's hooks. This follows the stage's source. */
#ifndef MILLRACE_KERNELS_CHECKED_H
#define MILLRACE_KERNELS_CHECKED_H

#undef MR_FN
#define MR_FN MR_UNCHECKED_FN

#define MR_CHECKED_HOOK(name, kind, result)                                                        \
    MR_FN uint64_t mr_plain_##name(struct mr_call *call)                                           \
    {                                                                                              \
        return (uint64_t)(result);                                                                 \
    }                                                                                              \
    MR_FN uint64_t mr_checked_##name(struct mr_call *call)                                         \
    {                                                                                              \
        return mr_checker->hook(kind, call, mr_plain_##name, (uintptr_t)mr_stage_##name);          \
    }

MR_CHECKED_HOOK(run, MR_HOOK_RUN, mr_stage_run(call))
#define mr_stage_run(call) ((int)mr_checked_run(call))

#ifdef MR_STAGE_STEP
MR_CHECKED_HOOK(step, MR_HOOK_STEP, mr_stage_step(call))
#define mr_stage_step(call) ((int)mr_checked_step(call))
#endif

#ifdef MR_STAGE_JOIN
MR_CHECKED_HOOK(join, MR_HOOK_JOIN, mr_stage_join(call))
#define mr_stage_join(call) ((int)mr_checked_join(call))
#endif

#ifdef MR_STAGE_FLUSH
MR_CHECKED_HOOK(flush, MR_HOOK_FLUSH, mr_stage_flush(call))
#define mr_stage_flush(call) ((int)mr_checked_flush(call))
#endif

#ifdef MR_STAGE_KEYS
MR_CHECKED_HOOK(key, MR_HOOK_KEY, mr_stage_key(call))
#define mr_stage_key(call) mr_checked_key(call)
#endif

#ifdef MR_STAGE_TASKS
MR_CHECKED_HOOK(task, MR_HOOK_TASK, (mr_stage_task(call), 0))
#define mr_stage_task(call) mr_checked_task(call)
#endif

#ifdef MR_STAGE_BATCH_END
MR_CHECKED_HOOK(batch_end, MR_HOOK_BATCH_END, (mr_stage_batch_end(call), 0))
#define mr_stage_batch_end(call) mr_checked_batch_end(call)
#endif

static void mr_kernel_main(const struct mr_launch *launch, struct mr_group block, void *memory);

/* It leads to every hook, and not to the set-up. */
const struct mr_checked_module mr_checked_module = {
    .calls = &mr_checker,
    .key_state_bytes = MR_STAGE_KEY_STATE_BYTES,
#ifdef MR_STAGE_BATCH_END
    .has_batch_end = true,
#endif
    .kernel = mr_kernel_main,
};

#endif
