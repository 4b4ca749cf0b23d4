/* Bursts of messages, which a writer accepts in one call. */
#include "stages/fickle.h"
#include "support.h"

#include <kernels/layout.h>

#include <stdio.h>

#define MOST_IN_BURST 300

struct burst {
    size_t count, size;
    uint64_t tag, time_ns;
    uint64_t tag_step, time_step; /* from each message to the next */
    bool is_ragged;               /* only the first has the full size */
};

static uint8_t pattern[MIB + MOST_IN_BURST];

/* Each has other bytes, at another alignment. */
static struct mr_message member_of(struct burst burst, size_t index)
{
    return (struct mr_message){.data = pattern + index,
                               .size =
                                   burst.size - burst.is_ragged * (index * 7919 % (burst.size + 1)),
                               .tag = burst.tag + index * burst.tag_step,
                               .time_ns = burst.time_ns + index * burst.time_step};
}

static void write_burst(struct rig rig, struct burst burst)
{
    struct mr_message messages[MOST_IN_BURST];
    for (size_t i = 0; i < burst.count; i++)
        messages[i] = member_of(burst, i);
    assert_int_equal(mr_writer_write(rig.writer, messages, burst.count, WAIT_MS), burst.count);
}

static void assert_is(struct mr_message result, struct mr_message sent, int add)
{
    assert_int_equal(result.size, sent.size);
    assert_int_equal(result.tag, sent.tag);
    assert_int_equal(result.time_ns, sent.time_ns);
    uint8_t wrong = 0;
    for (size_t at = 0; at < sent.size; at++)
        wrong |= ((const uint8_t *)result.data)[at] ^ (((const uint8_t *)sent.data)[at] + add);
    assert_int_equal(wrong, 0);
}

/* Its borrows begin and end anywhere in a burst. */
static void read_burst(mr_reader *reader, struct burst burst, int add)
{
    struct mr_message results[37];
    for (size_t i = 0; i < burst.count; mr_reader_release(reader)) {
        int count = ok(
            mr_reader_borrow(reader, results, mr_min(burst.count - i, COUNT_OF(results)), WAIT_MS));
        for (int k = 0; k < count; k++)
            assert_is(results[k], member_of(burst, i++), add);
    }
}

/* It fills a fifth of the ring's bytes or entries at most. */
static struct burst random_burst(uint64_t *random, size_t ring_bytes)
{
    static const size_t sizes[] = {0, 15, 16, 17, 48, 64, 100, 1023, 1024, 7001, 16384, 70001};
    struct burst burst = {.size = sizes[next_random(random) % COUNT_OF(sizes)] % (ring_bytes / 8)};
    size_t most = mr_min(ring_bytes / 5 / (burst.size + 256), MOST_IN_BURST);
    burst.count = 1 + next_random(random) % most;
    burst.tag = next_random(random);
    burst.time_ns = 1 + next_random(random) / 2;
    burst.tag_step = next_random(random) % 5 == 0;
    burst.time_step = next_random(random) % 5 == 0;
    burst.is_ragged = next_random(random) % 4 == 0;
    return burst;
}

/* The reader stays a burst behind, so the rings are never empty. */
static void stream_bursts(struct mr_options options, const char *stages, int add, uint64_t seed)
{
    struct rig rig = rig_start(options, stages, 0);
    struct burst behind = {0};
    uint64_t total = 0;
    for (int round = 0; round < 240 / SLOWNESS; round++) {
        struct burst burst = random_burst(&seed, options.ring_bytes);
        write_burst(rig, burst);
        read_burst(rig.reader, behind, add);
        behind = burst;
        total += burst.count;
    }
    read_burst(rig.reader, behind, add);
    assert_int_equal(rig_end(rig).passed, total);
}

static void bursts_arrive_whole_all_round_the_ring(void **state)
{
    (void)state;
    const struct mr_options small = {.ring_bytes = 65536}, large = {.ring_bytes = 2 * MIB};
    stream_bursts(small, "", 0, 1);
    stream_bursts(small, "scramble scramble", 2, 2);
    stream_bursts(large, "", 0, 3);
    stream_bursts(large, "scramble", 1, 4);
}

static void bursts_arrive_whole_when_many_blocks_wait_for_them(void **state)
{
    (void)state;
    stream_bursts((struct mr_options){.ring_bytes = 65536, .blocks = 6}, "sliced", 1, 5);
}

static void a_backlog_of_small_and_large_messages_arrives_whole(void **state)
{
    (void)state;
    const struct burst bursts[] = {{32, 40, .tag = 1, .time_ns = 1},
                                   {8, MIB, .tag = 2, .time_ns = 2},
                                   {40, 40, .tag = 3, .time_ns = 3}};
    struct rig rig = rig_start((struct mr_options){0}, "", 0);
    ok(mr_pipeline_pause(rig.pipeline));
    for (size_t i = 0; i < COUNT_OF(bursts); i++)
        write_burst(rig, bursts[i]);
    mr_pipeline_resume(rig.pipeline);
    for (size_t i = 0; i < COUNT_OF(bursts); i++)
        read_burst(rig.reader, bursts[i], 0);
    assert_int_equal(rig_end(rig).passed, 80);
}

