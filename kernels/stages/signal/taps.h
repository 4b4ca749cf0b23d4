/* Reads a filter's taps from text, as numpy, MATLAB and GNU Radio write them. Host code.
 *
 *     file:   [label] {opener} tap {separator tap} {closer} [";"]
 *     label:  NAME "=" | "Numerator:"
 *     opener: "[" | "(" | "{" | "array(" | "np.array(" | "numpy.array("
 *     tap:    a number, bare or in one of taps_wrappers
 *
 * All separators must be of one kind, so that the taps form one row or one column. Anything else
 * could be pairs, an index, decimal commas or code, and is refused rather than guessed at. */
#ifndef MILLRACE_STAGES_SIGNAL_TAPS_H
#define MILLRACE_STAGES_SIGNAL_TAPS_H

#include <millrace/setup.h>

#include <complex.h>
#include <float.h>
#include <locale.h>
#include <stdlib.h>

#define TAPS_DIGITS "0123456789"
#define TAPS_SMALL_LETTERS "abcdefghijklmnopqrstuvwxyz"
#define TAPS_LETTERS TAPS_SMALL_LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ_"
#define TAPS_NAME TAPS_LETTERS TAPS_DIGITS "."
#define TAPS_ENDS " \t\n,;)]}#"
#define TAPS_MOST_OPENERS 4

struct taps {
    double complex *values;
    uint32_t count;
    bool is_complex;
};

struct taps_reader {
    struct mr_setup *setup;
    struct taps *taps;
    uint32_t most;
    locale_t locale; /* the application's own may have a decimal comma */
    const char *text, *at;
    bool has_label;
    uint32_t depth;
    char closers[TAPS_MOST_OPENERS];
};

struct taps_brackets {
    const char *opener;
    char closer;
};

static const struct taps_brackets taps_lists[] = {
    {"[", ']'}, {"(", ')'}, {"{", '}'}, {"array(", ')'}, {"np.array(", ')'}, {"numpy.array(", ')'},
    {0},
};

/* Round brackets are for complex numbers alone: to a spreadsheet, (0.25) is negative. */
static const struct taps_brackets taps_wrappers[] = {
    {"(", ')'},
    {"[", ']'},
    {"\"", '"'},
    {"np.float32(", ')'},
    {"np.float64(", ')'},
    {"np.complex64(", ')'},
    {"np.complex128(", ')'},
    {0},
};

/* What lies between two taps. */
struct taps_gap {
    char kind; /* ',' or ';', a newline between rows, ' ' for blanks, or 0 for nothing */
    bool has_empty_cell;
};

/* Quotes the text at `at`, up to one of `ends`. */
static int taps_refuse(const struct taps_reader *reader, const char *at, const char *ends,
                       const char *why)
{
    unsigned line = 1;
    for (const char *c = reader->text; c < at; c++)
        line += *c == '\n';
    int length = (int)mr_min(mr_max(strcspn(at, ends), 1), 60);
    return reader->setup->fail(reader->setup, "line %u: '%.*s' %s", line, length, at, why);
}

