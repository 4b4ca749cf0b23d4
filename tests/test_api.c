/* The host API, call by call. */
#include "stages/fickle.h"
#include "support.h"

#include <kernels/module.h>

#include <poll.h>
#include <stdio.h>

static const struct mr_options defaults = {0};

static bool is_ready(int fd, int timeout_ms)
{
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    return poll(&watched, 1, timeout_ms) == 1;
}

static void every_small_size_survives_alone(void **state)
{
    (void)state;
    struct rig rig = rig_start(defaults, "scramble,add=3 pass scramble,add=4", 0);
    char text[256] = "";
    /* Twice over, so that the slots are used again and short messages follow long ones. */
    for (size_t round = 0; round < 500; round++) {
        size_t size = round * 37 % 250;
        for (size_t i = 0; i < size; i++)
            text[i] = (char)(1 + (round + i) % 255);
        text[size] = '\0';
        round_trip(rig, text, 7);
    }
    assert_int_equal(rig_end(rig).passed, 500);
}

static void a_message_keeps_its_parts_tag_and_time(void **state)
{
    (void)state;
    struct rig rig = rig_start(defaults, "scramble,part=1", 0);
    const struct mr_part parts[] = {{"topic", 5}, {"abc", 3}, {NULL, 0}};
    const struct mr_message sent = {.parts = parts, .part_count = 3, .tag = ~0ULL, .time_ns = 42};
    assert_int_equal(mr_writer_write(rig.writer, &sent, 1, WAIT_MS), 1);
    struct mr_message got = borrow_one(rig.reader);
    assert_true(got.tag == ~0ULL && got.time_ns == 42 && got.sequence == 0 && got.size == 0);
    assert_int_equal(got.part_count, 3);
    assert_memory_equal(got.parts[0].data, "topic", 5);
    assert_memory_equal(got.parts[1].data, "bcd", 3);
    assert_int_equal(got.word, ('a' * 31 + 'b') * 31 + 'c');
    ok(mr_writer_send(rig.writer, "no part 1", 9, WAIT_MS));
    assert_int_equal(rig_end(rig).failed, 1);
}

static void verdicts_come_without_payloads(void **state)
{
    (void)state;
    static const uint16_t statuses[] = {
        [FICKLE_KEEP] = MR_PASSED,   [FICKLE_FILTER] = MR_FILTERED, [FICKLE_FAIL] = MR_FAILED,
        [FICKLE_ABSORB] = MR_PASSED, [FICKLE_OVERRUN] = MR_FAILED,  [FICKLE_HALVE] = MR_PASSED};
    struct notes notes = {PTHREAD_MUTEX_INITIALIZER, ""};
    struct rig rig = rig_start((struct mr_options){.log = keep_note, .log_context = &notes},
                               "pass fickle", MR_READ_VERDICTS);
    for (uint64_t tag = 0; tag < COUNT_OF(statuses); tag++) {
        ok(mr_writer_write(rig.writer, &(struct mr_message){"data", 4, .tag = tag}, 1, WAIT_MS));
        struct mr_message verdict = borrow_one(rig.reader);
        assert_true(verdict.tag == tag && verdict.part_count == 0 && !verdict.data);
        assert_int_equal(verdict.status, statuses[tag]);
        mr_reader_release(rig.reader);
    }
    struct mr_counters counts = rig_end(rig);
    assert_true(counts.passed == 3 && counts.filtered == 1 && counts.failed == 2);
    assert_string_equal(
        notes.text,
        "fickle: failed message 2 of source 0: its tag says so\n"
        "fickle: failed message 4 of source 0: its output of about 2147483648 bytes is past the "
        "bound of 4; "
        "raise MR_STAGE_GROWTH or MR_STAGE_EXTRA_BYTES, in this stage or one that repeats bytes "
        "before it\n");
}

