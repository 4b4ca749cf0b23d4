/* match:FILE keeps the messages in which any part holds any line of FILE. */
#define SLICE_BYTES 8192U
#define WINDOW_BYTES 256U

#define MR_STAGE_HELP "keeps messages in which any part holds any line of a file"
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_STEP_ABOVE (2 * (uint64_t)SLICE_BYTES)
#define MR_STAGE_JOIN
#define MR_STAGE_SETUP
#define MR_STAGE_ARGUMENT "patterns"
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(text_file, patterns, "", "the patterns, one on each line")                                   \
    X(flag, invert, "", "keep the other messages instead")                                         \
    X(flag, nocase, "", "ignore the case of ASCII letters")                                        \
    X(table, sieve, "", "")                                                                        \
    X(table, nodes, "", "")

#include <millrace/stage.h>

#include "automaton.h"
#include "sieve.h"

/* Whether a pattern starts in [from, to). The walk goes past `to` only while such a pattern is
 * still alive, so threads need not know the patterns' lengths to overlap. */
MR_FN bool starts_in(const struct mr_call *call, struct mr_bytes text, uint32_t from, uint32_t to)
{
    const struct match_node *nodes = (const struct match_node *)mr_option(call, nodes).data;
    bool nocase = mr_option(call, nocase);
    struct match_node node = nodes[MATCH_ROOT];
    uint32_t state = MATCH_ROOT;
    for (uint32_t i = from; i < text.size && i - node.depth < to; i++) {
        state = match_move(nodes, state, &node, match_fold(text.data[i], nocase));
        if (node.depth == MATCH_FOUND)
            return true;
    }
    return false;
}

/* The same, with the range shared among the group. */
MR_FN bool group_walks(const struct mr_call *call, struct mr_bytes text, uint32_t from, uint32_t to)
{
    uint32_t each = (to - from + mr_width(call) - 1) / mr_width(call);
    from += mr_lane(call) * each;
    return mr_any(call, starts_in(call, text, from, (uint32_t)mr_min(from + each, to)));
}

/* The same again, but it walks only where the sieve sees a gram. Each walk in vain doubles the
 * window, so text that is full of grams costs a few walks and no more. */
MR_FN bool group_finds(const struct mr_call *call, struct mr_bytes text, uint32_t from, uint32_t to)
{
    if (mr_width(call) == 1) /* a lone host thread walks faster than it sifts */
        return starts_in(call, text, from, to);
    const struct match_sieve *sieve = (const struct match_sieve *)mr_option(call, sieve).data;
    uint32_t grams_to = to == text.size ? to : (uint32_t)mr_min(to + sieve->reach, text.size);
    for (uint32_t at = from, window = WINDOW_BYTES, end; at < grams_to; at = end) {
        end = (uint32_t)mr_min(at + window, grams_to);
        if (!mr_any(call, match_sift(sieve, text, at, end, mr_lane(call), mr_width(call))))
            continue;
        uint32_t earliest = at - (uint32_t)mr_min(at - from, sieve->reach);
        if (group_walks(call, text, earliest, (uint32_t)mr_min(end, to)))
            return true;
        window *= 2;
    }
    return false;
}

/* Searches this slice's share of the parts, laid end to end. */
MR_FN bool is_found(const struct mr_call *call)
{
    uint64_t begin = (uint64_t)mr_slice(call) * SLICE_BYTES, offset = 0;
    uint64_t end = mr_stepped(call) ? begin + SLICE_BYTES : UINT64_MAX;
    for (uint32_t i = 0; i < mr_part_count(call) && offset < end; i++) {
        struct mr_bytes text = mr_part(call, i);
        uint32_t from = (uint32_t)mr_min(mr_max(begin, offset) - offset, text.size);
        uint32_t to = (uint32_t)mr_min(end - offset, text.size);
        if (group_finds(call, text, from, to))
            return true;
        offset += text.size;
    }
    return false;
}

MR_FN int verdict(const struct mr_call *call, bool found)
{
    return found != (bool)mr_option(call, invert) ? MR_PASS : MR_FILTER;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < mr_part_count(call); i++)
        bytes += mr_part(call, i).size;
    mr_cut(call, (uint32_t)((bytes + SLICE_BYTES - 1) / SLICE_BYTES));
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (!mr_stepped(call))
        return verdict(call, is_found(call));
    bool is_known = mr_any(call, mr_load_relaxed(mr_tally(call)) != 0);
    if (!is_known && is_found(call) && mr_lane(call) == 0)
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
    return match_compile(setup, options->patterns, options->nocase, &options->sieve,
                         &options->nodes);
}
#endif
