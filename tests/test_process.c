/* A pipeline is a good neighbour to the rest of its process: to other pipelines, to a caller that
 * wants the device, to a fork and to an exit. */
#include "support.h"

#include <spawn.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#define CROWD 8

static const struct mr_options for_ever = {.lease_us = MR_OFF, .idle_us = MR_OFF};

static void a_pause_frees_the_device_and_loses_nothing(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){.lease_us = MR_OFF, .ring_bytes = 4096}, "", 0);
    assert_fails(mr_pipeline_pause(rig.pipeline), MR_ESTATE, "start the pipeline");
    ok(mr_pipeline_start(rig.pipeline));
    ok(mr_pipeline_pause(rig.pipeline));
    ok(mr_pipeline_pause(rig.pipeline));
    struct mr_counters paused = counters_of(rig.pipeline);
    uint64_t count = 0;
    while (mr_writer_send(rig.writer, &count, sizeof count, 0) == 0)
        count++;
    assert_int_equal(count, 16);
    assert_int_equal(mr_reader_borrow(rig.reader, &(struct mr_message){0}, 1, 20), MR_EAGAIN);
    assert_false(paused.resident);
    assert_int_equal(counters_of(rig.pipeline).launches, paused.launches);
    mr_pipeline_resume(rig.pipeline);
    for (uint64_t i = 0; i < count; i++)
        assert_memory_equal(borrow_one(rig.reader).data, &i, sizeof i);
    assert_int_equal(rig_end(rig).passed, count);
}

static void a_drain_finishes_what_a_pause_held_up(void **state)
{
    (void)state;
    struct rig rig = rig_start(for_ever, "scramble", 0);
    ok(mr_pipeline_pause(rig.pipeline));
    ok(mr_writer_send(rig.writer, "held", 4, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    ok(mr_pipeline_pause(rig.pipeline)); /* which has to wait for the drain's kernels */
    assert_false(counters_of(rig.pipeline).resident);
    assert_int_equal(mr_reader_borrow(rig.reader, &(struct mr_message){0}, 1, 0), 1);
    assert_int_equal(rig_end(rig).passed, 1);
}

static void a_pause_interrupts_long_work(void **state)
{
    (void)state;
    struct rig rig = rig_start(for_ever, "endless", 0);
    ok(mr_writer_write(rig.writer, &(struct mr_message){.tag = 1}, 1, WAIT_MS));
    ok(mr_pipeline_pause(rig.pipeline));
    assert_false(counters_of(rig.pipeline).resident);
    mr_pipeline_destroy(rig.pipeline);
}

struct pauser {
    mr_pipeline *pipeline;
    atomic_int pauses, faults;
    atomic_bool is_finished;
};

static void *pause_often(void *argument)
{
    struct pauser *pauser = argument;
    for (uint64_t random = 1; !pauser->is_finished; pauser->pauses++) {
        pauser->faults += mr_pipeline_pause(pauser->pipeline) < 0;
        pauser->faults += (int)counters_of(pauser->pipeline).resident;
        mr_pipeline_resume(pauser->pipeline);
        nap_us((unsigned)(next_random(&random) % 2000));
    }
    return NULL;
}

static void pauses_in_a_busy_stream_keep_every_message(void **state)
{
    (void)state;
    struct rig rig = rig_start(for_ever, "sliced scramble", 0);
    struct pauser pauser = {.pipeline = rig.pipeline};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, pause_often, &pauser), 0);
    uint64_t count = 0;
    for (; pauser.pauses < 40 / SLOWNESS; count += 100)
        stream_numbered(rig, 100, 3000, 2);
    pauser.is_finished = true;
    pthread_join(thread, NULL);
    assert_int_equal(pauser.faults, 0);
    assert_int_equal(rig_end(rig).passed, count);
}

static pthread_barrier_t all_started;

/* All eight stream together once. Then each comes and goes at its own pace. */
static void *live_in_a_crowd(void *passed)
{
    for (int life = 0; life < 3; life++) {
        struct rig rig = rig_start((struct mr_options){.ring_bytes = 65536}, "scramble", 0);
        if (life == 0)
            pthread_barrier_wait(&all_started);
        stream_numbered(rig, 200, 1000, 1);
        *(uint64_t *)passed += rig_end(rig).passed;
    }
    return NULL;
}

static void eight_pipelines_come_and_go_while_the_others_stream(void **state)
{
    (void)state;
    pthread_t threads[CROWD];
    uint64_t passed[CROWD] = {0};
    pthread_barrier_init(&all_started, NULL, CROWD);
    for (int i = 0; i < CROWD; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, live_in_a_crowd, &passed[i]), 0);
    for (int i = 0; i < CROWD; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(passed[i], 600);
    }
    pthread_barrier_destroy(&all_started);
}

