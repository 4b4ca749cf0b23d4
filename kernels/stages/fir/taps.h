/* Reads a filter's taps from text, as numpy, MATLAB and GNU Radio write them. Host code.
 *
 * The numbers must form one row or one column. Anything else could be pairs, an index or decimal
 * commas, and is refused rather than guessed at. */
#ifndef MILLRACE_STAGES_FIR_TAPS_H
#define MILLRACE_STAGES_FIR_TAPS_H

#include <millrace/setup.h>

#include <complex.h>
#include <float.h>
#include <locale.h>
#include <stdlib.h>

#define TAPS_DIGITS "0123456789"
#define TAPS_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"
#define TAPS_BLANKS " \t\r\"'"
#define TAPS_ENDS TAPS_BLANKS "\n,;)]}#%"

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
    const char *row, *wide_row; /* where this row starts, and the first with several numbers */
    int depth;                  /* of brackets, inside which a row may wrap */
    uint32_t opened_at;         /* the count at the latest round bracket */
    uint32_t commas;            /* since the last number */
    bool saw_break;             /* likewise */
    bool has_commas, has_blanks, has_rows, has_label;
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

static const char *taps_past_blanks(const char *at)
{
    return at + strspn(at, " \t");
}

/* Returns the end of the decimal number at `at`, or NULL. */
static const char *taps_real(const struct taps_reader *reader, const char *at, double *value)
{
    char *end;
    *value = strtod_l(at, &end, reader->locale);
    return end > at && (size_t)(end - at) <= strspn(at, TAPS_DIGITS "+-.eE") ? end : NULL;
}

/* Likewise for 1, 2j, 1+2j, numpy's 1. +2.j and 1+-2j, and MATLAB's 1 + 2i. */
static const char *taps_number(const struct taps_reader *reader, double *re, double *im)
{
    const char *end = taps_real(reader, reader->at, re);
    *im = 0;
    if (!end)
        return NULL;
    if (taps_is_one_of(*end, "ij")) {
        *im = *re;
        *re = 0;
        return end + 1;
    }
    double size = 0;
    const char *sign = taps_past_blanks(end);
    const char *unit =
        taps_is_one_of(*sign, "+-") ? taps_real(reader, taps_past_blanks(sign + 1), &size) : NULL;
    if (!unit || !taps_is_one_of(*unit, "ij"))
        return end;
    *im = *sign == '-' ? -size : size;
    return unit + 1;
}

/* Notes how the number at reader->at is set off from the one before. */
static int taps_check_shape(struct taps_reader *reader)
{
    if (reader->commas > (reader->taps->count > 0))
        return taps_refuse(reader, reader->at, TAPS_ENDS, "follows an empty cell; fill it with 0");
    if (reader->taps->count == 0 || reader->saw_break) {
        reader->has_rows = reader->taps->count > 0;
        reader->row = reader->at;
    } else {
        reader->wide_row = reader->wide_row ? reader->wide_row : reader->row;
        *(reader->commas ? &reader->has_commas : &reader->has_blanks) = true;
    }
    reader->commas = 0;
    reader->saw_break = false;
    if (!reader->wide_row || !(reader->has_rows || (reader->has_commas && reader->has_blanks)))
        return 0;
    return taps_refuse(reader, reader->wide_row, "\n",
                       "could be several taps, columns or a decimal comma; write one row or one "
                       "column, with decimal points, and complex taps as 1+2j");
}

/* A spreadsheet's (0.25) is negative, and its "1,234.5" is one number. */
static bool taps_is_formatted(const struct taps_reader *reader, const char *end)
{
    const char *at = reader->at;
    if (at == reader->text)
        return false;
    if (at[-1] == '"')
        return *end == ',' && taps_is_one_of(end[1], TAPS_DIGITS);
    bool is_call = at - 1 > reader->text && taps_is_one_of(at[-2], TAPS_LETTERS TAPS_DIGITS);
    return at[-1] == '(' && *end == ')' && !is_call && !taps_is_one_of(end[-1], "ij");
}