static void reservations_are_accepted_only_by_a_commit(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.ring_bytes = 4096}, "", 0);
    int reserved = 0, rc;
    for (void *data; (rc = mr_writer_reserve(rig.writer, 500, 0, &data, MR_FOREVER)) == 0;)
        memset(data, reserved++, 500);
    assert_int_equal(rc, MR_EAGAIN);
    assert_int_equal(counters_of(rig.pipeline).accepted, 0);
    assert_fails(mr_writer_send(rig.writer, "x", 1, 0), MR_ESTATE, "commit");
    assert_int_equal(mr_writer_commit(rig.writer), reserved);
    for (int i = 0; i < reserved; i++)
        assert_int_equal(((const uint8_t *)borrow_one(rig.reader).data)[499], i);
    mr_reader_release(rig.reader);
    void *data;
    ok(mr_writer_reserve(rig.writer, 1, 0, &data, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    assert_int_equal(mr_writer_commit(rig.writer), MR_ECLOSED);
    assert_int_equal(rig_end(rig).accepted, reserved);
}

static void a_message_past_a_limit_is_refused_and_the_stream_goes_on(void **state)
{
    (void)state;
    struct mr_options options = {
        .max_message_bytes = 100000, .memory_bytes = 65536, .ring_bytes = 4096};
    struct rig rig = rig_start(options, "", 0);
    static char big[100001];
    static struct mr_part many[MR_MAX_PARTS + 1];
    const struct mr_message burst[] = {{"a", 1, .tag = 0}, {big, sizeof big, .tag = 0}};
    assert_int_equal(mr_writer_write(rig.writer, burst, 2, WAIT_MS), 1);
    assert_fails(mr_writer_write(rig.writer, burst + 1, 1, WAIT_MS), MR_ETOOBIG, "100001 bytes");
    assert_fails(mr_writer_send(rig.writer, big, 100000, WAIT_MS), MR_ETOOBIG, "memory option");
    const struct mr_message shredded = {.parts = many, .part_count = COUNT_OF(many)};
    assert_fails(mr_writer_write(rig.writer, &shredded, 1, WAIT_MS), MR_ETOOBIG, "65537 parts");
    assert_int_equal(borrow_one(rig.reader).size, 1);
    round_trip(rig, "and on", 0);
    struct mr_counters counts = rig_end(rig);
    assert_true(counts.refused == 3 && counts.accepted == 2);
}

static void descriptors_are_level_triggered(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.ring_bytes = 4096}, "", 0);
    int readable = mr_reader_fd(rig.reader), writable = mr_writer_fd(rig.writer), sent = 0;
    assert_true(is_ready(writable, 0) && !is_ready(readable, 0));
    while (mr_writer_send(rig.writer, "x", 1, 0) == 0)
        sent++;
    assert_false(is_ready(writable, 0));
    struct mr_message message;
    while (sent) {
        assert_true(is_ready(readable, WAIT_MS) && is_ready(readable, 0));
        sent -= mr_reader_borrow(rig.reader, &message, 1, 0) == 1;
    }
    assert_int_equal(mr_reader_borrow(rig.reader, &message, 1, 0), MR_EAGAIN);
    assert_false(is_ready(writable, 0));
    mr_reader_release(rig.reader);
    assert_true(is_ready(writable, 0));
    mr_writer_close(rig.writer);
    assert_true(is_ready(readable, WAIT_MS));
    assert_int_equal(mr_reader_borrow(rig.reader, &message, 1, WAIT_MS), MR_ECLOSED);
    rig_end(rig);
}

static void every_reader_gets_every_result(void **state)
{
    (void)state;
    struct rig rig = rig_make(defaults, "scramble", 0);
    mr_reader *second;
    ok(mr_reader_open(rig.pipeline, 0, &second));
    ok(mr_pipeline_start(rig.pipeline));
    round_trip(rig, "one", 1);
    round_trip(rig, "two", 1);
    assert_memory_equal(borrow_one(second).data, "pof", 3);
    assert_memory_equal(borrow_one(second).data, "uxp", 3);
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    ok(mr_sink_counters(rig.pipeline, 1, &sink));
    assert_int_equal(sink.sent, 2);
    assert_fails(mr_sink_counters(rig.pipeline, 2, &sink), MR_EINVAL, "no sink 2");
    assert_int_equal(rig_end(rig).passed, 2);
}

