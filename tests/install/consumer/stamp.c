/* Replaces each message by MARK, the digit STAMP, and its first byte. */
#define MR_STAGE_EXTRA_BYTES 3

#include <millrace/stage.h>

#include <mark.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_rewrite(call, 3);
    if (in.size == 0 || out.size == 0)
        return MR_FAIL;
    out.data[0] = MARK;
    out.data[1] = '0' + STAMP;
    out.data[2] = in.data[0];
    return MR_PASS;
}
