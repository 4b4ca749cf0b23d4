#include "redact.h"

#include <stdlib.h>
#include <unistd.h>

#define TELLING_DIGITS 30 /* of a key's 40, since a paste may be cut short */
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyz_-"

static bool may_be_key(const char *text)
{
    if (strstr(text, ".key") || access(text, F_OK) == 0)
        return false;
    for (; *text; text++)
        if (strspn(text, MR_Z85_DIGITS) >= TELLING_DIGITS)
            return true;
    return false;
}

static bool takes_any_text(const char *name, size_t length, const struct mr_kind *const *kinds)
{
    for (; *kinds; kinds++)
        for (const char *const *option = (*kinds)->options; *option; option++)
            if (strncmp(*option, name, length) == 0 && !(*option)[length])
                return strncmp(name, "curve_", 6) != 0;
    return false;
}

char *mr_redact_keys(const char *spec, const struct mr_kind *const *kinds)
{
    char *copy = strdup(spec);
    if (!copy)
        return NULL;
    for (char *end = copy + mr_spec_field_length(copy); *end;) {
        char *name = end + 1;
        size_t length = strspn(name, NAME_LETTERS);
        char *value = name[length] == '=' ? name + length + 1 : name;
        end = name + mr_spec_field_length(name);
        char comma = *end;
        *end = '\0';
        bool must_hide = !takes_any_text(name, length, kinds) && may_be_key(value);
        *end = comma;
        if (must_hide)
            end = memmove(mempcpy(value, MR_REDACTED, strlen(MR_REDACTED)), end, strlen(end) + 1);
    }
    return copy;
}
