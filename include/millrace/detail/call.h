/* The private side of a stage's call: how parts are named, and how outputs are recorded. */
#ifndef MILLRACE_DETAIL_CALL_H
#define MILLRACE_DETAIL_CALL_H

#include "../setup.h"
#include "fork.h"
#include "report.h"

/* What a stage's hook returns. */
enum mr_verdict {
    MR_PASS = 1, /* with the outputs made; unchanged if none were */
    MR_FILTER,
    MR_FAIL,
    MR_CANCELLED, /* not for hooks */
    MR_ABSORB,    /* passed, with only the outputs made, even if that is none */
    MR_YIELD,     /* from mr_yield() */
};

/* Why a message failed. A stage's own reasons follow these. */
enum mr_reason {
    MR_NO_REASON = 1,
    MR_PAST_BYTES,
    MR_PAST_OUTPUTS,
    MR_PAST_PARTS,
    MR_CANNOT_WRITE,
    MR_PAST_INPUT,
    MR_LACKS_PART,
    MR_TOO_MANY_KEYS,
    MR_UNSOUND,
    MR_STAGE_REASON,
    MR_REASON_LIMIT = 128,
};

/* Every input owns two areas until its verdict is released: its own bytes, and an output buffer for
 * what stages make of it. A part is an offset into one of them, which means the same wherever the
 * area lies. So a part that no stage rewrites never crosses the link a second time. */
#define MR_IN_OUTPUT 0x80000000U /* in mr_span.at: an offset into the output buffer */
#define MR_LAST_PART 0x80000000U /* in mr_span.size: the last part of its message */

struct mr_span {
    uint32_t at, size;
};

/* All that has become of one input: no part, one part, or a table of the parts of its outputs.
 * A table in the output buffer is followed by the span of that buffer which its outputs use. */
struct MR_ALIGNED(16) mr_result {
    struct mr_span span; /* the part or the table; or see mr_result_ended() */
    uint32_t word;
    union {
        uint32_t bits; /* without this, nvcc would take the fields apart byte by byte */
        struct {
            uint32_t parts : 24;
            uint32_t status : 3; /* an mr_verdict */
            uint32_t branch : 5; /* the one that has taken it, or 0 */
        };
    };
};

#define MR_MAX_RESULT_PARTS 0xffffffU

MR_FN struct mr_result mr_result_make(struct mr_span span, uint32_t parts, uint32_t status,
                                      uint32_t branch)
{
    struct mr_result result = {span, 0, {0}};
    result.parts = parts & MR_MAX_RESULT_PARTS;
    result.status = status & 7;
    result.branch = branch & 31;
    return result;
}

/* A result with no parts says where it ended, and why if it failed. */
#define MR_ENDING_HOP(at) ((at) % 32)
#define MR_ENDING_REASON(at) ((at) / 32 % MR_REASON_LIMIT)

MR_FN struct mr_result mr_result_ended(uint32_t status, uint32_t hop, uint32_t reason,
                                       uint32_t branch)
{
    const struct mr_span ending = {hop + 32 * reason, 0};
    return mr_result_make(ending, 0, status, branch);
}

/* The rest of its span holds the two numbers that the reason may name, in 25 bits each. One that
 * does not fit in 24 is rounded, to a count of 256 with MR_IS_ROUNDED added. */
#define MR_NUMBER_BITS 25
#define MR_IS_ROUNDED (1U << 24)

MR_FN uint64_t mr_numbers_pack(uint32_t first, uint32_t second)
{
    first = first < MR_IS_ROUNDED ? first : MR_IS_ROUNDED | first >> 8;
    second = second < MR_IS_ROUNDED ? second : MR_IS_ROUNDED | second >> 8;
    return (uint64_t)second << MR_NUMBER_BITS | first;
}

MR_FN uint32_t mr_packed_number(uint64_t numbers, uint32_t which)
{
    return (uint32_t)(numbers >> which * MR_NUMBER_BITS) & ((1U << MR_NUMBER_BITS) - 1);
}

