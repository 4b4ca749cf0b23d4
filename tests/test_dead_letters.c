/* What fails or is cut off comes back as it was written. */
#include "stages/fickle.h"
#include "support.h"

#define MOST_BYTES 6000 /* past the ring, and so from the pool */

static const struct mr_options small_ring = {.ring_bytes = 16384};

struct letter {
    uint8_t bytes[MOST_BYTES];
    struct mr_part parts[3];
    struct mr_message message;
};

/* Short, long and pooled messages, of one to three parts, some of them empty. */
static void make_letter(struct letter *letter, uint64_t number, uint64_t tag)
{
    static const size_t sizes[] = {0, 5, 100, 700, MOST_BYTES / 3};
    uint64_t random = number;
    uint32_t count = next_random(&random) % 3 + 1;
    fill_random(letter->bytes, sizeof letter->bytes, number);
    for (size_t i = 0; i < count; i++)
        letter->parts[i] = (struct mr_part){letter->bytes + i * (MOST_BYTES / 3),
                                            sizes[next_random(&random) % COUNT_OF(sizes)]};
    letter->message = (struct mr_message){
        .parts = letter->parts, .part_count = count, .tag = tag, .time_ns = 1000 + number};
}

static void write_letter(mr_writer *writer, uint64_t number, uint64_t tag)
{
    struct letter letter;
    make_letter(&letter, number, tag);
    ok(mr_writer_write(writer, &letter.message, 1, WAIT_MS));
}

static void expect_letter(mr_reader *reader, uint64_t number, uint64_t tag, enum mr_status status)
{
    struct letter letter;
    make_letter(&letter, number, tag);
    struct mr_message got = borrow_one(reader);
    assert_int_equal(got.sequence, number);
    assert_true(got.status == status && got.tag == tag && got.time_ns == 1000 + number);
    assert_int_equal(got.part_count, letter.message.part_count);
    for (uint32_t i = 0; i < got.part_count; i++) {
        assert_int_equal(got.parts[i].size, letter.parts[i].size);
        assert_memory_equal(got.parts[i].data, letter.parts[i].data, got.parts[i].size);
    }
    assert_ptr_equal(got.data, got.parts[got.part_count - 1].data);
    mr_reader_release(reader);
}

static uint64_t sent_by(const mr_pipeline *pipeline, unsigned index)
{
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    ok(mr_sink_counters(pipeline, index, &sink));
    assert_true(sink.takes_dead_letters);
    return sink.sent;
}

static void a_failed_message_is_lent_as_it_was_before_any_stage_rewrote_it(void **state)
{
    (void)state;
    struct rig rig = rig_start(small_ring, "scramble fickle", MR_READ_DEAD_LETTERS);
    uint64_t number = 0;
    for (uint64_t round = 0; round < 90; round++) {
        for (uint64_t i = 0; i < round % 3; i++)
            write_letter(rig.writer, number++, i ? FICKLE_FILTER : FICKLE_KEEP);
        write_letter(rig.writer, number, FICKLE_FAIL);
        expect_letter(rig.reader, number++, FICKLE_FAIL, MR_FAILED);
    }
    assert_int_equal(sent_by(rig.pipeline, 0), 90);
    struct mr_counters counts = rig_end(rig);
    assert_true(counts.failed == 90 && counts.passed == 60 && counts.filtered == 30);
}

static void a_cancel_and_an_abort_give_back_every_message_with_no_verdict(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "endless", MR_READ_DEAD_LETTERS);
    write_letter(rig.writer, 0, 1);
    mr_pipeline_cancel(rig.pipeline);
    expect_letter(rig.reader, 0, 1, MR_DROPPED);
    for (uint64_t number = 1; number < 50; number++)
        write_letter(rig.writer, number, 1);
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    for (uint64_t number = 1; number < 50; number++)
        expect_letter(rig.reader, number, 1, MR_DROPPED);
    struct mr_message end;
    assert_int_equal(mr_reader_borrow(rig.reader, &end, 1, WAIT_MS), MR_ECLOSED);
    assert_int_equal(rig_end(rig).dropped, 50);
}

static void dead_letters_are_no_substitute_for_a_sink_and_mix_with_nothing(void **state)
{
    (void)state;
    struct rig rig = rig_make(small_ring, "", MR_READ_DEAD_LETTERS);
    struct mr_message message;
    size_t stride;
    assert_fails(mr_reader_open(rig.pipeline, MR_READ_DEAD_LETTERS | MR_READ_OUTPUTS, &rig.reader),
                 MR_EINVAL, "a reader of their own");
    assert_fails(mr_reader_borrow_batch(rig.reader, &message, 1, &stride, 0), MR_EINVAL,
                 "outputs alone");
    assert_fails(mr_dead_letter_open(rig.pipeline, "pull:ipc://x"), MR_EINVAL, "unknown sink");
    ok(mr_branch_add(rig.pipeline, "has_bit:0"));
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, "has no sink");
    mr_pipeline_destroy(rig.pipeline);
}

int test_dead_letters_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_message_is_lent_as_it_was_before_any_stage_rewrote_it),
        cmocka_unit_test(a_cancel_and_an_abort_give_back_every_message_with_no_verdict),
        cmocka_unit_test(dead_letters_are_no_substitute_for_a_sink_and_mix_with_nothing),
    };
    return run_on_backend(tests);
}
