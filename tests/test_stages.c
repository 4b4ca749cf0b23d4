/* Keyed state, flushing, live update and cancellation. */
#include "stages/fickle.h"
#include "support.h"

#include <runtime/base/thread.h>

#include <stdio.h>

#define KEYS 40
#define BURST 100

static const struct mr_options crowded = {.blocks = 3, .cpu_width = 4, .lease_us = 1000};

static uint64_t borrow_word(mr_reader *reader)
{
    struct mr_message message = borrow_one(reader);
    assert_int_equal(message.size, 8);
    return *(const uint64_t *)message.data;
}

/* With `halves`, an earlier stage splits each input into two messages of different keys. */
static void check_keyed(const char *stages, int bursts, bool halves)
{
    struct rig rig = rig_start(crowded, stages, 0);
    uint64_t hashes[KEYS] = {0}, random = 1, per_message = halves ? 2 : 1;
    while (bursts--) {
        uint64_t values[BURST][2], count = 1 + next_random(&random) % BURST;
        struct mr_message burst[BURST];
        for (uint64_t i = 0; i < count; i++) {
            for (int half = 0; half < 2; half++) {
                uint64_t draw = next_random(&random);
                values[i][half] = draw >> 32 << 32 | (draw % 2 ? 7 : draw / 2 % KEYS);
            }
            burst[i] = (struct mr_message){values[i], 8 * per_message, .tag = FICKLE_HALVE};
        }
        assert_int_equal(mr_writer_write(rig.writer, burst, count, WAIT_MS), count);
        for (uint64_t i = 0; i < count * per_message; i++) {
            uint64_t value = values[i / per_message][i % per_message];
            uint64_t *hash = &hashes[(uint32_t)value];
            *hash = *hash * 1000003 + value;
            assert_int_equal(borrow_word(rig.reader), *hash);
        }
        mr_reader_release(rig.reader);
    }
    assert_int_equal(rig_end(rig).failed, 0);
}

static void equal_keys_run_in_order_with_their_own_state(void **state)
{
    (void)state;
    check_keyed("keyed", is_cuda() ? 500 : 30 / SLOWNESS, false);
}

static void keys_hold_after_a_stage_that_emits_several(void **state)
{
    (void)state;
    check_keyed("fickle keyed", 4 / SLOWNESS, true);
}

static void a_key_too_many_fails_its_message_alone(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "keyed", MR_READ_VERDICTS);
    for (uint64_t round = 0; round < 2 * (KEYS + 1); round++) {
        uint64_t key = 1 + round % (KEYS + 1);
        ok(mr_writer_send(rig.writer, &key, sizeof key, WAIT_MS));
        assert_int_equal(borrow_one(rig.reader).status, key > KEYS ? MR_FAILED : MR_PASSED);
    }
    assert_int_equal(rig_end(rig).failed, 2);
}

