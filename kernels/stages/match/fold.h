/* Folds the case of UTF-8 text, a character at a time. */
#ifndef MILLRACE_MATCH_FOLD_H
#define MILLRACE_MATCH_FOLD_H

#include <millrace/setup.h>

#define MATCH_CASED_POINTS 0x20000U /* no later code point has a case */

/* Up to four bytes of UTF-8, with the first in the lowest bits. */
struct match_character {
    uint32_t bytes;
    uint32_t size; /* in the text, which its folding need not share */
};

MR_FN uint8_t match_fold_ascii(uint8_t byte)
{
    return byte >= 'A' && byte <= 'Z' ? byte + ('a' - 'A') : byte;
}

/* Folds the character at text.data[at]. A byte that starts none stands for itself. `foldings` has
 * the bytes for each code point, or 0 for one that stays as it is. */
MR_FN struct match_character match_fold(const uint32_t *foldings, struct mr_bytes text, uint64_t at)
{
    uint32_t first = text.data[at];
    struct match_character lone = {match_fold_ascii((uint8_t)first), 1};
    struct match_character whole = {first, 2U + (first >= 0xe0) + (first >= 0xf0)};
    if (first < 0xc2 || first > 0xf4 || at + whole.size > text.size)
        return lone;
    uint32_t point = first & 0x7fU >> whole.size;
    for (uint32_t i = 1; i < whole.size; i++) {
        uint32_t byte = text.data[at + i];
        if (byte >> 6 != 2)
            return lone;
        point = point << 6 | (byte & 63);
        whole.bytes |= byte << 8 * i;
    }
    if (whole.size > 2 && point < (whole.size == 3 ? 0x800U : 0x10000U)) /* overlong */
        return lone;
    if (point < MATCH_CASED_POINTS && foldings[point])
        whole.bytes = foldings[point];
    return whole;
}

#ifndef __CUDACC__

#include <locale.h>
#include <stdlib.h>
#include <wctype.h>

static uint32_t match_encode(uint32_t point)
{
    if (point < 0x80)
        return point;
    uint32_t size = 2U + (point >= 0x800) + (point >= 0x10000), bytes = 0;
    for (uint32_t i = 1; i < size; i++, point >>= 6)
        bytes = (bytes | 0x80 | (point & 63)) << 8;
    return bytes | (0xf00U >> size & 0xff) | point;
}

/* The small form of the capital makes the classes of Unicode's simple case folding, except that
 * this leaves Turkish's dotted capital I and dotless small i alone. */
static int match_make_foldings(struct mr_setup *setup, struct mr_bytes *table)
{
    uint32_t *foldings = setup->allocate(setup, MATCH_CASED_POINTS * sizeof *foldings);
    if (!foldings)
        return setup->fail(setup, "no memory for the case foldings");
    locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
    if (!unicode)
        return setup->fail(setup, "nocase needs the C.UTF-8 locale for letters beyond ASCII");
    for (uint32_t point = 0x80; point < MATCH_CASED_POINTS; point++) {
        uint32_t folded = towlower_l(towupper_l(point, unicode), unicode);
        if (folded != point && point != 0x130 && point != 0x131)
            foldings[point] = match_encode(folded);
    }
    freelocale(unicode);
    *table = (struct mr_bytes){(const uint8_t *)foldings, MATCH_CASED_POINTS * sizeof *foldings};
    return 0;
}

static bool match_is_ascii(struct mr_bytes text)
{
    for (uint64_t i = 0; i < text.size; i++)
        if (text.data[i] >= 0x80)
            return false;
    return true;
}

/* Replaces the patterns by their foldings, in *copy, which the caller frees. It makes the table of
 * foldings only if they have a character beyond ASCII. */
static int match_fold_patterns(struct mr_setup *setup, struct mr_bytes *patterns,
                               struct mr_bytes *foldings, uint8_t **copy)
{
    int rc = match_is_ascii(*patterns) ? 0 : match_make_foldings(setup, foldings);
    if (rc)
        return rc;
    /* At worst, a character of two bytes folds to one of three. */
    uint8_t *to = *copy = malloc(patterns->size + patterns->size / 2 + 1);
    if (!to)
        return setup->fail(setup, "no memory for the patterns");
    size_t line = 1;
    for (uint64_t at = 0; at < patterns->size;) {
        struct match_character next = match_fold((const uint32_t *)foldings->data, *patterns, at);
        if (next.size == 1 && next.bytes >= 0x80)
            return setup->fail(setup,
                               "line %zu is not UTF-8, so nocase cannot tell its letters; "
                               "save the patterns as UTF-8",
                               line);
        line += next.bytes == '\n';
        at += next.size;
        for (; next.bytes; next.bytes >>= 8)
            *to++ = (uint8_t)next.bytes;
    }
    *patterns = (struct mr_bytes){*copy, (uint64_t)(to - *copy)};
    return 0;
}

#endif

#endif
