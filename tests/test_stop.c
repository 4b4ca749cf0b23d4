/* Neither a huge message nor a stalled sink holds up the application's CUDA calls, or a stop. */
#include "support.h"

#include <runtime/pipeline/pipeline.h>

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUGE_BYTES (128 * MIB)
#define TRIES 5 /* a crowded machine can hold a thread up for a match, or past a deadline */

/* Frees device memory as the application might, with no word to the launcher, and waits as that
 * does on a GPU: until every kernel now resident has left. Returns the milliseconds that it took.
 */
static double free_as_the_application(const mr_pipeline *pipeline)
{
    void *memory;
    ok(pipeline->devices.list->ops->allocate(pipeline->devices.list, MR_ON_DEVICE, MIB, &memory));
    uint64_t start_ns = mr_clock_ns();
    pipeline->devices.list->ops->release(pipeline->devices.list, MR_ON_DEVICE, memory);
    const struct mr_control *control = pipeline->residency.contexts->control;
    uint64_t entered[2][2];
    for (unsigned i = 0; i < 4; i++)
        entered[i / 2][i % 2] = mr_load_relaxed(&control->presence[i / 2][i % 2].entered);
    for (unsigned i = 0; i < 4 && !is_cuda(); i++)
        while (mr_load_acquire(&control->presence[i / 2][i % 2].left) < entered[i / 2][i % 2])
            nap_us(50);
    return (double)(mr_clock_ns() - start_ns) / 1e6;
}

/* A message that keeps `match` busy: a pattern is always nearly there, and ends only at the end. */
static struct rig start_huge_match(struct mr_options options)
{
    static char pattern[8192], spec[128];
    size_t length = is_cuda() ? sizeof pattern : 16;
    memset(pattern, 'a', length);
    pattern[length - 1] = 'b';
    snprintf(spec, sizeof spec, "match:%s", file_of(pattern, length));
    struct rig rig = rig_start(options, spec, MR_READ_OUTPUTS | MR_READ_VERDICTS);
    void *data;
    ok(mr_writer_reserve(rig.writer, HUGE_BYTES, 5, &data, WAIT_MS));
    memset(data, 'a', HUGE_BYTES);
    ((char *)data)[HUGE_BYTES - 1] = 'b';
    ok(mr_writer_commit(rig.writer));
    return rig;
}

static int count_frees_during_a_match(void)
{
    struct rig rig = start_huge_match((struct mr_options){0});
    struct mr_message result;
    double worst_ms = 0;
    int frees = 0, rc;
    for (; (rc = mr_reader_borrow(rig.reader, &result, 1, 1)) == MR_EAGAIN; frees++)
        worst_ms = fmax(worst_ms, free_as_the_application(rig.pipeline));
    print_message("%d frees during the match; the worst took %.1f ms\n", frees, worst_ms);
    assert_true(ok(rc) == 1 && result.size == HUGE_BYTES);
    assert_int_equal(rig_end(rig).passed, 1);
    return frees;
}

static void frees_return_in_the_middle_of_a_128_mib_match(void **state)
{
    (void)state;
    for (int tries = 1; count_frees_during_a_match() <= 1; tries++)
        assert_true(tries < TRIES);
}

static void a_drain_finishes_a_128_mib_match(void **state)
{
    (void)state;
    struct rig rig = start_huge_match((struct mr_options){.lease_us = MR_OFF});
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    assert_int_equal(borrow_one(rig.reader).size, HUGE_BYTES);
    assert_int_equal(borrow_one(rig.reader).status, MR_PASSED);
    assert_int_equal(rig_end(rig).passed, 1);
}

/* Returns false if the match was over first. */
static bool abort_a_match(void)
{
    struct rig rig = start_huge_match((struct mr_options){.lease_us = MR_OFF});
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    await_departure(rig.pipeline);
    struct mr_message verdict = borrow_one(rig.reader);
    bool was_dropped = verdict.status == MR_DROPPED;
    assert_int_equal(verdict.tag, 5);
    assert_int_equal(rig_end(rig).dropped, was_dropped);
    return was_dropped;
}

static void an_abort_drops_a_128_mib_match(void **state)
{
    (void)state;
    for (int tries = 1; !abort_a_match(); tries++)
        assert_true(tries < TRIES);
}

