#include "scenario.h"

#include <stdio.h>
#include <time.h>

#define NAP_NS 200000

unsigned peer_port, noted_port;

static int add_spec(mr_pipeline *pipeline, const char *marked)
{
    static const char marks[] = "<|/>!=";
    static int (*const add[])(mr_pipeline *, const char *) = {mr_source_open,      mr_stage_add,
                                                              mr_branch_add,       mr_sink_open,
                                                              mr_dead_letter_open, mr_serve_open};
    const char *spec = marked + 1, *port = strstr(spec, "PORT");
    char filled[128];
    if (port)
        snprintf(filled, sizeof filled, "%.*s%u%s", (int)(port - spec), spec, peer_port,
                 port + strlen("PORT"));
    return add[strchr(marks, *marked) - marks](pipeline, port ? filled : spec);
}

int add_specs(mr_pipeline *pipeline, const struct scenario *scenario)
{
    int rc = 0;
    for (const char *const *spec = scenario->specs; rc == 0 && *spec; spec++)
        rc = add_spec(pipeline, *spec);
    return rc;
}

int start(mr_pipeline *pipeline, const struct scenario *scenario)
{
    int rc = add_specs(pipeline, scenario);
    return rc < 0 ? rc : mr_pipeline_start(pipeline);
}

int stop(mr_pipeline *pipeline, enum mr_stop how, int rc)
{
    mr_pipeline_stop(pipeline, how);
    return rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
}

int run_to_end(mr_pipeline *pipeline, const struct scenario *scenario)
{
    int rc = start(pipeline, scenario);
    return rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
}

int start_and_abort(mr_pipeline *pipeline, const struct scenario *scenario)
{
    return stop(pipeline, MR_ABORT, start(pipeline, scenario));
}

void nap_or_fail(int looks)
{
    assert_true(looks < WAIT_MS * (1000000 / NAP_NS));
    nanosleep(&(struct timespec){0, NAP_NS}, NULL);
}
