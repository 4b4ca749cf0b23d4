/* Takes one item through the stage's hooks. Called by all threads of one of the stage's groups.
 *
 * An item holds several messages when an earlier stage emitted several. Everything here can stop
 * between two hooks and go on from the draft, in another block or another launch. */
#ifndef MILLRACE_KERNELS_INVOKE_H
#define MILLRACE_KERNELS_INVOKE_H

#include "keys.h"
#include "room.h"

#ifdef MR_STAGE_STEP
#define MR_HAS_STEP true
#else
#define MR_HAS_STEP false
enum { mr_stage_step };  /* this hook needs MR_STAGE_STEP */
#define mr_stage_step(call) MR_PASS
#endif

#ifdef MR_STAGE_FLUSH
#define MR_HAS_FLUSH true
#else
#define MR_HAS_FLUSH false
enum { mr_stage_flush }; /* this hook needs MR_STAGE_FLUSH */
#define mr_stage_flush(call) MR_PASS
#endif

#ifndef MR_STAGE_JOIN
enum { mr_stage_join }; /* this hook needs MR_STAGE_JOIN */
#define mr_stage_join(call) MR_PASS
#endif

MR_FN struct mr_group mr_stage_group(const struct mr_block *block)
{
    return mr_group_within(block->group, MR_STAGE_GROUP);
}

MR_FN uint32_t mr_group_count(const struct mr_block *block)
{
    return block->group.width / mr_stage_group(block).width;
}

MR_FN uint32_t mr_group_index(const struct mr_block *block)
{
    return block->group.lane / mr_stage_group(block).width;
}

MR_FN uint64_t *mr_signature_place(const struct mr_block *block)
{
    return &block->launch
                .roster[block->memory->place * mr_group_count(block) + mr_group_index(block)];
}

/* Tells the host, should it ask, what this group is working on; 0 is nothing. */
MR_FN void mr_sign(const struct mr_block *block, uint64_t signature)
{
    if (mr_stage_group(block).lane == 0)
        mr_store_relaxed(mr_signature_place(block), signature);
}

MR_FN bool mr_size_needs_step(uint64_t bytes)
{
#ifdef MR_STAGE_STEP_ABOVE
    return bytes > (MR_STAGE_STEP_ABOVE);
#else
    (void)bytes;
    return MR_HAS_STEP;
#endif
}

#define MR_DECLARED_BOUND                                                                          \
    {                                                                                              \
        (uint32_t)((MR_STAGE_GROWTH)*256.0 + 0.999), MR_STAGE_EXTRA_BYTES, MR_STAGE_OUTPUTS,       \
            MR_STAGE_BYTES_PER_OUTPUT, MR_STAGE_EXTRA_PARTS, MR_STAGE_SCRATCH_BYTES,               \
            MR_STAGE_FLUSH_BYTES, MR_STAGE_FLUSH_OUTPUTS                                           \
    }

#define MR_STAGE_WRITES (MR_STAGE_OUTPUTS || MR_STAGE_BYTES_PER_OUTPUT)

/* A constant wherever that is possible, so that the arithmetic on it folds away. */
MR_FN struct mr_bound mr_own_bound(const struct mr_block *block)
{
    struct mr_bound bound = MR_DECLARED_BOUND;
#ifdef MR_STAGE_SETUP
    bound = block->memory->plan.chain.bounds[block->launch.hop - 1];
#endif
    (void)block;
    if (!MR_STAGE_WRITES)
        bound.outputs = bound.bytes_per_output = 0;
    return bound;
}

MR_FN struct mr_share mr_item_share(const struct mr_block *block, const struct mr_item *item)
{
    struct mr_bound bound = mr_own_bound(block);
    struct mr_shape shape = {item->size, 1, 1, 0, 0};
    if (block->launch.hop > 1 || item->parts != 1)
        mr_shape_before(&block->memory->plan.chain, block->launch.hop - 1, item->size, item->parts,
                        &shape);
    return mr_shape_advance(&shape, &bound);
}

/* Whether the item is for this stage to work on, and not for another branch. */
MR_FN bool mr_item_is_ours(const struct mr_block *block, const struct mr_item *item)
{
    return item->result.branch == block->launch.branch ||
           (block->launch.routing && !item->result.branch);
}

MR_FN bool mr_item_asks_for_flush(const struct mr_block *block, const struct mr_item *item)
{
    uint32_t hop = MR_MARKER_HOP(item->tag);
    return !item->parts && item->result.status != MR_FAIL && mr_item_is_ours(block, item) &&
           (hop == 0 || hop == block->launch.hop);
}

