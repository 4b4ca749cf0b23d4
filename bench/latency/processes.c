/* Round trips from other processes: attached to a server, or each launching in its own context. */
#include "baselines/baselines.h"
#include "common/bench.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_CHILDREN 8
#define MOST_SAMPLES 200000 /* of each child */
#define SECONDS 0.8
#define BY_GRAPH "graph"

static double times_us[MOST_CHILDREN * MOST_SAMPLES];

/* It says when it is ready, starts at the end of its input, and writes out its times. */
static void *be_child(void *way)
{
    struct rig rig = {0}, *attached = strcmp(way, BY_GRAPH) == 0 ? NULL : &rig;
    if (attached) {
        const struct mr_options options = {.struct_size = sizeof options, .attach = way};
        must(mr_pipeline_create(&rig.pipeline, &options));
        must(mr_writer_open(rig.pipeline, &rig.writer));
        must(mr_reader_open(rig.pipeline, MR_READ_OUTPUTS, &rig.reader));
        must(mr_pipeline_start(rig.pipeline));
    } else {
        graph_begin();
    }
    putchar('.');
    fflush(stdout);
    getchar();
    sample_round_trips(attached, bench_settings.seconds / 10, times_us, MOST_SAMPLES);
    size_t count = sample_round_trips(attached, bench_settings.seconds, times_us, MOST_SAMPLES);
    /* Its departure would hold up the others, so it stays until the last has been read. */
    fwrite(&count, sizeof count, 1, stdout);
    fwrite(times_us, sizeof *times_us, count, stdout);
    fflush(stdout);
    pause();
    return NULL;
}

int run_as_child(const char *way, int index, double seconds)
{
    bench_settings.seconds = seconds;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pthread_join(start_on(READER_CPU + index, be_child, (void *)way), NULL);
}

static FILE *spawn_child(const char *way, int index, int gate_fd, pid_t *pid)
{
    char number[] = {(char)('0' + index), '\0'}, seconds[32];
    snprintf(seconds, sizeof seconds, "%g", seconds_or(SECONDS));
    char *words[] = {"millrace-bench", CHILD_FLAG, (char *)way, number, seconds, NULL};
    int ends[2];
    posix_spawn_file_actions_t actions;
    if (pipe2(ends, O_CLOEXEC) < 0)
        die("cannot make a pipe");
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, gate_fd, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (posix_spawn(pid, "/proc/self/exe", &actions, NULL, words, environ) != 0)
        die("cannot start a process");
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    return fdopen(ends[0], "r");
}

/* Records the times of all the children together, and returns their p50. */
static double measure_children(const char *prefix, const char *way, int children)
{
    FILE *outputs[MOST_CHILDREN];
    pid_t pids[MOST_CHILDREN];
    int gate[2];
    if (pipe2(gate, O_CLOEXEC) < 0)
        die("cannot make a pipe");
    for (int i = 0; i < children; i++)
        outputs[i] = spawn_child(way, i, gate[0], &pids[i]);
    for (int i = 0; i < children; i++)
        if (!outputs[i] || getc(outputs[i]) != '.')
            die("a child did not start");
    close(gate[0]);
    close(gate[1]);
    size_t total = 0, count;
    for (int i = 0; i < children; i++, total += count)
        if (fread(&count, sizeof count, 1, outputs[i]) != 1 || count > MOST_SAMPLES ||
            fread(times_us + total, sizeof *times_us, count, outputs[i]) != count)
            die("a child failed");
    for (int i = 0; i < children; i++)
        kill(pids[i], SIGKILL);
    for (int i = 0; i < children; i++) {
        waitpid(pids[i], NULL, 0);
        fclose(outputs[i]);
    }
    char name[64];
    snprintf(name, sizeof name, "%s_%d", prefix, children);
    return record_percentiles(name, times_us, total);
}

void measure_processes(void)
{
    static const int counts[] = {1, 4, MOST_CHILDREN};
    char spec[64];
    double floor_us = measure_floor("shm_floor"), p50_us[3];
    bool has_contexts = !skips_baseline("a context for each process");
    snprintf(spec, sizeof spec, "shm:/tmp/millrace-bench-%d", getpid());
    for (size_t i = 0; i < 3; i++) {
        struct rig server = {.pipeline = pipeline_with("flip")};
        must(mr_serve_open(server.pipeline, spec));
        must(mr_pipeline_start(server.pipeline));
        p50_us[i] = measure_children("shm_rtt", spec, counts[i]);
        rig_end(server);
        if (has_contexts)
            measure_children("own_context_rtt", BY_GRAPH, counts[i]);
    }
    headline("shm_rtt_over_floor", p50_us[0] / floor_us);
    headline("shm_8_over_1", p50_us[2] / p50_us[0]);
}
