/* Builds the sieve on the host. What many patterns share, such as "https://" or ".com", is likely
 * to be common in the text too, so each pattern gives the gram that it shares least. */
#ifndef MILLRACE_MATCH_GRAMS_H
#define MILLRACE_MATCH_GRAMS_H

#include "sieve.h"

#include <stdlib.h>

#define MATCH_HEAD_BYTES 256U /* a gram comes from this much of its pattern, to bound the reach */
#define MATCH_PIECE_BYTES 4U  /* a gram is as common as its pieces together */
#define MATCH_CENSUS_BITS 16

/* With 1.5 cells for each pattern, about one place in 20,000 passes by chance. */
#define MATCH_CELLS(patterns) ((patterns) + (patterns) / 2 + 64)

struct match_pattern {
    const uint8_t *data;
    uint32_t size;
    uint32_t id; /* its line in the file, from 1 */
};

/* The patterns that share a filter. */
struct match_class {
    uint32_t count, gram_bytes, filter;
};

static struct match_class *match_class_of(struct match_class *classes, struct match_pattern pattern)
{
    return &classes[(pattern.size < MATCH_GRAM_BYTES) + (pattern.size < MATCH_PIECE_BYTES)];
}

/* How often the pieces that hash like this one occur in the patterns. */
static uint32_t *match_census_of(uint32_t *census, const uint8_t *piece)
{
    uint32_t word;
    memcpy(&word, piece, sizeof word);
    return &census[word * 0x9e3779b1U >> (32 - MATCH_CENSUS_BITS)];
}

static void match_take_census(uint32_t *census, struct match_pattern pattern)
{
    for (uint32_t at = 0; at + MATCH_PIECE_BYTES <= mr_min(pattern.size, MATCH_HEAD_BYTES); at++)
        ++*match_census_of(census, pattern.data + at);
}

static uint32_t match_rarest_gram(uint32_t *census, struct match_pattern pattern,
                                  uint32_t gram_bytes)
{
    uint32_t best = 0;
    uint64_t least = UINT64_MAX;
    for (uint32_t at = 0; at + gram_bytes <= mr_min(pattern.size, MATCH_HEAD_BYTES); at++) {
        uint64_t sum = 0;
        for (uint32_t piece = 0; piece + MATCH_PIECE_BYTES <= gram_bytes; piece++)
            sum += *match_census_of(census, pattern.data + at + piece);
        best = sum < least ? at : best;
        least = mr_min(sum, least);
    }
    return best;
}

/* Gives a filter to each class that has patterns. Returns the size of the whole table. */
static uint64_t match_plan_sieve(struct match_sieve *sieve, struct match_class *classes,
                                 bool nocase)
{
    uint64_t bits = nocase ? 0xdfdfdfdfdfdfdfdf : UINT64_MAX;
    uint32_t cells = 0;
    for (struct match_class *each = classes; each < classes + MATCH_FILTERS; each++) {
        if (each->count == 0)
            continue;
        each->filter = sieve->filter_count++;
        sieve->filters[each->filter] = (struct match_filter){
            bits >> 8 * (MATCH_GRAM_BYTES - each->gram_bytes), cells, MATCH_CELLS(each->count)};
        cells += MATCH_CELLS(each->count);
    }
    return sizeof *sieve + (uint64_t)cells * sizeof(struct match_cell);
}

static void match_add_gram(struct match_sieve *sieve, struct match_class kind,
                           struct match_pattern pattern, uint32_t at)
{
    struct match_filter filter = sieve->filters[kind.filter];
    uint64_t bytes = 0;
    memcpy(&bytes, pattern.data + at, kind.gram_bytes);
    uint64_t hash = match_hash(filter, bytes);
    struct match_cell *cell = (struct match_cell *)(sieve + 1) + match_cell_index(filter, hash);
    cell->low |= 1U << match_bit_index(hash, 0) | 1U << match_bit_index(hash, 1);
    cell->high |= 1U << match_bit_index(hash, 2) | 1U << match_bit_index(hash, 3);
    sieve->reach = (uint32_t)mr_max(sieve->reach, at);
}

/* Returns false if there is no memory. */
static bool match_build_sieve(struct mr_setup *setup, const struct match_pattern *patterns,
                              uint32_t count, bool nocase, struct mr_bytes *table)
{
    struct match_sieve plan = {0};
    uint32_t *census = calloc(1U << MATCH_CENSUS_BITS, sizeof *census);
    if (!census)
        return false;
    struct match_class classes[MATCH_FILTERS] = {0};
    for (uint32_t i = 0; i < count; i++) {
        struct match_class *kind = match_class_of(classes, patterns[i]);
        uint32_t most = kind->count++ ? kind->gram_bytes : MATCH_GRAM_BYTES;
        kind->gram_bytes = (uint32_t)mr_min(patterns[i].size, most);
        match_take_census(census, patterns[i]);
        plan.longest = (uint32_t)mr_max(plan.longest, patterns[i].size);
    }
    table->size = match_plan_sieve(&plan, classes, nocase);
    struct match_sieve *sieve = setup->allocate(setup, table->size);
    if (sieve)
        table->data = memcpy(sieve, &plan, sizeof plan);
    for (uint32_t i = 0; sieve && i < count; i++) {
        struct match_class kind = *match_class_of(classes, patterns[i]);
        match_add_gram(sieve, kind, patterns[i],
                       match_rarest_gram(census, patterns[i], kind.gram_bytes));
    }
    free(census);
    return sieve != NULL;
}

#endif