static void a_flush_comes_last_and_passes_through_later_stages(void **state)
{
    (void)state;
    struct rig rig = rig_make(crowded, "total total scramble,add=1", 0);
    mr_writer *second;
    ok(mr_writer_open(rig.pipeline, &second));
    ok(mr_pipeline_start(rig.pipeline));
    for (int i = 0; i < 50; i++)
        ok(mr_writer_send(i % 2 ? second : rig.writer, "abc", 3, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    for (int i = 0; i < 50; i++)
        assert_int_equal(borrow_one(rig.reader).size, 3);
    assert_int_equal(borrow_word(rig.reader), 0x0101010101010101 + 150);
    assert_int_equal(borrow_word(rig.reader), 0x0101010101010101 + 158);
    struct mr_message none;
    assert_int_equal(mr_reader_borrow(rig.reader, &none, 1, WAIT_MS), MR_ECLOSED);
    struct mr_counters counts = rig_end(rig);
    assert_true(counts.accepted == 50 && counts.passed == 50);
}

static void a_flush_has_no_verdict(void **state)
{
    (void)state;
    struct rig rig = rig_start(crowded, "total,absorb", MR_READ_OUTPUTS | MR_READ_VERDICTS);
    ok(mr_writer_send(rig.writer, "abc", 3, WAIT_MS));
    mr_writer_close(rig.writer);
    assert_int_equal(borrow_one(rig.reader).status, MR_PASSED);
    assert_int_equal(borrow_word(rig.reader), 3);
    struct mr_message none;
    assert_int_equal(mr_reader_borrow(rig.reader, &none, 1, WAIT_MS), MR_ECLOSED);
    rig_end(rig);
}

static void each_message_sees_one_version_of_an_updated_stage(void **state)
{
    (void)state;
    struct rig rig = rig_start(crowded, "scramble,add=0", 0);
    static const uint8_t zeros[20000];
    for (int version = 1; version <= 30; version++) {
        char spec[32];
        snprintf(spec, sizeof spec, "scramble,add=%d", version);
        for (int i = 0; i < 21; i++) {
            if (i == 20)
                ok(mr_stage_update(rig.pipeline, 0, spec));
            ok(mr_writer_send(rig.writer, zeros, i % 2 ? sizeof zeros : 10, WAIT_MS));
        }
        for (int i = 0; i < 21; i++) {
            struct mr_message message = borrow_one(rig.reader);
            const uint8_t *bytes = message.data;
            assert_true(bytes[0] == version || (i < 20 && bytes[0] == version - 1));
            assert_true(memcmp(bytes, bytes + 1, message.size - 1) == 0);
        }
        mr_reader_release(rig.reader);
    }
    assert_fails(mr_stage_update(rig.pipeline, 0, "scramble,add=x"), MR_EINVAL, "old version");
    assert_fails(mr_stage_update(rig.pipeline, 0, "pass"), MR_EINVAL, "keeps its kind");
    assert_fails(mr_stage_update(rig.pipeline, 1, NULL), MR_EINVAL, "no stage 1");
    round_trip(rig, "still", 30);
    assert_int_equal(rig_end(rig).passed, 30 * 21 + 1);
}

static void check_cancel(struct mr_options options, size_t size)
{
    struct rig rig = rig_start(options, "endless", MR_READ_VERDICTS);
    static char data[16];
    double worst_us = 0;
    for (int round = 0; round < 10; round++) {
        ok(mr_writer_write(rig.writer, &(struct mr_message){data, size, .tag = 1}, 1, WAIT_MS));
        struct mr_message none;
        assert_int_equal(mr_reader_borrow(rig.reader, &none, 1, 12), MR_EAGAIN);
        uint64_t start_ns = mr_clock_ns();
        mr_pipeline_cancel(rig.pipeline);
        assert_int_equal(borrow_one(rig.reader).status, MR_DROPPED);
        worst_us = fmax(worst_us, (double)(mr_clock_ns() - start_ns) / 1e3);
        mr_reader_release(rig.reader);
        ok(mr_writer_send(rig.writer, "", 0, WAIT_MS));
        assert_int_equal(borrow_one(rig.reader).status, MR_PASSED);
        mr_reader_release(rig.reader);
    }
    print_message("the slowest cancel took %.0f us\n", worst_us);
    struct mr_counters counts = rig_end(rig);
    assert_true(counts.dropped == 10 && counts.passed == 10);
}

static void a_cancel_drops_long_work_and_the_stream_goes_on(void **state)
{
    (void)state;
    check_cancel((struct mr_options){0}, 0);
    check_cancel((struct mr_options){.lease_us = MR_OFF, .blocks = 3}, 16);
    check_cancel((struct mr_options){.blocks = MR_ALL}, 16);
}

static void a_cancel_never_lets_a_half_done_message_pass(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.blocks = 3}, "laggard", MR_READ_VERDICTS);
    for (int round = 0; round < 8; round++) {
        ok(mr_writer_send(rig.writer, "", 0, WAIT_MS));
        nap_us(10000);
        mr_pipeline_cancel(rig.pipeline);
        assert_int_equal(borrow_one(rig.reader).status, MR_DROPPED);
        mr_reader_release(rig.reader);
    }
    rig_end(rig);
}

int test_stages_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_keys_run_in_order_with_their_own_state),
        cmocka_unit_test(keys_hold_after_a_stage_that_emits_several),
        cmocka_unit_test(a_key_too_many_fails_its_message_alone),
        cmocka_unit_test(a_flush_comes_last_and_passes_through_later_stages),
        cmocka_unit_test(a_flush_has_no_verdict),
        cmocka_unit_test(each_message_sees_one_version_of_an_updated_stage),
        cmocka_unit_test(a_cancel_drops_long_work_and_the_stream_goes_on),
        cmocka_unit_test(a_cancel_never_lets_a_half_done_message_pass),
    };
    return run_on_backend(tests);
}