static void each_message_released_from_a_full_ring_makes_space_for_one(void **state)
{
    (void)state;
    const struct burst full = {256, 64, .tag = 1, .time_ns = 1},
                       one = {1, 64, .tag = 2, .time_ns = 2};
    struct rig rig = rig_start((struct mr_options){.ring_bytes = 65536}, "scramble", 0);
    write_burst(rig, full);
    for (size_t i = 0; i < full.count; i++) {
        assert_fails(mr_writer_send(rig.writer, pattern, 64, 0), MR_EAGAIN, "full");
        assert_is(borrow_one(rig.reader), member_of(full, i), 1);
        mr_reader_release(rig.reader);
        write_burst(rig, one);
    }
    for (size_t i = 0; i < full.count; i++)
        read_burst(rig.reader, one, 1);
    assert_int_equal(rig_end(rig).passed, 2 * full.count);
}

static void a_burst_that_may_wait_takes_the_last_spare_entries(void **state)
{
    (void)state;
    const struct burst most = {256, 8, .tag = 1, .time_ns = 1},
                       few = {4, 8, .tag = 2, .time_ns = 2};
    const size_t fills = 16;
    struct rig rig = rig_start((struct mr_options){.ring_bytes = MIB}, "scramble", 0);
    for (size_t i = 0; i < fills; i++)
        write_burst(rig, most);
    for (size_t i = 0; i < most.count; i++) {
        assert_is(borrow_one(rig.reader), member_of(most, i), 1);
        mr_reader_release(rig.reader);
        if ((i + 1) % few.count == 0) {
            write_burst(rig, few);
            assert_fails(mr_writer_send(rig.writer, pattern, 8, 0), MR_EAGAIN, "full");
        }
    }
    for (size_t i = 1; i < fills; i++)
        read_burst(rig.reader, most, 1);
    for (size_t i = 0; i < most.count / few.count; i++)
        read_burst(rig.reader, few, 1);
    assert_int_equal(rig_end(rig).passed, (fills + 1) * most.count);
}

static void a_filter_takes_some_messages_of_a_burst_and_leaves_others(void **state)
{
    (void)state;
    const struct burst burst = {MOST_IN_BURST, 5, .tag = 1, .time_ns = 1};
    char stages[256];
    snprintf(stages, sizeof stages, "match:%s scramble", file_of("A\nB\nC\nD\nE\nF\n", 12));
    struct rig rig = rig_start((struct mr_options){0}, stages, 0);
    write_burst(rig, burst);
    struct mr_message results[MOST_IN_BURST];
    size_t wanted = 0, count = 0;
    for (size_t i = 0; i < burst.count; i++) {
        bool matches = false;
        for (size_t at = i; at < i + burst.size; at++)
            matches |= pattern[at] >= 'A' && pattern[at] <= 'F';
        if (!matches)
            continue;
        if (wanted == count)
            count += (size_t)ok(
                mr_reader_borrow(rig.reader, results + count, MOST_IN_BURST - count, WAIT_MS));
        assert_int_equal(results[wanted].sequence, i);
        assert_is(results[wanted++], member_of(burst, i), 1);
    }
    assert_in_range(wanted, 10, burst.count - 10);
    assert_int_equal(rig_end(rig).filtered, burst.count - wanted);
}

static void a_burst_that_fails_comes_back_as_it_was_written(void **state)
{
    (void)state;
    const struct burst failing = {50, 100, .tag = FICKLE_FAIL, .time_ns = 1};
    mr_reader *letters;
    struct rig rig = rig_make((struct mr_options){0}, "scramble fickle", 0);
    ok(mr_reader_open(rig.pipeline, MR_READ_DEAD_LETTERS, &letters));
    ok(mr_pipeline_start(rig.pipeline));
    write_burst(rig, failing);
    read_burst(letters, failing, 0);
    struct mr_message none;
    assert_int_equal(mr_reader_borrow(rig.reader, &none, 1, 0), MR_EAGAIN);
    assert_int_equal(rig_end(rig).failed, failing.count);
}

static void a_burst_counts_in_the_fill_and_comes_back_after_an_abort(void **state)
{
    (void)state;
    const struct burst burst = {32, 1024, .tag = 1, .time_ns = 1};
    mr_reader *letters;
    struct rig rig = rig_make((struct mr_options){.ring_bytes = 65536}, "", 0);
    ok(mr_reader_open(rig.pipeline, MR_READ_DEAD_LETTERS, &letters));
    ok(mr_pipeline_start(rig.pipeline));
    ok(mr_pipeline_pause(rig.pipeline));
    write_burst(rig, burst);
    struct mr_source_counters source = {.struct_size = sizeof source};
    ok(mr_source_counters(rig.pipeline, 0, &source));
    assert_true(source.fill == 0.5);
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    read_burst(letters, burst, 0);
    assert_int_equal(rig_end(rig).dropped, burst.count);
}

int test_bursts_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bursts_arrive_whole_all_round_the_ring),
        cmocka_unit_test(bursts_arrive_whole_when_many_blocks_wait_for_them),
        cmocka_unit_test(a_backlog_of_small_and_large_messages_arrives_whole),
        cmocka_unit_test(each_message_released_from_a_full_ring_makes_space_for_one),
        cmocka_unit_test(a_burst_that_may_wait_takes_the_last_spare_entries),
        cmocka_unit_test(a_filter_takes_some_messages_of_a_burst_and_leaves_others),
        cmocka_unit_test(a_burst_that_fails_comes_back_as_it_was_written),
        cmocka_unit_test(a_burst_counts_in_the_fill_and_comes_back_after_an_abort),
    };
    fill_random(pattern, sizeof pattern, 1);
    return run_on_backend(tests);
}
