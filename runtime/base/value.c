#include "value.h"

#include "error.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct unit {
    const char *name;
    double scale;
};

static const struct unit size_units[] = {
    {"", 1},         {"B", 1},    {"K", 0x1p10}, {"KiB", 0x1p10}, {"kB", 1e3}, {"M", 0x1p20},
    {"MiB", 0x1p20}, {"MB", 1e6}, {"G", 0x1p30}, {"GiB", 0x1p30}, {"GB", 1e9}, {NULL, 0},
};

static const struct unit time_units[] = {
    {"us", 1e3}, {"\xc2\xb5s", 1e3}, {"ms", 1e6}, {"s", 1e9}, {"min", 60e9}, {NULL, 0},
};

/* A point is the decimal mark whatever locale the application has set. */
static double read_number(const char *text, char **end)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    if (!plain)
        return strtod(text, end);
    double value = strtod_l(text, end, plain);
    freelocale(plain);
    return value;
}

static bool read_scaled(const char *text, const struct unit *units, uint64_t *out)
{
    char *end;
    double value = read_number(text, &end);
    end += strspn(end, " ");
    for (; isdigit((unsigned char)*text) && units->name; units++) {
        if (strcasecmp(end, units->name) == 0 && value * units->scale < 0x1p62) {
            *out = (uint64_t)llround(value * units->scale);
            return true;
        }
    }
    return false;
}

int mr_parse_size(const char *name, const char *text, uint64_t *out_bytes)
{
    if (!read_scaled(text, size_units, out_bytes))
        return mr_fail(MR_EINVAL, "%s: '%s' is not a size such as 4096, 64KiB or 1GiB", name, text);
    return 0;
}

int mr_parse_duration(const char *name, const char *text, uint64_t *out_ns)
{
    if (!read_scaled(text, time_units, out_ns))
        return mr_fail(MR_EINVAL, "%s: '%s' is not a time with a unit: us, ms, s or min", name,
                       text);
    return 0;
}

int mr_parse_flag(const char *name, const char *text, bool *out)
{
    int choice = *text ? mr_parse_choice(name, text, "false|true|no|yes|off|on|0|1") : 1;
    *out = choice % 2 == 1;
    return choice < 0 ? choice : 0;
}

int mr_parse_integer(const char *name, const char *text, int64_t least, int64_t most, int64_t *out)
{
    char *end;
    errno = 0;
    *out = strtoll(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    if (end == text || *end || errno)
        return mr_fail(MR_EINVAL, "%s: '%s' is not a whole number", name, text);
    if (*out < least || *out > most)
        return mr_fail(MR_EINVAL, "%s: %s is outside %" PRId64 " to %" PRId64, name, text, least,
                       most);
    return 0;
}

int mr_parse_real(const char *name, const char *text, double *out)
{
    char *end;
    *out = read_number(text, &end);
    if (end == text || *end || !isfinite(*out))
        return mr_fail(MR_EINVAL, "%s: '%s' is not a number", name, text);
    return 0;
}

int mr_parse_choice(const char *name, const char *text, const char *choices)
{
    const char *word = choices;
    for (int index = 0; *word; index++) {
        size_t length = strcspn(word, "|");
        if (length == strlen(text) && strncmp(word, text, length) == 0)
            return index;
        word += length + (word[length] != '\0');
    }
    return mr_fail(MR_EINVAL, "%s: '%s' is not one of %s", name, text, choices);
}

static bool read_cpus(const char *text, cpu_set_t *out)
{
    for (char *end; isdigit((unsigned char)*text); text = end + 1) {
        unsigned long first = strtoul(text, &end, 10), last = first;
        if (*end == '-' && isdigit((unsigned char)end[1]))
            last = strtoul(end + 1, &end, 10);
        if (last < first || last >= CPU_SETSIZE)
            return false;
        for (; first <= last; first++)
            CPU_SET(first, out);
        if (*end != ',')
            return *end == '\0';
    }
    return false;
}

int mr_parse_cpus(const char *text, cpu_set_t *out)
{
    CPU_ZERO(out);
    if (!read_cpus(text, out))
        return mr_fail(MR_EINVAL, "cpus: '%s' is not a list such as 2,4-7", text);
    return 0;
}

void mr_word_list_add(struct mr_word_list *list, const char *word)
{
    size_t used = strlen(list->text);
    snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? ", " : "", word);
}
