/* A pipeline on several devices: cpu devices, or the first GPU named several times. */
#include "support.h"

#include <runtime/pipeline/pipeline.h>
#include <runtime/queue/writer.h>

#include <stdio.h>

static struct mr_options on(unsigned count, uint32_t ring_bytes)
{
    static const char *const cpus[] = {"0", "0,1", "0,1,2"}, *const gpus[] = {"0", "0,0", "0,0,0"};
    return (struct mr_options){.device = (is_cuda() ? gpus : cpus)[count - 1],
                               .ring_bytes = ring_bytes};
}

static uint32_t device_of(struct rig rig, uint64_t sequence)
{
    return (uint32_t)(mr_writer_find(rig.writer, sequence).queue - rig.writer->queues);
}

/* Whatever has become of the messages before it. */
static bool is_finished(struct rig rig, uint64_t sequence)
{
    struct mr_vector words;
    return mr_place_poll(mr_writer_find(rig.writer, sequence), &words);
}

static void send_tag(struct rig rig, uint64_t tag)
{
    ok(mr_writer_write(rig.writer, &(struct mr_message){.tag = tag}, 1, WAIT_MS));
}

static void lone_messages_go_to_each_device_in_turn(void **state)
{
    (void)state;
    struct rig rig = rig_start(on(3, 4096), "scramble", 0);
    uint32_t first = 0;
    for (uint64_t i = 0; i < 20; i++) {
        char text[32];
        snprintf(text, sizeof text, "message %d", (int)i);
        round_trip(rig, text, 1);
        first = i ? first : device_of(rig, 0);
        assert_int_equal(device_of(rig, i), (first + i) % 3);
    }
    assert_int_equal(mr_pipeline_device(rig.pipeline, 2), is_cuda() ? 0 : 2);
    assert_fails(mr_pipeline_device(rig.pipeline, 3), MR_EINVAL, "has 3");
    assert_int_equal(rig_end(rig).passed, 20);
}

static void a_burst_is_shared_out_among_the_devices(void **state)
{
    (void)state;
    enum { COUNT = 8, BYTES = 40000 };
    static uint8_t sent[COUNT][BYTES];
    struct rig rig = rig_start(on(2, MIB), "scramble,add=0", 0);
    uint64_t on_second = 0;
    for (uint64_t i = 0; i < COUNT; i++) {
        void *data;
        fill_random(sent[i], BYTES, i);
        ok(mr_writer_reserve(rig.writer, BYTES, i, &data, WAIT_MS));
        memcpy(data, sent[i], BYTES);
    }
    assert_int_equal(mr_writer_commit(rig.writer), COUNT);
    for (uint64_t i = 0; i < COUNT; i++) {
        assert_true(memcmp(borrow_one(rig.reader).data, sent[i], BYTES) == 0);
        on_second += device_of(rig, i);
    }
    assert_in_range(on_second, 2, COUNT - 2);
    rig_end(rig);
}

static void mixed_sizes_come_back_whole_and_in_order(void **state)
{
    (void)state;
    struct rig rig = rig_start(on(3, 65536), "sliced scramble", 0);
    stream_numbered(rig, 600 / SLOWNESS, 20000, 2);
    assert_int_equal(rig_end(rig).passed, 600 / SLOWNESS);
}

static void wide_blocks_and_short_leases_lose_nothing(void **state)
{
    (void)state;
    struct mr_options options = on(2, 262144);
    options.cpu_width = options.blocks = 2;
    options.lease_us = 1000;
    struct rig rig = rig_start(options, "scramble", 0);
    stream_numbered(rig, 1200 / SLOWNESS, 3000, 1);
    rig_end(rig);
}

static void order_holds_over_many_laps_of_the_entries(void **state)
{
    (void)state;
    enum { BURST = 4096, COUNT = 64 / SLOWNESS * BURST };
    static struct mr_message messages[BURST];
    struct rig rig = rig_start(on(2, 16 * MIB), "has_bit:0", 0);
    for (uint64_t sent = 0, next = 1; next < COUNT;) {
        for (uint64_t i = 0; i < BURST; i++)
            messages[i] = (struct mr_message){.tag = sent + i};
        if (sent < COUNT && sent < next + UINT64_C(8) * BURST) {
            sent += (uint64_t)ok(mr_writer_write(rig.writer, messages, BURST, WAIT_MS));
            continue;
        }
        int count = ok(mr_reader_borrow(rig.reader, messages, BURST, WAIT_MS));
        for (int i = 0; i < count; i++, next += 2)
            assert_int_equal(messages[i].tag, next);
        mr_reader_release(rig.reader);
    }
    assert_int_equal(rig_end(rig).filtered, COUNT / 2);
}

