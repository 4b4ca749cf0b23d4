/* Replaces a message, whose first four bytes are its key, by a hash of all that key's messages. */
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_KEYS 40
#define MR_STAGE_KEY_STATE_BYTES 8
#define MR_STAGE_GROWTH 0
#define MR_STAGE_EXTRA_BYTES 8

#include <millrace/stage.h>

MR_FN uint64_t mr_stage_key(struct mr_call *call)
{
    uint32_t key = 0;
    if (mr_input(call).size >= 8)
        memcpy(&key, mr_input(call).data, 4);
    return key;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_buffer out = mr_rewrite(call, 8);
    uint64_t *hash = (uint64_t *)mr_key_state(call), value = 0;
    if (mr_lane(call) == 0 && out.size) {
        memcpy(&value, mr_input(call).data, mr_min(mr_input(call).size, 8));
        *(uint64_t *)out.data = *hash = *hash * 1000003 + value;
    }
    return MR_PASS;
}
