/* Kernels come and go as promised, however the device schedules them. Some tests slip a changed
 * copy of the back end's operations under the pipeline, to make the device misbehave. */
#include "support.h"

#include <runtime/pipeline/pipeline.h>

#include <dirent.h>

static const struct mr_options defaults = {0};
static const struct mr_options for_ever = {.lease_us = MR_OFF, .idle_us = MR_OFF};

static const struct mr_backend_ops *real;
static struct mr_backend_ops changed;

static struct rig rig_to_change(struct mr_options options, const char *stages)
{
    struct rig rig = rig_make(options, stages, 0);
    real = rig.pipeline->devices.list->ops;
    changed = *real;
    rig.pipeline->devices.list->ops = &changed;
    return rig;
}

static int launch_and_wait(struct mr_program *program, const struct mr_launch *launch)
{
    int rc = real->launch(program, launch);
    while (rc == 0 && real->is_running(program, launch->number % 2) == 1)
        nap_us(20);
    return rc;
}

static void kernels_that_only_take_turns_give_the_same_results(void **state)
{
    (void)state;
    struct rig rig = rig_to_change(for_ever, "sliced scramble");
    changed.launch = launch_and_wait;
    ok(mr_pipeline_start(rig.pipeline));
    round_trip(rig, "alone", 2);
    stream_numbered(rig, 3000, 5000, 2);
    assert_int_equal(rig_end(rig).passed, 3001);
}

static int launch_too_many(struct mr_program *program, const struct mr_launch *launch)
{
    struct mr_launch crowd = *launch;
    crowd.blocks = 3000;
    return real->launch(program, &crowd);
}

static void grids_that_do_not_fit_keep_moving(void **state)
{
    (void)state;
    struct rig rig = rig_to_change(for_ever, "scramble");
    changed.launch = launch_too_many;
    ok(mr_pipeline_start(rig.pipeline));
    stream_numbered(rig, 3000, 5000, 1);
    assert_int_equal(rig_end(rig).passed, 3000);
}

static void grids_are_sized_from_the_device(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){.blocks = MR_ALL}, "scramble scramble", 0);
    rig.pipeline->devices.list->processors = 7;
    rig.pipeline->devices.list->producer_blocks = 1;
    ok(mr_pipeline_start(rig.pipeline));
    assert_int_equal(rig.pipeline->residency.contexts->launches[1].blocks, 3);
    round_trip(rig, "fits", 2);
    rig_end(rig);
}

static atomic_bool should_stick, is_stuck;

static int stick_in_query(struct mr_program *program, unsigned side)
{
    while (should_stick) {
        is_stuck = true;
        nap_us(1000);
    }
    return real->is_running(program, side);
}

static void a_stop_gets_through_while_the_launcher_is_stuck_in_the_driver(void **state)
{
    (void)state;
    struct rig rig = rig_to_change(for_ever, "endless");
    changed.is_running = stick_in_query;
    ok(mr_pipeline_start(rig.pipeline));
    ok(mr_writer_write(rig.writer, &(struct mr_message){.tag = 1}, 1, WAIT_MS));
    should_stick = true;
    while (!is_stuck)
        nap_us(1000);
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    int rc = mr_pipeline_wait(rig.pipeline, WAIT_MS);
    if (rc == 0)
        await_departure(rig.pipeline);
    should_stick = false;
    ok(rc);
    assert_int_equal(rig_end(rig).dropped, 1);
}

static void a_watchdog_bounds_the_lease(void **state)
{
    (void)state;
    struct rig rig = rig_make(for_ever, "endless", 0);
    rig.pipeline->devices.list->has_watchdog = true;
    ok(mr_pipeline_start(rig.pipeline));
    assert_int_equal(rig.pipeline->residency.contexts->lease_ns, MR_DEFAULT_LEASE_NS);
    ok(mr_writer_write(rig.writer, &(struct mr_message){.tag = 1}, 1, WAIT_MS));
    await_launches(rig.pipeline, 5);
    mr_pipeline_destroy(rig.pipeline);
}

