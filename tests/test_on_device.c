/* Results that stay on the device, and batches. */
#include "stages/fickle.h"
#include "support.h"

#include <runtime/pipeline/pipeline.h>
#include <runtime/queue/writer.h>

static const struct mr_options tiny = {.ring_bytes = 4096};

static void results_of_every_size_are_lent_in_device_memory(void **state)
{
    (void)state;
    const char *const chains[] = {"pass", "scramble", "sliced scramble"};
    const size_t sizes[] = {0, 1, 64, 182, 1000, 1024, 5000, 300000};
    uint8_t *data = malloc(300000);
    for (int add = 0; add < 3; add++) {
        struct rig rig = rig_start(tiny, chains[add], MR_READ_ON_DEVICE);
        for (size_t i = 0; i < 3 * COUNT_OF(sizes); i++) {
            size_t size = sizes[i % COUNT_OF(sizes)];
            fill_random(data, size, i);
            ok(mr_writer_send(rig.writer, data, size, WAIT_MS));
            struct mr_message result = borrow_one(rig.reader);
            assert_int_equal(result.size, size);
            assert_holds(result.data, data, size, add);
            ok(mr_reader_release_after(rig.reader, 1, NULL));
        }
        assert_int_equal(rig_end(rig).passed, 3 * COUNT_OF(sizes));
    }
    free(data);
}

static void outputs_cross_the_link_only_for_a_reader_on_the_host(void **state)
{
    (void)state;
    for (int has_host_reader = 0; has_host_reader < 2; has_host_reader++) {
        struct rig rig = rig_make(tiny, "scramble", MR_READ_ON_DEVICE);
        mr_reader *host;
        ok(mr_reader_open(rig.pipeline, has_host_reader ? 0 : MR_READ_VERDICTS, &host));
        ok(mr_pipeline_start(rig.pipeline));
        const struct mr_queue_view *queue = &rig.writer->queues->view;
        memset(queue->host_bytes, 0, 2 * (size_t)queue->ring_bytes);
        ok(mr_writer_send(rig.writer, "HAL9", 4, WAIT_MS));
        struct mr_message result = borrow_one(rig.reader);
        assert_holds(result.data, "IBM:", 4, 0);
        const void *on_host = borrow_one(host).data;
        size_t mapped_bytes = mr_queue_host_bytes(mr_writer_shape(rig.writer));
        assert_ptr_equal(memmem(queue->host_bytes, mapped_bytes, "IBM:", 4), on_host);
        assert_true((on_host != NULL) == has_host_reader && on_host != result.data);
        rig_end(rig);
    }
}

static void several_parts_and_outputs_stay_on_the_device(void **state)
{
    (void)state;
    struct rig rig = rig_start(tiny, "scramble fickle", MR_READ_ON_DEVICE | MR_READ_VERDICTS);
    const struct mr_part parts[] = {{"topic", 5}, {"abcdef", 6}};
    const struct mr_message message = {.parts = parts, .part_count = 2, .tag = FICKLE_HALVE};
    ok(mr_writer_write(rig.writer, &message, 1, WAIT_MS));
    struct mr_message first = borrow_one(rig.reader), second = borrow_one(rig.reader);
    assert_holds(first.data, "abc", first.size, 1);
    assert_holds(second.data, "def", second.size, 1);
    assert_true(first.size == 3 && second.size == 3 && second.part_count == 2);
    assert_int_equal(borrow_one(rig.reader).status, MR_PASSED);
    rig_end(rig);

    rig = rig_start(tiny, "scramble", MR_READ_ON_DEVICE);
    ok(mr_writer_write(rig.writer, &message, 1, WAIT_MS));
    first = borrow_one(rig.reader);
    assert_holds(first.parts[0].data, "topic", 5, 0);
    assert_holds(first.parts[1].data, "abcdef", 6, 1);
    rig_end(rig);
}

/* Stand-in streams: each is a flag that says whether its work is done. */
static struct mr_backend_ops changed;
static atomic_int marks;

struct mr_mark {
    atomic_bool *stream;
};

static int mark_flag(const struct mr_device *device, void *stream, struct mr_mark **mark)
{
    (void)device;
    marks += !*mark;
    *mark = *mark ? *mark : malloc(sizeof **mark);
    (*mark)->stream = stream;
    return 0;
}

static bool is_flag_up(struct mr_mark *mark)
{
    return *mark->stream;
}

static void free_mark(struct mr_mark *mark)
{
    marks--;
    free(mark);
}

