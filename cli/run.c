#include "cli.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static mr_pipeline *_Atomic running;
static atomic_uint signal_count;

static void on_signal(int number)
{
    (void)number;
    mr_pipeline *pipeline = running;
    if (pipeline)
        mr_pipeline_stop(pipeline, signal_count++ ? MR_ABORT : MR_DRAIN);
}

static void catch_signals(mr_pipeline *pipeline)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    running = pipeline;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static void on_note(void *context, const char *note)
{
    (void)context;
    say("%s", note);
}

/* Stages go first, so that a wrong one is found before any socket has taken a message. */
static int assemble(mr_pipeline *pipeline, const struct request *request)
{
    static const struct {
        enum role role;
        int (*add)(mr_pipeline *, const char *);
    } order[] = {{STAGE, mr_stage_add}, {SINK, mr_sink_open}, {SOURCE, mr_source_open}};
    int rc = 0;
    for (size_t step = 0; step < sizeof order / sizeof *order; step++)
        for (size_t i = 0; i < request->spec_count && rc == 0; i++)
            if (request->specs[i].role == order[step].role)
                rc = order[step].add(pipeline, request->specs[i].text);
    return rc;
}

static enum status see_through(mr_pipeline *pipeline, const struct request *request)
{
    say("ready on %s (%s)", mr_pipeline_backend(pipeline), mr_pipeline_backend_detail(pipeline));
    char failure[4096] = "";
    if (mr_pipeline_wait(pipeline, MR_FOREVER) < 0)
        snprintf(failure, sizeof failure, "%s", mr_last_error());
    enum status status = summarise(pipeline, *failure ? failure : NULL, request->summary_path);
    struct mr_counters counters = {.struct_size = sizeof counters};
    /* Only the end of the process removes a stage that never returns. */
    if (*failure && mr_pipeline_counters(pipeline, &counters) == 0 && counters.resident)
        _exit(status);
    return status;
}

enum status run(const struct request *request)
{
    struct mr_options options = request->options;
    options.log = on_note;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (!check_summary_path(request))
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
    mr_pipeline_destroy(pipeline);
    return status;
}
