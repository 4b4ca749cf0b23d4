/* An Aho-Corasick automaton, stored as a double array: from state s, byte c leads to state
 * nodes[s].base + c if that node's parent is s. Its size follows the patterns' total length, where
 * a full table of transitions would be 64 times that, and a move is still one 16-byte load. */
#ifndef MILLRACE_MATCH_AUTOMATON_H
#define MILLRACE_MATCH_AUTOMATON_H

#include <millrace/setup.h>

#define MATCH_ROOT 0U
#define MATCH_FOUND UINT32_MAX    /* as a depth: a pattern ends here */
#define MATCH_HAS_IDS 0x80000000U /* with ids, this is added to the depth instead */

struct MR_ALIGNED(16) match_node {
    uint32_t parent; /* plus one; 0 in a free node */
    uint32_t base;
    uint32_t fallback; /* the state of the longest proper suffix that begins a pattern */
    uint32_t depth;
};

/* Moves from `state`, whose node is *node, and leaves the new state's node there. */
MR_FN uint32_t match_move(const struct match_node *nodes, uint32_t state, struct match_node *node,
                          uint8_t byte)
{
    for (;;) {
        uint32_t target = node->base + byte;
        struct match_node next = nodes[target];
        if (next.parent == state + 1) {
            *node = next;
            return target;
        }
        if (state == MATCH_ROOT)
            return state;
        state = node->fallback;
        *node = nodes[state];
    }
}

#endif
