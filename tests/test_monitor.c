/* What a pipeline tells of itself while it runs. */
#include "stages/fickle.h"
#include "support.h"

#include <runtime/pipeline/pipeline.h>

#include <stdio.h>

static struct mr_health health_of(mr_pipeline *pipeline)
{
    struct mr_health health = {.struct_size = sizeof health};
    ok(mr_pipeline_health(pipeline, &health));
    return health;
}

static struct mr_source_counters source_of(const mr_pipeline *pipeline)
{
    struct mr_source_counters source = {.struct_size = sizeof source};
    ok(mr_source_counters(pipeline, 0, &source));
    return source;
}

static void write_tag(mr_writer *writer, uint64_t tag)
{
    ok(mr_writer_write(writer, &(struct mr_message){"data", 4, .tag = tag, .time_ns = 1}, 1,
                       WAIT_MS));
}

/* ---- Stages ---- */

#define TAGS 1000
#define STAGES 6

typedef uint64_t verdicts_t[STAGES][MR_DROPPED];

static enum mr_status fickle_verdict(uint64_t tag)
{
    uint64_t mood = tag % FICKLE_MOODS;
    if (mood == FICKLE_FAIL || mood == FICKLE_OVERRUN)
        return MR_FAILED;
    return mood == FICKLE_FILTER ? MR_FILTERED : MR_PASSED;
}

/* The trunk tests bits 0 and 1. One branch takes bit 2, and the other bit 3. Both end in fickle. */
static void predict(uint64_t tag, verdicts_t verdicts)
{
    for (unsigned stage = 0; stage < 2; stage++) {
        verdicts[stage][tag >> stage & 1 ? MR_PASSED : MR_FILTERED]++;
        if (!(tag >> stage & 1))
            return;
    }
    unsigned test = tag & 4 ? 2 : 4;
    verdicts[test][tag & 12 ? MR_PASSED : MR_FILTERED]++;
    if (tag & 12)
        verdicts[test + 1][fickle_verdict(tag)]++;
}

static void check_stages(const mr_pipeline *pipeline, verdicts_t verdicts)
{
    struct mr_stage_counters stage = {.struct_size = sizeof stage};
    for (unsigned i = 0; i < STAGES; i++) {
        ok(mr_stage_counters(pipeline, i, &stage));
        assert_int_equal(stage.passed, verdicts[i][MR_PASSED]);
        assert_int_equal(stage.filtered, verdicts[i][MR_FILTERED]);
        assert_int_equal(stage.failed, verdicts[i][MR_FAILED]);
    }
    assert_string_equal(stage.name, "fickle");
    assert_fails(mr_stage_counters(pipeline, STAGES, &stage), MR_EINVAL, "there is no stage 6");
}

static uint64_t decided(const mr_pipeline *pipeline)
{
    struct mr_counters counts = counters_of(pipeline);
    return counts.passed + counts.filtered + counts.failed;
}

static void each_stage_counts_its_own_verdicts(void **state)
{
    (void)state;
    static const unsigned kinds[] = {MR_READ_OUTPUTS, MR_READ_VERDICTS, MR_READ_DEAD_LETTERS};
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        struct rig rig = rig_make((struct mr_options){0}, "has_bit:0 has_bit:1", kinds[kind]);
        mr_reader *unread;
        for (int branch = 0; branch < 2; branch++) {
            ok(mr_branch_add(rig.pipeline, branch ? "has_bit:3" : "has_bit:2"));
            ok(mr_stage_add(rig.pipeline, "fickle"));
            ok(mr_reader_open(rig.pipeline, 0, &unread));
        }
        ok(mr_pipeline_start(rig.pipeline));
        verdicts_t verdicts = {{0}};
        struct mr_message results[64];
        for (uint64_t tag = 0; tag < TAGS; predict(tag++, verdicts))
            write_tag(rig.writer, tag);
        while (decided(rig.pipeline) < TAGS)
            mr_reader_borrow(rig.reader, results, COUNT_OF(results), 1);
        check_stages(rig.pipeline, verdicts);

        /* No reader reaches these. */
        for (uint64_t tag = 0; tag < TAGS; predict(tag++, verdicts))
            write_tag(rig.writer, tag);
        mr_writer_close(rig.writer);
        await_end(rig.pipeline);
        check_stages(rig.pipeline, verdicts);
        rig_end(rig);
    }
}

