/* Counts the bytes of all messages, and emits the count when the first source is flushed. */
#define MR_STAGE_OPTIONS(X) X(flag, absorb, "", "emit nothing else")
#define MR_STAGE_SHARED_STATE_BYTES 8
#define MR_STAGE_GROWTH 0
#define MR_STAGE_EXTRA_BYTES 8
#define MR_STAGE_FLUSH

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    mr_atomic_add((uint64_t *)mr_shared_state(call), mr_input(call).size);
    return mr_option(call, absorb) ? MR_ABSORB : MR_PASS;
}

MR_FN int mr_stage_flush(struct mr_call *call)
{
    if (mr_source(call) != 0)
        return MR_PASS;
    struct mr_buffer out = mr_append(call, 8);
    if (out.size)
        *(uint64_t *)out.data = mr_load_relaxed((uint64_t *)mr_shared_state(call));
    return MR_PASS;
}
