/* Writers whose messages stay in the program's own memory. */
#include "stages/fickle.h"
#include "support.h"

#include <poll.h>

#define REGION_BYTES (MIB + 5)
#define BURST 300

static uint8_t *region;

static struct rig rig_with_region(struct mr_options options, const char *stages, unsigned what)
{
    struct rig rig = rig_make(options, stages, what);
    region = malloc(REGION_BYTES);
    fill_random(region, REGION_BYTES, 1);
    ok(mr_writer_register(rig.writer, region, REGION_BYTES));
    return rig;
}

static struct mr_counters end_with_region(struct rig rig)
{
    struct mr_counters counters = rig_end(rig);
    free(region);
    return counters;
}

/* Of any alignment, and now and then long or at either end of the region. */
static struct mr_message pick_message(uint64_t *random)
{
    uint64_t draw = next_random(random) >> 8;
    size_t size = draw / 256 % (draw % 256 == 0 ? 400000 : draw % 4 ? 100 : 2000);
    draw = next_random(random) >> 8;
    size_t last = REGION_BYTES - size, at = draw % 8 < 2 ? draw % 8 * last : draw / 8 % last;
    return (struct mr_message){region + at, size, .tag = at};
}

static void check_output(struct mr_message got, struct mr_message sent, int add)
{
    assert_true(got.tag == sent.tag && got.size == sent.size);
    size_t differences = 0;
    for (size_t i = 0; i < got.size; i++)
        differences += ((const uint8_t *)got.data)[i] != (uint8_t)(region[sent.tag + i] + add);
    assert_int_equal(differences, 0);
}

static void check_stream(struct mr_options options, const char *stages, int add)
{
    struct rig rig = rig_with_region(options, stages, 0);
    ok(mr_pipeline_start(rig.pipeline));
    uint64_t random = 3, total = 0;
    for (int round = 0; round < (options.cpu_width ? 4 : 40 / SLOWNESS); round++) {
        struct mr_message burst[BURST];
        size_t count = round % 2 ? 1 + (size_t)round % 3 : BURST;
        for (size_t i = 0; i < count; i++)
            burst[i] = pick_message(&random);
        count = (size_t)ok(mr_writer_write(rig.writer, burst, count, 0));
        for (size_t i = 0; i < count; i++)
            check_output(borrow_one(rig.reader), burst[i], add);
        mr_reader_release(rig.reader);
        total += count;
    }
    assert_int_equal(end_with_region(rig).passed, total);
}

static void messages_of_any_size_and_alignment_reach_the_stages(void **state)
{
    (void)state;
    check_stream((struct mr_options){0}, "sliced", 1);
    check_stream(
        (struct mr_options){.ring_bytes = 65536, .cpu_width = 16 / SLOWNESS, .lease_us = 2000},
        "sliced", 1);
    check_stream((struct mr_options){.device = is_cuda() ? "0,0" : "0,1"}, "sliced", 1);
}

static void what_no_stage_rewrites_is_lent_from_the_region(void **state)
{
    (void)state;
    struct rig rig = rig_with_region((struct mr_options){.ring_bytes = 65536}, "", 0);
    ok(mr_pipeline_start(rig.pipeline));
    for (size_t size = 1; size < MIB; size *= 7) {
        ok(mr_writer_send(rig.writer, region + size % 100, size, WAIT_MS));
        assert_ptr_equal(borrow_one(rig.reader).data, region + size % 100);
    }
    end_with_region(rig);
}

