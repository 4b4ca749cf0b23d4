/* What the command itself writes, as against the stream's data. */
#include "cli.h"
#include "notes.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

#define SHOWN_BYTES sizeof "\\x00"

/* Spells the character at `c` in `out`, and returns the next one. */
static const char *spell(const char *c, char out[SHOWN_BYTES])
{
    const unsigned char *byte = (const unsigned char *)c;
    bool is_upper = byte[0] == 0xc2 && byte[1] >= 0x80 && byte[1] < 0xa0; /* C1, in UTF-8 */
    byte += is_upper;
    if (is_upper || (*byte < ' ' && *byte != '\t') || *byte == 0x7f) {
        snprintf(out, SHOWN_BYTES, "\\x%02x", *byte);
    } else {
        out[0] = *c;
        out[1] = '\0';
    }
    return (const char *)byte + 1;
}

void write_safely(FILE *to, const char *text, size_t size)
{
    for (const char *end = text + strnlen(text, size); text < end;) {
        char shown[SHOWN_BYTES];
        text = spell(text, shown);
        fputs(shown, to);
    }
}

/* It allocates nothing, since the note may be that there is no memory. */
void say(const char *format, ...)
{
    char text[8192], line[SHOWN_BYTES * sizeof text], *end = stpcpy(line, "millrace: ");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (const char *c = text; *c; end += strlen(end)) {
        if (*c == '\n') {
            memcpy(end, "\n  ", sizeof "\n  ");
            c++;
        } else {
            c = spell(c, end);
        }
    }
    memcpy(end, "\n", sizeof "\n");
    notes_put(line);
}

int name_length(const char *spec)
{
    const char *end = spec;
    for (; *end && *end != ','; end++)
        end += end[0] == '\\' && end[1] == ',';
    return (int)(end - spec);
}

enum status flush_output(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return CLEAN;
    say("cannot write to standard output: %s", strerror(errno));
    return FAILED;
}
