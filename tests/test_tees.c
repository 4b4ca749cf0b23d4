/* Branches that get every message. */
#include "stages/fickle.h"
#include "support.h"

#include <runtime/queue/writer.h>

#define MAX_BYTES 300000

static mr_reader *add_reader(struct rig rig, unsigned what)
{
    mr_reader *reader;
    ok(mr_reader_open(rig.pipeline, what, &reader));
    return reader;
}

static mr_reader *add_tee(struct rig rig, const char *first, const char *second)
{
    ok(mr_tee_add(rig.pipeline));
    if (first)
        ok(mr_stage_add(rig.pipeline, first));
    if (second)
        ok(mr_stage_add(rig.pipeline, second));
    return add_reader(rig, MR_READ_OUTPUTS);
}

static size_t make_input(uint8_t *data, uint64_t number)
{
    uint64_t random = number + 1, draw = next_random(&random) >> 8;
    size_t size = draw / 32 % (draw % 32 == 0 ? MAX_BYTES : draw % 4 ? 150 : 9000);
    fill_random(data, size, number);
    return size;
}

/* What one reader should get: the inputs whose tags have `bits` as in `value`, with `add` added. */
struct branch {
    mr_reader *reader;
    int add;
    uint64_t bits, value;
    pthread_t thread;
    uint64_t count, mistakes;
};

/* An input's tag is its number. */
static void *follow(void *argument)
{
    struct branch *branch = argument;
    uint8_t *expected = malloc(MAX_BYTES);
    uint64_t number = 0;
    for (struct mr_message got; mr_reader_borrow(branch->reader, &got, 1, WAIT_MS) > 0; number++) {
        while ((number & branch->bits) != branch->value)
            number++;
        size_t size = make_input(expected, number);
        for (size_t i = 0; i < size; i++)
            expected[i] = (uint8_t)(expected[i] + branch->add);
        branch->mistakes +=
            got.sequence != number || got.size != size || memcmp(got.data, expected, size) != 0;
        branch->count++;
        mr_reader_release(branch->reader);
    }
    free(expected);
    return NULL;
}

#define INPUTS (1024 / SLOWNESS)

static void stream_to(struct rig rig, struct branch *branches, size_t count)
{
    static uint8_t data[MAX_BYTES];
    ok(mr_pipeline_start(rig.pipeline));
    for (size_t i = 0; i < count; i++)
        assert_int_equal(pthread_create(&branches[i].thread, NULL, follow, &branches[i]), 0);
    for (uint64_t number = 0; number < INPUTS; number++) {
        const struct mr_message message = {data, make_input(data, number), .tag = number};
        ok(mr_writer_write(rig.writer, &message, 1, WAIT_MS));
    }
    mr_writer_close(rig.writer);
    for (size_t i = 0; i < count; i++) {
        pthread_join(branches[i].thread, NULL);
        assert_int_equal(branches[i].mistakes, 0);
        assert_int_equal(branches[i].count, INPUTS >> __builtin_popcountll(branches[i].bits));
    }
    await_end(rig.pipeline);
}

static void assert_stage_counts(struct rig rig, unsigned index, uint64_t passed, uint64_t filtered,
                                uint64_t failed)
{
    struct mr_stage_counters counters = {.struct_size = sizeof counters};
    ok(mr_stage_counters(rig.pipeline, index, &counters));
    assert_int_equal(counters.passed, passed);
    assert_int_equal(counters.filtered, filtered);
    assert_int_equal(counters.failed, failed);
}

static void check_tees(struct mr_options options, const char *trunk, int add)
{
    struct rig rig = rig_make(options, trunk, MR_READ_OUTPUTS);
    struct branch branches[4] = {{.reader = rig.reader, .add = add}};
    branches[1] = (struct branch){add_tee(rig, "scramble,add=10", NULL), .add = add + 10};
    branches[2] = (struct branch){add_tee(rig, NULL, NULL), .add = add};
    branches[3] = (struct branch){add_tee(rig, "has_bit:0", "scramble,add=20"), .add = add + 20,
                                  .bits = 1, .value = 1};
    stream_to(rig, branches, COUNT_OF(branches));
    assert_int_equal(rig_end(rig).passed, INPUTS);
}

