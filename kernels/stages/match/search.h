/* What the two kernels of match share: their options, and the search of a message. */
#ifndef MILLRACE_MATCH_SEARCH_H
#define MILLRACE_MATCH_SEARCH_H

#define SLICE_BYTES 8192U
#define WINDOW_BYTES 256U

#define MR_STAGE_HELP "keeps messages that hold any line of a file"
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_STEP_ABOVE (2 * (uint64_t)SLICE_BYTES)
#define MR_STAGE_JOIN
#define MR_STAGE_SETUP
#define MR_STAGE_ARGUMENT "patterns"
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(text_file, patterns, "", "the patterns, one on each line")                                   \
    X(flag, invert, "", "keep the other messages instead")                                         \
    X(flag, nocase, "", "ignore the case of letters")                                              \
    X(flag, allow_empty, "", "accept a file with no patterns, which matches nothing")              \
    X(flag, ids, "", "put the line numbers of the patterns found in a new first part")             \
    X(int, room, "512", "with ids, how many numbers a message is sure to have room for")           \
    X(text, part, "", "search only this part, and not all")                                        \
    X(int, skip_parts, "-1", "leave out this many first parts; -1 is those of sender and ids")     \
    X(table, foldings, "", "")                                                                     \
    X(table, sieve, "", "")                                                                        \
    X(table, nodes, "", "")                                                                        \
    X(table, first_ids, "", "")                                                                    \
    X(table, next_ids, "", "")

#include <millrace/stage.h>

#include "automaton.h"
#include "fold.h"
#include "sieve.h"

/* Each kernel defines this. It is called after every move, and returns whether the search is over.
 * If not, it leaves the node with its true depth. `lists` is passed on from search(). */
MR_FN bool stops_at(const struct mr_call *call, bool lists, uint32_t state,
                    struct match_node *node);

MR_FN const struct match_sieve *sieve_of(const struct mr_call *call)
{
    return (const struct match_sieve *)mr_option(call, sieve).data;
}

/* walk() for patterns beyond ASCII, with nocase. Depths count folded bytes. */
MR_FN bool walk_folded(const struct mr_call *call, bool lists, struct mr_bytes text, uint32_t from,
                       uint32_t to)
{
    const struct match_node *nodes = (const struct match_node *)mr_option(call, nodes).data;
    const uint32_t *foldings = (const uint32_t *)mr_option(call, foldings).data;
    struct match_node node = nodes[MATCH_ROOT];
    uint32_t state = MATCH_ROOT, bytes_past = 0;
    for (uint32_t i = from; i < text.size && (i < to || node.depth > bytes_past);) {
        struct match_character next = match_fold(foldings, text, i);
        do {
            state = match_move(nodes, state, &node, (uint8_t)next.bytes);
            if (stops_at(call, lists, state, &node))
                return true;
            bytes_past += i >= to;
        } while (next.bytes >>= 8);
        i += next.size;
    }
    return false;
}

/* Comes to the end of every pattern that starts in [from, to), and returns whether it was stopped.
 * It goes past `to` only while such a pattern is still alive, so threads need not know the
 * patterns' lengths to overlap. */
MR_FN bool walk(const struct mr_call *call, bool lists, struct mr_bytes text, uint32_t from,
                uint32_t to)
{
    if (mr_option(call, foldings).size)
        return walk_folded(call, lists, text, from, to);
    const struct match_node *nodes = (const struct match_node *)mr_option(call, nodes).data;
    bool nocase = mr_option(call, nocase);
    struct match_node node = nodes[MATCH_ROOT];
    uint32_t state = MATCH_ROOT;
    for (uint32_t i = from; i < text.size && i - node.depth < to; i++) {
        state =
            match_move(nodes, state, &node, nocase ? match_fold_ascii(text.data[i]) : text.data[i]);
        if (stops_at(call, lists, state, &node))
            return true;
    }
    return false;
}

/* The same, with the range shared among the group. */
MR_FN bool group_walks(const struct mr_call *call, bool lists, struct mr_bytes text, uint32_t from,
                       uint32_t to)
{
    uint32_t each = (to - from + mr_width(call) - 1) / mr_width(call);
    from += mr_lane(call) * each;
    return mr_any(call, walk(call, lists, text, from, (uint32_t)mr_min(from + each, to)));
}

/* The same again, but it walks only where the sieve sees a gram. Each walk in vain doubles the
 * window, so text that is full of grams costs a few walks and no more. A walk can overrun its
 * window by the longest pattern, so after one the window is no shorter than that. */
MR_FN bool group_sifts(const struct mr_call *call, bool lists, struct mr_bytes text, uint32_t from,
                       uint32_t to)
{
    if (mr_width(call) == 1) /* a lone host thread walks faster than it sifts */
        return walk(call, lists, text, from, to);
    if (mr_option(call, foldings).size) /* the sieve folds only ASCII */
        return group_walks(call, lists, text, from, to);
    const struct match_sieve *sieve = sieve_of(call);
    uint32_t grams_to = to == text.size ? to : (uint32_t)mr_min(to + sieve->reach, text.size);
    for (uint32_t at = from, window = WINDOW_BYTES, end; at < grams_to; at = end) {
        end = (uint32_t)mr_min(at + window, grams_to);
        if (!mr_any(call, match_sift(sieve, text, at, end, mr_lane(call), mr_width(call))))
            continue;
        uint32_t earliest = at - (uint32_t)mr_min(at - from, sieve->reach);
        if (group_walks(call, lists, text, earliest, (uint32_t)mr_min(end, to)))
            return true;
        window = (uint32_t)mr_max(2 * (uint64_t)window, sieve->longest);
    }
    return false;
}

/* A walk can overrun its slice by the longest pattern. With slices no shorter, the time is linear.
 */
MR_FN uint64_t slice_bytes(const struct mr_call *call)
{
    return mr_max(SLICE_BYTES, sieve_of(call)->longest);
}

/* A part that is left out is empty. The input, which is the last by default, never is. */
MR_FN struct mr_bytes searched_part(const struct mr_call *call, uint32_t index)
{
    struct mr_bytes part = mr_part(call, index);
    if ((int64_t)index < mr_option(call, skip_parts) && index != mr_input_index(call))
        part.size = 0;
    return part;
}

/* Searches this slice's share of the parts, laid end to end. Returns whether it was stopped. */
MR_FN bool search(const struct mr_call *call, bool lists)
{
    uint64_t begin = 0, end = UINT64_MAX, offset = 0;
    if (mr_stepped(call)) {
        begin = mr_slice(call) * slice_bytes(call);
        end = begin + slice_bytes(call);
    }
    for (uint32_t i = 0; i < mr_part_count(call) && offset < end; i++) {
        struct mr_bytes text = searched_part(call, i);
        uint32_t from = (uint32_t)mr_min(mr_max(begin, offset) - offset, text.size);
        uint32_t to = (uint32_t)mr_min(end - offset, text.size);
        if (group_sifts(call, lists, text, from, to))
            return true;
        offset += text.size;
    }
    return false;
}

MR_FN void cut_into_slices(struct mr_call *call)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < mr_part_count(call); i++)
        bytes += searched_part(call, i).size;
    mr_cut(call, (uint32_t)mr_max((bytes + slice_bytes(call) - 1) / slice_bytes(call), 1));
}

#endif
