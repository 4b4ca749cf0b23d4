/* Forks whose tasks several blocks share, outputs that are put off, and steps that yield. */
#include "stages/phased.h"
#include "support.h"

#define BURST 40

struct words {
    uint64_t at[PHASED_WORDS];
};

static struct words mixed(struct words words)
{
    for (uint32_t round = 0; round < PHASED_ROUNDS; round++) {
        struct words before = words;
        for (uint32_t i = 0; i < PHASED_WORDS; i++)
            words.at[i] = PHASED_MIX(before.at[i], before.at[PHASED_OTHER(i, round)]);
    }
    return words;
}

static void expect(mr_reader *reader, struct words wanted)
{
    struct mr_message message = borrow_one(reader);
    assert_int_equal(message.size, sizeof wanted);
    assert_memory_equal(message.data, &wanted, sizeof wanted);
}

static void check_stream(struct mr_options options, const char *stage)
{
    bool carries = strstr(stage, "carry");
    struct rig rig = rig_start(options, stage, 0);
    struct words inputs[BURST], last = {{0}};
    uint64_t random = 1;
    for (int bursts = is_cuda() ? 300 : 8 / SLOWNESS; bursts--;) {
        uint64_t count = bursts % 2 ? 1 : 1 + next_random(&random) % BURST;
        struct mr_message burst[BURST];
        fill_random(inputs, sizeof inputs, next_random(&random));
        for (uint64_t i = 0; i < count; i++)
            burst[i] = (struct mr_message){.data = &inputs[i], .size = sizeof *inputs};
        assert_int_equal(mr_writer_write(rig.writer, burst, count, WAIT_MS), count);
        for (uint64_t i = 0; i < count; i++) {
            for (uint32_t k = 0; carries && k < PHASED_WORDS; k++)
                inputs[i].at[k] += last.at[k];
            expect(rig.reader, last = mixed(inputs[i]));
        }
        mr_reader_release(rig.reader);
    }
    assert_int_equal(rig_end(rig).failed, 0);
}

static void one_block_runs_every_task_itself(void **state)
{
    (void)state;
    check_stream((struct mr_options){.blocks = 1}, "phased");
}

static void several_blocks_give_the_same_results_under_short_leases(void **state)
{
    (void)state;
    check_stream((struct mr_options){.blocks = 3, .cpu_width = 1, .lease_us = 1000}, "phased");
    check_stream((struct mr_options){.blocks = 2, .cpu_width = 4}, "phased");
}

static void a_step_that_yields_and_forks_keeps_its_turn(void **state)
{
    (void)state;
    check_stream((struct mr_options){.blocks = 3, .cpu_width = 2, .lease_us = 1000},
                 "phased,carry");
}

static void cells_carry_values_between_phases(void **state)
{
    (void)state;
    check_stream((struct mr_options){.blocks = 1}, "phased,cells");
    check_stream((struct mr_options){.blocks = 3, .cpu_width = 2, .lease_us = 1000},
                 "phased,cells");
}

static void an_idle_block_joins_a_fork(void **state)
{
    (void)state;
    if (is_launch_blocking())
        skip();
    struct rig rig = rig_start((struct mr_options){.blocks = 2, .cpu_width = 1}, "phased", 0);
    struct words input;
    for (uint64_t round = 0; round < 10; round++) {
        fill_random(&input, sizeof input, round);
        struct mr_message message = {&input, sizeof input, .tag = PHASED_NEEDS_HELP};
        assert_int_equal(mr_writer_write(rig.writer, &message, 1, WAIT_MS), 1);
        expect(rig.reader, mixed(input));
    }
    rig_end(rig);
}

/* The longer messages fail in their slices. */
static void a_reason_gives_its_numbers(void **state)
{
    (void)state;
    static char bytes[16 * MIB + 257]; /* as const, it would be stored in the program */
    const size_t sizes[] = {7, 5000, sizeof bytes};
    const char *texts[] = {"it has 7 bytes, not 192", "it has 5000 bytes, not 192",
                           "it has about 16777472 bytes, not 192"};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct notes notes = {.mutex = PTHREAD_MUTEX_INITIALIZER};
        const struct mr_options options = {.log = keep_note, .log_context = &notes};
        struct rig rig = rig_start(options, "phased", MR_READ_VERDICTS);
        ok(mr_writer_send(rig.writer, bytes, sizes[i], WAIT_MS));
        assert_int_equal(borrow_one(rig.reader).status, MR_FAILED);
        assert_int_equal(rig_end(rig).failed, 1);
        assert_true(has_note(&notes, texts[i]));
    }
}

static void an_update_cannot_change_whether_a_stage_keeps_order(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "phased", 0);
    assert_fails(mr_stage_update(rig.pipeline, 0, "phased,carry"), MR_EINVAL, "keep order");
    rig_end(rig);
}

int test_tasks_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_block_runs_every_task_itself),
        cmocka_unit_test(several_blocks_give_the_same_results_under_short_leases),
        cmocka_unit_test(a_step_that_yields_and_forks_keeps_its_turn),
        cmocka_unit_test(cells_carry_values_between_phases),
        cmocka_unit_test(an_idle_block_joins_a_fork),
        cmocka_unit_test(a_reason_gives_its_numbers),
        cmocka_unit_test(an_update_cannot_change_whether_a_stage_keeps_order),
    };
    return run_on_backend(tests);
}
