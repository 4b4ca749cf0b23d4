/* SIGINT and SIGTERM. The first drains the run, and the second aborts it. */
#include "cli.h"
#include "notes.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

/* timeout(1) signals its child and then its group. That is one request, not two. */
#define REPEAT_NS 20000000
#define DEFAULT_STOP_TIMEOUT_MS 5000
#define SPARE_S 3 /* for the files' last writes, the summary and the notes */

static mr_pipeline *_Atomic running;
static _Atomic int64_t first_signal_ns;
static atomic_int first_signal;
static atomic_bool is_aborting;
static unsigned abort_limit_s;

static void give_up(int number)
{
    (void)number;
    _exit(FAILED);
}

static void on_signal(int number)
{
    int saved_errno = errno;
    mr_pipeline *pipeline = running;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t now_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec, never = 0;
    if (atomic_compare_exchange_strong(&first_signal_ns, &never, now_ns)) {
        first_signal = number;
        if (pipeline) {
            /* In this order, whoever reads the note knows that the sources see the stop. */
            mr_pipeline_stop(pipeline, MR_DRAIN);
            notes_announce("millrace: draining; a second signal aborts\n");
        }
    } else if ((number != first_signal || now_ns - first_signal_ns > REPEAT_NS) &&
               !atomic_exchange(&is_aborting, true)) {
        /* An abort cannot interrupt a system call, such as a write to a mount that hangs. */
        signal(SIGALRM, give_up);
        alarm(abort_limit_s);
        if (pipeline)
            mr_pipeline_stop(pipeline, MR_ABORT);
    }
    errno = saved_errno;
}

/* The stages have one stop time-out to leave, and dead letters then have another. */
static unsigned abort_seconds(const struct request *request)
{
    uint32_t given_ms = request->options.stop_timeout_ms;
    unsigned timeout_s = ((given_ms ? given_ms : DEFAULT_STOP_TIMEOUT_MS) - 1) / 1000 + 1;
    for (size_t i = 0; i < request->spec_count; i++)
        if (request->specs[i].role == DEAD_LETTERS)
            return 2 * timeout_s + SPARE_S;
    return timeout_s + SPARE_S;
}

void stop_begin(mr_pipeline *pipeline, const struct request *request)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
#ifdef __SANITIZE_THREAD__
    usleep(0); /* TSan can lose a signal that comes during a thread's first blocking call */
#endif
    abort_limit_s = abort_seconds(request);
    running = pipeline;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

void stop_end(void)
{
    running = NULL;
}
