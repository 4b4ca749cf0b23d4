/* An application's own writers and readers, on the mock's GPUs where there is one. */
#include "scenario.h"

#include <runtime/base/error.h>

#include <sched.h>
#include <stdio.h>

#ifdef HAS_MOCK
#define BEST MR_BACKEND_CUDA
#define DEALT_TO "all"
#else
#define BEST MR_BACKEND_CPU
#define DEALT_TO "0,1"
#endif

static int embedded(mr_pipeline *pipeline, const struct scenario *scenario)
{
    static const char large[5000] = "WARN";
    mr_writer *writer;
    mr_reader *reader;
    mr_client *client;
    struct mr_message result = {0};
    int rc = mr_writer_open(pipeline, &writer);
    if (rc >= 0)
        rc = mr_client_open(pipeline, 64, &client);
    if (rc >= 0)
        rc = add_specs(pipeline, scenario);
    if (rc >= 0)
        rc = mr_reader_open(pipeline, MR_READ_ON_DEVICE, &reader);
    if (rc >= 0)
        rc = mr_pipeline_start(pipeline);
    if (rc >= 0)
        rc = mr_stage_update(pipeline, 0, NULL);
    if (rc >= 0)
        rc = mr_writer_send(writer, large, sizeof large, WAIT_MS);
    if (rc >= 0)
        rc = mr_reader_borrow(reader, &result, 1, WAIT_MS);
    if (rc > 0 && (result.size != sizeof large || memcmp(result.data, large, sizeof large) != 0))
        return WRONG;
    if (rc >= 0)
        rc = mr_reader_release_after(reader, 1, NULL);
    return stop(pipeline, MR_DRAIN, rc);
}

/* The same block of the pool goes to each of two devices. */
static int dealt(mr_pipeline *pipeline, const struct scenario *scenario)
{
    static const char large[5000] = "WARN";
    mr_writer *writer;
    mr_reader *reader;
    int rc = mr_writer_open(pipeline, &writer);
    if (rc >= 0)
        rc = mr_reader_open(pipeline, MR_READ_OUTPUTS, &reader);
    if (rc >= 0)
        rc = start(pipeline, scenario);
    for (int i = 0; i < 2 && rc >= 0; i++) {
        struct mr_message result = {0};
        rc = mr_writer_send(writer, large, sizeof large, WAIT_MS);
        if (rc >= 0)
            rc = mr_reader_borrow(reader, &result, 1, WAIT_MS);
        if (rc > 0 && result.size != sizeof large)
            return WRONG;
        mr_reader_release(reader);
    }
    return stop(pipeline, MR_DRAIN, rc);
}

/* The second message needs more of the pool pinned, while the first is still in it. */
static int growing(mr_pipeline *pipeline, const struct scenario *scenario)
{
    static char large[5 * MIB]; /* over half of what is pinned at a time */
    mr_writer *writer;
    mr_reader *reader;
    int rc = mr_writer_open(pipeline, &writer);
    if (rc >= 0)
        rc = mr_reader_open(pipeline, MR_READ_OUTPUTS, &reader);
    if (rc >= 0)
        rc = start(pipeline, scenario);
    for (char mark = 1; mark <= 2 && rc >= 0; mark++) {
        struct mr_message result = {0};
        large[0] = large[sizeof large - 1] = mark;
        rc = mr_writer_send(writer, large, sizeof large, WAIT_MS);
        if (rc >= 0)
            rc = mr_reader_borrow(reader, &result, 1, WAIT_MS);
        if (rc > 0 && (result.size != sizeof large || memcmp(result.data, large, result.size) != 0))
            return WRONG;
    }
    if (rc >= 0)
        mr_reader_release(reader);
    return stop(pipeline, MR_DRAIN, rc);
}

/* A server, and a pipeline that attaches to it and borrows on the device. */
static int shared(mr_pipeline *server, const struct scenario *scenario)
{
    const struct mr_options options = {sizeof options, .attach = "shm:socket"};
    mr_pipeline *client = NULL;
    mr_writer *writer;
    mr_reader *reader;
    struct mr_message result = {0};
    int rc = start(server, scenario);
    bool has_server = rc == 0;
    if (rc >= 0)
        rc = mr_pipeline_create(&client, &options);
    if (rc >= 0)
        rc = mr_writer_open(client, &writer);
    if (rc >= 0)
        rc = mr_reader_open(client, MR_READ_ON_DEVICE, &reader);
    if (rc >= 0)
        rc = mr_pipeline_start(client);
    if (rc >= 0)
        rc = mr_writer_send(writer, "WARN", 4, WAIT_MS);
    if (rc >= 0)
        rc = mr_reader_borrow(reader, &result, 1, WAIT_MS);
    bool is_wrong = rc > 0 && (result.size != 4 || memcmp(result.data, "WARN", 4) != 0);
    char message[MR_ERROR_BYTES];
    snprintf(message, sizeof message, "%s", mr_last_error());
    mr_pipeline_destroy(client);
    if (is_wrong)
        return WRONG;
    if (rc < 0) { /* a server that has failed may be gone before the client can ask it why */
        bool has_failed = has_server && stop(server, MR_ABORT, 0) < 0;
        return mr_fail(rc, "%s%s%s", message, has_failed ? "; " : "",
                       has_failed ? mr_last_error() : "");
    }
    return stop(server, MR_DRAIN, 0);
}

/* Threads run where they were asked to, or not at all. */
static int pinned(mr_pipeline *unpinned, const struct scenario *scenario)
{
    char cpus[16], message[MR_ERROR_BYTES];
    snprintf(cpus, sizeof cpus, "%d", sched_getcpu());
    const struct mr_options options = {sizeof options, MR_BACKEND_CPU, .ring_bytes = 4096,
                                       .cpus = cpus};
    mr_pipeline *pipeline;
    (void)unpinned;
    int rc = mr_pipeline_create(&pipeline, &options);
    if (rc >= 0)
        rc = start_and_abort(pipeline, scenario);
    /* An abort does not wait for a launch that the launcher has begun, and a pause does. */
    if (rc >= 0)
        rc = mr_pipeline_pause(pipeline);
    if (rc >= 0)
        rc = mr_pipeline_wait(pipeline, 0);
    snprintf(message, sizeof message, "%s", mr_last_error());
    mr_pipeline_destroy(pipeline);
    return rc < 0 ? mr_fail(rc, "%s", message) : strike_victim() ? WRONG : 0;
}

const struct scenario embedded_scenarios[] = {
    {"embedded", embedded, .specs = {"|match:patterns"}},
#ifdef HAS_MOCK
    {"embedded on a GPU", embedded, {"|match:patterns"}, .options.backend = BEST},
#endif
    {"dealt", dealt, .options = {.backend = BEST, .device = DEALT_TO}},
    {"a pool that grows", growing, .options.backend = BEST,
     .only = " mmap madvise reallocarray pthread_create cuMemHostRegister "},
    {"shared", shared, {"=shm:socket,max_message=100"}, .options.backend = BEST},
    {"pinned", pinned, {"<lines:empty", ">lines:out"}, .only = " pthread_attr_setaffinity_np "},
    {0},
};