static int status_of(pid_t child)
{
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static bool is_refused(int rc)
{
    return rc == MR_ESTATE && strstr(mr_last_error(), "forked child");
}

static bool is_all_refused(struct rig rig)
{
    struct mr_message message = {0};
    struct mr_counters counters = {.struct_size = sizeof counters};
    void *data;
    mr_pipeline_cancel(rig.pipeline);
    mr_pipeline_resume(rig.pipeline);
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    mr_reader_release(rig.reader);
    mr_writer_close(rig.writer);
    mr_pipeline_destroy(rig.pipeline);
    return is_refused(mr_writer_send(rig.writer, "x", 1, MR_FOREVER)) &&
           is_refused(mr_writer_reserve(rig.writer, 1, 0, &data, MR_FOREVER)) &&
           is_refused(mr_writer_commit(rig.writer)) && is_refused(mr_writer_fd(rig.writer)) &&
           is_refused(mr_reader_borrow(rig.reader, &message, 1, MR_FOREVER)) &&
           is_refused(mr_reader_fd(rig.reader)) &&
           is_refused(mr_reader_release_after(rig.reader, MR_ALL, NULL)) &&
           is_refused(mr_pipeline_wait(rig.pipeline, MR_FOREVER)) &&
           is_refused(mr_pipeline_pause(rig.pipeline)) &&
           is_refused(mr_pipeline_start(rig.pipeline)) &&
           is_refused(mr_stage_add(rig.pipeline, "pass")) &&
           is_refused(mr_stage_update(rig.pipeline, 0, NULL)) &&
           is_refused(mr_pipeline_counters(rig.pipeline, &counters));
}

static void a_forked_child_is_refused_and_harms_nothing(void **state)
{
    (void)state;
    struct rig rig = rig_start(for_ever, "scramble", 0);
    pid_t child = fork();
    if (child == 0)
        _exit(!is_all_refused(rig));
    assert_int_equal(status_of(child), 0);
    round_trip(rig, "still here", 1);
    assert_int_equal(rig_end(rig).passed, 1);
}

static bool has_own_pipeline(void)
{
    struct mr_options options = {.struct_size = sizeof options};
    struct rig rig;
    struct mr_message message;
    return mr_pipeline_create(&rig.pipeline, &options) == 0 &&
           (!is_cuda() || strstr(mr_pipeline_backend_detail(rig.pipeline), "forked")) &&
           mr_writer_open(rig.pipeline, &rig.writer) == 0 &&
           mr_reader_open(rig.pipeline, 0, &rig.reader) == 0 &&
           mr_pipeline_start(rig.pipeline) == 0 && mr_writer_send(rig.writer, "own", 3, 0) == 0 &&
           mr_reader_borrow(rig.reader, &message, 1, WAIT_MS) == 1 && message.size == 3;
}

static void a_forked_child_can_make_a_pipeline_of_its_own(void **state)
{
    (void)state;
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    skip(); /* their runtimes cannot start threads after a fork from a threaded process */
#endif
    struct rig rig = rig_start(for_ever, "", 0);
    pid_t child = fork();
    if (child == 0)
        _exit(!has_own_pipeline());
    assert_int_equal(status_of(child), 0);
    rig_end(rig);
}

static struct rig forgotten;

static void use_before_the_abort(void)
{
    round_trip(forgotten, "last words", 1);
}

/* This is when the destructor of a global object would run. */
static void use_after_the_abort(void)
{
    struct mr_message message;
    assert_false(counters_of(forgotten.pipeline).resident);
    assert_fails(mr_reader_borrow(forgotten.reader, &message, 1, MR_FOREVER), MR_ESTATE, "exiting");
    _exit(42);
}

static int exit_without_destroying(void)
{
    assert_int_equal(atexit(use_after_the_abort), 0);
    struct rig busy = rig_start(for_ever, "endless", 0);
    forgotten = rig_start(for_ever, "scramble", 0);
    assert_int_equal(atexit(use_before_the_abort), 0);
    return mr_writer_write(busy.writer, &(struct mr_message){.tag = 1}, 1, WAIT_MS);
}

static void an_exit_without_destroy_takes_the_kernels_off_the_device(void **state)
{
    (void)state;
    char *arguments[] = {"millrace-tests", "test_process", NULL};
    pid_t child;
    setenv("MILLRACE_TEST_EXITS", "1", 1);
    assert_int_equal(posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, environ), 0);
    int status = status_of(child);
    assert_true(WIFEXITED(status));
    assert_int_equal(WEXITSTATUS(status), 42);
}

int test_process_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pause_frees_the_device_and_loses_nothing),
        cmocka_unit_test(a_drain_finishes_what_a_pause_held_up),
        cmocka_unit_test(a_pause_interrupts_long_work),
        cmocka_unit_test(pauses_in_a_busy_stream_keep_every_message),
        cmocka_unit_test(eight_pipelines_come_and_go_while_the_others_stream),
        cmocka_unit_test(a_forked_child_is_refused_and_harms_nothing),
        cmocka_unit_test(a_forked_child_can_make_a_pipeline_of_its_own),
        cmocka_unit_test(an_exit_without_destroy_takes_the_kernels_off_the_device),
    };
    return getenv("MILLRACE_TEST_EXITS") ? exit_without_destroying() : run_on_backend(tests);
}
