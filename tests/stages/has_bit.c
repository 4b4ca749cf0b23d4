/* Passes messages whose tag has a bit set. It scribbles first, as a test that declines may. */
#define MR_STAGE_OPTIONS(X) X(int, bit, "0", "which")
#define MR_STAGE_ARGUMENT "bit"

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (mr_tag(call) >> mr_option(call, bit) & 1)
        return MR_PASS;
    struct mr_buffer out = mr_rewrite(call, mr_input(call).size);
    for (uint64_t i = 0; i < out.size; i++)
        out.data[i] = 0xee;
    mr_set_word(call, 0xee);
    return MR_FILTER;
}