static void each_tee_gets_every_message_as_the_trunk_left_it(void **state)
{
    (void)state;
    check_tees((struct mr_options){0}, "", 0);
    check_tees((struct mr_options){.lease_us = 2000, .blocks = 2, .ring_bytes = 1 << 18},
               "scramble,add=1", 1);
}

static void tees_stand_before_and_after_branches_with_tests(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){0}, "has_bit:0", MR_READ_OUTPUTS);
    struct branch branches[4] = {{.reader = rig.reader, .add = 7, .bits = 1, .value = 1}};
    branches[1] = (struct branch){add_tee(rig, "has_bit:2", "scramble,add=3"), .add = 3, .bits = 5,
                                  .value = 5};
    ok(mr_branch_add(rig.pipeline, "has_bit:1"));
    ok(mr_stage_add(rig.pipeline, "scramble,add=7"));
    ok(mr_branch_add(rig.pipeline, "scramble,add=7"));
    branches[2] = (struct branch){add_reader(rig, 0), .add = 7, .bits = 3, .value = 1};
    branches[3] = (struct branch){add_tee(rig, NULL, NULL), .bits = 1, .value = 1};
    assert_fails(mr_branch_add(rig.pipeline, "pass"), MR_EINVAL, "a tee stands between");
    stream_to(rig, branches, COUNT_OF(branches));
    assert_stage_counts(rig, 0, INPUTS / 2, INPUTS / 2, 0);
    assert_stage_counts(rig, 1, INPUTS / 4, INPUTS / 4, 0);
    assert_stage_counts(rig, 4, INPUTS / 4, 0, 0);
    assert_stage_counts(rig, 6, INPUTS / 2, 0, 0);
    assert_int_equal(rig_end(rig).filtered, INPUTS / 2);
}

static void write_tagged(struct rig rig, uint64_t tag)
{
    ok(mr_writer_write(rig.writer, &(struct mr_message){"abcd", 4, .tag = tag}, 1, WAIT_MS));
}

static void an_input_has_one_verdict_and_a_failure_costs_no_other_tee_its_output(void **state)
{
    (void)state;
    static const struct {
        uint64_t tag;
        uint16_t verdict;
    } inputs[] = {
        {FICKLE_KEEP, MR_PASSED},
        {FICKLE_FILTER, MR_FILTERED},
        {FICKLE_FILTER + FICKLE_MOODS, MR_PASSED},
        {FICKLE_FAIL, MR_FAILED},
    };
    struct notes notes = {.mutex = PTHREAD_MUTEX_INITIALIZER};
    struct rig rig = rig_make((struct mr_options){.log = keep_note, .log_context = &notes}, "",
                              MR_READ_VERDICTS);
    mr_reader *dead = add_reader(rig, MR_READ_DEAD_LETTERS);
    mr_reader *fickle = add_tee(rig, "fickle", NULL), *picky = add_tee(rig, "has_bit:1", NULL);
    ok(mr_pipeline_start(rig.pipeline));
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        write_tagged(rig, inputs[i].tag);
        assert_int_equal(borrow_one(rig.reader).status, inputs[i].verdict);
    }
    mr_writer_close(rig.writer);
    assert_int_equal(borrow_one(dead).sequence, 3);
    assert_int_equal(borrow_one(fickle).sequence, 0);
    assert_int_equal(borrow_one(picky).sequence, 2);
    assert_int_equal(borrow_one(picky).sequence, 3);
    await_end(rig.pipeline);
    assert_true(has_note(&notes, "fickle: failed message 3 of source 0: its tag says so"));
    assert_stage_counts(rig, 0, 1, 2, 1);
    assert_stage_counts(rig, 1, 2, 2, 0);
    struct mr_counters counters = rig_end(rig);
    assert_true(counters.passed == 2 && counters.filtered == 1 && counters.failed == 1);
}

