/* Every free-running count starts just short of its wrap. A paused pipeline is moved there, as if
 * that many messages had passed. */
#include "support.h"

#include <runtime/launch/launcher.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>

#define SEQUENCE ((UINT64_C(1) << 32) - 40) /* which is near the wrap of a head's 20 bits too */
#define AT (UINT32_MAX - 4095)
#define ROOM_AT (UINT32_MAX - 8191)
#define LARGES (UINT32_MAX - 1)
#define LAP 250
#define JOBS ((UINT64_C(1) << 32) - 10)
#define LAUNCHES ((UINT64_C(1) << 32) - 4)

static void poke(const struct mr_seat *seat, void *to, const void *from, size_t bytes)
{
    ok(seat->device->ops->upload(seat->device, to, from, bytes));
}

static void age_the_hosts_side(struct rig rig)
{
    mr_writer *writer = rig.writer;
    struct mr_bell *bells = writer->lane.shared.host_bells;
    writer->next = writer->freed = (struct mr_position){SEQUENCE, AT, ROOM_AT};
    writer->committed = SEQUENCE;
    writer->larges = LARGES;
    writer->lap = LAP;
    *writer->lane.accepted = SEQUENCE;
    mr_store_release(bells[0].words, mr_head_make(LAP, LARGES, SEQUENCE, AT));
    mr_store_release(bells[1].words, mr_head_make(LAP, 0, SEQUENCE, 0));
    const struct mr_tally tally = {SEQUENCE, LAP, {[MR_OUTPUT] = SEQUENCE, [MR_PASSED] = SEQUENCE}};
    mr_cursor_start(rig.reader->cursors, &writer->lane, tally, 0);
    mr_post_write(rig.reader->posts, rig.reader->cursors);
    rig.reader->posts->released = SEQUENCE;
}

static void age_the_devices_side(mr_pipeline *pipeline)
{
    struct mr_seat *seat = pipeline->seats;
    static struct mr_ledger ledger = {.posted = JOBS, .retired = JOBS, .express_posted = JOBS};
    ledger.tracks[0] =
        (struct mr_track){SEQUENCE, SEQUENCE,         SEQUENCE,        LAP,
                          LAP,      .goal = SEQUENCE, .bytes_cut = AT, .larges_cut = LARGES};
    uint64_t head = mr_head_make(LAP, 0, SEQUENCE, 0);
    ok(mr_launcher_quiesce(pipeline));
    for (uint32_t hop = 0; hop < pipeline->relay.hop_count; hop++) {
        poke(seat, &seat->hops[hop].ledger, &ledger, sizeof ledger);
        poke(seat, &seat->hops[hop].retired, &ledger.retired, sizeof ledger.retired);
        poke(seat, &seat->bells[hop], &head, sizeof head);
    }
    seat->number = LAUNCHES;
    mr_launcher_resume(pipeline);
}

static struct rig aged_rig(struct mr_options options, const char *stages)
{
    struct rig rig = rig_start(options, stages, 0);
    ok(mr_pipeline_pause(rig.pipeline));
    age_the_hosts_side(rig);
    age_the_devices_side(rig.pipeline);
    mr_pipeline_resume(rig.pipeline);
    return rig;
}

static void end_past_the_wrap(struct rig rig, uint64_t count)
{
    assert_true(rig.writer->next.at < AT && rig.writer->next.room_at < ROOM_AT);
    assert_int_equal(rig_end(rig).passed, SEQUENCE + count);
}

static void lone_messages_cross_the_wraps(void **state)
{
    (void)state;
    static const char text[] = "a message that is short enough to go in a doorbell, with a lap";
    struct rig rig = aged_rig((struct mr_options){.ring_bytes = 16384}, "scramble scramble");
    for (int i = 0; i < 300; i++)
        round_trip(rig, text + i % 30, 2);
    assert_true(rig.writer->lap != LAP);
    end_past_the_wrap(rig, 300);
}

static void a_stream_with_large_messages_crosses_the_wraps(void **state)
{
    (void)state;
    const struct mr_options options = {.ring_bytes = 16384, .lease_us = 500, .blocks = 2};
    struct rig rig = aged_rig(options, "sliced scramble");
    stream_numbered(rig, 400, 6000, 2);
    ok(mr_writer_send(rig.writer, "", 0, WAIT_MS));
    assert_int_equal(borrow_one(rig.reader).sequence, SEQUENCE + 400);
    uint64_t sent = 401;
    for (; rig.pipeline->seats->number <= UINT32_MAX; sent++)
        round_trip(rig, "until the launches have passed 32 bits", 2);
    assert_true(rig.writer->larges < LARGES);
    end_past_the_wrap(rig, sent);
}

/* Its sheaves lie on both sides of the wraps of the sequence and of both rings. */
static void sheaves_cross_the_wraps(void **state)
{
    (void)state;
    static uint8_t bytes[256];
    struct mr_message burst[128];
    struct rig rig = aged_rig((struct mr_options){.ring_bytes = 65536}, "scramble");
    fill_random(bytes, sizeof bytes, 1);
    for (size_t i = 0; i < COUNT_OF(burst); i++)
        burst[i] = (struct mr_message){.data = bytes + i, .size = 100};
    assert_int_equal(mr_writer_write(rig.writer, burst, COUNT_OF(burst), WAIT_MS), COUNT_OF(burst));
    assert_non_null(mr_sheaf_of(&rig.writer->lane.shared, SEQUENCE + 8));
    assert_non_null(mr_sheaf_of(&rig.writer->lane.shared, SEQUENCE + 100));
    for (size_t i = 0; i < COUNT_OF(burst); i++) {
        struct mr_message result = borrow_one(rig.reader);
        assert_true(result.sequence == SEQUENCE + i && result.size == burst[i].size);
        for (size_t at = 0; at < result.size; at++)
            assert_int_equal(((const uint8_t *)result.data)[at], (uint8_t)(bytes[i + at] + 1));
    }
    end_past_the_wrap(rig, COUNT_OF(burst));
}

static void a_cancel_and_an_abort_count_rightly_across_the_wraps(void **state)
{
    (void)state;
    struct rig rig = aged_rig((struct mr_options){.ring_bytes = 65536}, "endless");
    const struct mr_message endless = {.data = "x", .size = 1, .tag = 1};
    for (int i = 0; i < 60; i++)
        ok(mr_writer_write(rig.writer, &endless, 1, WAIT_MS));
    mr_pipeline_cancel(rig.pipeline);
    round_trip(rig, "after", 0);
    for (int i = 0; i < 5; i++)
        ok(mr_writer_write(rig.writer, &endless, 1, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_ABORT);
    struct mr_counters counts = rig_end(rig);
    assert_true(counts.passed == SEQUENCE + 1 && counts.dropped == 65);
}

int test_wrap_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lone_messages_cross_the_wraps),
        cmocka_unit_test(a_stream_with_large_messages_crosses_the_wraps),
        cmocka_unit_test(sheaves_cross_the_wraps),
        cmocka_unit_test(a_cancel_and_an_abort_count_rightly_across_the_wraps),
    };
    return run_on_backend(tests);
}
