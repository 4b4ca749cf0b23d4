/* Routing among branches, and the flushes of each. */
#include "support.h"

#include <stdio.h>

#define BRANCHES 3
#define MAX_BYTES 9000

/* Branch b takes tags whose lowest set bit is b, and adds 10 * (b + 1) to what the trunk made. */
static void add_branches(struct rig rig, mr_reader *readers[BRANCHES])
{
    for (int branch = 0; branch < BRANCHES; branch++) {
        char spec[32];
        snprintf(spec, sizeof spec, "has_bit:%d", branch);
        ok(mr_branch_add(rig.pipeline, spec));
        snprintf(spec, sizeof spec, "scramble,add=%d", 10 * (branch + 1));
        ok(mr_stage_add(rig.pipeline, spec));
        ok(mr_reader_open(rig.pipeline, MR_READ_OUTPUTS | (branch ? 0 : MR_READ_VERDICTS),
                          &readers[branch]));
    }
}

static size_t make_input(uint8_t *data, uint64_t number)
{
    uint64_t random = number + 1, draw = next_random(&random) >> 8;
    size_t size = draw % 4 ? draw % 150 : draw % MAX_BYTES;
    fill_random(data, size, number);
    return size;
}

static void expect_output(mr_reader *reader, uint64_t number, int add)
{
    uint8_t expected[MAX_BYTES];
    size_t size = make_input(expected, number);
    for (size_t i = 0; i < size; i++)
        expected[i] = (uint8_t)(expected[i] + add);
    struct mr_message got = borrow_one(reader);
    assert_true(got.sequence == number && got.status == MR_OUTPUT && got.size == size);
    assert_true(memcmp(got.data, expected, size) == 0);
    mr_reader_release(reader);
}

static void skip_others(mr_reader *reader)
{
    struct mr_message none;
    assert_int_equal(mr_reader_borrow(reader, &none, 1, 0), MR_EAGAIN);
    mr_reader_release(reader);
}

static void check_routing(struct mr_options options, const char *trunk, int trunk_add)
{
    struct rig rig = rig_make(options, trunk, MR_READ_VERDICTS);
    mr_reader *readers[BRANCHES];
    add_branches(rig, readers);
    ok(mr_pipeline_start(rig.pipeline));
    uint64_t number = 0, random = 7, unrouted = 0, tags[20];
    while (number < 300) {
        uint64_t count = next_random(&random) % 4 ? 1 : COUNT_OF(tags);
        for (uint64_t i = 0; i < count; i++) {
            uint8_t data[MAX_BYTES];
            struct mr_message message = {data, make_input(data, number + i), .tag = 0};
            message.tag = tags[i] = next_random(&random) >> 20 & 7;
            ok(mr_writer_write(rig.writer, &message, 1, WAIT_MS));
        }
        for (uint64_t i = 0; i < count; i++, number++) {
            int branch = __builtin_ffsll((long long)tags[i]) - 1;
            assert_int_equal(borrow_one(rig.reader).status, tags[i] ? MR_PASSED : MR_FILTERED);
            unrouted += !tags[i];
            if (branch >= 0)
                expect_output(readers[branch], number, trunk_add + 10 * (branch + 1));
            if (branch == 0)
                assert_int_equal(borrow_one(readers[0]).status, MR_PASSED);
        }
        mr_reader_release(rig.reader);
        for (int branch = 0; branch < BRANCHES; branch++)
            skip_others(readers[branch]);
    }
    assert_int_equal(rig_end(rig).filtered, unrouted);
}

static void a_message_takes_the_first_branch_that_passes_it(void **state)
{
    (void)state;
    check_routing((struct mr_options){0}, "", 0);
    check_routing((struct mr_options){.lease_us = 2000, .blocks = 2}, "scramble,add=1", 1);
}

static void each_branch_has_its_own_flush(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){0}, "", MR_READ_VERDICTS);
    mr_reader *readers[2];
    for (int i = 0; i < 2; i++) {
        ok(mr_branch_add(rig.pipeline, i ? "pass" : "has_bit:0"));
        ok(mr_stage_add(rig.pipeline, "total,absorb"));
        ok(mr_reader_open(rig.pipeline, MR_READ_OUTPUTS, &readers[i]));
    }
    ok(mr_pipeline_start(rig.pipeline));
    for (uint64_t tag = 0; tag < 9; tag++)
        ok(mr_writer_write(rig.writer, &(struct mr_message){"abc", 3, .tag = tag}, 1, WAIT_MS));
    mr_writer_close(rig.writer);
    for (int i = 0; i < 2; i++) {
        struct mr_message none;
        assert_int_equal(*(const uint64_t *)borrow_one(readers[i]).data, i ? 15 : 12);
        assert_int_equal(mr_reader_borrow(readers[i], &none, 1, WAIT_MS), MR_ECLOSED);
    }
    rig_end(rig);
}

static void a_branch_cannot_follow_a_stage_that_emits_several(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){0}, "fickle", 0);
    assert_fails(mr_branch_add(rig.pipeline, "pass"), MR_EINVAL, "fickle: a stage that");
    mr_pipeline_destroy(rig.pipeline);
}

static void check_periodic_flushes(size_t bytes)
{
    char spec[32];
    snprintf(spec, sizeof spec, "census,bytes=%zu", bytes);
    struct rig rig = rig_start((struct mr_options){0}, spec, 0);
    for (uint64_t sent = 1; sent <= 4; sent++) {
        if (sent < 4)
            ok(mr_writer_send(rig.writer, "x", 1, WAIT_MS));
        else
            mr_writer_close(rig.writer);
        struct mr_message report = borrow_one(rig.reader);
        assert_int_equal(report.size, bytes);
        assert_int_equal(*(const uint64_t *)report.data, sent < 4 ? sent : 3);
        assert_int_equal(((const uint8_t *)report.data)[bytes - 1], sent == 4);
        mr_reader_release(rig.reader);
        if (sent == 2)
            await_parking(rig.pipeline);
    }
    assert_int_equal(rig_end(rig).accepted, 3);
}

static void a_periodic_flush_follows_traffic_and_lets_the_pipeline_park(void **state)
{
    (void)state;
    check_periodic_flushes(16);
    check_periodic_flushes(20 * MIB);
}

int test_branches_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_takes_the_first_branch_that_passes_it),
        cmocka_unit_test(each_branch_has_its_own_flush),
        cmocka_unit_test(a_branch_cannot_follow_a_stage_that_emits_several),
        cmocka_unit_test(a_periodic_flush_follows_traffic_and_lets_the_pipeline_park),
    };
    return run_on_backend(tests);
}
