/* The cuda back end keeps the driver's rules, and leaves the caller's state as it was. */
#include "driver.h"
#include "suites.h"

#include <sys/wait.h>
#include <unistd.h>

static const struct mr_options on_cuda = {.struct_size = sizeof on_cuda,
                                          .backend = MR_BACKEND_CUDA,
                                          .lease_us = MR_OFF,
                                          .idle_us = MR_OFF,
                                          .ring_bytes = 4096};

struct ends {
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
};

static struct ends start(void)
{
    struct ends ends;
    assert_int_equal(mr_pipeline_create(&ends.pipeline, &on_cuda), 0);
    assert_int_equal(mr_writer_open(ends.pipeline, &ends.writer), 0);
    assert_int_equal(mr_reader_open(ends.pipeline, MR_READ_ON_DEVICE, &ends.reader), 0);
    assert_int_equal(mr_pipeline_start(ends.pipeline), 0);
    return ends;
}

static void send_and_borrow(struct ends ends, size_t size)
{
    static const char zeros[100000];
    struct mr_message result;
    assert_int_equal(mr_writer_send(ends.writer, zeros, size, WAIT_MS), 0);
    assert_int_equal(mr_reader_borrow(ends.reader, &result, 1, WAIT_MS), 1);
    assert_int_equal(result.size, size);
}

static void no_call_waits_for_a_kernel_or_changes_the_callers_context(void **state)
{
    CUcontext own = (CUcontext)state;
    mock_driver.offence = mock_driver.waited_in = NULL;
    cuCtxPushCurrent(own);
    struct ends resident = start(), visitor = start();
    send_and_borrow(visitor, 100000);
    assert_int_equal(mr_reader_release_after(visitor.reader, MR_ALL, NULL), 0);
    assert_int_equal(mr_stage_update(visitor.pipeline, 0, NULL), 0);
    mr_pipeline_destroy(visitor.pipeline);
    send_and_borrow(resident, 1);
    mr_pipeline_destroy(resident.pipeline);
    assert_ptr_equal(current_context(), own);
    assert_int_equal(current_capture_mode(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    cuCtxPopCurrent(&own);
    assert_null(mock_driver.offence);
    assert_null(mock_driver.waited_in);
    assert_int_equal(mock_driver.resources, 0);
}

static void slow_pinning_holds_up_no_writer_and_no_other_pipeline(void **state)
{
    static const char large[100000];
    struct mr_message result;
    (void)state;
    struct ends other = start(), ends = start();
    mock_driver.stalls_pinning = true;
    assert_int_equal(mr_writer_send(ends.writer, large, sizeof large, 0), 0);
    for (int looks = 0; !mock_driver.has_stalled; looks++)
        assert_true(looks < WAIT_MS && usleep(1000) == 0);
    assert_int_equal(mr_writer_send(ends.writer, "x", 1, 0), 0);
    assert_int_equal(mr_pipeline_pause(other.pipeline), 0); /* so that it needs a launch too */
    mr_pipeline_resume(other.pipeline);
    send_and_borrow(other, 1);
    assert_int_equal(mr_reader_borrow(ends.reader, &result, 1, 0), MR_EAGAIN);

    mock_driver.stalls_pinning = false;
    assert_int_equal(mr_reader_borrow(ends.reader, &result, 1, WAIT_MS), 1);
    assert_int_equal(result.size, sizeof large);
    assert_int_equal(mr_reader_borrow(ends.reader, &result, 1, WAIT_MS), 1);
    assert_int_equal(result.size, 1);
    mr_pipeline_destroy(ends.pipeline);
    mr_pipeline_destroy(other.pipeline);
    assert_null(mock_driver.offence);
    assert_int_equal(mock_driver.resources, 0);
}

static void pinning_that_waits_for_kernels_ends_although_the_lease_is_off(void **state)
{
    (void)state;
    struct ends ends = start();
    send_and_borrow(ends, 1);
    mock_driver.pins_after_kernels = true;
    send_and_borrow(ends, 100000);
    mock_driver.pins_after_kernels = false;
    mr_pipeline_destroy(ends.pipeline);
}

static void a_loan_waits_for_an_event_that_no_graph_has_captured(void **state)
{
    (void)state;
    struct CUstream_st stream = {.is_busy = true, .is_capturing = true};
    struct ends ends = start();
    for (int i = 0; i < 4; i++)
        send_and_borrow(ends, 1024);
    assert_int_equal(mr_reader_release_after(ends.reader, MR_ALL, &stream), MR_ESTATE);
    assert_non_null(strstr(mr_last_error(), "graph capture"));
    stream.is_capturing = false;
    assert_int_equal(mr_reader_release_after(ends.reader, 4, &stream), 0);
    assert_int_equal(mr_writer_send(ends.writer, "x", 1, 20), MR_EAGAIN);
    stream.is_busy = false;
    send_and_borrow(ends, 1024);
    mr_pipeline_destroy(ends.pipeline);
}

static void a_forked_child_is_told_why_it_has_no_gpu(void **state)
{
    (void)state;
    mr_pipeline_destroy(start().pipeline);
    int status;
    if (fork() == 0) {
        mr_pipeline *pipeline;
        bool is_refused = mr_pipeline_create(&pipeline, &on_cuda) == MR_EDEVICE;
        _exit(!is_refused || !strstr(mr_last_error(), "forked"));
    }
    wait(&status);
    assert_int_equal(status, 0);
}

int test_manners(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_call_waits_for_a_kernel_or_changes_the_callers_context),
        cmocka_unit_test(slow_pinning_holds_up_no_writer_and_no_other_pipeline),
        cmocka_unit_test(pinning_that_waits_for_kernels_ends_although_the_lease_is_off),
        cmocka_unit_test(a_loan_waits_for_an_event_that_no_graph_has_captured),
        cmocka_unit_test(a_forked_child_is_told_why_it_has_no_gpu),
    };
    machine_reset(1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
