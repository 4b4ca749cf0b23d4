/* Makes an output of 100 bytes, and fills it with its input's first byte only if the tag says so.
 */
#define MR_STAGE_GROWTH 0
#define MR_STAGE_EXTRA_BYTES 100

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_buffer out = mr_rewrite(call, 100);
    for (uint64_t i = 0; mr_tag(call) && i < out.size; i++)
        out.data[i] = mr_input(call).data[0];
    return MR_PASS;
}