/* Such as #N/A and #DIV/0!, which would otherwise pass for comments. */
static bool taps_is_error_cell(const char *at)
{
    size_t length = 1 + strspn(at + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ/0");
    return taps_starts(at, "#N/A") ||
           (*at == '#' && length > 3 && taps_is_one_of(at[length], "!?"));
}

static int taps_take_number(struct taps_reader *reader)
{
    struct taps *taps = reader->taps;
    double re, im;
    const char *end = taps_number(reader, &re, &im);
    if (!end || !taps_is_one_of(*end, TAPS_ENDS))
        return taps_refuse(
            reader, reader->at, TAPS_ENDS,
            "is not a number; taps look like -1.5e-3 or 1+2j, and # starts a comment");
    if (taps_is_formatted(reader, end))
        return taps_refuse(reader, reader->at - 1, "\n",
                           "has a spreadsheet's formatting; save plain numbers");
    if (fabs(re) > FLT_MAX || fabs(im) > FLT_MAX)
        return taps_refuse(reader, reader->at, TAPS_ENDS, "is too large for a 32-bit float");
    if (taps->count == reader->most)
        return reader->setup->fail(reader->setup, "it has over %u taps, the limit", reader->most);
    int rc = taps_check_shape(reader);
    taps->values[taps->count++] = re + im * I;
    taps->is_complex |= im != 0;
    reader->at = end;
    return rc;
}

/* Passes over `array(`, `dtype=float32`, and a label such as `b =` or `Numerator:`. */
static int taps_take_word(struct taps_reader *reader)
{
    const char *word = reader->at, *end = word + strspn(word, TAPS_LETTERS TAPS_DIGITS ".");
    const char *next = taps_past_blanks(end);
    if (taps_starts(word, "dtype="))
        reader->at += strcspn(word, ")\n");
    else if (*end == '(')
        reader->at = end;
    else if (*next != '=' && !(*next == ':' && *taps_past_blanks(next + 1) == '\n'))
        return taps_take_number(reader);
    else if (reader->taps->count)
        return taps_refuse(reader, word, "\n", "starts a second list; give only the taps");
    else
        reader->at = next + 1;
    reader->has_label |= *next == '=';
    return 0;
}

/* Three dots continue a line in MATLAB, and stand for what numpy left out of a long array. */
static int taps_take_dots(struct taps_reader *reader)
{
    const char *next = taps_past_blanks(reader->at + 3);
    if (*next != '\n' || !(reader->commas || reader->has_label))
        return taps_refuse(reader, reader->at, TAPS_ENDS,
                           "stands for taps that were left out; save them with numpy.savetxt");
    reader->at = next + 1;
    return 0;
}

static int taps_take(struct taps_reader *reader)
{
    char c = *reader->at;
    if (taps_is_error_cell(reader->at))
        return taps_refuse(reader, reader->at, ",\n", "is a spreadsheet's error, not a tap");
    if (c == '#' || c == '%' || taps_starts(reader->at, "//")) {
        reader->at += strcspn(reader->at, "\n");
        return 0;
    }
    if (taps_starts(reader->at, "..."))
        return taps_take_dots(reader);
    if (taps_is_one_of(c, TAPS_LETTERS))
        return taps_take_word(reader);
    if (!taps_is_one_of(c, TAPS_BLANKS "\n,;()[]{}"))
        return taps_take_number(reader);
    reader->depth += taps_is_one_of(c, "([{") - taps_is_one_of(c, ")]}");
    if (reader->depth < 0)
        return taps_refuse(reader, reader->at, "\n", "closes a bracket that was not opened");
    reader->commas += c == ',';
    /* Round brackets about a single number are how Python writes a complex one. */
    reader->opened_at = c == '(' ? reader->taps->count : reader->opened_at;
    reader->saw_break |= taps_is_one_of(c, ";]}") ||
                         (c == ')' && reader->taps->count > reader->opened_at + 1) ||
                         (c == '\n' && reader->depth == 0 && !reader->commas);
    reader->at++;
    return 0;
}

static const char *taps_find_line(const char *text, const char *start)
{
    for (; *text; text += strcspn(text, "\n") + 1)
        if (taps_starts(text, start))
            return text;
    return NULL;
}

static int taps_take_all(struct taps_reader *reader, const char *end)
{
    /* GNU Radio's filter design tool saves its parameters too, a row for each. */
    const char *kind = taps_find_line(reader->text, "restype,");
    if (kind) {
        const char *row = taps_find_line(reader->text, "taps,");
        if (!row)
            return taps_refuse(reader, kind, "\n", "has no row of taps; design an FIR filter");
        reader->at = row + strlen("taps,");
        end = row + strcspn(row, "\n");
    }
    int rc = 0;
    while (rc == 0 && reader->at < end)
        rc = taps_take(reader);
    if (rc == 0 && reader->depth)
        return reader->setup->fail(reader->setup, "it ends inside a bracket; is it cut short?");
    if (rc == 0 && reader->taps->count == 0)
        return reader->setup->fail(reader->setup, "it holds no taps");
    return rc;
}

/* `file` is a text_file option, so every line ends in a newline. The set-up owns the values. */
static int taps_read(struct mr_setup *setup, struct mr_bytes file, uint32_t most, struct taps *taps)
{
    *taps = (struct taps){setup->allocate(setup, most * sizeof *taps->values), 0, false};
    if (file.size && memchr(file.data, 0, file.size))
        return setup->fail(setup, "it is binary; save the taps as text, as numpy.savetxt and "
                                  "MATLAB's writematrix do");
    char *text = setup->allocate(setup, file.size + 1);
    locale_t locale = text && taps->values ? newlocale(LC_ALL_MASK, "C", NULL) : NULL;
    if (!locale)
        return setup->fail(setup, "no memory for the taps");
    if (file.size)
        memcpy(text, file.data, file.size);
    struct taps_reader reader = {
        .setup = setup, .taps = taps, .most = most, .locale = locale, .text = text, .at = text};
    int rc = taps_take_all(&reader, text + file.size);
    freelocale(locale);
    return rc;
}

#endif
