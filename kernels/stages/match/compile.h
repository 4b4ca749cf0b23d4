/* Builds the automaton on the host. The patterns are sorted, so those under one state are a range,
 * and states are made breadth first, so a fallback is always complete before it is needed. */
#ifndef MILLRACE_MATCH_COMPILE_H
#define MILLRACE_MATCH_COMPILE_H

#include "automaton.h"
#include "grams.h"

#include <stdlib.h>

struct match_range {
    uint32_t state, first, end;
};

struct match_builder {
    struct mr_bytes *patterns;
    struct match_range *level, *next_level;
    uint32_t pattern_count, next_count;
    struct match_node *nodes;
    size_t capacity, cleared; /* nodes allocated, and those of them that have been touched */
    size_t end;               /* nodes that any move can reach */
    size_t first_free;        /* where the search for one free node starts */
    size_t first_roomy;       /* and the search for several */
};

static int match_compare(const void *left, const void *right)
{
    const struct mr_bytes *a = left, *b = right;
    int order = memcmp(a->data, b->data, mr_min(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

static bool match_is_blank(struct mr_bytes line)
{
    for (uint64_t i = 0; i < line.size; i++)
        if (line.data[i] != ' ' && line.data[i] != '\t' && line.data[i] != '\n')
            return false;
    return true;
}

/* Every line of a text_file ends in a newline. */
static bool match_read(struct match_builder *builder, struct mr_setup *setup, struct mr_bytes file)
{
    size_t lines = 1, spaces = 0;
    for (uint64_t i = 0; i < file.size; i++)
        lines += file.data[i] == '\n';
    builder->patterns = calloc(lines, sizeof *builder->patterns);
    builder->level = calloc(lines, sizeof *builder->level);
    builder->next_level = calloc(lines, sizeof *builder->level);
    if (!builder->patterns || !builder->level || !builder->next_level)
        return false;
    for (uint64_t i = 0, start = 0; i < file.size; i++) {
        if (file.data[i] != '\n')
            continue;
        struct mr_bytes line = {file.data + start, i - start};
        if (!match_is_blank(line))
            builder->patterns[builder->pattern_count++] = line;
        else
            spaces += line.size > 0;
        start = i + 1;
    }
    if (spaces)
        setup->note(setup, "%zu lines hold only spaces or tabs, and are skipped as blank", spaces);
    return true;
}

/* Spare capacity costs no memory until it is cleared, and realloc() moves a large table's pages
 * without copying them. */
static bool match_grow(struct match_builder *builder, size_t needed)
{
    if (needed > builder->capacity) {
        size_t capacity = needed + needed / 4;
        struct match_node *nodes = realloc(builder->nodes, capacity * sizeof *nodes);
        if (!nodes)
            return false;
        builder->nodes = nodes;
        builder->capacity = capacity;
    }
    if (needed > builder->cleared) {
        memset(builder->nodes + builder->cleared, 0,
               (needed - builder->cleared) * sizeof *builder->nodes);
        builder->cleared = needed;
    }
    return true;
}

/* Finds a base at which every label lands on a free node. States with one child, by far the
 * commonest, fill the holes that the others leave. */
static uint32_t match_find_base(struct match_builder *builder, const uint8_t *labels, size_t count)
{
    size_t *start = count == 1 ? &builder->first_free : &builder->first_roomy;
    for (size_t place = *start;; place++) {
        size_t base = place - labels[0], fitted = 0;
        while (fitted < count && !builder->nodes[base + labels[fitted]].parent)
            fitted++;
        if (fitted == count) {
            *start = count == 1 ? place : mr_max(*start, place - 128);
            builder->end = mr_max(builder->end, base + 256);
            return (uint32_t)base;
        }
    }
}

static void match_add_child(struct match_builder *builder, uint32_t parent, uint8_t label,
                            uint32_t first, uint32_t end)
{
    struct match_node *nodes = builder->nodes;
    struct match_node child = {parent + 1, 0, MATCH_ROOT, nodes[parent].depth + 1};
    if (parent != MATCH_ROOT) {
        struct match_node node = nodes[nodes[parent].fallback];
        child.fallback = match_move(nodes, nodes[parent].fallback, &node, label);
    }
    struct match_range range = {nodes[parent].base + label, first, end};
    /* One match settles a message, so nothing is built below the end of a pattern. */
    if (builder->patterns[first].size == child.depth || nodes[child.fallback].depth == MATCH_FOUND)
        child.depth = MATCH_FOUND;
    else
        builder->next_level[builder->next_count++] = range;
    nodes[range.state] = child;
}

static bool match_expand(struct match_builder *builder, struct match_range range)
{
    uint8_t labels[256];
    uint32_t starts[257], depth = builder->nodes[range.state].depth;
    size_t count = 0;
    for (uint32_t i = range.first; i < range.end; i++) {
        uint8_t label = builder->patterns[i].data[depth];
        if (count == 0 || labels[count - 1] != label) {
            labels[count] = label;
            starts[count++] = i;
        }
    }
    starts[count] = range.end;
    if (count == 0)
        return true;
    if (!match_grow(builder, builder->end + 512))
        return false;
    builder->nodes[range.state].base = match_find_base(builder, labels, count);
    for (size_t i = 0; i < count; i++)
        match_add_child(builder, range.state, labels[i], starts[i], starts[i + 1]);
    return true;
}

/* Patterns lie in the file's order, so with a million of them each state would wait for memory.
 * Unless it is inlined, GCC drops a function that only prefetches. */
__attribute__((always_inline)) static inline void
match_prefetch(const struct match_builder *builder, uint32_t next, uint32_t count)
{
    if (next + 16 >= count)
        return;
    const struct match_node *nodes = builder->nodes;
    struct match_range far = builder->level[next + 16], near = builder->level[next + 8];
    __builtin_prefetch(builder->patterns[far.first].data + nodes[far.state].depth);
    __builtin_prefetch(&nodes[nodes[far.state].fallback]);
    uint8_t label = builder->patterns[near.first].data[nodes[near.state].depth];
    __builtin_prefetch(&nodes[nodes[nodes[near.state].fallback].base + label]);
}

static bool match_build(struct match_builder *builder)
{
    struct match_range all = {MATCH_ROOT, 0, builder->pattern_count};
    builder->end = builder->first_free = builder->first_roomy = 256;
    if (!match_grow(builder, builder->end))
        return false;
    qsort(builder->patterns, builder->pattern_count, sizeof *builder->patterns, match_compare);
    builder->level[0] = all;
    for (uint32_t count = 1; count; count = builder->next_count) {
        builder->next_count = 0;
        for (uint32_t i = 0; i < count; i++) {
            match_prefetch(builder, i, count);
            if (!match_expand(builder, builder->level[i]))
                return false;
        }
        struct match_range *level = builder->level;
        builder->level = builder->next_level;
        builder->next_level = level;
    }
    return true;
}

static int match_compile(struct mr_setup *setup, struct mr_bytes file, bool nocase,
                         struct mr_bytes *sieve, struct mr_bytes *table)
{
    struct match_builder builder = {0};
    if (match_read(&builder, setup, file) &&
        match_build_sieve(setup, builder.patterns, builder.pattern_count, nocase, sieve) &&
        match_build(&builder)) {
        table->size = builder.end * sizeof *builder.nodes;
        table->data = setup->adopt(setup, builder.nodes);
        builder.nodes = NULL;
    }
    free(builder.patterns);
    free(builder.level);
    free(builder.next_level);
    free(builder.nodes);
    return table->data ? 0 : setup->fail(setup, "no memory for the automaton");
}

#endif
