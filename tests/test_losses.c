/* What mr_pipeline_wait(), the list of losses and the health say of a run. */
#include "stages/fickle.h"
#include "support.h"

#include <runtime/endpoint/window.h>

#include <millrace/format.h>

#include <math.h>
#include <stdio.h>

static void write_mood(struct rig rig, enum fickle_mood mood)
{
    ok(mr_writer_write(rig.writer, &(struct mr_message){"data", 4, .tag = mood}, 1, WAIT_MS));
}

static struct mr_health await_state(mr_pipeline *pipeline, enum mr_state state)
{
    struct mr_health health = {.struct_size = sizeof health};
    for (int ms = 0; ok(mr_pipeline_health(pipeline, &health)), health.state != state; ms++) {
        assert_true(ms < WAIT_MS);
        nap_us(1000);
    }
    return health;
}

static void a_failed_message_that_nobody_hears_of_is_a_loss(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "fickle", MR_READ_OUTPUTS);
    struct mr_loss loss = {.struct_size = sizeof loss};
    assert_fails(mr_pipeline_loss(rig.pipeline, 0, &loss), MR_EINVAL, "the run has 0");
    write_mood(rig, FICKLE_FAIL);
    write_mood(rig, FICKLE_KEEP);
    borrow_one(rig.reader);
    assert_non_null(strstr(await_state(rig.pipeline, MR_STATE_DEGRADED).text, "failed messages"));

    write_mood(rig, FICKLE_FAIL); /* which the reader does not reach */
    mr_writer_close(rig.writer);
    assert_fails(mr_pipeline_wait(rig.pipeline, WAIT_MS), MR_ELOST, "the stages: lost 2");
    ok(mr_pipeline_loss(rig.pipeline, 0, &loss));
    assert_int_equal(loss.count, 2);
    assert_fails(mr_pipeline_loss(rig.pipeline, 1, &loss), MR_EINVAL, "the run has 1");
    rig_end(rig);
}

static void what_the_program_is_told_of_is_no_loss(void **state)
{
    (void)state;
    static const unsigned kinds[] = {MR_READ_VERDICTS, MR_READ_DEAD_LETTERS};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        struct rig rig = rig_start((struct mr_options){.max_message_bytes = 4}, "fickle", kinds[i]);
        assert_fails(mr_writer_send(rig.writer, "too big", 7, WAIT_MS), MR_ETOOBIG, "limit");
        write_mood(rig, FICKLE_FAIL);
        mr_writer_close(rig.writer);
        ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
        struct mr_counters counts = rig_end(rig);
        assert_true(counts.failed == 1 && counts.refused == 1);
    }
}

static void what_a_source_refuses_is_a_loss(void **state)
{
    (void)state;
    static const char text[] = "one\nfar too long\ntwo\n";
    char spec[256];
    snprintf(spec, sizeof spec, "lines:%s,full=block", file_of(text, strlen(text)));
    mr_pipeline *pipeline = pipeline_of((struct mr_options){.max_message_bytes = 4}, "");
    ok(mr_source_open(pipeline, spec));
    ok(mr_sink_open(pipeline, "lines:/dev/null"));
    ok(mr_pipeline_start(pipeline));
    assert_fails(mr_pipeline_wait(pipeline, WAIT_MS), MR_ELOST, "lost 1: refused line 2");
    assert_null(strstr(mr_last_error(), "full="));
    struct mr_source_counters source = {.struct_size = sizeof source};
    ok(mr_source_counters(pipeline, 0, &source));
    assert_true(source.accepted == 2 && source.refused == 1 && source.is_finite &&
                source.has_ended);
    mr_pipeline_destroy(pipeline);
}

static void a_writers_format_is_checked_and_reaches_the_reader(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){0}, "pass", 0);
    struct mr_format format = {.element = MR_CI16, .sample_rate = 48000}, seen;
    assert_fails(mr_writer_set_format(rig.writer, &(struct mr_format){.element = 3}), MR_EINVAL,
                 "element: 3");
    assert_fails(mr_writer_set_format(rig.writer, &(struct mr_format){.sample_rate = NAN}),
                 MR_EINVAL, "sample_rate");
    ok(mr_writer_set_format(rig.writer, &format));
    ok(mr_pipeline_start(rig.pipeline));
    assert_fails(mr_writer_set_format(rig.writer, &format), MR_ESTATE, "start");
    ok(mr_reader_format(rig.reader, &seen));
    assert_true(seen.element == MR_CI16 && seen.sample_rate == 48000);
    rig_end(rig);
}

/* Moves the window's latest measurement in time, so that the test need not wait or hurry. */
static uint64_t admit_after(struct mr_window *window, int seconds, uint64_t entered,
                            uint64_t waiting)
{
    window->timed_ns -= (uint64_t)(seconds * INT64_C(1000000000));
    return mr_window_admit(window, entered, waiting, 1000);
}

static void the_window_of_latest_follows_how_soon_its_queue_is_emptied(void **state)
{
    (void)state;
    struct mr_window window = {0};
    assert_int_equal(admit_after(&window, 0, 0, 0), 16);
    assert_int_equal(admit_after(&window, -1000, 16, 6), 10);
    assert_int_equal(admit_after(&window, 0, 26, 0), 32);
    assert_int_equal(admit_after(&window, 1, 58, 3), 0);
    assert_int_equal(admit_after(&window, 0, 58, 0), 1);
    assert_int_equal(admit_after(&window, -1000, 59, 0), 2);
}

/* Once all else is done, it waits a quarter of the stop's time-out for what it holds. */
static void a_sink_that_may_drop_outwaits_the_stages(void **state)
{
    (void)state;
    mr_pipeline *pipeline = pipeline_of((struct mr_options){.stop_timeout_ms = 2000}, "pass");
    mr_writer *writer;
    ok(mr_writer_open(pipeline, &writer));
    ok(mr_sink_open(pipeline, "push:ipc://@millrace-test-nobody,full=drop"));
    ok(mr_pipeline_start(pipeline));
    ok(mr_writer_send(writer, "held", 4, WAIT_MS));
    AWAIT(counters_of(pipeline).passed == 1);
    ok(mr_pipeline_pause(pipeline));
    ok(mr_writer_send(writer, "late", 4, WAIT_MS));
    mr_writer_close(writer);
    nap_us(1500000);
    mr_pipeline_resume(pipeline);
    ok(mr_pipeline_wait(pipeline, WAIT_MS));
    assert_int_equal(counters_of(pipeline).passed, 2);
    mr_pipeline_destroy(pipeline);
}

int test_losses_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_message_that_nobody_hears_of_is_a_loss),
        cmocka_unit_test(what_the_program_is_told_of_is_no_loss),
        cmocka_unit_test(what_a_source_refuses_is_a_loss),
        cmocka_unit_test(a_writers_format_is_checked_and_reaches_the_reader),
        cmocka_unit_test(the_window_of_latest_follows_how_soon_its_queue_is_emptied),
        cmocka_unit_test(a_sink_that_may_drop_outwaits_the_stages),
    };
    return run_on_backend(tests);
}
