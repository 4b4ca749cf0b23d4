#include "cli.h"
#include "metrics.h"
#include "notes.h"
#include "progress.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

static void on_note(void *context, const char *note)
{
    (void)context;
    say("%s", note);
}

static int add_tee(mr_pipeline *pipeline, const char *nothing)
{
    (void)nothing;
    return mr_tee_add(pipeline);
}

/* Sources go last, so that a wrong stage or sink is found before any socket has taken a message. */
static int assemble(mr_pipeline *pipeline, const struct request *request)
{
    static int (*const add[])(mr_pipeline *, const char *) = {
        [SOURCE] = mr_source_open,
        [STAGE] = mr_stage_add,
        [BRANCH] = mr_branch_add,
        [TEE] = add_tee,
        [SERVER] = mr_serve_open,
        [SINK] = mr_sink_open,
        [DEAD_LETTERS] = mr_dead_letter_open,
    };
    int rc = 0;
    for (int takes_sources = false; takes_sources <= true; takes_sources++)
        for (size_t i = 0; i < request->spec_count && rc == 0; i++)
            if (takes_messages_in(request->specs[i]) == takes_sources)
                rc = add[request->specs[i].role](pipeline, request->specs[i].text);
    return rc;
}

static bool is_on_cpu(const mr_pipeline *pipeline)
{
    return strcmp(mr_pipeline_backend(pipeline), "cpu") == 0;
}

static enum status run_to_end(mr_pipeline *pipeline, const struct request *request)
{
    summary_begin(pipeline, request->summary_path);
    reload_begin(pipeline, request);
    metrics_begin(pipeline);
    say("ready on %s (%s)", mr_pipeline_backend(pipeline), mr_pipeline_backend_detail(pipeline));
    service_begin(pipeline);
    char failure[4096] = "";
    int rc = progress_wait(pipeline);
    if (rc < 0 && rc != MR_ELOST)
        snprintf(failure, sizeof failure, "%s", mr_last_error());
    service_end();
    reload_take_stop_signals(true);
    enum status status = summarise(pipeline, *failure ? failure : NULL, request->summary_path);
    reload_take_stop_signals(false);
    struct mr_counters counters = {.struct_size = sizeof counters};
    /* Only the end of the process removes a stage that never returns. */
    mr_pipeline_counters(pipeline, &counters);
    if (*failure && (counters.resident || (rc == MR_EDEVICE && is_on_cpu(pipeline)))) {
        notes_end();
        exit_past_stage(status);
    }
    reload_end();
    return status;
}

static enum status run_pipeline(const struct request *request)
{
    struct mr_options options = request->options;
    options.log = on_note;
    mr_pipeline *pipeline = NULL;
    enum status status = WRONG_CALL;
    if (mr_pipeline_create(&pipeline, &options) < 0)
        goto refuse;
    if (!check_cpus(options.cpus))
        goto out;
    if (assemble(pipeline, request) < 0)
        goto refuse;
    stop_begin(pipeline, request);
    if (mr_pipeline_start(pipeline) < 0)
        goto refuse;
    status = run_to_end(pipeline, request);
    goto out;
refuse:
    say("%s", mr_last_error());
out:
    stop_end();
    metrics_close();
    mr_pipeline_destroy(pipeline);
    return status;
}

enum status run(const struct request *request)
{
    reload_prepare();
    crash_prepare();
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (!check_order(request) || !check_files(request) || !notes_begin())
        return WRONG_CALL;
    raise_descriptor_limit();
    enum status status =
        metrics_open(request->metrics_address) ? run_pipeline(request) : WRONG_CALL;
    if (!notes_end())
        _exit(status);
    return status;
}