static bool taps_starts(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool taps_is_one_of(char c, const char *set)
{
    return c && strchr(set, c);
}

static const char *taps_past_spaces(const char *at)
{
    return at + strspn(at, " ");
}

static const struct taps_brackets *taps_opener(const struct taps_brackets *choices, const char *at)
{
    for (; choices->opener; choices++)
        if (taps_starts(at, choices->opener))
            return choices;
    return NULL;
}

/* ---- Numbers ---- */

/* Returns the end of the decimal number at `at`, or NULL. */
static const char *taps_real(const struct taps_reader *reader, const char *at, double *value)
{
    char *end;
    *value = strtod_l(at, &end, reader->locale);
    return end > at && (size_t)(end - at) <= strspn(at, TAPS_DIGITS "+-.eE") ? end : NULL;
}

/* Likewise for 1, 2j, 1+2j, numpy's 1. +2.j and 1+-2j, and MATLAB's 1 + 2i. */
static const char *taps_number(const struct taps_reader *reader, const char *at, double *re,
                               double *im)
{
    const char *end = taps_real(reader, at, re);
    *im = 0;
    if (!end)
        return NULL;
    if (taps_is_one_of(*end, "ij")) {
        *im = *re;
        *re = 0;
        return end + 1;
    }
    const char *sign = taps_past_spaces(end);
    if (!taps_is_one_of(*sign, "+-"))
        return end;
    double size;
    const char *unit = taps_real(reader, taps_past_spaces(sign + 1), &size);
    if (!unit || !taps_is_one_of(*unit, "ij"))
        return end;
    if (*unit == 'i' && sign > end && sign[1] != ' ') /* to MATLAB, [1 -2i] is two numbers */
        return end;
    *im = *sign == '-' ? -size : size;
    return unit + 1;
}

/* Likewise for the tap at reader->at. */
static const char *taps_tap(const struct taps_reader *reader, double *re, double *im)
{
    const struct taps_brackets *wrapper = taps_opener(taps_wrappers, reader->at);
    if (!wrapper)
        return taps_number(reader, reader->at, re, im);
    const char *end =
        taps_number(reader, taps_past_spaces(reader->at + strlen(wrapper->opener)), re, im);
    if (!end || (*wrapper->opener == '(' && !taps_is_one_of(end[-1], "ij")))
        return NULL;
    end = taps_past_spaces(end);
    return *end == wrapper->closer ? end + 1 : NULL;
}

/* ---- What lies between them ---- */

/* Such as #N/A, #DIV/0! and their translations, which would otherwise pass for comments. */
static bool taps_is_error_cell(const char *at)
{
    size_t length = strcspn(at, ",;\t\n");
    return *at == '#' && strspn(at, "#-=") < length &&
           strcspn(at, " " TAPS_SMALL_LETTERS) >= length;
}

/* A % that follows a number may be a percentage, so there it needs a blank before and words after.
 */
static bool taps_is_comment(const struct taps_reader *reader, const char *at)
{
    if (*at != '%')
        return taps_starts(at, "//") || (*at == '#' && !taps_is_error_cell(at));
    const char *before = at;
    while (before > reader->text && taps_is_one_of(before[-1], " \t"))
        before--;
    if (before == reader->text || !taps_is_one_of(before[-1], TAPS_DIGITS "."))
        return true;
    return before < at && taps_is_one_of(*taps_past_spaces(at + 1), TAPS_LETTERS);
}

/* Passes over blanks, and a comment up to the end of its line. */
static void taps_skip_blanks(struct taps_reader *reader)
{
    reader->at += strspn(reader->at, " \t");
    if (taps_is_comment(reader, reader->at))
        reader->at += strcspn(reader->at, "\n");
}

static void taps_skip_lines(struct taps_reader *reader)
{
    for (taps_skip_blanks(reader); *reader->at == '\n'; taps_skip_blanks(reader))
        reader->at++;
}

/* Three dots continue a line in MATLAB, but also stand for what numpy left out of a long array. */
static bool taps_is_continuation(const struct taps_reader *reader, bool follows_mark)
{
    return (reader->has_label || follows_mark) && taps_starts(reader->at, "...") &&
           *taps_past_spaces(reader->at + 3) == '\n';
}

/* Inside brackets a row may wrap. Outside them, empty cells at the end of a row mean nothing. */
static struct taps_gap taps_take_gap(struct taps_reader *reader)
{
    const char *start = reader->at, *blanks_end = start + strspn(start, " \t");
    const char *tab = memchr(start, '\t', (size_t)(blanks_end - start));
    bool has_two_tabs = tab && memchr(tab + 1, '\t', (size_t)(blanks_end - tab - 1));
    struct taps_gap gap = {0, has_two_tabs && !reader->depth};
    for (taps_skip_blanks(reader);; taps_skip_blanks(reader)) {
        char c = *reader->at;
        if (taps_is_continuation(reader, gap.kind)) {
            reader->at += strcspn(reader->at, "\n");
        } else if (c == ',' || c == ';') {
            gap.has_empty_cell |= gap.kind != 0;
            if (!gap.kind)
                gap.kind = c;
        } else if (c != '\n') {
            break;
        } else if (!reader->depth && gap.kind != '\n') {
            gap = (struct taps_gap){'\n', false};
        }
        reader->at++;
    }
    if (!gap.kind && reader->at > start)
        gap.kind = ' ';
    return gap;
}

/* ---- The list ---- */

/* Says what the text at `at` is, where a tap was expected. */
static int taps_refuse_word(const struct taps_reader *reader, const char *at)
{
    const char *name_end = at + strspn(at, TAPS_NAME);
    if (taps_starts(at, "..."))
        return taps_refuse(reader, at, TAPS_ENDS,
                           "stands for taps that were left out; save them with numpy.savetxt");
    if (taps_is_error_cell(at))
        return taps_refuse(reader, at, ",;\n",
                           "is a spreadsheet's error, not a tap; a comment starts with '# '");
    if (taps_starts(at, "\"\"") || taps_is_one_of(*at, ",;"))
        return taps_refuse(reader, at, "\n", "has an empty cell; fill it with 0");
    if (taps_is_one_of(*at, "(\"%") || *name_end == '%')
        return taps_refuse(reader, at, "\n", "has a spreadsheet's formatting; save plain numbers");
    if (name_end > at && *name_end == '(')
        return taps_refuse(reader, at, "\n", "is code; run it, and save the numbers");
    if (name_end > at && taps_is_one_of(*taps_past_spaces(name_end), "=:") && reader->taps->count)
        return taps_refuse(reader, at, "\n", "starts a second list; give only the taps");
    return taps_refuse(reader, at, TAPS_ENDS,
                       "is not a number; taps look like -1.5e-3 or 1+2j, and # starts a comment");
}

static int taps_take_tap(struct taps_reader *reader)
{
    struct taps *taps = reader->taps;
    double re, im;
    const char *end = taps_tap(reader, &re, &im);
    if (!end || (*end && !taps_is_one_of(*end, TAPS_ENDS)))
        return taps_refuse_word(reader, reader->at);
    if (fabs(re) > FLT_MAX || fabs(im) > FLT_MAX)
        return taps_refuse(reader, reader->at, TAPS_ENDS, "is too large for a 32-bit float");
    if (taps->count == reader->most)
        return reader->setup->fail(reader->setup, "it has over %u taps, the limit", reader->most);
    taps->values[taps->count++] = re + im * I;
    taps->is_complex |= im != 0;
    reader->at = end;
    return 0;
}

/* Whether the text is a whole number, a comma and then digits with no point. */
static bool taps_has_decimal_comma(const char *at)
{
    at += taps_is_one_of(*at, "+-");
    at += strspn(at, TAPS_DIGITS);
    size_t digits = *at == ',' ? strspn(at + 1, TAPS_DIGITS) : 0;
    return digits && at[1 + digits] != '.';
}

static int taps_take_taps(struct taps_reader *reader)
{
    const char *first = reader->at, *wide_row = NULL;
    for (char kind = 0;;) {
        const char *tap = reader->at;
        int rc = taps_take_tap(reader);
        if (rc)
            return rc;
        struct taps_gap gap = taps_take_gap(reader);
        double re, im;
        if (!*reader->at || taps_is_one_of(*reader->at, ")]}"))
            break;
        if (!taps_tap(reader, &re, &im))
            return taps_refuse_word(reader, reader->at);
        if (gap.has_empty_cell)
            return taps_refuse(reader, reader->at, TAPS_ENDS,
                               "follows an empty cell; fill it with 0");
        if (!wide_row && gap.kind != '\n')
            wide_row = tap;
        if (kind && kind != gap.kind)
            return taps_refuse(
                reader, wide_row, "\n",
                "could be several taps, columns or a decimal comma; write one row or "
                "one column, with decimal points, and complex taps as 1+2j");
        kind = gap.kind;
    }
    if (reader->taps->count == 2 && !reader->depth && wide_row && taps_has_decimal_comma(first))
        return taps_refuse(reader, first, "\n",
                           "is ambiguous: for one tap write a decimal point, and for two put a "
                           "space after the comma");
    return 0;
}

static void taps_take_label(struct taps_reader *reader)
{
    const char *end = taps_past_spaces(reader->at + strspn(reader->at, TAPS_NAME));
    reader->has_label = taps_is_one_of(*reader->at, TAPS_LETTERS) && *end == '=';
    if (reader->has_label || taps_starts(reader->at, "Numerator:"))
        reader->at = end + 1;
    taps_skip_lines(reader);
}

static void taps_take_openers(struct taps_reader *reader)
{
    double re, im;
    while (reader->depth < TAPS_MOST_OPENERS && !taps_tap(reader, &re, &im)) {
        const struct taps_brackets *list = taps_opener(taps_lists, reader->at);
        const char *end = *reader->at == '(' ? taps_real(reader, reader->at + 1, &re) : NULL;
        if (!list || (end && *end == ')'))
            return;
        reader->closers[reader->depth++] = list->closer;
        reader->at += strlen(list->opener);
        taps_skip_lines(reader);
        if (taps_is_continuation(reader, false))
            reader->at += strlen("...");
        taps_skip_lines(reader);
    }
}

static int taps_take_closers(struct taps_reader *reader)
{
    for (; reader->depth && *reader->at == reader->closers[reader->depth - 1]; reader->depth--) {
        reader->at++;
        taps_take_gap(reader);
        if (taps_starts(reader->at, "dtype="))
            reader->at += strlen("dtype=") + strspn(reader->at + strlen("dtype="), TAPS_NAME);
    }
    if (*reader->at && *taps_past_spaces(reader->at + strspn(reader->at, TAPS_NAME)) == '=')
        return taps_refuse_word(reader, reader->at);
    if (*reader->at)
        return taps_refuse(reader, reader->at, "\n",
                           "follows the end of the list; give one row or one column of numbers");
    if (reader->depth)
        return reader->setup->fail(reader->setup, "it ends inside a bracket; is it cut short?");
    return 0;
}

static char *taps_find_line(char *text, const char *start)
{
    for (; *text; text += strcspn(text, "\n") + 1)
        if (taps_starts(text, start))
            return text;
    return NULL;
}

static int taps_take_all(struct taps_reader *reader, char *text)
{
    /* GNU Radio's filter design tool saves its parameters too, a row for each. */
    const char *kind = taps_find_line(text, "restype,");
    if (kind) {
        char *row = taps_find_line(text, "taps,");
        if (!row)
            return taps_refuse(reader, kind, "\n", "has no row of taps; design an FIR filter");
        reader->at = row + strlen("taps,");
        row[strcspn(row, "\n") + 1] = '\0';
    }
    if (taps_starts(reader->at, "sep=")) /* a spreadsheet's hint */
        reader->at += strcspn(reader->at, "\n");
    taps_skip_lines(reader);
    taps_take_label(reader);
    taps_take_openers(reader);
    if (!*reader->at || taps_is_one_of(*reader->at, ")]}"))
        return reader->setup->fail(reader->setup, "it holds no taps");
    int rc = taps_take_taps(reader);
    return rc ? rc : taps_take_closers(reader);
}

/* `file` is a text_file option, so every line ends in a newline. The set-up owns the values. */
static int taps_read(struct mr_setup *setup, struct mr_bytes file, uint32_t most, struct taps *taps)
{
    *taps = (struct taps){setup->allocate(setup, most * sizeof *taps->values), 0, false};
    char *text = setup->allocate(setup, file.size + 1);
    locale_t locale = text && taps->values ? newlocale(LC_ALL_MASK, "C", NULL) : NULL;
    if (!locale)
        return setup->fail(setup, "no memory for the taps");
    if (file.size)
        memcpy(text, file.data, file.size);
    struct taps_reader reader = {
        .setup = setup, .taps = taps, .most = most, .locale = locale, .text = text, .at = text};
    int rc = taps_take_all(&reader, text);
    freelocale(locale);
    return rc;
}

#endif