static struct rig rig_with_flags(const char *stages)
{
    struct rig rig = rig_make(tiny, stages, MR_READ_ON_DEVICE);
    changed = *rig.pipeline->devices.list->ops;
    changed.mark = mark_flag;
    changed.has_passed = is_flag_up;
    changed.unmark = free_mark;
    rig.pipeline->devices.list->ops = &changed;
    ok(mr_pipeline_start(rig.pipeline));
    return rig;
}

static void space_comes_back_in_order_as_the_streams_finish(void **state)
{
    (void)state;
    struct rig rig = rig_with_flags("");
    const uint8_t quarter[1024] = {0};
    atomic_bool slow = false, quick = true;
    for (int i = 0; i < 4; i++) {
        ok(mr_writer_send(rig.writer, quarter, sizeof quarter, WAIT_MS));
        borrow_one(rig.reader);
    }
    assert_fails(mr_reader_release_after(rig.reader, 5, &slow), MR_EINVAL, "4 are on loan");
    ok(mr_reader_release_after(rig.reader, 2, &slow));
    ok(mr_reader_release_after(rig.reader, 1, &quick));
    assert_int_equal(mr_writer_send(rig.writer, quarter, sizeof quarter, 20), MR_EAGAIN);
    await_parking(rig.pipeline);
    slow = true;
    for (int i = 0; i < 3; i++)
        ok(mr_writer_send(rig.writer, quarter, sizeof quarter, WAIT_MS));
    assert_int_equal(mr_writer_send(rig.writer, quarter, sizeof quarter, 0), MR_EAGAIN);
    mr_reader_release(rig.reader);
    ok(mr_writer_send(rig.writer, quarter, sizeof quarter, 0));
    rig_end(rig);
    assert_int_equal(marks, 0);
}

static void filtered_messages_wait_for_the_loan_before_them(void **state)
{
    (void)state;
    struct rig rig = rig_with_flags("has_bit");
    atomic_bool stream = false;
    struct mr_message message;
    for (uint64_t i = 0; i < 16; i++)
        ok(mr_writer_write(rig.writer, &(struct mr_message){.tag = i == 0}, 1, 0));
    borrow_one(rig.reader);
    ok(mr_reader_release_after(rig.reader, MR_ALL, &stream));
    while (counters_of(rig.pipeline).filtered < 15)
        assert_int_equal(mr_reader_borrow(rig.reader, &message, 1, 1), MR_EAGAIN);
    assert_int_equal(mr_writer_released(rig.writer), 0);
    stream = true;
    for (int i = 0; i < 16; i++)
        ok(mr_writer_send(rig.writer, "", 0, WAIT_MS));
    assert_int_equal(rig_end(rig).filtered, 31);
}

static void *finish_later(void *stream)
{
    nap_us(20000);
    *(atomic_bool *)stream = true;
    return NULL;
}

static void destroy_waits_for_a_stream_that_still_reads(void **state)
{
    (void)state;
    struct rig rig = rig_with_flags("");
    atomic_bool stream = false;
    pthread_t thread;
    ok(mr_writer_send(rig.writer, "x", 1, 0));
    borrow_one(rig.reader);
    ok(mr_reader_release_after(rig.reader, MR_ALL, &stream));
    assert_int_equal(pthread_create(&thread, NULL, finish_later, &stream), 0);
    mr_pipeline_destroy(rig.pipeline);
    assert_true(stream);
    pthread_join(thread, NULL);
}

static void messages_of_one_size_are_one_contiguous_batch(void **state)
{
    (void)state;
    uint8_t rows[100][256];
    struct mr_message batch[128];
    size_t stride;
    fill_random(rows, sizeof rows, 1);
    struct rig rig = rig_start((struct mr_options){0}, "scramble", MR_READ_ON_DEVICE);
    for (int i = 0; i < 100; i++)
        ok(mr_writer_send(rig.writer, rows[i], sizeof rows[i], 0));
    ok(mr_writer_send(rig.writer, "odd", 3, 0));
    mr_writer_close(rig.writer);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    assert_int_equal(mr_reader_borrow_batch(rig.reader, batch, 128, &stride, 0), 100);
    assert_int_equal(stride, 256);
    assert_holds(batch[0].data, rows, sizeof rows, 1);
    assert_int_equal(mr_reader_borrow_batch(rig.reader, batch, 128, &stride, 0), 1);
    assert_int_equal(stride, 3);
    assert_int_equal(mr_reader_borrow_batch(rig.reader, batch, 128, &stride, 0), MR_ECLOSED);
    rig_end(rig);
}