static void an_address_outside_the_region_is_refused(void **state)
{
    (void)state;
    struct rig rig = rig_with_region((struct mr_options){0}, "", 0);
    assert_fails(mr_writer_register(rig.writer, region, 1), MR_ESTATE, "one region");
    ok(mr_pipeline_start(rig.pipeline));
    const struct mr_part parts[] = {{region, 2}, {region + 2, 2}};
    const struct mr_message outside[] = {
        {"ab", 2, .tag = 0},
        {region + REGION_BYTES - 1, 2, .tag = 0},
        {region + 1, SIZE_MAX, .tag = 0},
    };
    for (size_t i = 0; i < COUNT_OF(outside); i++) {
        const struct mr_message burst[] = {{region, 2, .tag = 0}, outside[i]};
        assert_int_equal(mr_writer_write(rig.writer, burst, 2, WAIT_MS), 1);
        assert_fails(mr_writer_write(rig.writer, burst + 1, 1, WAIT_MS), MR_EINVAL, "not within");
    }
    const struct mr_message two = {.parts = parts, .part_count = 2};
    assert_fails(mr_writer_write(rig.writer, &two, 1, WAIT_MS), MR_EINVAL, "one part");
    void *data;
    assert_fails(mr_writer_reserve(rig.writer, 1, 0, &data, 0), MR_ESTATE, "no space to lend");
    assert_int_equal(end_with_region(rig).passed, COUNT_OF(outside));
}

static bool is_ready(mr_reader *reader, int timeout_ms)
{
    return poll(&(struct pollfd){mr_reader_fd(reader), POLLIN, 0}, 1, timeout_ms) == 1;
}

static void a_verdict_waits_until_no_reader_has_the_bytes(void **state)
{
    (void)state;
    struct rig rig = rig_with_region((struct mr_options){0}, "fickle", MR_READ_VERDICTS);
    mr_reader *outputs, *dead;
    ok(mr_reader_open(rig.pipeline, MR_READ_OUTPUTS | MR_READ_VERDICTS, &outputs));
    ok(mr_reader_open(rig.pipeline, MR_READ_DEAD_LETTERS, &dead));
    ok(mr_pipeline_start(rig.pipeline));
    const struct mr_message burst[] = {{region, 9, .tag = FICKLE_KEEP},
                                       {region + 9, 9, .tag = FICKLE_FAIL}};
    ok(mr_writer_write(rig.writer, burst, 2, WAIT_MS));
    assert_ptr_equal(borrow_one(dead).data, region + 9);
    struct mr_message verdict;
    mr_reader_release(dead);
    assert_ptr_equal(borrow_one(outputs).data, region);
    AWAIT(mr_reader_borrow(rig.reader, &verdict, 1, 0) == MR_EAGAIN && !is_ready(rig.reader, 0));
    assert_int_equal(borrow_one(outputs).status, MR_PASSED);
    assert_int_equal(borrow_one(outputs).status, MR_FAILED);
    mr_reader_release(outputs);
    assert_true(is_ready(rig.reader, WAIT_MS));
    assert_int_equal(borrow_one(rig.reader).status, MR_PASSED);
    assert_int_equal(borrow_one(rig.reader).status, MR_FAILED);
    end_with_region(rig);
}

static void after_an_abort_a_stalled_sink_keeps_back_no_verdict(void **state)
{
    (void)state;
    struct rig rig = rig_with_region((struct mr_options){0}, "", MR_READ_VERDICTS);
    ok(mr_sink_open(rig.pipeline, "push:tcp://127.0.0.1:*,bind"));
    mr_writer *second;
    ok(mr_writer_open(rig.pipeline, &second));
    ok(mr_writer_register(second, region + 100, 100));
    ok(mr_pipeline_start(rig.pipeline));
    for (int i = 0; i < 2 * BURST; i++)
        ok(mr_writer_send(i % 2 ? second : rig.writer, region + 100, 10, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    for (int i = 0; i < 2 * BURST; i++)
        assert_int_not_equal(borrow_one(rig.reader).status, MR_OUTPUT);
    mr_pipeline_destroy(rig.pipeline);
    free(region);
}

int test_registered_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_of_any_size_and_alignment_reach_the_stages),
        cmocka_unit_test(what_no_stage_rewrites_is_lent_from_the_region),
        cmocka_unit_test(an_address_outside_the_region_is_refused),
        cmocka_unit_test(a_verdict_waits_until_no_reader_has_the_bytes),
        cmocka_unit_test(after_an_abort_a_stalled_sink_keeps_back_no_verdict),
    };
    return run_on_backend(tests);
}
