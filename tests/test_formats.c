/* What a writer says of its stream travels through the stages, and on to the readers. */
#include "support.h"

#include <millrace/format.h>
#include <millrace/packet.h>
#include <runtime/pipeline/pipeline.h>
#include <runtime/stage/instance.h>

#include <stdio.h>

static const struct mr_options defaults;

static const char *fir_spec(size_t tap_count, const char *options)
{
    static char spec[512], taps[2048];
    for (size_t i = 0; i < tap_count; i++)
        memcpy(taps + 2 * i, "1\n", 3);
    snprintf(spec, sizeof spec, "fir:%s%s", file_of(taps, 2 * tap_count), options);
    return spec;
}

static struct mr_format format_of(const mr_reader *reader)
{
    struct mr_format format;
    ok(mr_reader_format(reader, &format));
    return format;
}

static void a_writer_may_declare_its_type_after_the_stages_are_added(void **state)
{
    (void)state;
    struct rig rig = rig_make(defaults, fir_spec(2, ",decimate=2"), 0);
    ok(mr_writer_set_format(rig.writer, &(struct mr_format){MR_I16, .sample_rate = 48000}));
    ok(mr_pipeline_start(rig.pipeline));
    assert_int_equal(format_of(rig.reader).element, MR_F32);
    assert_true(format_of(rig.reader).sample_rate == 24000);
    const int16_t samples[] = {16384, 8192, -32768, 0};
    ok(mr_writer_send(rig.writer, samples, sizeof samples, WAIT_MS));
    struct mr_message got = borrow_one(rig.reader);
    assert_int_equal(got.size, 2 * sizeof(float));
    assert_float_equal(((const float *)got.data)[0], 0.5, 1e-6);
    assert_float_equal(((const float *)got.data)[1], -0.75, 1e-6);
    rig_end(rig);
}

static void each_branch_starts_from_the_stream_before_the_branches(void **state)
{
    (void)state;
    struct rig rig = rig_make(defaults, "pass", 0);
    mr_reader *spectra, *samples;
    ok(mr_writer_set_format(rig.writer, &(struct mr_format){MR_CI8, .sample_rate = 8}));
    ok(mr_branch_add(rig.pipeline, "pass"));
    ok(mr_stage_add(rig.pipeline, "spectrum:64"));
    ok(mr_reader_open(rig.pipeline, 0, &spectra));
    ok(mr_branch_add(rig.pipeline, "pass"));
    ok(mr_reader_open(rig.pipeline, 0, &samples));
    ok(mr_pipeline_start(rig.pipeline));
    assert_true(format_of(spectra).element == MR_F32 && format_of(spectra).row_elements == 64);
    assert_true(format_of(samples).element == MR_CI8 && format_of(samples).sample_rate == 8);
    assert_int_equal(format_of(rig.reader).element, MR_UNTYPED);
    rig_end(rig);
}

static void assert_refused(const char *stages, uint32_t first, uint32_t second, const char *words)
{
    struct rig rig = rig_make(defaults, stages, 0);
    mr_writer *other;
    ok(mr_writer_open(rig.pipeline, &other));
    ok(mr_writer_set_format(rig.writer, &(struct mr_format){.element = first}));
    ok(mr_writer_set_format(other, &(struct mr_format){.element = second}));
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, words);
    mr_pipeline_destroy(rig.pipeline);
}

static void a_stream_that_would_be_misread_is_refused(void **state)
{
    (void)state;
    assert_refused("spectrum:64,format=f32", MR_UNTYPED, MR_CU8, "but the stream holds cu8");
    assert_refused("spectrum:64", MR_F32, MR_I16, "one source holds f32 and another i16");
    assert_refused("spectrum:64", MR_F16, MR_F16, "the stream holds f16, and it takes only");
    assert_refused("spectrum:64", MR_I64, MR_I64, "the stream holds i64, and it takes only");
    assert_refused("scramble spectrum:64", MR_I16, MR_I16, "does not say what it makes of i16");
}

static void an_update_keeps_to_the_stream_and_to_its_output(void **state)
{
    (void)state;
    struct rig rig = rig_make(defaults, fir_spec(2, ",decimate=2"), 0);
    ok(mr_writer_set_format(rig.writer, &(struct mr_format){MR_F32, .sample_rate = 8}));
    ok(mr_pipeline_start(rig.pipeline));
    assert_fails(mr_stage_update(rig.pipeline, 0, fir_spec(2, ",decimate=2,format=i32")), MR_EINVAL,
                 "the stream holds f32");
    assert_fails(mr_stage_update(rig.pipeline, 0, fir_spec(2, ",decimate=4")), MR_EINVAL, "rate");
    ok(mr_stage_update(rig.pipeline, 0, fir_spec(1, ",decimate=2")));
    rig_end(rig);
}