static void calls_out_of_order_are_named(void **state)
{
    (void)state;
    struct rig rig = rig_make(defaults, "", 0);
    struct mr_message message;
    assert_fails(mr_writer_send(rig.writer, "x", 1, 0), MR_ESTATE, "start");
    assert_fails(mr_reader_borrow(rig.reader, &message, 1, 0), MR_ESTATE, "start");
    assert_fails(mr_pipeline_wait(rig.pipeline, 0), MR_ESTATE, "start the pipeline");
    assert_fails(mr_stage_add(rig.pipeline, "macth:x"), MR_EINVAL, "'macth'");
    assert_fails(mr_stage_add(rig.pipeline, "scramble,add=two"), MR_EINVAL, "'two'");
    assert_fails(mr_stage_add(rig.pipeline, "scramble,ad=2"), MR_EINVAL, "takes add, part");
    const struct mr_stage stale = {.layout_version = MR_LAYOUT_VERSION + 1};
    assert_fails(mr_stage_register(rig.pipeline, &stale), MR_EINVAL, "rebuild");
    ok(mr_pipeline_start(rig.pipeline));
    assert_fails(mr_pipeline_start(rig.pipeline), MR_ESTATE, "start");
    assert_fails(mr_stage_add(rig.pipeline, "pass"), MR_ESTATE, "start");
    assert_int_equal(mr_pipeline_wait(rig.pipeline, 1), MR_EAGAIN);
    rig_end(rig);
}

static void structs_of_other_releases_are_understood(void **state)
{
    (void)state;
    struct {
        struct mr_options known;
        uint64_t later;
    } options = {{.struct_size = sizeof options, .backend = MR_BACKEND_CPU}, 1};
    mr_pipeline *pipeline;
    assert_fails(mr_pipeline_create(&pipeline, &options.known), MR_EINVAL, "lacks");
    options.later = 0;
    ok(mr_pipeline_create(&pipeline, &options.known));
    struct mr_counters earlier = {.struct_size = offsetof(struct mr_counters, passed), .passed = 7};
    ok(mr_pipeline_counters(pipeline, &earlier));
    assert_int_equal(earlier.passed, 7);
    assert_fails(mr_pipeline_start(pipeline), MR_ESTATE, "no source");
    mr_pipeline_destroy(pipeline);
}

static void options_take_units(void **state)
{
    (void)state;
    struct mr_options options = {.struct_size = sizeof options};
    struct mr_options older = {.struct_size = offsetof(struct mr_options, device)};
    assert_fails(mr_options_set(&older, "device", "0"), MR_EINVAL, "no room");
    ok(mr_options_set(&options, "lease", "2.5ms"));
    ok(mr_options_set(&options, "idle", "off"));
    ok(mr_options_set(&options, "max-message", "3MiB"));
    assert_true(options.lease_us == 2500 && options.idle_us == MR_OFF);
    assert_int_equal(options.max_message_bytes, 3 * MIB);
    assert_fails(mr_options_set(&options, "lease", "10"), MR_EINVAL, "unit");
    ok(mr_options_set(&options, "ring", "5000"));
    mr_pipeline *pipeline;
    assert_fails(mr_pipeline_create(&pipeline, &options), MR_EINVAL, "power of two");
}

int test_api_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_small_size_survives_alone),
        cmocka_unit_test(a_message_keeps_its_parts_tag_and_time),
        cmocka_unit_test(verdicts_come_without_payloads),
        cmocka_unit_test(reservations_are_accepted_only_by_a_commit),
        cmocka_unit_test(a_message_past_a_limit_is_refused_and_the_stream_goes_on),
        cmocka_unit_test(descriptors_are_level_triggered),
        cmocka_unit_test(every_reader_gets_every_result),
        cmocka_unit_test(calls_out_of_order_are_named),
        cmocka_unit_test(structs_of_other_releases_are_understood),
        cmocka_unit_test(options_take_units),
    };
    return run_on_backend(tests);
}
