/* The calls that only the command makes. */
#include "wrap.h"

#include <microhttpd.h>
#include <millrace/millrace.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* clang-format off */
WRAP_CALL(isatty, int, (int a), (a), 0, EIO)
WRAP_CALL(tcgetpgrp, pid_t, (int a), (a), -1, EIO)
WRAP_CALL(setrlimit, int, (int a, void *b), (a, b), -1, EPERM)
WRAP_CALL(sd_notify, int, (int a, void *b), (a, b), -ENOBUFS, ENOBUFS)
WRAP_CALL(sd_watchdog_enabled, int, (int a, void *b), (a, b), -EINVAL, EINVAL)
WRAP_CALL(MHD_create_response_from_buffer, void *, (size_t a, void *b, int c), (a, b, c), NULL, ENOMEM)
WRAP_CALL(MHD_add_response_header, int, (void *a, void *b, void *c), (a, b, c), MHD_NO, ENOMEM)
WRAP_CALL(MHD_queue_response, int, (void *a, unsigned b, void *c), (a, b, c), MHD_NO, ENOMEM)
/* clang-format on */

WRAP(sd_notifyf, int, (int unsets, const char *format, ...))
{
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return FAILS(sd_notifyf, ENOBUFS) ? -ENOBUFS : __real_sd_notify(unsets, text);
}

/* It fails before it has taken the listening socket over. */
WRAP(MHD_start_daemon, struct MHD_Daemon *,
     (unsigned flags, uint16_t port, MHD_AcceptPolicyCallback admit, void *admit_context,
      MHD_AccessHandlerCallback answer, void *context, ...))
{
    va_list options;
    va_start(options, context);
    struct MHD_Daemon *daemon =
        FAILS(MHD_start_daemon, EMFILE)
            ? NULL
            : MHD_start_daemon_va(flags, port, admit, admit_context, answer, context, options);
    va_end(options);
    return daemon;
}

/* ---- No time passes in a sweep ---- */

WRAP(usleep, int, (useconds_t pause))
{
    (void)pause;
    return 0;
}

/* The main thread's first timed wait runs out once the pipeline has ended, so progress is shown. */
WRAP(mr_pipeline_wait, int, (mr_pipeline * pipeline, int timeout_ms))
{
    static bool has_run_out;
    if (timeout_ms < 0 || gettid() != getpid() || has_run_out)
        return __real_mr_pipeline_wait(pipeline, timeout_ms);
    has_run_out = true;
    __real_mr_pipeline_wait(pipeline, MR_FOREVER);
    return MR_EAGAIN;
}