/* Two sources with runs of sizes, gaps, wraps and large messages. A tag is also its bytes' seed. */
static void check_batches(unsigned what)
{
    struct rig rig = rig_make(tiny, "has_bit scramble", what);
    mr_writer *writers[2] = {rig.writer};
    ok(mr_writer_open(rig.pipeline, &writers[1]));
    ok(mr_pipeline_start(rig.pipeline));
    const size_t sizes[] = {0, 24, 64, 64, 300, 1500};
    uint8_t data[1500];
    uint64_t random = 3, owed = 0, next[2] = {0}, longest = 0;
    for (int round = 0; round < 200 / SLOWNESS; round++) {
        size_t size = sizes[next_random(&random) % COUNT_OF(sizes)], stride;
        for (int i = 0; i < 12; i++) {
            uint64_t tag = next_random(&random) | (i % 5 != 0);
            fill_random(data, size, tag);
            struct mr_message message = {.data = data, .size = size, .tag = tag};
            owed += mr_writer_write(writers[i / 6], &message, 1, 0) == 1 && tag & 1;
        }
        for (struct mr_message batch[8]; owed; mr_reader_release(rig.reader)) {
            size_t count =
                (size_t)ok(mr_reader_borrow_batch(rig.reader, batch, 8, &stride, WAIT_MS));
            for (size_t i = 0; i < count; i++, owed--) {
                assert_true(batch[i].size == size && batch[i].sequence >= next[batch[0].source]);
                assert_int_equal(batch[i].sequence, batch[0].sequence + i);
                next[batch[0].source] = batch[i].sequence + 1;
                fill_random(data, size, batch[i].tag);
                const uint8_t *row = (const uint8_t *)batch[0].data + i * stride;
                assert_ptr_equal(batch[i].data, row);
                assert_holds(row, data, size, 1);
            }
            longest = mr_max(longest, count);
        }
    }
    assert_true(longest > 1);
    rig_end(rig);
}

static void a_batch_ends_where_its_rows_stop_being_even(void **state)
{
    (void)state;
    check_batches(MR_READ_ON_DEVICE);
    check_batches(0);
}

static void lists_of_parts_last_as_long_as_their_loans(void **state)
{
    (void)state;
    static struct mr_part parts[60000];
    struct rig rig = rig_start((struct mr_options){0}, "", MR_READ_ON_DEVICE);
    struct mr_message held = {0};
    for (size_t round = 0; round < 40; round++) { /* twice round the reader's room for parts */
        parts[0] = (struct mr_part){parts, round};
        struct mr_message message = {.parts = parts, .part_count = COUNT_OF(parts)};
        ok(mr_writer_write(rig.writer, &message, 1, WAIT_MS));
        message = borrow_one(rig.reader);
        if (round) {
            assert_int_equal(held.parts[0].size, round - 1);
            ok(mr_reader_release_after(rig.reader, 1, NULL));
        }
        held = message;
    }
    rig_end(rig);
}

static void the_wrong_kind_of_reader_is_named(void **state)
{
    (void)state;
    struct rig rig = rig_start(tiny, "", MR_READ_VERDICTS);
    struct mr_message message;
    size_t stride;
    assert_fails(mr_reader_borrow_batch(rig.reader, &message, 1, &stride, 0), MR_EINVAL, "verdict");
    assert_fails(mr_reader_release_after(rig.reader, MR_ALL, NULL), MR_EINVAL, "MR_READ_ON_DEVICE");
    rig_end(rig);
}

int test_on_device_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_of_every_size_are_lent_in_device_memory),
        cmocka_unit_test(outputs_cross_the_link_only_for_a_reader_on_the_host),
        cmocka_unit_test(several_parts_and_outputs_stay_on_the_device),
        cmocka_unit_test(space_comes_back_in_order_as_the_streams_finish),
        cmocka_unit_test(filtered_messages_wait_for_the_loan_before_them),
        cmocka_unit_test(destroy_waits_for_a_stream_that_still_reads),
        cmocka_unit_test(messages_of_one_size_are_one_contiguous_batch),
        cmocka_unit_test(a_batch_ends_where_its_rows_stop_being_even),
        cmocka_unit_test(lists_of_parts_last_as_long_as_their_loans),
        cmocka_unit_test(the_wrong_kind_of_reader_is_named),
    };
    return run_on_backend(tests);
}
