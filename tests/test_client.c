/* A kernel as a client. The kernel is a stage of a second pipeline, so it runs on either back end.
 */
#include "stages/asker.h"
#include "stages/fickle.h"
#include "support.h"

#include <stdio.h>

#define MAX_BYTES 3000
#define WAIT_NS (WAIT_MS * UINT64_C(1000000))

struct pair {
    struct rig server, asker;
    mr_client *client;
    struct mr_mailbox *mailbox;
    uint8_t answer[MAX_BYTES + 64];
};

static void start_pair(struct pair *pair, struct rig server)
{
    pair->server = server;
    ok(mr_client_open(server.pipeline, MAX_BYTES, &pair->client));
    ok(mr_pipeline_start(server.pipeline));
    pair->asker = rig_start((struct mr_options){0}, "asker", 0);
    ok(mr_client_attach(pair->client, &pair->mailbox));
}

static struct rig clients_alone(const char *stages)
{
    return (struct rig){.pipeline = pipeline_of((struct mr_options){.idle_us = 1000}, stages)};
}

static struct mr_counters end_pair(struct pair *pair)
{
    rig_end(pair->asker);
    return rig_end(pair->server);
}

static void send_errand(struct pair *pair, struct errand errand, const void *data, size_t size)
{
    void *space;
    errand.mailbox = pair->mailbox;
    ok(mr_writer_reserve(pair->asker.writer, sizeof errand + size, 0, &space, WAIT_MS));
    memcpy(space, &errand, sizeof errand);
    memcpy((uint8_t *)space + sizeof errand, data, size);
    ok(mr_writer_commit(pair->asker.writer));
}

static struct report take_report(struct pair *pair)
{
    struct mr_message message = borrow_one(pair->asker.reader);
    struct report report;
    memcpy(&report, message.data, sizeof report);
    memcpy(pair->answer, (const uint8_t *)message.data + sizeof report,
           message.size - sizeof report);
    mr_reader_release(pair->asker.reader);
    return report;
}

static struct report ask(struct pair *pair, uint64_t tag, const void *data, size_t size)
{
    send_errand(pair, (struct errand){.tag = tag, .timeout_ns = WAIT_NS, .times = 1}, data, size);
    return take_report(pair);
}

static int run_errand(struct pair *pair, struct errand errand)
{
    send_errand(pair, errand, "abc", 3);
    return take_report(pair).rc;
}

static void requests_of_every_size_are_answered_beside_a_stream(void **state)
{
    (void)state;
    struct pair pair;
    start_pair(&pair, rig_make((struct mr_options){.lease_us = 500}, "sliced scramble", 0));
    uint8_t data[MAX_BYTES + 1];
    uint64_t random = 5, count = 200 / SLOWNESS;
    for (uint64_t i = 0; i < count; i++) {
        size_t size = i < 2 ? i * MAX_BYTES : next_random(&random) % MAX_BYTES;
        fill_random(data, size, i);
        send_errand(&pair, (struct errand){.timeout_ns = WAIT_NS, .times = 1}, data, size);
        round_trip(pair.server, "the host's own", 2);
        struct report report = take_report(&pair);
        assert_true(report.rc == 0 && report.status == MR_PASSED);
        assert_int_equal(report.last_size, size);
        for (size_t k = 0; k < size; k++)
            assert_int_equal(pair.answer[k], (uint8_t)(data[k] + 2));
    }
    assert_int_equal(ask(&pair, 0, data, MAX_BYTES + 1).rc, MR_ETOOBIG);
    struct mr_counters counters = end_pair(&pair);
    assert_int_equal(counters.passed, 2 * count);
    assert_int_equal(counters.refused, 1);
}

static void every_verdict_reaches_the_client_and_is_counted(void **state)
{
    (void)state;
    struct pair pair;
    start_pair(&pair, clients_alone("scramble fickle"));
    assert_int_equal(ask(&pair, FICKLE_FILTER, "abc", 3).status, MR_FILTERED);
    assert_int_equal(ask(&pair, FICKLE_FAIL, "abc", 3).status, MR_FAILED);
    struct report report = ask(&pair, FICKLE_ABSORB, "abc", 3);
    assert_true(report.status == MR_PASSED && report.part_count == 0 && report.last_size == 0);
    report = ask(&pair, FICKLE_HALVE, "ab", 2);
    assert_true(report.part_count == 3 && report.last_size == 1);
    assert_int_equal(report.word, 'a' * 31 + 'b');
    assert_memory_equal(pair.answer, "bc", 2);
    assert_int_equal(counters_of(pair.server.pipeline).accepted, 4);
    struct mr_counters counters = end_pair(&pair);
    assert_true(counters.passed == 2 && counters.filtered == 1 && counters.failed == 1);
}

static void the_pipeline_parks_only_while_no_client_is_attached(void **state)
{
    (void)state;
    struct pair pair;
    start_pair(&pair, clients_alone(""));
    await_launches(pair.server.pipeline, 10);
    mr_client_detach(pair.client);
    await_parking(pair.server.pipeline);
    ok(mr_client_attach(pair.client, &pair.mailbox));
    assert_int_equal(ask(&pair, 0, "abc", 3).rc, 0);
    assert_int_equal(mr_pipeline_wait(pair.server.pipeline, 0), MR_EAGAIN);
    end_pair(&pair);
}