MR_FN uint32_t mr_number_value(uint32_t packed)
{
    return packed & MR_IS_ROUNDED ? packed << 8 : packed;
}

MR_FN void mr_ending_add_numbers(struct mr_span *ending, uint64_t numbers)
{
    ending->size = (uint32_t)numbers & INT32_MAX;
    ending->at |= (uint32_t)(numbers >> 31) << 12;
}

MR_FN uint64_t mr_ending_numbers(struct mr_span ending)
{
    return (uint64_t)(ending.at >> 12) << 31 | ending.size;
}

/* A stage's unfinished work on one input. It is saved when the stage yields. */
struct mr_draft {
    uint64_t progress;           /* the stage's own */
    struct mr_span last;         /* the newest output part */
    uint32_t first_input;        /* the current message's first part */
    uint32_t first_output;       /* and the first part made from it */
    uint32_t parts, open_parts;  /* output parts: all, and those not yet emitted */
    uint32_t outputs;            /* begun */
    uint32_t used, written;      /* new bytes: with padding, and without */
    uint32_t live_from, live_to; /* what outputs use of the output buffer */
    uint32_t slice, slices;
    uint32_t word;
    uint32_t numbers[2];  /* for the reason */
    uint32_t stepped : 1; /* the current message has had its step */
    uint32_t passed : 1;  /* some message has passed */
    uint32_t kept : 1;    /* the only message has passed unchanged */
    uint32_t failed : 7;  /* an mr_reason, or 0 */
    uint32_t verdict : 3; /* of the current message's step and slices so far */
};

/* One stage's share of an output buffer. */
struct mr_share {
    uint32_t scratch_at, table_at, bytes_at;
    uint32_t outputs, parts, bytes; /* the most that may be made */
};

/* Each thread of the group has its own copy, and all copies stay equal. */
struct mr_call {
    struct mr_group group;
    uint8_t *input, *output;
    struct mr_result result; /* as the stage before left it */
    uint32_t part_count;     /* of the current message */
    int32_t part;            /* the part= option; negative counts from the end */
    uint32_t source;
    bool flushes; /* after these messages, the stage flushes its source */
    bool is_last_flush;
    bool has_packet_tag, is_live_capture;
    bool writes; /* the stage may make outputs, here and now */
    uint64_t sequence, tag, time_ns;
    struct mr_share share;
    struct mr_draft draft;
    const void *options;
    void *shared_state, *source_state, *key_state, *workspace;
    uint64_t *tally;
    uint64_t *left_over;   /* a word for each source, in host memory */
    const uint64_t *ended; /* the newest launch that has been told to leave */
    uint64_t launch, until_ns;
    struct mr_reporter reporter;
    struct mr_fork_site *fork_site;
    struct mr_task task;
};

MR_FN struct mr_call mr_empty_call(struct mr_group group)
{
#ifdef __cplusplus
    struct mr_call call = {};
    call.group = group;
#else
    struct mr_call call = {.group = group};
#endif
    return call;
}

/* Whether the launch has been told to leave, or the batch's time slice is over. */
MR_FN bool mr_is_due(struct mr_group group, const uint64_t *ended, uint64_t launch,
                     uint64_t until_ns)
{
    return mr_group_any(group, group.lane == 0 &&
                                   (mr_load_relaxed(ended) >= launch || mr_clock_ns() > until_ns));
}

MR_FN uint64_t mr_log_origin(const struct mr_call *call)
{
    return call->part_count ? call->sequence << 8 | (call->source + 1) : 0;
}

MR_FN uint64_t mr_padded(uint64_t bytes)
{
    return (bytes + 15) & ~(uint64_t)15;
}

MR_FN uint8_t *mr_span_data(uint8_t *input, uint8_t *output, struct mr_span span)
{
    return span.at & MR_IN_OUTPUT ? output + (span.at & ~MR_IN_OUTPUT) : input + span.at;
}

MR_FN uint32_t mr_span_size(struct mr_span span)
{
    return span.size & ~MR_LAST_PART;
}