/* All of a fresh call but its share and its tally. */
MR_FN struct mr_call mr_call_begin(const struct mr_block *block, const struct mr_item *item,
                                   uint32_t lane, uint64_t sequence, const void *options)
{
    const struct mr_launch *launch = &block->launch;
    struct mr_draft fresh;
    memset(&fresh, 0, sizeof fresh);
    fresh.live_from = UINT32_MAX;
    fresh.slices = 1;
    fresh.word = item->result.word;
    fresh.verdict = MR_PASS;
    struct mr_call call;
    call.group = mr_stage_group(block);
    call.input = item->input;
    call.room = item->room;
    call.result = item->result;
    call.result.parts = mr_item_is_ours(block, item) ? item->result.parts : 0;
    call.part_count = 0;
    call.part = launch->part;
    call.source = item->parts ? lane : MR_MARKER_SOURCE(item->tag);
    call.flushes = MR_HAS_FLUSH && mr_item_asks_for_flush(block, item);
    call.is_last_flush = call.flushes && !MR_MARKER_HOP(item->tag);
    call.writes = false;
    call.sequence = sequence;
    call.tag = item->tag;
    call.time_ns = item->time_ns;
    call.draft = fresh;
    call.options = options;
    call.shared_state = launch->shared_state;
    call.source_state = launch->source_states + (uint64_t)call.source * launch->source_state_bytes;
    call.key_state = NULL;
    call.workspace = block->workspace + (uint64_t)mr_group_index(block) * launch->workspace_bytes;
    call.ended = &block->hop->ended;
    call.launch = launch->number;
    call.until_ns = block->until_ns;
    return call;
}

/* The call starts afresh; see mr_call_resume(). */
MR_FN struct mr_call mr_call_open(const struct mr_block *block, struct mr_item *item, uint32_t lane,
                                  uint64_t sequence, const void *options)
{
    struct mr_call call = mr_call_begin(block, item, lane, sequence, options);
    call.share = mr_item_share(block, item);
    call.tally = &item->tally;
    return call;
}

MR_FN void mr_call_resume(struct mr_call *call, const struct mr_item *item)
{
    if (item->paused)
        call->draft = item->draft;
}

/* Finds the parts of the message at draft.first_input, and returns their total size. */
MR_FN uint64_t mr_call_find_message(struct mr_call *call)
{
    uint64_t bytes = 0;
    uint32_t left = call->result.parts - call->draft.first_input;
    for (call->part_count = 0; call->part_count < left;) {
        struct mr_span span = mr_call_input(call, call->part_count++);
        bytes += mr_span_size(span);
        if (span.size & MR_LAST_PART)
            break;
    }
    call->writes = MR_STAGE_WRITES;
    return bytes;
}

MR_FN bool mr_call_has_input(const struct mr_call *call)
{
    return mr_input_index(call) < call->part_count;
}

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