/* As Ethernet, these bytes are no IP packet. As raw IP they are one. */
static bool is_taken_for_raw_ip(struct rig rig)
{
    const uint8_t packet[20] = {0x45, 0, 0, 20};
    const struct mr_message sent = {packet, sizeof packet, .tag = MR_PACKET_TAG(20, 101, 0)};
    assert_int_equal(mr_writer_write(rig.writer, &sent, 1, WAIT_MS), 1);
    struct mr_message verdict = borrow_one(rig.reader);
    assert_true(verdict.tag == sent.tag);
    mr_reader_release(rig.reader);
    return verdict.status == MR_PASSED;
}

static void tags_describe_packets_only_for_the_writers_that_say_so(void **state)
{
    (void)state;
    struct rig plain = rig_make(defaults, "bpf:ip", MR_READ_VERDICTS), capture = plain;
    ok(mr_writer_open(plain.pipeline, &capture.writer));
    ok(mr_writer_set_format(capture.writer, &(struct mr_format){.has_packets = true}));
    ok(mr_pipeline_start(plain.pipeline));
    for (int version = 0; version < 2; version++) {
        assert_false(is_taken_for_raw_ip(plain));
        assert_true(is_taken_for_raw_ip(capture));
        ok(mr_stage_update(plain.pipeline, 0, NULL));
    }
    rig_end(plain);
}

static struct rig client_make(struct mr_format format, unsigned what)
{
    struct rig client = rig_make((struct mr_options){.attach = socket_spec()}, "", what);
    ok(mr_writer_set_format(client.writer, &format));
    return client;
}

static void each_shm_client_says_for_itself_whether_it_sends_packets(void **state)
{
    (void)state;
    mr_pipeline *server = server_start(defaults, "bpf:ip", "");
    for (int i = 0; i < 3; i++) {
        struct rig client =
            client_make((struct mr_format){.has_packets = i == 1}, MR_READ_VERDICTS);
        ok(mr_pipeline_start(client.pipeline));
        assert_int_equal(is_taken_for_raw_ip(client), i == 1);
        rig_end(client);
        await_sessions(server, 0);
    }
    mr_pipeline_destroy(server);
}

static void an_shm_client_is_held_to_the_type_that_its_server_takes(void **state)
{
    (void)state;
    mr_pipeline *server = server_start(defaults, "spectrum:64,format=f32", "");
    struct rig client = client_make((struct mr_format){.element = MR_I16}, 0);
    assert_fails(mr_pipeline_start(client.pipeline), MR_EINVAL, "but the stream holds i16");
    mr_pipeline_destroy(client.pipeline);
    client = client_make((struct mr_format){.element = MR_F32}, 0);
    ok(mr_pipeline_start(client.pipeline));
    assert_int_equal(format_of(client.reader).row_elements, 64);
    rig_end(client);
    mr_pipeline_destroy(server);
}

static uint32_t fir_workspace_on(uint32_t architecture)
{
    mr_pipeline *pipeline = pipeline_of(defaults, "");
    pipeline->devices.list->architecture = architecture;
    ok(mr_stage_add(pipeline, fir_spec(1000, "")));
    uint32_t bytes = pipeline->stages.instances[0]->first_setup.workspace_bytes;
    mr_pipeline_destroy(pipeline);
    return bytes;
}

static void the_default_fft_of_fir_suits_the_shared_memory(void **state)
{
    (void)state;
    assert_int_equal(fir_workspace_on(75), 16 << 10);
    assert_int_equal(fir_workspace_on(86), 32 << 10);
}

int test_formats_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_writer_may_declare_its_type_after_the_stages_are_added),
        cmocka_unit_test(each_branch_starts_from_the_stream_before_the_branches),
        cmocka_unit_test(a_stream_that_would_be_misread_is_refused),
        cmocka_unit_test(an_update_keeps_to_the_stream_and_to_its_output),
        cmocka_unit_test(tags_describe_packets_only_for_the_writers_that_say_so),
        cmocka_unit_test(each_shm_client_says_for_itself_whether_it_sends_packets),
        cmocka_unit_test(an_shm_client_is_held_to_the_type_that_its_server_takes),
        cmocka_unit_test(the_default_fft_of_fir_suits_the_shared_memory),
    };
    return run_on_backend(tests);
}
