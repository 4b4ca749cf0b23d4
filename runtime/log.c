#include "options.h"

#include <stdio.h>

void mr_note(const struct mr_settings *settings, const char *format, ...)
{
    if (!settings->log.write)
        return;
    char note[MR_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    settings->log.write(settings->log.context, note);
}
