#include "bench.h"

#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TURNS_PER_LOOK 4096

extern const struct mr_stage mr_stage_flip;

struct settings bench_settings;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("millrace-bench: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(1);
}

int must(int rc)
{
    if (rc < 0)
        die("%s", mr_last_error());
    return rc;
}

void *allocate_apart(size_t bytes)
{
    void *memory = aligned_alloc(APART, (bytes + APART - 1) / APART * APART);
    if (!memory)
        die("no memory");
    return memset(memory, 0, bytes);
}

static double read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

double now_ns(void)
{
    return read_ns(CLOCK_MONOTONIC);
}

double process_cpu_ns(void)
{
    return read_ns(CLOCK_PROCESS_CPUTIME_ID);
}

bool has_gpu(void)
{
    return bench_options.backend != MR_BACKEND_CPU;
}

bool skips_baseline(const char *what)
{
    if (has_gpu() && bench_settings.baselines != NO_BASELINES)
        return false;
    printf("  left out: %s\n", what);
    return true;
}

int runs_or(int usual)
{
    return bench_settings.runs ? bench_settings.runs : usual;
}

double seconds_or(double usual)
{
    return bench_settings.seconds > 0 ? bench_settings.seconds : usual;
}

void relax(void)
{
    atomic_signal_fence(memory_order_seq_cst); /* what the loop watches must be read again */
    if (!has_gpu())
        sched_yield();
}

void keep_polling(struct patience *patience, bool has_progressed)
{
    if (has_progressed) {
        patience->idle_turns = 0;
        return;
    }
    relax();
    if (++patience->idle_turns == TURNS_PER_LOOK)
        patience->deadline_ns = now_ns() + WAIT_MS * 1e6;
    else if (patience->idle_turns % TURNS_PER_LOOK == 0 && now_ns() > patience->deadline_ns)
        die("no right answer came in %d s", WAIT_MS / 1000);
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double percentile(double *values, size_t count, double percent)
{
    qsort(values, count, sizeof *values, ascending);
    return values[(size_t)((double)(count - 1) * percent / 100 + 0.5)];
}

pthread_t start_on(int cpu, void *(*main)(void *), void *argument)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, main, argument) != 0)
        die("cannot start a thread");
    cpu_set_t set;
    CPU_ZERO(&set);
    if (cpu >= 0) {
        CPU_SET(cpu, &set);
        pthread_setaffinity_np(thread, sizeof set, &set);
    }
    return thread;
}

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