static void the_pool_serves_every_device(void **state)
{
    (void)state;
    static char text[30000];
    struct mr_options options = on(2, 4096);
    options.memory_bytes = 65536;
    struct rig rig = rig_start(options, "scramble", 0);
    for (uint64_t i = 0; i < 4; i++) {
        memset(text, 'a' + (int)i, sizeof text - 1);
        round_trip(rig, text, 1);
        assert_int_equal(device_of(rig, i), (device_of(rig, 0) + i) % 2);
    }
    rig_end(rig);
}

static void a_busy_device_is_passed_over_and_order_waits_for_it(void **state)
{
    (void)state;
    struct mr_message verdict;
    struct rig rig = rig_start(on(2, 4096), "endless", MR_READ_VERDICTS);
    send_tag(rig, 1);
    for (uint64_t i = 1; i < 6; i++) {
        send_tag(rig, 0);
        assert_int_not_equal(device_of(rig, i), device_of(rig, 0));
        AWAIT(is_finished(rig, i));
    }
    assert_int_equal(mr_reader_borrow(rig.reader, &verdict, 1, 0), MR_EAGAIN);
    mr_pipeline_cancel(rig.pipeline);
    for (uint64_t i = 0; i < 6; i++) {
        verdict = borrow_one(rig.reader);
        assert_int_equal(verdict.sequence, i);
        assert_int_equal(verdict.status, i ? MR_PASSED : MR_DROPPED);
    }
    rig_end(rig);
}

static struct rig start_endless_work_on_three(void)
{
    struct mr_options options = on(3, 4096);
    options.lease_us = options.idle_us = MR_OFF;
    struct rig rig = rig_start(options, "endless", MR_READ_VERDICTS);
    for (uint64_t i = 0; i < 3; i++) {
        send_tag(rig, 1);
        assert_int_equal(device_of(rig, i), (device_of(rig, 0) + i) % 3);
    }
    return rig;
}

static void a_cancel_reaches_every_device(void **state)
{
    (void)state;
    struct rig rig = start_endless_work_on_three();
    mr_pipeline_cancel(rig.pipeline);
    send_tag(rig, 0);
    for (int i = 0; i < 4; i++)
        assert_int_equal(borrow_one(rig.reader).status, i < 3 ? MR_DROPPED : MR_PASSED);
    assert_int_equal(rig_end(rig).dropped, 3);
}

static void an_abort_reaches_every_device(void **state)
{
    (void)state;
    struct rig rig = start_endless_work_on_three();
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    await_departure(rig.pipeline);
    assert_int_equal(rig_end(rig).dropped, 3);
}

static void a_message_in_flight_is_found_on_any_device(void **state)
{
    (void)state;
    if (is_launch_blocking())
        skip();
    struct rig rig = rig_start(on(2, 4096), "endless", 0);
    uint64_t count = 0;
    do {
        send_tag(rig, 0);
        borrow_one(rig.reader);
    } while (device_of(rig, count++) != 0);
    send_tag(rig, 1);
    assert_int_equal(device_of(rig, count), 1);
    char cause[64];
    snprintf(cause, sizeof cause, "the stage endless holds message number %d of source 0",
             (int)count);
    struct mr_health health = {.struct_size = sizeof health};
    AWAIT(mr_pipeline_health(rig.pipeline, &health) == 0 && strcmp(health.text, cause) == 0);
    mr_pipeline_destroy(rig.pipeline);
}

static void a_pause_clears_every_device_and_parked_ones_wake(void **state)
{
    (void)state;
    struct mr_options options = on(2, 4096);
    options.idle_us = 2000;
    struct rig rig = rig_start(options, "scramble", 0);
    ok(mr_pipeline_pause(rig.pipeline));
    assert_false(counters_of(rig.pipeline).resident);
    send_tag(rig, 0);
    send_tag(rig, 1);
    assert_false(is_finished(rig, 0) || is_finished(rig, 1));
    mr_pipeline_resume(rig.pipeline);
    for (uint64_t i = 0; i < 2; i++)
        assert_int_equal(borrow_one(rig.reader).tag, i);
    await_parking(rig.pipeline);
    round_trip(rig, "one", 1);
    round_trip(rig, "the other", 1);
    assert_int_equal(rig_end(rig).passed, 4);
}

