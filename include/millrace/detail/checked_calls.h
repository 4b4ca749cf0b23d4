/* In a checked build, these stand in front of the calls that the checker has to hear of. */
#ifndef MILLRACE_DETAIL_CHECKED_CALLS_H
#define MILLRACE_DETAIL_CHECKED_CALLS_H

MR_FN struct mr_buffer mr_checked_append(struct mr_call *call, uint64_t size)
{
    mr_checker->agree("mr_append", size, 0, MR_FRAME);
    return mr_append(call, size);
}

MR_FN struct mr_buffer mr_checked_rewrite(struct mr_call *call, uint64_t size)
{
    mr_checker->agree("mr_rewrite", size, 0, MR_FRAME);
    return mr_rewrite(call, size);
}

MR_FN void mr_checked_rewrite_many(struct mr_call *call, uint32_t count, uint64_t size)
{
    mr_checker->agree("mr_rewrite_many", count, size, MR_FRAME);
    mr_rewrite_many(call, count, size);
}

MR_FN void mr_checked_forward(struct mr_call *call, uint32_t index)
{
    mr_checker->agree("mr_forward", index, 0, MR_FRAME);
    mr_forward(call, index);
}

MR_FN void mr_checked_forward_range(struct mr_call *call, uint32_t index, uint64_t offset,
                                    uint64_t size)
{
    mr_checker->agree("mr_forward_range", index, offset << 32 ^ size, MR_FRAME);
    mr_forward_range(call, index, offset, size);
}

MR_FN void mr_checked_emit(struct mr_call *call)
{
    mr_checker->agree("mr_emit", call->draft.open_parts, 0, MR_FRAME);
    mr_emit(call);
}

MR_FN void mr_checked_set_word(struct mr_call *call, uint32_t word)
{
    mr_checker->agree("mr_set_word", word, 0, MR_FRAME);
    mr_set_word(call, word);
}

MR_FN void mr_checked_cut(struct mr_call *call, uint32_t slices)
{
    mr_checker->agree("mr_cut", slices, 0, MR_FRAME);
    mr_cut(call, slices);
}

MR_FN int mr_checked_yield(struct mr_call *call, uint64_t progress)
{
    mr_checker->agree("mr_yield", progress, 0, MR_FRAME);
    return mr_yield(call, progress);
}

MR_FN bool mr_checked_should_yield(const struct mr_call *call)
{
    bool is_due = mr_should_yield(call);
    return mr_any(call, mr_lane(call) == 0 && mr_checker->should_yield(is_due));
}

#define mr_append(...) mr_checked_append(__VA_ARGS__)
#define mr_rewrite(...) mr_checked_rewrite(__VA_ARGS__)
#define mr_rewrite_many(...) mr_checked_rewrite_many(__VA_ARGS__)
#define mr_forward(...) mr_checked_forward(__VA_ARGS__)
#define mr_forward_range(...) mr_checked_forward_range(__VA_ARGS__)
#define mr_emit(...) mr_checked_emit(__VA_ARGS__)
#define mr_set_word(...) mr_checked_set_word(__VA_ARGS__)
#define mr_cut(...) mr_checked_cut(__VA_ARGS__)
#define mr_yield(...) mr_checked_yield(__VA_ARGS__)
#define mr_should_yield(...) mr_checked_should_yield(__VA_ARGS__)

#ifdef MR_STAGE_TASKS

struct mr_fork_arguments {
    const struct mr_call *call;
    uint32_t phases;
    const uint32_t *tasks;
    uint64_t argument;
};

MR_FN void mr_fork_with(void *arguments)
{
    const struct mr_fork_arguments *given = arguments;
    mr_fork(given->call, given->phases, given->tasks, given->argument);
}

MR_FN void mr_checked_fork(const struct mr_call *call, uint32_t phases, const uint32_t *tasks,
                           uint64_t argument)
{
    struct mr_fork_arguments given = {call, phases, tasks, argument};
    mr_checker->agree("mr_fork", phases, argument, MR_FRAME);
    mr_checker->fork(mr_fork_with, &given, MR_FRAME);
}

MR_FN void mr_checked_barrier(struct mr_call *call)
{
    mr_barrier(call);
    mr_checker->pass_barrier();
}

#define mr_fork(...) mr_checked_fork(__VA_ARGS__)
#define mr_barrier(...) mr_checked_barrier(__VA_ARGS__)

#endif

/* The stage's own source follows. */
#undef MR_FN
#define MR_FN static inline

#endif
