/* A sieve rules out most text before the automaton sees it. The automaton's loads each wait for the
 * one before; these do not, and no branch depends on the text.
 *
 * Each pattern puts one gram, a run of up to 8 of its bytes, into a Bloom filter. Text that has no
 * such gram holds no pattern. The grams of one filter are as long as its shortest pattern, so
 * patterns of 1 to 3 bytes, and of 4 to 7, have filters of their own. */
#ifndef MILLRACE_MATCH_SIEVE_H
#define MILLRACE_MATCH_SIEVE_H

#include <millrace/setup.h>

#define MATCH_GRAM_BYTES 8U
#define MATCH_FILTERS 3U

/* A gram is a little-endian number. It sets two bits in each half of one cell. */
struct MR_ALIGNED(8) match_cell {
    uint32_t low, high;
};

struct MR_ALIGNED(16) match_filter {
    uint64_t mask; /* the bits of 8 bytes that make a gram; with nocase, not those of the case */
    uint32_t first_cell, cell_count;
};

/* The cells follow. */
struct match_sieve {
    struct match_filter filters[MATCH_FILTERS];
    uint32_t filter_count;
    uint32_t reach;   /* the furthest that a gram starts from the start of its pattern */
    uint32_t longest; /* of the patterns */
};

typedef uint32_t __attribute__((may_alias)) match_word_t;

MR_FN uint64_t match_hash(struct match_filter filter, uint64_t bytes)
{
    uint64_t gram = bytes & filter.mask;
    return (uint64_t)(uint32_t)gram * 0x9e3779b1U + (gram >> 32) * 0x85ebca6bU;
}

MR_FN uint32_t match_cell_index(struct match_filter filter, uint64_t hash)
{
    return filter.first_cell + (uint32_t)((uint64_t)(uint32_t)hash * filter.cell_count >> 32);
}

MR_FN uint32_t match_bit_index(uint64_t hash, uint32_t nth)
{
    return (uint32_t)(hash >> 32) >> 5 * nth & 31;
}

/* The answer is in the lowest bit. */
MR_FN uint32_t match_probe(const struct match_sieve *sieve, struct match_filter filter,
                           uint64_t bytes)
{
    uint64_t hash = match_hash(filter, bytes);
    struct match_cell cell =
        ((const struct match_cell *)(sieve + 1))[match_cell_index(filter, hash)];
    return cell.low >> match_bit_index(hash, 0) & cell.low >> match_bit_index(hash, 1) &
           cell.high >> match_bit_index(hash, 2) & cell.high >> match_bit_index(hash, 3);
}

/* Whether a gram may start in the first of three words. */
MR_FN bool match_sift_word(const struct match_sieve *sieve, uint32_t first, uint32_t second,
                           uint32_t third)
{
    uint64_t front = (uint64_t)second << 32 | first, back = (uint64_t)third << 32 | second;
    uint32_t hits = 0;
    for (uint32_t i = 0; i < sieve->filter_count; i++) {
        struct match_filter filter = sieve->filters[i];
        for (uint32_t shift = 0; shift < 32; shift += 8)
            hits |= match_probe(sieve, filter, back >> shift << 32 | (uint32_t)(front >> shift));
    }
    return hits & 1;
}

/* This thread's share of whether a gram may start in [from, to), which is not empty.
 *
 * Every word that it reads has a byte of the text, and so lies in the part's padded storage. The
 * other bytes of those words can only make it say yes in vain. */
MR_FN bool match_sift(const struct match_sieve *sieve, struct mr_bytes text, uint32_t from,
                      uint32_t to, uint32_t lane, uint32_t width)
{
    uint32_t skew = (uint32_t)((uintptr_t)text.data % 4);
    const match_word_t *words = (const match_word_t *)(text.data - skew);
    uint32_t last = (skew + (uint32_t)text.size - 1) / 4;
    bool may = false;
    for (uint32_t i = (skew + from) / 4 + lane; 4 * i < skew + to; i += width)
        may |= match_sift_word(sieve, words[i], words[i + (i < last)],
                               words[i + 2 < last ? i + 2 : last]);
    return may;
}

#endif
