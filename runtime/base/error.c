#include "error.h"

#include <string.h>

static _Thread_local char described[MR_ERROR_BYTES];
static _Thread_local const char *latest = "no error";

void mr_describe_failure_v(const char *format, va_list arguments)
{
    char text[MR_ERROR_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    latest = memcpy(described, text, strlen(text) + 1);
}

void mr_describe_failure(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    mr_describe_failure_v(format, arguments);
    va_end(arguments);
}

void mr_name_failure(const char *message)
{
    latest = message;
}

const char *mr_strerror(int number)
{
    static _Thread_local char text[128];
    return strerror_r(number, text, sizeof text);
}

const char *mr_last_error(void)
{
    return latest;
}

const char *mr_version(void)
{
    return MR_VERSION;
}