static void a_drain_that_cannot_finish_ends_at_its_deadline(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.stop_timeout_ms = 50}, "endless", 0);
    round_trip(rig, "quick", 0);
    ok(mr_writer_write(rig.writer, &(struct mr_message){.tag = 1}, 1, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    assert_fails(mr_pipeline_wait(rig.pipeline, WAIT_MS), MR_EDEADLINE, "deadline");
    struct mr_counters counts = counters_of(rig.pipeline);
    assert_true(counts.accepted == 2 && counts.passed == 1 && counts.dropped == 1);
    struct mr_message none;
    assert_fails(mr_reader_borrow(rig.reader, &none, 1, 0), MR_EDEADLINE, "deadline");
    mr_pipeline_destroy(rig.pipeline);
}

static uint64_t lines_left_in(int fd)
{
    uint64_t lines = 0;
    for (char byte; read(fd, &byte, 1) == 1;)
        lines += byte == '\n';
    close(fd);
    return lines;
}

/* Returns whether the error names the sink. It names the kernels if they were slow too. */
static bool stop_beside_a_stalled_sink(void)
{
    const char *path = file_of("", 0);
    char spec[128];
    snprintf(spec, sizeof spec, "lines:%s", path);
    assert_true(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    int never_read = open(path, O_RDONLY | O_NONBLOCK);
    struct mr_options options = {.ring_bytes = 65536, .idle_us = MR_OFF, .stop_timeout_ms = 200};
    struct rig rig = rig_make(options, "", MR_READ_VERDICTS);
    ok(mr_sink_open(rig.pipeline, spec));
    ok(mr_pipeline_start(rig.pipeline));

    /* Far more than the pipe and the sink's own pages hold would have to get through. */
    static const char line[1000];
    struct mr_message verdicts[128];
    uint64_t sent = 0;
    for (int refusals = 0; refusals < 10 || sent < 200; mr_reader_release(rig.reader)) {
        bool is_taken = mr_writer_send(rig.writer, line, sizeof line, 20) == 0;
        refusals = is_taken ? 0 : refusals + 1;
        sent += is_taken;
        assert_true(sent < 2000);
        mr_reader_borrow(rig.reader, verdicts, COUNT_OF(verdicts), 0);
    }
    double worst_ms = 0;
    for (int i = 0; i < 5; i++)
        worst_ms = fmax(worst_ms, free_as_the_application(rig.pipeline));
    print_message("beside a stalled sink, the worst free took %.1f ms\n", worst_ms);

    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    assert_fails(mr_pipeline_wait(rig.pipeline, WAIT_MS), MR_EDEADLINE, "deadline");
    bool names_sink = strstr(mr_last_error(), spec);
    struct mr_counters counts = counters_of(rig.pipeline);
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    ok(mr_sink_counters(rig.pipeline, 1, &sink));
    assert_true(counts.accepted == sent && counts.passed + counts.dropped == sent);
    assert_true(sink.lost > 0 && sink.sent + sink.dropped == counts.passed);
    assert_int_equal(lines_left_in(never_read), sink.sent);
    mr_pipeline_destroy(rig.pipeline);
    return names_sink;
}

static void a_stalled_sink_delays_neither_frees_nor_the_stop(void **state)
{
    (void)state;
    for (int tries = 1; !stop_beside_a_stalled_sink(); tries++)
        assert_true(tries < TRIES);
}

struct racer {
    mr_writer *writer;
    uint64_t accepted;
};

static void *write_until_closed(void *argument)
{
    struct racer *racer = argument;
    while (mr_writer_send(racer->writer, "racing", 6, MR_FOREVER) == 0)
        racer->accepted++;
    return NULL;
}

static void every_write_that_races_a_stop_is_refused_or_gets_a_verdict(void **state)
{
    (void)state;
    for (int round = 0; round < 40; round++) {
        struct mr_options options = {.ring_bytes = 16384};
        struct rig rig = rig_start(options, "scramble", MR_READ_VERDICTS);
        struct racer racer = {rig.writer, 0};
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, write_until_closed, &racer), 0);
        uint64_t seen[MR_DROPPED + 1] = {0}, total = 0;
        for (struct mr_message verdict; mr_reader_borrow(rig.reader, &verdict, 1, WAIT_MS) == 1;) {
            assert_int_equal(verdict.sequence, total);
            seen[verdict.status]++;
            mr_reader_release(rig.reader);
            if (total++ == (uint64_t)round * 7)
                mr_pipeline_stop(rig.pipeline, round % 2 ? MR_ABORT : MR_DRAIN);
        }
        pthread_join(thread, NULL);
        struct mr_counters counts = rig_end(rig);
        assert_true(total == racer.accepted && total == counts.accepted);
        assert_true(seen[MR_PASSED] == counts.passed && seen[MR_DROPPED] == counts.dropped);
        assert_true(round % 2 || counts.dropped == 0);
    }
}

int test_stop_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frees_return_in_the_middle_of_a_128_mib_match),
        cmocka_unit_test(a_drain_finishes_a_128_mib_match),
        cmocka_unit_test(an_abort_drops_a_128_mib_match),
        cmocka_unit_test(a_drain_that_cannot_finish_ends_at_its_deadline),
        cmocka_unit_test(a_stalled_sink_delays_neither_frees_nor_the_stop),
        cmocka_unit_test(every_write_that_races_a_stop_is_refused_or_gets_a_verdict),
    };
    return run_on_backend(tests);
}