static void a_tee_flushes_after_what_the_trunk_has_held(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){0}, "fickle total", MR_READ_VERDICTS);
    mr_reader *readers[] = {add_tee(rig, "total,absorb", NULL),
                            add_tee(rig, "scramble", "total,absorb")};
    ok(mr_pipeline_start(rig.pipeline));
    write_tagged(rig, FICKLE_KEEP);
    write_tagged(rig, FICKLE_HALVE);
    mr_writer_close(rig.writer);
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        struct mr_message none;
        assert_int_equal(*(const uint64_t *)borrow_one(readers[i]).data, 4 + 4 + 8);
        assert_int_equal(mr_reader_borrow(readers[i], &none, 1, WAIT_MS), MR_ECLOSED);
    }
    rig_end(rig);
}

/* Whether the trunk's output comes back to the host, if there is this sink after it. */
static bool crosses_the_link(const char *sink)
{
    static uint8_t data[100000];
    uint8_t made[256];
    fill_random(data, sizeof data, sink ? (uint8_t)sink[strlen(sink) - 1] : 1);
    for (size_t i = 0; i < sizeof made; i++)
        made[i] = (uint8_t)(data[sizeof data / 2 + i] + 1);
    struct rig rig = rig_make((struct mr_options){0}, "scramble", MR_READ_VERDICTS);
    if (sink)
        ok(mr_sink_open(rig.pipeline, sink));
    mr_reader *reader = add_tee(rig, "scramble", NULL);
    ok(mr_pipeline_start(rig.pipeline));
    const struct mr_part parts[] = {{"heading", 7}, {data, sizeof data}};
    ok(mr_writer_write(rig.writer, &(struct mr_message){.parts = parts, .part_count = 2}, 1,
                       WAIT_MS));
    assert_int_equal(*(const uint8_t *)borrow_one(reader).data, (uint8_t)(*data + 2));
    const struct mr_queue_view *view = &rig.writer->queues->view;
    bool has_crossed = memmem(view->host_bytes + view->ring_bytes, MIB, made, sizeof made);
    rig_end(rig);
    return has_crossed;
}

static void bytes_that_no_sink_takes_stay_on_the_device(void **state)
{
    (void)state;
    assert_false(crosses_the_link(NULL));
    assert_false(crosses_the_link("raw:/dev/null,part=0"));
    assert_true(crosses_the_link("raw:/dev/null,part=1"));
}

static void a_tee_needs_a_sink_and_must_be_able_to_get_every_message(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){0}, "", 0);
    add_tee(rig, NULL, NULL);
    ok(mr_tee_add(rig.pipeline));
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, "tee number 2 has no sink");
    mr_pipeline_destroy(rig.pipeline);

    mr_client *client;
    rig = rig_make((struct mr_options){0}, "", 0);
    add_tee(rig, NULL, NULL);
    ok(mr_client_open(rig.pipeline, 64, &client));
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, "a tee cannot get every message");
    mr_pipeline_destroy(rig.pipeline);
}

int test_tees_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_tee_gets_every_message_as_the_trunk_left_it),
        cmocka_unit_test(tees_stand_before_and_after_branches_with_tests),
        cmocka_unit_test(an_input_has_one_verdict_and_a_failure_costs_no_other_tee_its_output),
        cmocka_unit_test(a_tee_flushes_after_what_the_trunk_has_held),
        cmocka_unit_test(bytes_that_no_sink_takes_stay_on_the_device),
        cmocka_unit_test(a_tee_needs_a_sink_and_must_be_able_to_get_every_message),
    };
    return run_on_backend(tests);
}