static void a_wait_is_bounded_and_can_be_taken_up_again(void **state)
{
    (void)state;
    struct pair pair;
    start_pair(&pair, clients_alone("scramble"));
    assert_int_equal(run_errand(&pair, (struct errand){0}), MR_ESTATE);
    ok(mr_pipeline_pause(pair.server.pipeline));
    assert_int_equal(run_errand(&pair, (struct errand){.timeout_ns = 1000, .times = 1}), MR_EAGAIN);
    assert_int_equal(ask(&pair, 0, "second", 6).rc, MR_ESTATE);
    mr_pipeline_resume(pair.server.pipeline);
    assert_int_equal(run_errand(&pair, (struct errand){.timeout_ns = WAIT_NS}), 0);
    assert_memory_equal(pair.answer, "bcd", 3);
    ok(mr_stage_update(pair.server.pipeline, 0, "scramble,add=2"));
    assert_int_equal(ask(&pair, 0, "abc", 3).rc, 0);
    assert_memory_equal(pair.answer, "cde", 3);
    assert_int_equal(end_pair(&pair).passed, 2);
}

static void a_drain_answers_a_request_that_nobody_awaits(void **state)
{
    (void)state;
    struct pair pair;
    start_pair(&pair, clients_alone("scramble"));
    ok(mr_pipeline_pause(pair.server.pipeline));
    assert_int_equal(run_errand(&pair, (struct errand){.times = 1}), MR_EAGAIN);
    mr_client_detach(pair.client);
    mr_pipeline_stop(pair.server.pipeline, MR_DRAIN);
    ok(mr_pipeline_wait(pair.server.pipeline, WAIT_MS));
    assert_int_equal(counters_of(pair.server.pipeline).passed, 1);
    assert_int_equal(run_errand(&pair, (struct errand){0}), 0);
    assert_int_equal(ask(&pair, 0, "late", 4).rc, MR_ECLOSED);
    assert_int_equal(end_pair(&pair).accepted, 1);
}

static void await_accepted(const mr_pipeline *pipeline, uint64_t count)
{
    for (int looks = 0; counters_of(pipeline).accepted < count; looks++) {
        assert_true(looks < WAIT_MS);
        nap_us(1000);
    }
}

static void a_drain_that_races_a_busy_client_drops_nothing(void **state)
{
    (void)state;
    for (int round = 0; round < 20 / SLOWNESS; round++) {
        struct pair pair;
        start_pair(&pair, clients_alone(""));
        send_errand(&pair, (struct errand){.timeout_ns = WAIT_NS, .times = UINT32_MAX}, "abc", 3);
        await_accepted(pair.server.pipeline, 10);
        mr_pipeline_stop(pair.server.pipeline, MR_DRAIN);
        struct report report = take_report(&pair);
        assert_int_equal(report.rc, MR_ECLOSED);
        struct mr_counters counters = end_pair(&pair);
        assert_int_equal(counters.passed, report.answers);
        assert_int_equal(counters.dropped, 0);
    }
}

static void a_cancel_and_an_abort_end_the_wait(void **state)
{
    (void)state;
    struct pair pair;
    const struct errand endless = {.tag = 1, .timeout_ns = WAIT_NS, .times = 1};
    start_pair(&pair, clients_alone("endless"));
    send_errand(&pair, endless, "abc", 3);
    await_accepted(pair.server.pipeline, 1);
    mr_pipeline_cancel(pair.server.pipeline);
    assert_int_equal(take_report(&pair).status, MR_DROPPED);
    send_errand(&pair, endless, "abc", 3);
    await_accepted(pair.server.pipeline, 2);
    mr_pipeline_stop(pair.server.pipeline, MR_ABORT);
    assert_int_equal(take_report(&pair).rc, MR_ECLOSED);
    assert_int_equal(end_pair(&pair).dropped, 2);
}

static void wrong_uses_are_named(void **state)
{
    (void)state;
    mr_client *client;
    struct mr_mailbox *mailbox;
    struct rig rig = rig_make((struct mr_options){.max_message_bytes = 100}, "", 0);
    assert_fails(mr_client_open(rig.pipeline, 101, &client), MR_EINVAL, "limit of 100");
    ok(mr_client_open(rig.pipeline, 100, &client));
    assert_fails(mr_client_attach(client, &mailbox), MR_ESTATE, "start the pipeline");
    ok(mr_pipeline_start(rig.pipeline));
    assert_fails(mr_client_attach_layout(client, MR_LAYOUT_VERSION + 1, &mailbox), MR_EINVAL,
                 "rebuild");
    assert_fails(mr_client_open(rig.pipeline, 1, &client), MR_ESTATE, "start");
    rig_end(rig);

    rig = rig_make((struct mr_options){0}, "", 0);
    for (int i = 0; i < 64; i++)
        ok(mr_client_open(rig.pipeline, 1, &client));
    assert_fails(mr_client_open(rig.pipeline, 1, &client), MR_EINVAL, "at most 64");
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, "limit of 64 together");
    mr_pipeline_destroy(rig.pipeline);
}

int test_client_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(requests_of_every_size_are_answered_beside_a_stream),
        cmocka_unit_test(every_verdict_reaches_the_client_and_is_counted),
        cmocka_unit_test(the_pipeline_parks_only_while_no_client_is_attached),
        cmocka_unit_test(a_wait_is_bounded_and_can_be_taken_up_again),
        cmocka_unit_test(a_drain_answers_a_request_that_nobody_awaits),
        cmocka_unit_test(a_drain_that_races_a_busy_client_drops_nothing),
        cmocka_unit_test(a_cancel_and_an_abort_end_the_wait),
        cmocka_unit_test(wrong_uses_are_named),
    };
    if (!is_launch_blocking())
        return run_on_backend(tests);
    puts("SKIPPED: a client needs its kernel and the pipeline's to run at once");
    return 0;
}