/* ---- Rings and latency ---- */

static void a_ring_tells_how_full_it_is_and_where_its_messages_wait(void **state)
{
    (void)state;
    static const char kibibyte[1024];
    struct rig rig = rig_start((struct mr_options){.ring_bytes = 8192}, "", 0);
    ok(mr_pipeline_pause(rig.pipeline));
    for (int i = 0; i < 6; i++)
        ok(mr_writer_send(rig.writer, kibibyte, sizeof kibibyte, WAIT_MS));
    struct mr_source_counters source = source_of(rig.pipeline);
    assert_true(source.in_stages == 6 && source.in_sinks == 0 && source.fill == 0.75);

    mr_pipeline_resume(rig.pipeline);
    AWAIT(source_of(rig.pipeline).in_sinks == 6);
    borrow_one(rig.reader);
    borrow_one(rig.reader);
    mr_reader_release(rig.reader);
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    ok(mr_sink_counters(rig.pipeline, 0, &sink));
    source = source_of(rig.pipeline);
    assert_true(source.in_stages == 0 && sink.backlog == 4 && source.fill == 0.5);
    rig_end(rig);
}

static void latency_runs_from_the_commit_whatever_time_a_message_bears(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "", 0);
    uint64_t began_ns = mr_clock_ns(), samples = 0;
    for (int i = 0; i < 3; i++) {
        write_tag(rig.writer, 0);
        nap_us(5000);
    }
    for (int i = 0; i < 3; i++)
        borrow_one(rig.reader);
    uint64_t longest_ns = mr_clock_ns() - began_ns;
    struct mr_latency latency = {.struct_size = sizeof latency};
    ok(mr_pipeline_latency(rig.pipeline, &latency));
    for (unsigned i = 0; i < MR_LATENCY_BUCKETS; i++) {
        samples += latency.buckets[i];
        assert_true(!latency.buckets[i] ||
                    (MR_US << i >= 5 * MR_MS && MR_US << i < 2 * longest_ns));
    }
    assert_int_equal(samples, 3);
    assert_in_range(latency.sum_ns, (15 + 10 + 5) * MR_MS, 3 * longest_ns);
    rig_end(rig);
}

/* ---- Stalls ---- */

static void expect_stall(mr_pipeline *pipeline, struct notes *notes, enum mr_bottleneck bottleneck,
                         uint32_t index, const char *cause)
{
    struct mr_health health;
    AWAIT((health = health_of(pipeline)).state == MR_STATE_STALLED && !strcmp(health.text, cause));
    assert_true(health.bottleneck == bottleneck && health.index == index);
    assert_true(health.stalls == 1 && health.stalled_ns >= 2 * MR_SECOND);
    AWAIT(has_note(notes, "stalled for "));
}

