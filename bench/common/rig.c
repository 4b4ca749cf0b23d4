/* A pipeline of the stage that inverts bytes, with a writer and a reader. */
#include "bench.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern const struct mr_stage mr_stage_flip;

mr_pipeline *pipeline_with(const char *stage)
{
    mr_pipeline *pipeline;
    must(mr_pipeline_create(&pipeline, &bench_options));
    must(mr_stage_register(pipeline, &mr_stage_flip));
    must(mr_stage_add(pipeline, stage));
    return pipeline;
}

static char custom_spec[] = "custom:/tmp/millrace-bench-XXXXXX.c";

static void remove_custom_flip(void)
{
    unlink(strchr(custom_spec, '/'));
}

const char *custom_flip(void)
{
    static const char source[] =
        "#define MR_STAGE_GROUP MR_WARP\n"
        "#include <millrace/stage.h>\n"
        "MR_FN int mr_stage_run(struct mr_call *call) {\n"
        "    struct mr_bytes in = mr_input(call);\n"
        "    struct mr_buffer out = mr_rewrite(call, in.size);\n"
        "    for (uint32_t i = mr_lane(call); i < out.size; i += mr_width(call))\n"
        "        out.data[i] = ~in.data[i];\n"
        "    return MR_PASS;\n"
        "}\n";
    if (!strstr(custom_spec, "XXXXXX"))
        return custom_spec;
    int fd = mkstemps(strchr(custom_spec, '/'), 2);
    if (fd < 0 || write(fd, source, sizeof source - 1) != sizeof source - 1 || close(fd) < 0)
        die("cannot write a stage to /tmp");
    atexit(remove_custom_flip);
    return custom_spec;
}

struct rig rig_start(const char *stage)
{
    return rig_start_chain(stage, 1);
}

struct rig rig_start_chain(const char *stage, unsigned copies)
{
    struct rig rig = {.pipeline = pipeline_with(stage)};
    for (unsigned i = 1; i < copies; i++)
        must(mr_stage_add(rig.pipeline, stage));
    must(mr_writer_open(rig.pipeline, &rig.writer));
    must(mr_reader_open(rig.pipeline, MR_READ_OUTPUTS, &rig.reader));
    must(mr_pipeline_start(rig.pipeline));
    return rig;
}

void rig_end(struct rig rig)
{
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    must(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    struct mr_counters counters = {.struct_size = sizeof counters};
    must(mr_pipeline_counters(rig.pipeline, &counters));
    if (counters.passed != counters.accepted)
        die("%" PRIu64 " messages of %" PRIu64 " passed", counters.passed, counters.accepted);
    mr_pipeline_destroy(rig.pipeline);
}

double round_trip_us(struct rig rig)
{
    static uint64_t number;
    uint64_t message[8];
    struct mr_message answer;
    message_fill(message, sizeof message, ++number);
    double start_ns = now_ns();
    must(mr_writer_send(rig.writer, message, sizeof message, WAIT_MS));
    must(mr_reader_borrow(rig.reader, &answer, 1, WAIT_MS));
    double spent_ns = now_ns() - start_ns;
    if (answer.size != sizeof message)
        die("an answer has %zu bytes", answer.size);
    message_check(answer.data, answer.size, number, FLIPPED);
    mr_reader_release(rig.reader);
    return spent_ns / 1e3;
}