MR_FN void mr_call_step(struct mr_call *call)
{
    if (call->group.lane == 0)
        *call->tally = 0;
    mr_sync(call);
    call->draft.stepped = true;
    mr_call_judge(call, mr_stage_step(call));
    mr_sync(call);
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

/* Returns false if it has to yield. */
MR_FN bool mr_call_run(const struct mr_block *block, struct mr_call *call, uint32_t key_cell)
{
    struct mr_draft *draft = &call->draft;
    while (draft->first_input < call->result.parts && !draft->failed) {
        uint64_t bytes = mr_call_find_message(call);
        draft->failed = mr_call_has_input(call) ? 0 : MR_LACKS_PART;
        if (MR_HAS_KEYS && !draft->failed)
            mr_key_attach(block, call, key_cell);
        if (!draft->failed && !draft->stepped && mr_size_needs_step(bytes))
            mr_call_step(call);
        if (!mr_call_run_slices(call))
            return false;
        if (MR_HAS_STEP && draft->stepped && !mr_call_is_refused(call))
            mr_call_judge(call, mr_stage_join(call));
        mr_call_end_message(call);
        if (draft->first_input < call->result.parts && mr_should_yield(call))
            return false;
    }
    return !call->flushes || draft->failed || mr_call_flush(call);
}

/* The common case: one part in, at most one out, and no step. */
MR_FN bool mr_call_is_plain(const struct mr_call *call)
{
    return !MR_HAS_KEYS && !call->flushes && call->result.parts == 1 && call->share.parts <= 1 &&
           (uint32_t)call->part + 1 <= 1 && !mr_size_needs_step(call->result.span.size);
}

/* mr_call_open() for an item that is known to be plain, and no marker. */
MR_FN struct mr_call mr_call_open_plain(const struct mr_block *block, struct mr_item *item,
                                        uint32_t lane, uint64_t sequence, const void *options,
                                        struct mr_brief brief)
{
    struct mr_item known = *item;
    known.parts = 1;
    struct mr_call call = mr_call_begin(block, &known, lane, sequence, options);
    uint32_t bytes_at = brief.scratch_at + (uint32_t)mr_padded(mr_own_bound(block).scratch_bytes);
    struct mr_share share = {brief.scratch_at, bytes_at, bytes_at, 0, 0, 0, brief.bytes};
    call.share = share;
    call.tally = &item->tally;
    return call;
}

/* mr_call_run() for a fresh, plain call. Spelling out what is known lets the compiler drop the
 * tables and the loops, which are four fifths of the work for a small message. */
MR_FN bool mr_call_run_plain(struct mr_call *call)
{
    call->result.parts = call->part_count = 1;
    call->part = 0;
    call->writes = MR_STAGE_WRITES;
    call->share.parts = call->share.outputs = MR_STAGE_WRITES;
    int verdict = mr_stage_run(call);
    if (verdict == MR_YIELD)
        return false;
    mr_call_judge(call, verdict);
    mr_call_end_message(call);
    return true;
}

/* Whether a finished call leaves its item as it was, for the next branch's test. */
MR_FN bool mr_call_declines(const struct mr_block *block, const struct mr_call *call)
{
    return block->launch.routing == MR_TEST && !call->result.branch && !call->draft.failed &&
           !call->draft.passed;
}

/* The result of a finished call. A table is read only if there is one, and then by lane 0 only. */
MR_FN struct mr_result mr_call_result(const struct mr_block *block, const struct mr_call *call)
{
    const struct mr_draft *draft = &call->draft;
    if (mr_call_declines(block, call))
        return call->result;
    struct mr_result result = {{0, 0}, 0, 0, MR_PASS, 0};
    if (draft->failed || !draft->passed) {
        result.status = draft->failed ? MR_FAIL : MR_FILTER;
        result.span.at = block->launch.hop + 32 * draft->failed;
    } else if (draft->kept) {
        result = call->result;
    } else if (draft->parts == 1) {
        result.span = call->share.parts > 1 ? mr_call_table(call)[0] : draft->last;
        result.span.size = mr_span_size(result.span);
        result.parts = 1;
    } else if (call->share.parts > 1 && draft->parts > 1) {
        result.span.at = MR_IN_ROOM | call->share.table_at;
        result.span.size = draft->parts * (uint32_t)sizeof(struct mr_span);
        result.parts = draft->parts;
    }
    result.word = draft->word;
    result.branch =
        draft->passed || draft->failed ? block->launch.branch & 31 : call->result.branch;
    return result;
}

/* Lane 0 only. */
MR_FN void mr_call_save(const struct mr_block *block, const struct mr_call *call,
                        struct mr_item *item, bool finished)
{
    item->paused = !finished;
    if (!finished) {
        item->draft = call->draft;
        return;
    }
    item->hop = (uint8_t)block->launch.hop;
    if ((call->result.parts == 0 && !call->flushes) || mr_call_declines(block, call))
        return;
    struct mr_draft draft = call->draft;
    struct mr_result result = item->result = mr_call_result(block, call);
    if (draft.kept)
        return;
    if (result.parts > 1)
        mr_draft_cover(&draft, call->share.table_at, result.span.size);
    bool is_live = result.parts && draft.live_from < draft.live_to;
    item->live_from = is_live ? draft.live_from : 0;
    item->live_to = is_live ? draft.live_to : 0;
}

MR_FN bool mr_is_cancelled(const struct mr_block *block, uint32_t lane, uint64_t sequence)
{
    return sequence < block->memory->cancelled[lane];
}

MR_FN void mr_call_abandon(const struct mr_block *block, const struct mr_call *call,
                           struct mr_item *item)
{
    struct mr_result cancelled = {{0, 0}, 0, 0, MR_CANCELLED, call->result.branch};
    mr_sync(call);
    if (call->group.lane != 0)
        return;
    mr_key_pass_turn(block, call, item);
    item->result = cancelled;
    item->hop = (uint8_t)block->launch.hop;
    item->live_from = item->live_to = item->paused = 0;
}

MR_FN bool mr_call_close(const struct mr_block *block, const struct mr_call *call,
                         struct mr_item *item, bool finished)
{
    mr_sync(call);
    if (call->group.lane == 0)
        mr_call_save(block, call, item, finished);
    if (call->group.lane == 0 && finished)
        mr_key_pass_turn(block, call, item);
    return finished;
}

#endif
