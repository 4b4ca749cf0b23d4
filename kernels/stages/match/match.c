/* match:FILE keeps the messages that hold any line of FILE. */
#define MR_STAGE_OUTPUTS 0

#include "search.h"

MR_FN bool stops_at(const struct mr_call *call, bool lists, uint32_t state, struct match_node *node)
{
    (void)call, (void)lists, (void)state;
    return node->depth == MATCH_FOUND;
}

MR_FN int verdict(const struct mr_call *call, bool found)
{
    return found != (bool)mr_option(call, invert) ? MR_PASS : MR_FILTER;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    cut_into_slices(call);
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (!mr_stepped(call))
        return verdict(call, search(call, false));
    bool is_known = mr_any(call, mr_load_relaxed(mr_tally(call)) != 0);
    if (!is_known && search(call, false) && mr_lane(call) == 0)
        mr_store_relaxed(mr_tally(call), 1);
    return MR_PASS;
}

MR_FN int mr_stage_join(struct mr_call *call)
{
    return verdict(call, mr_load_relaxed(mr_tally(call)) != 0);
}

#ifndef __CUDACC__
#include "compile.h"

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (options->ids)
        return setup->fail(setup, "to add ids takes a restart");
    return match_set_up(setup, options);
}
#endif
