/* A GPU that stops running the kernels, and then faults. It makes files in the current folder. */
#include "driver.h"

#include <runtime/backend/cuda/driver.h>
#include <tests/support.h>

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static _Atomic enum { WELL, BUSY, FAULTED } condition;
static atomic_int queued;

static CUresult launch(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                       unsigned threads, unsigned height, unsigned width, unsigned workspace_bytes,
                       CUstream stream, void **arguments, void **extra)
{
    if (condition == WELL)
        return cuLaunchKernel(function, blocks, rows, layers, threads, height, width,
                              workspace_bytes, stream, arguments, extra);
    queued++;
    return condition == BUSY ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

static CUresult query(CUstream stream)
{
    if (condition == WELL)
        return cuStreamQuery(stream);
    return condition == BUSY ? CUDA_ERROR_NOT_READY : CUDA_ERROR_LAUNCH_FAILED;
}

struct ends {
    mr_pipeline *pipeline;
    mr_writer *writers[2];
    mr_reader *reader;
};

static void send_text(mr_writer *writer, const char *text)
{
    assert_int_equal(mr_writer_send(writer, text, strlen(text), WAIT_MS), 0);
}

/* One message gets through, to a pipe that nobody reads yet. Three more meet a device that runs
 * nothing. */
static struct ends jam(void)
{
    const struct mr_options options = {sizeof options, MR_BACKEND_CUDA,
                                       .stop_timeout_ms = 10 * WAIT_MS, .ring_bytes = 4096};
    struct ends ends;
    struct mr_message result;
    machine_reset(1);
    condition = WELL;
    queued = 0;
    assert_int_equal(mr_pipeline_create(&ends.pipeline, &options), 0);
    mr_driver.cuLaunchKernel = launch;
    mr_driver.cuStreamQuery = query;
    for (int i = 0; i < 2; i++)
        assert_int_equal(mr_writer_open(ends.pipeline, &ends.writers[i]), 0);
    assert_int_equal(mr_stage_add(ends.pipeline, "pass"), 0);
    assert_int_equal(mr_stage_add(ends.pipeline, "pass,part=0"), 0);
    assert_int_equal(mr_reader_open(ends.pipeline, 0, &ends.reader), 0);
    unlink("dead"); /* to which dead letters are appended */
    assert_int_equal(mr_dead_letter_open(ends.pipeline, "lines:dead"), 0);
    unlink("pipe");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_int_equal(mr_sink_open(ends.pipeline, "lines:pipe"), 0);
    assert_int_equal(mr_pipeline_start(ends.pipeline), 0);
    send_text(ends.writers[0], "through");
    assert_int_equal(mr_reader_borrow(ends.reader, &result, 1, WAIT_MS), 1);
    mr_reader_release(ends.reader);
    assert_int_equal(mr_pipeline_pause(ends.pipeline), 0);
    condition = BUSY;
    send_text(ends.writers[0], "a1");
    send_text(ends.writers[0], "a2");
    send_text(ends.writers[1], "b0");
    mr_pipeline_resume(ends.pipeline);
    return ends;
}

static struct mr_health await_stall_of_device(mr_pipeline *pipeline)
{
    struct mr_health health = {.struct_size = sizeof health};
    for (int looks = 0;
         mr_pipeline_health(pipeline, &health) < 0 || health.bottleneck != MR_AT_DEVICE; looks++) {
        assert_true(looks < WAIT_MS);
        usleep(1000);
    }
    return health;
}

/* Valid until the next call. */
static const char *contents_of(const char *path)
{
    static char text[64];
    FILE *file = fopen(path, "re");
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

static void check_counts(const mr_pipeline *pipeline)
{
    struct mr_counters counts = {.struct_size = sizeof counts};
    struct mr_sink_counters dead = {.struct_size = sizeof dead};
    assert_int_equal(mr_pipeline_counters(pipeline, &counts), 0);
    assert_true(counts.accepted == 4 && counts.passed == 1 && counts.dropped == 3);
    assert_int_equal(mr_sink_counters(pipeline, 1, &dead), 0);
    assert_true(dead.sent == 3 && dead.dropped == 0);
    const char *found = contents_of("dead");
    assert_int_equal(strlen(found), 9);
    assert_true(strstr(found, "a1\na2\n") && strstr(found, "b0\n"));
}

static void a_gpu_that_runs_nothing_is_named_and_its_fault_loses_no_message(void **state)
{
    (void)state;
    struct ends ends = jam();
    struct mr_health health = await_stall_of_device(ends.pipeline);
    assert_true(queued > 0);
    assert_int_equal(health.state, MR_STATE_STALLED);
    assert_string_equal(health.text,
                        "the GPU is not scheduling the kernels, which are waiting to start");

    condition = FAULTED;
    struct mr_message result;
    assert_int_equal(mr_reader_borrow(ends.reader, &result, 1, WAIT_MS), MR_EDEVICE);
    assert_string_equal(contents_of("pipe"), "through\n");
    assert_int_equal(mr_pipeline_wait(ends.pipeline, WAIT_MS), MR_EDEVICE);
    const char *rest = strstr(mr_last_error(), "(CUDA error 719)");
    assert_non_null(rest);
    assert_string_equal(rest, "(CUDA error 719); the stages were 'pass', 'pass'; 3 in "
                              "flight: messages from number 1 to 2 of source 0, message number 0 "
                              "of source 1");
    assert_int_equal(mr_writer_send(ends.writers[0], "late", 4, WAIT_MS), MR_ECLOSED);
    assert_int_equal(mr_pipeline_health(ends.pipeline, &health), 0);
    assert_true(health.state == MR_STATE_FAILED && strstr(health.text, "3 in flight"));
    check_counts(ends.pipeline);
    mr_pipeline_destroy(ends.pipeline);
    assert_int_equal(mock_driver.resources, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_that_runs_nothing_is_named_and_its_fault_loses_no_message),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
