/* Takes one input through the stage's hooks. Called by all threads of one of the stage's groups.
 *
 * An input holds several messages when an earlier stage emitted several. Everything here can stop
 * between two hooks and go on from the draft, in another worker or another launch. */
#ifndef MILLRACE_KERNELS_INVOKE_H
#define MILLRACE_KERNELS_INVOKE_H

#include "keys.h"

/* Folds in what a step, a slice or a join returned. */
MR_FN void mr_call_judge(struct mr_call *call, int verdict)
{
    if (verdict == MR_FILTER || verdict == MR_ABSORB)
        call->draft.verdict = verdict & 7;
    else if (verdict != MR_PASS && !call->draft.failed)
        call->draft.failed = MR_NO_REASON;
}

MR_FN bool mr_call_is_refused(const struct mr_call *call)
{
    return call->draft.failed || call->draft.verdict == MR_FILTER;
}

/* Returns false if it has to yield. */
MR_FN bool mr_call_step(struct mr_call *call)
{
    if (call->group.lane == 0 && !call->draft.progress)
        *call->tally = 0;
    mr_sync(call);
    call->draft.stepped = true;
    int verdict = mr_stage_step(call);
    if (verdict == MR_YIELD) {
        call->draft.stepped = false;
        return false;
    }
    mr_call_judge(call, verdict);
    mr_sync(call);
    call->draft.progress = 0;
    return true;
}

/* Runs the slices that are left, one after another. Returns false if it has to yield. */
MR_FN bool mr_call_run_slices(struct mr_call *call)
{
    struct mr_draft *draft = &call->draft;
    bool writes = call->writes;
    call->writes &= draft->slices == 1;
    while (draft->slice < draft->slices && !mr_call_is_refused(call)) {
        int verdict = mr_stage_run(call);
        if (verdict == MR_YIELD)
            return false;
        mr_call_judge(call, verdict);
        mr_sync(call);
        draft->progress = 0;
        if (++draft->slice < draft->slices && mr_should_yield(call))
            return false;
    }
    call->writes = writes;
    return true;
}

MR_FN void mr_call_end_message(struct mr_call *call)
{
    struct mr_draft *draft = &call->draft;
    bool is_unchanged = draft->verdict == MR_PASS && draft->parts == draft->first_output;
    if (mr_call_is_refused(call)) {
        draft->parts = draft->first_output;
        draft->open_parts = 0;
    } else {
        draft->passed = true;
        draft->kept = is_unchanged && call->part_count == call->result.parts &&
                      !(call->flushes && MR_STAGE_WRITES);
        for (uint32_t i = 0; is_unchanged && !draft->kept && i < call->part_count; i++)
            mr_call_put(call, mr_call_input(call, i));
        mr_call_close_output(call);
    }
    draft->first_input += call->part_count;
    draft->first_output = draft->parts;
    draft->stepped = false;
    draft->verdict = MR_PASS;
    draft->slice = 0;
    draft->slices = 1;
}

/* Returns false if it has to yield. */
MR_FN bool mr_call_flush(struct mr_call *call)
{
    call->part_count = 0;
    call->writes = MR_STAGE_WRITES;
    int verdict = mr_stage_flush(call);
    if (verdict == MR_YIELD)
        return false;
    mr_call_judge(call, verdict == MR_PASS ? MR_ABSORB : verdict);
    if (MR_STAGE_WRITES)
        mr_call_end_message(call);
    return true;
}

/* Returns the input's mr_message_state. An input of one message stops after its step if others can
 * share its slices, or if it would keep its source's turn from the next. */
MR_FN uint32_t mr_call_run(const struct mr_worker *worker, uint32_t message, struct mr_call *call,
                           bool is_in_turn)
{
    struct mr_draft *draft = &call->draft;
    while (draft->first_input < call->result.parts && !draft->failed) {
        uint64_t bytes = mr_call_find_message(call);
        if (mr_input_index(call) >= call->part_count)
            draft->failed = MR_LACKS_PART;
        if (MR_HAS_KEYS && !draft->failed)
            mr_key_attach(worker, message, call);
        if (!draft->failed && !draft->stepped && mr_size_needs_step(&worker->launch, bytes)) {
            if (!mr_call_step(call))
                return MR_YIELDED;
            bool may_stop = call->part_count == call->result.parts && !call->flushes &&
                            !mr_call_is_refused(call);
            if (may_stop && draft->slices > 1)
                return MR_CUT;
            if (may_stop && is_in_turn && draft->slices)
                return MR_STEPPED;
        }
        if (!mr_call_run_slices(call))
            return MR_YIELDED;
        if (MR_HAS_STEP && draft->stepped && !mr_call_is_refused(call))
            mr_call_judge(call, mr_stage_join(call));
        mr_call_end_message(call);
        if (draft->first_input < call->result.parts && mr_should_yield(call))
            return MR_YIELDED;
    }
    if (call->flushes && !draft->failed && !mr_call_flush(call))
        return MR_YIELDED;
    return MR_DONE;
}

/* The common case: one part in, at most one out, and no step. Spelling out what is known lets the
 * compiler drop the tables and the loops, which are four fifths of the work for a small message.
 * Returns false if it has to yield. Else it ends with a barrier, and call->result is the new one.
 */
MR_FN bool mr_invoke_plain(const struct mr_worker *worker, uint32_t message, struct mr_call *call)
{
    call->result.parts = call->part_count = 1;
    call->part = 0;
    call->flushes = call->is_last_flush = false;
    call->writes = MR_STAGE_WRITES;
    int verdict = mr_stage_run(call);
    if (verdict == MR_YIELD) {
        mr_call_close(worker, message, call, MR_YIELDED);
        return false;
    }
    mr_call_judge(call, verdict);
    call->draft.passed = !mr_call_is_refused(call);
    call->draft.kept = call->draft.verdict == MR_PASS && !call->draft.parts;
    mr_sync(call);
    call->result = mr_call_result(worker, call);
    return true;
}

/* Takes the input as far as it will go, and returns its mr_message_state. */
MR_FN uint32_t mr_invoke(const struct mr_worker *worker, uint32_t message, bool is_in_turn)
{
    struct mr_group group = mr_stage_group(worker);
    if (mr_is_cancelled(worker, message)) {
        mr_group_sync(group);
        if (group.lane == 0)
            mr_abandon(worker, message);
        return MR_DONE;
    }
    mr_show_message(worker, mr_batch_of(worker), message);
    struct mr_call call = mr_call_resume(worker, message);
    uint32_t state = mr_call_run(worker, message, &call, is_in_turn);
    mr_call_close(worker, message, &call, state);
    return state;
}

/* Has the stage finish the outputs that it has put off, before their messages move. */
MR_FN void mr_invoke_batch_end(const struct mr_worker *worker)
{
    if (!MR_HAS_BATCH_END)
        return;
    struct mr_call call = mr_call_without_message(worker, mr_batch_options(worker));
    mr_stage_batch_end(&call);
    mr_sync(&call);
}

#endif
