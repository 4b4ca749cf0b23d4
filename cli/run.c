#include "cli.h"
#include "metrics.h"
#include "progress.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

/* timeout(1) signals its child and then its group. That is one request, not two. */
#define ECHO_NS 20000000

static mr_pipeline *_Atomic running;
static _Atomic int64_t first_signal_ns;
static atomic_int first_signal;

static void on_signal(int number)
{
    static const char note[] = "millrace: draining; a second signal aborts\n";
    mr_pipeline *pipeline = running;
    if (!pipeline)
        return;
    int saved_errno = errno;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t now_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec, never = 0;
    if (atomic_compare_exchange_strong(&first_signal_ns, &never, now_ns)) {
        first_signal = number;
        mr_pipeline_stop(pipeline, MR_DRAIN);
        progress_erase();
        (void)!write(STDERR_FILENO, note, sizeof note - 1);
    } else if (number != first_signal || now_ns - first_signal_ns > ECHO_NS) {
        mr_pipeline_stop(pipeline, MR_ABORT);
    }
    errno = saved_errno;
}

static void catch_signals(mr_pipeline *pipeline)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
#ifdef __SANITIZE_THREAD__
    usleep(0); /* TSan can lose a signal that comes during a thread's first blocking call */
#endif
    running = pipeline;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static void on_note(void *context, const char *note)
{
    (void)context;
    say("%s", note);
}

/* Sources go last, so that a wrong stage or sink is found before any socket has taken a message. */
static int assemble(mr_pipeline *pipeline, const struct request *request)
{
    static int (*const add[])(mr_pipeline *, const char *) = {
        [SOURCE] = mr_source_open, [STAGE] = mr_stage_add, [BRANCH] = mr_branch_add,
        [SERVER] = mr_serve_open,  [SINK] = mr_sink_open,  [DEAD_LETTERS] = mr_dead_letter_open,
    };
    int rc = 0;
    for (int takes_sources = false; takes_sources <= true; takes_sources++)
        for (size_t i = 0; i < request->spec_count && rc == 0; i++)
            if (takes_messages_in(request->specs[i]) == takes_sources)
                rc = add[request->specs[i].role](pipeline, request->specs[i].text);
    return rc;
}

static enum status see_through(mr_pipeline *pipeline, const struct request *request)
{
    reload_begin(pipeline, request);
    metrics_begin(pipeline);
    say("ready on %s (%s)", mr_pipeline_backend(pipeline), mr_pipeline_backend_detail(pipeline));
    service_begin(pipeline);
    char failure[4096] = "";
    int rc = progress_wait(pipeline);
    if (rc < 0 && rc != MR_ELOST)
        snprintf(failure, sizeof failure, "%s", mr_last_error());
    service_end();
    enum status status = summarise(pipeline, *failure ? failure : NULL, request->summary_path);
    struct mr_counters counters = {.struct_size = sizeof counters};
    /* Only the end of the process removes a stage that never returns. */
    if (*failure && mr_pipeline_counters(pipeline, &counters) == 0 && counters.resident)
        _exit(status);
    reload_end();
    return status;
}

enum status run(const struct request *request)
{
    struct mr_options options = request->options;
    options.log = on_note;
    reload_prepare();
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (!check_files(request) || !metrics_open(request->metrics_address))
        return WRONG_CALL;
    mr_pipeline *pipeline;
    int rc = mr_pipeline_create(&pipeline, &options);
    rc = rc < 0 ? rc : assemble(pipeline, request);
    if (rc == 0) {
        catch_signals(pipeline);
        rc = mr_pipeline_start(pipeline);
    }
    if (rc < 0)
        say("%s", mr_last_error());
    enum status status = rc < 0 ? WRONG_CALL : see_through(pipeline, request);
    running = NULL;
    metrics_close();
    mr_pipeline_destroy(pipeline);
    return status;
}
