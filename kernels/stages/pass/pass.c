/* The stage of a pipeline that was given none. */
#define MR_STAGE_HELP "passes every message unchanged"
#define MR_STAGE_OUTPUTS 0

#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    (void)call;
    return MR_PASS;
}