static void idle_kernels_park_and_a_message_wakes_them(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.idle_us = 2000}, "scramble", 0);
    for (int round = 0; round < 3; round++) {
        await_parking(rig.pipeline);
        struct mr_counters parked = counters_of(rig.pipeline);
        assert_true(parked.pinned_bytes < 64 * MIB);
        round_trip(rig, "wake up", 1);
        assert_true(counters_of(rig.pipeline).launches > parked.launches);
    }
    await_parking(rig.pipeline);
    assert_int_equal(rig_end(rig).passed, 3);
}

static void no_wake_up_is_lost_at_the_moment_of_parking(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.idle_us = 1, .lease_us = 200}, "", 0);
    for (uint64_t round = 0, random = 7; round < 1000; round++) {
        nap_us((unsigned)(next_random(&random) % 300));
        round_trip(rig, "again", 0);
    }
    assert_int_equal(rig_end(rig).passed, 1000);
}

static void *come_and_go(void *finished)
{
    for (int i = 0; i < 10; i++) {
        struct rig rig = rig_start(for_ever, "scramble", 0);
        round_trip(rig, "visitor", 1);
        mr_pipeline_destroy(rig.pipeline);
    }
    *(atomic_bool *)finished = true;
    return NULL;
}

static void pipelines_are_made_and_destroyed_while_another_streams(void **state)
{
    (void)state;
    struct rig rig = rig_start(for_ever, "scramble", 0);
    atomic_bool finished = false;
    pthread_t visitor;
    assert_int_equal(pthread_create(&visitor, NULL, come_and_go, &finished), 0);
    uint64_t count = 0;
    for (; !finished; count += 500)
        stream_numbered(rig, 500, 300, 1);
    pthread_join(visitor, NULL);
    assert_int_equal(rig_end(rig).passed, count);
}

static int entries_in(const char *path)
{
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static atomic_int outstanding;

static int counted_allocate(const struct mr_device *device, enum mr_memory kind, size_t bytes,
                            void **out)
{
    outstanding++;
    return real->allocate(device, kind, bytes, out);
}

static void counted_release(const struct mr_device *device, enum mr_memory kind, void *memory)
{
    outstanding--;
    real->release(device, kind, memory);
}

static void a_thousand_starts_and_stops_leak_nothing(void **state)
{
    (void)state;
    struct mr_options options = defaults;
    options.ring_bytes = 4096;
    int descriptors = 0, threads = 0;
    for (int cycle = 0; cycle < 1000; cycle++) {
        struct rig rig = rig_to_change(options, "");
        changed.allocate = counted_allocate;
        changed.release = counted_release;
        ok(mr_pipeline_start(rig.pipeline));
        round_trip(rig, "once", 0);
        mr_pipeline_stop(rig.pipeline, cycle % 2 ? MR_ABORT : MR_DRAIN);
        assert_int_equal(rig_end(rig).passed, 1);
        assert_int_equal(outstanding, 0);
        if (cycle == 10) {
            descriptors = entries_in("/proc/self/fd");
            threads = entries_in("/proc/self/task");
        }
    }
    assert_int_equal(entries_in("/proc/self/fd"), descriptors);
    /* A joined thread stays listed for a moment. */
    assert_true(entries_in("/proc/self/task") < threads + 10);
}

int test_residency_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_that_only_take_turns_give_the_same_results),
        cmocka_unit_test(grids_that_do_not_fit_keep_moving),
        cmocka_unit_test(grids_are_sized_from_the_device),
        cmocka_unit_test(a_stop_gets_through_while_the_launcher_is_stuck_in_the_driver),
        cmocka_unit_test(a_watchdog_bounds_the_lease),
        cmocka_unit_test(idle_kernels_park_and_a_message_wakes_them),
        cmocka_unit_test(no_wake_up_is_lost_at_the_moment_of_parking),
        cmocka_unit_test(pipelines_are_made_and_destroyed_while_another_streams),
        cmocka_unit_test(a_thousand_starts_and_stops_leak_nothing),
    };
    return run_on_backend(tests);
}
