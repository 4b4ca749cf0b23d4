/* A thread for each message: adds a number to every byte, and reports a checksum as the word. */
#define MR_STAGE_OPTIONS(X) X(int, add, "1", "what to add")

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_rewrite(call, in.size);
    uint32_t sum = mr_word(call);
    for (uint64_t i = 0; i < out.size; i++) {
        out.data[i] = (uint8_t)(in.data[i] + mr_option(call, add));
        sum = sum * 31 + in.data[i];
    }
    mr_set_word(call, sum);
    return MR_PASS;
}
