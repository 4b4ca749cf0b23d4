/* The calls that put a pipeline together, before its start, and one that asks what suits it. */
#include "pipeline.h"

#include <runtime/endpoint/kinds.h>
#include <runtime/queue/mailbox.h>
#include <runtime/queue/reader.h>

extern const struct mr_kind mr_router_server, mr_shm_server;

const struct mr_kind *const mr_server_kinds[] = {&mr_router_server, &mr_shm_server, NULL};

int mr_stage_register(mr_pipeline *pipeline, const struct mr_stage *stage)
{
    return mr_stages_register(&pipeline->stages, stage);
}

int mr_stage_add(mr_pipeline *pipeline, const char *spec)
{
    return mr_stages_add(&pipeline->stages, spec);
}

int mr_branch_add(mr_pipeline *pipeline, const char *test)
{
    return mr_stages_add_branch(&pipeline->stages, test);
}

int mr_tee_add(mr_pipeline *pipeline)
{
    return mr_stages_add_tee(&pipeline->stages);
}

int mr_source_open(mr_pipeline *pipeline, const char *spec)
{
    return mr_ingress_open(&pipeline->endpoints, spec);
}

int mr_sink_open(mr_pipeline *pipeline, const char *spec)
{
    return mr_egress_open(&pipeline->endpoints, spec);
}

int mr_dead_letter_open(mr_pipeline *pipeline, const char *spec)
{
    return mr_egress_open_dead_letters(&pipeline->endpoints, spec);
}

int mr_serve_open(mr_pipeline *pipeline, const char *spec)
{
    return mr_endpoint_open(&pipeline->endpoints, mr_server_kinds, spec);
}

int mr_writer_open(mr_pipeline *pipeline, mr_writer **out)
{
    int rc = mr_run_require_unstarted(&pipeline->run, "a source");
    if (rc < 0)
        return rc;
    return mr_writer_make(&pipeline->path, out);
}

int mr_writer_check_shape(const mr_writer *writer, const uint64_t *shape, size_t axis_count)
{
    int rc = mr_run_require_started(writer->path->run, "checking a shape");
    if (rc < 0)
        return rc;
    return mr_stages_check_shape(writer->path->stages, shape, axis_count);
}

int mr_reader_open(mr_pipeline *pipeline, unsigned what, mr_reader **out)
{
    int rc = mr_run_require_unstarted(&pipeline->run, "a sink");
    if (rc == 0 && pipeline->shm_client && what < MR_READ_DEAD_LETTERS && what & MR_READ_ON_DEVICE)
        rc = mr_shm_client_open_device(pipeline->shm_client);
    if (rc < 0)
        return rc;
    return mr_reader_make(&pipeline->path, what, out);
}

int mr_client_open(mr_pipeline *pipeline, size_t max_bytes, mr_client **out)
{
    int rc = mr_run_require_unstarted(&pipeline->run, "a client");
    if (rc == 0)
        rc = mr_run_require_own_kernels(&pipeline->run, "a client's mailbox");
    if (rc < 0)
        return rc;
    return mr_mailbox_make(&pipeline->path, max_bytes, out);
}
