/* The application's log. */
#ifndef MILLRACE_RUNTIME_LOG_H
#define MILLRACE_RUNTIME_LOG_H

#include "error.h"

struct mr_log {
    void (*write)(void *context, const char *note); /* or NULL */
    void *context;
};

struct mr_settings;

/* Gives a line to the log. Any thread. */
void mr_note(const struct mr_settings *settings, const char *format, ...) MR_PRINTF(2);

#endif
