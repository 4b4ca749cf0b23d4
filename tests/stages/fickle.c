/* A warp for each message, whose tag says what to do with it. */
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_REASONS "unused|its tag says so"
#define MR_STAGE_OUTPUTS 2
#define MR_STAGE_EXTRA_PARTS 1

#include <millrace/stage.h>

#include "fickle.h"

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    switch (mr_tag(call) % FICKLE_MOODS) {
    case FICKLE_FILTER: return MR_FILTER;
    case FICKLE_FAIL: return mr_fail_for(call, 1);
    case FICKLE_ABSORB: return MR_ABSORB;
    case FICKLE_OVERRUN: mr_rewrite(call, (uint64_t)1 << 31); return MR_PASS;
    case FICKLE_HALVE:
        mr_forward_range(call, mr_input_index(call), 0, in.size / 2);
        mr_emit(call);
        mr_append(call, 0);
        mr_forward_range(call, mr_input_index(call), in.size / 2, in.size - in.size / 2);
        return MR_PASS;
    default: return MR_PASS;
    }
}