static void an_update_reaches_every_device(void **state)
{
    (void)state;
    char spec[100];
    snprintf(spec, sizeof spec, "match:%s scramble", file_of("old\n", 4));
    struct rig rig = rig_start(on(3, 4096), spec, MR_READ_VERDICTS);
    for (int is_updated = 0; is_updated < 2; is_updated++) {
        for (int i = 0; i < 6; i++) {
            ok(mr_writer_send(rig.writer, i < 3 ? "old" : "new", 3, WAIT_MS));
            assert_int_equal(borrow_one(rig.reader).status,
                             i / 3 == is_updated ? MR_PASSED : MR_FILTERED);
            mr_reader_release(rig.reader);
        }
        snprintf(spec, sizeof spec, "match:%s", file_of("new\n", 4));
        ok(mr_stage_update(rig.pipeline, 0, spec));
    }
    rig_end(rig);
}

static void refuse(struct rig rig, const char *words)
{
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, words);
    mr_pipeline_destroy(rig.pipeline);
}

static void what_needs_one_device_is_refused_with_the_reason(void **state)
{
    (void)state;
    refuse(rig_make(on(2, 4096), "scramble ordinal", 0),
           "ordinal: it cannot be split among 2 devices, since it carries state");
    refuse(rig_make(on(2, 4096), "total", 0), "state that all messages share");
    refuse(rig_make(on(2, 4096), "keyed", 0), "state for each key");
    refuse(rig_make(on(2, 4096), "", MR_READ_ON_DEVICE), "a reader on the device needs a single");
    mr_client *client;
    struct rig rig = rig_make(on(2, 4096), "", 0);
    ok(mr_client_open(rig.pipeline, 64, &client));
    refuse(rig, "a client needs a single");
    rig_end(rig_start(on(1, 4096), "ordinal", MR_READ_ON_DEVICE));
}

static void a_wrong_device_is_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "'' is neither"},
        {"0,", "'' is neither"},
        {"-1", "'-1'"},
        {"0,auto", "'auto'"},
        {"GPU-", "'GPU-'"},
        {"GPU-xyz", "'GPU-xyz'"},
        {"4294967296", "'4294967296'"},
        {"0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0", "at most 16"},
    };
    mr_pipeline *pipeline;
    struct mr_options options = {.struct_size = sizeof options};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_fails(mr_options_set(&options, "device", cases[i][0]), MR_EINVAL, cases[i][1]);
        options.device = cases[i][0];
        assert_fails(mr_pipeline_create(&pipeline, &options), MR_EINVAL, cases[i][1]);
    }
    options.backend = is_cuda() ? MR_BACKEND_CUDA : MR_BACKEND_CPU;
    options.device = "GPU-00000000-0000-0000-0000-000000000000";
    assert_fails(mr_pipeline_create(&pipeline, &options), MR_EINVAL, options.device);
}

int test_devices_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lone_messages_go_to_each_device_in_turn),
        cmocka_unit_test(a_burst_is_shared_out_among_the_devices),
        cmocka_unit_test(mixed_sizes_come_back_whole_and_in_order),
        cmocka_unit_test(wide_blocks_and_short_leases_lose_nothing),
        cmocka_unit_test(order_holds_over_many_laps_of_the_entries),
        cmocka_unit_test(the_pool_serves_every_device),
        cmocka_unit_test(a_busy_device_is_passed_over_and_order_waits_for_it),
        cmocka_unit_test(a_cancel_reaches_every_device),
        cmocka_unit_test(an_abort_reaches_every_device),
        cmocka_unit_test(a_message_in_flight_is_found_on_any_device),
        cmocka_unit_test(a_pause_clears_every_device_and_parked_ones_wake),
        cmocka_unit_test(an_update_reaches_every_device),
        cmocka_unit_test(what_needs_one_device_is_refused_with_the_reason),
        cmocka_unit_test(a_wrong_device_is_named),
    };
    return run_on_backend(tests);
}