/* They share the two seconds that it takes. Those that must not stall have waited longest. */
static void a_stall_is_named_and_a_rest_is_not_one(void **state)
{
    (void)state;
    struct notes notes[3] = {{PTHREAD_MUTEX_INITIALIZER, ""},
                             {PTHREAD_MUTEX_INITIALIZER, ""},
                             {PTHREAD_MUTEX_INITIALIZER, ""}};
    struct mr_options options = {.ring_bytes = 4096, .log = keep_note, .log_context = &notes[0]};
    struct rig paused = rig_start(options, "", 0), parked = rig_start(options, "", 0);
    ok(mr_pipeline_pause(paused.pipeline));
    write_tag(paused.writer, 0);
    write_tag(parked.writer, 0);
    options.log_context = &notes[1];
    struct rig unread = rig_start(options, "", 0);
    options.log_context = &notes[2];
    struct rig held = rig_start(options, "pass endless pass", 0);
    for (int i = 0; i < 16; i++)
        write_tag(unread.writer, 0);
    write_tag(held.writer, 0);
    write_tag(held.writer, 1);

    expect_stall(unread.pipeline, &notes[1], MR_AT_SINK, 0,
                 "reader 0 is full: the program is not releasing it");
    if (!is_launch_blocking()) /* then the launcher cannot look while a kernel runs */
        expect_stall(held.pipeline, &notes[2], MR_AT_STAGE, 1,
                     "the stage endless holds message number 1 of source 0");
    assert_int_equal(health_of(paused.pipeline).state, MR_STATE_PAUSED);
    AWAIT(health_of(parked.pipeline).state == MR_STATE_PARKED);
    assert_false(has_note(&notes[0], "stall"));

    mr_pipeline_cancel(held.pipeline);
    borrow_one(unread.reader);
    mr_reader_release(unread.reader);
    AWAIT(has_note(&notes[1], "the stall has ended"));
    AWAIT(health_of(held.pipeline).state != MR_STATE_STALLED);
    assert_int_equal(rig_end(held).dropped, 1);
    rig_end(unread);
    rig_end(parked);
    rig_end(paused);
}

static void the_heartbeat_ages_only_while_the_kernels_are_away(void **state)
{
    (void)state;
    if (is_launch_blocking())
        skip();
    struct rig rig = rig_make((struct mr_options){.idle_us = MR_OFF}, "", 0);
    struct mr_health health = {.struct_size = sizeof health};
    struct mr_stage_counters stage = {.struct_size = sizeof stage};
    assert_fails(mr_pipeline_health(rig.pipeline, &health), MR_ESTATE, "start the pipeline");
    ok(mr_pipeline_start(rig.pipeline));
    ok(mr_pipeline_pause(rig.pipeline));
    AWAIT(ok(mr_stage_counters(rig.pipeline, 0, &stage)) == 0 && stage.heartbeat_age_ns > 0 &&
          health_of(rig.pipeline).heartbeat_age_ns > 0);
    assert_false(stage.resident);
    mr_pipeline_resume(rig.pipeline);
    AWAIT(ok(mr_stage_counters(rig.pipeline, 0, &stage)) == 0 && stage.heartbeat_age_ns == 0 &&
          stage.resident && health_of(rig.pipeline).heartbeat_age_ns == 0);
    rig_end(rig);
}

/* ---- The log ---- */

static void a_flood_of_notes_is_cut_short_and_counted(void **state)
{
    (void)state;
    struct notes notes = {PTHREAD_MUTEX_INITIALIZER, ""};
    struct rig rig = rig_start((struct mr_options){.log = keep_note, .log_context = &notes}, "", 0);
    uint64_t began_ns = mr_clock_ns(), heard = 0, left_out = 0;
    for (int i = 0; i < 10000; i++)
        mr_note(&rig.pipeline->run.settings, "!");
    uint64_t earned = (mr_clock_ns() - began_ns) / (100 * MR_MS) + 1;
    rig_end(rig);
    for (const char *line = notes.text; *line; line = strchr(line, '\n') + 1) {
        heard += *line == '!';
        left_out += *line == '!' ? 0 : strtoul(line + strlen("left out "), NULL, 10);
    }
    assert_in_range(heard, 100, 100 + earned);
    assert_int_equal(heard + left_out, 10000);
}

int test_monitor_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_stage_counts_its_own_verdicts),
        cmocka_unit_test(a_ring_tells_how_full_it_is_and_where_its_messages_wait),
        cmocka_unit_test(latency_runs_from_the_commit_whatever_time_a_message_bears),
        cmocka_unit_test(a_stall_is_named_and_a_rest_is_not_one),
        cmocka_unit_test(the_heartbeat_ages_only_while_the_kernels_are_away),
        cmocka_unit_test(a_flood_of_notes_is_cut_short_and_counted),
    };
    return run_on_backend(tests);
}