MR_FN struct mr_span mr_result_part(uint8_t *input, uint8_t *output, struct mr_result result,
                                    uint32_t index)
{
    struct mr_span only = {result.span.at, result.span.size | MR_LAST_PART};
    if (result.parts == 1)
        return only;
    return ((const struct mr_span *)mr_span_data(input, output, result.span))[index];
}

MR_FN struct mr_span mr_call_input(const struct mr_call *call, uint32_t index)
{
    return mr_result_part(call->input, call->output, call->result, call->draft.first_input + index);
}

MR_FN struct mr_span *mr_call_table(const struct mr_call *call)
{
    return (struct mr_span *)(call->output + call->share.table_at);
}

MR_FN void mr_draft_cover(struct mr_draft *draft, uint32_t from, uint32_t size)
{
    draft->live_from = (uint32_t)mr_min(draft->live_from, from);
    draft->live_to = (uint32_t)mr_max(draft->live_to, from + size);
}

MR_FN void mr_call_fail(struct mr_call *call, uint32_t reason, uint64_t first, uint64_t second)
{
    call->draft.failed = reason & 127;
    call->draft.numbers[0] = (uint32_t)mr_min(first, UINT32_MAX);
    call->draft.numbers[1] = (uint32_t)mr_min(second, UINT32_MAX);
}

MR_FN void mr_call_record(struct mr_call *call)
{
    if (call->share.parts > 1 && call->group.lane == 0)
        mr_call_table(call)[call->draft.parts - 1] = call->draft.last;
}

/* Adds a part to the open output. */
MR_FN bool mr_call_put(struct mr_call *call, struct mr_span span)
{
    struct mr_draft *draft = &call->draft;
    draft->outputs += draft->open_parts == 0;
    if (draft->outputs > call->share.outputs) {
        mr_call_fail(call, MR_PAST_OUTPUTS, draft->outputs, call->share.outputs);
        return false;
    }
    if (draft->parts == call->share.parts) {
        mr_call_fail(call, MR_PAST_PARTS, draft->parts + 1, call->share.parts);
        return false;
    }
    draft->last.at = span.at;
    draft->last.size = mr_span_size(span);
    draft->parts++;
    draft->open_parts++;
    if (span.at & MR_IN_OUTPUT)
        mr_draft_cover(draft, span.at & ~MR_IN_OUTPUT, draft->last.size);
    mr_call_record(call);
    return true;
}

MR_FN void mr_call_close_output(struct mr_call *call)
{
    if (call->draft.open_parts == 0)
        return;
    call->draft.open_parts = 0;
    call->draft.last.size |= MR_LAST_PART;
    mr_call_record(call);
}

/* Adds `count` outputs, in which `size` new bytes replace the part at `index`. Returns how many it
 * has added, which is none if they are past the bound. It follows one such output. */
MR_FN uint32_t mr_call_repeat(struct mr_call *call, uint32_t count, uint32_t size, uint32_t index)
{
    struct mr_draft *draft = &call->draft;
    uint32_t each = call->part_count, padded = (uint32_t)mr_padded(size);
    if (each == 0 || count > call->share.outputs - draft->outputs ||
        (uint64_t)count * each > call->share.parts - draft->parts ||
        (uint64_t)count * size > call->share.bytes - draft->written)
        return 0;
    struct mr_span *table = mr_call_table(call) + draft->parts;
    MR_ROLLED
    for (uint32_t part = 0; part < each; part++) {
        struct mr_span span = {MR_IN_OUTPUT | (call->share.bytes_at + draft->used), size};
        uint32_t stride = part == index ? padded : 0;
        if (part != index)
            span = mr_call_input(call, part);
        span.size = mr_span_size(span) | (part == each - 1 ? MR_LAST_PART : 0);
        for (uint32_t i = call->group.lane; i < count; i += call->group.width) {
            const struct mr_span own = {span.at + i * stride, span.size};
            table[i * each + part] = own;
        }
    }
    draft->outputs += count;
    draft->parts += count * each;
    draft->used += count * padded;
    draft->written += count * size;
    return count;
}

#endif
