/* millrace-bench: Millrace through its public API, beside the bare hardware in the same run. */
#include "common/bench.h"
#include "common/figures.h"
#include "load/traffic.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FORMAT_VERSION 1

struct mr_options bench_options = {.struct_size = sizeof bench_options, .backend = MR_BACKEND_CUDA};

#define INTERLEAVED 0 /* the group makes the runs itself, in turn with what it compares */

/* A group that takes no medians of its own is run several times. */
static const struct group {
    const char *name;
    void (*measure)(void);
    int runs;
} groups[] = {
    {"latency", measure_latency, RUNS},
    {"throughput", measure_throughput, 1},
    {"sockets", measure_sockets, 1},
    {"crowding", measure_crowding, RUNS},
    {"datagrams", measure_datagrams, RUNS},
    {"detector", measure_detector, 1},
    {"idleness", measure_idleness, 1},
    {"processes", measure_processes, RUNS},
    {"load", measure_load, INTERLEAVED},
    {"chain", measure_chain, INTERLEAVED},
    {"sizes", measure_sizes, 1},
    {"scaling", measure_scaling, 1},
    {"resources", measure_resources, 1},
    {"peers", measure_peers, 1},
    {"registered", measure_registered, 1},
#ifdef HAS_LZ4
    {"frames", measure_frames, 1},
#endif
#ifdef HAS_SIGNAL_PEERS
    {"signal", measure_signal, 1},
#endif
};

struct request {
    unsigned chosen; /* a bit for each group */
    const char *json_path;
    json_t *changed_options;
};

static json_t *describe_hardware(void)
{
    char line[256], cpu[128] = "unknown", gpu[128] = "";
    FILE *info = fopen("/proc/cpuinfo", "re");
    while (info && fgets(line, sizeof line, info))
        sscanf(line, "model name : %127[^\n]", cpu);
    if (info)
        fclose(info);
    mr_pipeline *pipeline = pipeline_with("flip");
    sscanf(mr_pipeline_backend_detail(pipeline), "%127[^,]", gpu);
    mr_pipeline_destroy(pipeline);
    int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
    printf("Millrace %s on %s; %d cores of %s\n", mr_version(), gpu, cores, cpu);
    return json_pack("{s:s,s:s,s:i}", "gpu", gpu, "cpu", cpu, "cores", cores);
}

static _Noreturn void explain_usage(void)
{
    fputs("Usage: millrace-bench [--OPTION VALUE]...\n"
          "  --json FILE          write the figures there\n"
          "  --only GROUP,...     measure only those groups\n"
          "  --runs N             report the median of N runs\n"
          "  --baselines WHICH    none; usual; or all, which adds launches and copies to load\n"
          "  --seconds S          the length of one run of load, chain, processes or crowding\n"
          "  --points LIST        what load sends, such as 64@300k,imix@10M,8192@flood\n"
          "  --stage WHICH        load and chain invert 16-byte vectors, or single bytes\n"
          "  Any other OPTION is one of those of millrace run, such as --lease or --blocks.\n"
          "  GROUP is one of:",
          stderr);
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        fprintf(stderr, " %s", groups[i].name);
    fputc('\n', stderr);
    _exit(2);
}

/* Returns a bit for each group in the list. */
static unsigned parse_groups(char *list)
{
    unsigned chosen = 0;
    for (const char *name; (name = strsep(&list, ","));) {
        size_t i = 0;
        while (i < COUNT_OF(groups) && strcmp(name, groups[i].name) != 0)
            i++;
        if (i == COUNT_OF(groups)) {
            fprintf(stderr, "millrace-bench: there is no group '%s'\n", name);
            explain_usage();
        }
        chosen |= 1U << i;
    }
    return chosen;
}

static int parse_runs(const char *text)
{
    char *end;
    long runs = strtol(text, &end, 10);
    if (*end || runs < 1 || runs > MOST_RUNS) {
        fprintf(stderr, "millrace-bench: --runs is '%s', and not from 1 to %d\n", text, MOST_RUNS);
        explain_usage();
    }
    return (int)runs;
}

static double parse_seconds(const char *text)
{
    char *end;
    double seconds = strtod(text, &end);
    if (*end || !(seconds >= 0.001 && seconds <= MOST_SECONDS)) {
        fprintf(stderr, "millrace-bench: --seconds is '%s', and not from 0.001 to %d\n", text,
                MOST_SECONDS);
        explain_usage();
    }
    return seconds;
}

/* Returns the place of `text` among `choices`, which end with NULL. */
static int parse_choice(const char *name, const char *text, const char *const *choices)
{
    for (int i = 0; choices[i]; i++)
        if (strcmp(text, choices[i]) == 0)
            return i;
    fprintf(stderr, "millrace-bench: --%s cannot be '%s'\n", name, text);
    explain_usage();
}

/* The JSON lists these options, since they change what a figure means. */
static void change_option(const char *name, const char *value)
{
    static const char *const stages[] = {"vectors", "bytes", NULL};
    if (strcmp(name, "seconds") == 0) {
        bench_settings.seconds = parse_seconds(value);
    } else if (strcmp(name, "stage") == 0) {
        bench_settings.is_bytewise = parse_choice(name, value, stages);
    } else if (strcmp(name, "points") == 0) {
        struct traffic points[MOST_POINTS];
        parse_traffic(value, points); /* to refuse a wrong list before anything is measured */
        bench_settings.points = value;
    } else {
        must(mr_options_set(&bench_options, name, value));
    }
}

static void take_option(struct request *request, const char *name, char *value)
{
    static const char *const baselines[] = {
        [USUAL_BASELINES] = "usual", [NO_BASELINES] = "none", [ALL_BASELINES] = "all", NULL};
    if (strcmp(name, "json") == 0) {
        request->json_path = value;
    } else if (strcmp(name, "only") == 0) {
        request->chosen = parse_groups(value);
    } else if (strcmp(name, "runs") == 0) {
        bench_settings.runs = parse_runs(value);
    } else if (strcmp(name, "baselines") == 0) {
        bench_settings.baselines = parse_choice(name, value, baselines);
    } else {
        change_option(name, value);
        json_object_set_new(request->changed_options, name, json_string(value));
    }
}

/* The file is written after each run, so that a failure loses only that run's figures. */
static void measure_group(const struct group *group, const struct request *request,
                          const json_t *report)
{
    for (int left = group->runs == INTERLEAVED ? 1 : runs_or(group->runs); left; left--) {
        double start_ns = now_ns();
        group->measure();
        figures_end_run();
        printf("%s took %.1f s\n", group->name, (now_ns() - start_ns) / 1e9);
        if (request->json_path &&
            json_dump_file(report, request->json_path, JSON_INDENT(2) | JSON_REAL_PRECISION(5)) < 0)
            die("cannot write '%s'", request->json_path);
    }
}

static void measure_groups(const struct request *request)
{
    json_t *report =
        json_pack("{s:i,s:s,s:o,s:o}", "version", FORMAT_VERSION, "millrace", mr_version(),
                  "hardware", describe_hardware(), "options", request->changed_options);
    figures_begin(report);
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        if (request->chosen >> i & 1)
            measure_group(&groups[i], request, report);
    figures_print_ranges();
    json_decref(report);
}

int main(int argc, char **argv)
{
    if (argc == 5 && strcmp(argv[1], CHILD_FLAG) == 0)
        return run_as_child(argv[2], argv[3][0] - '0', strtod(argv[4], NULL));
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct request request = {.chosen = ~0U, .changed_options = json_object()};
    for (int i = 1; i < argc; i += 2) {
        if (i + 1 == argc || strncmp(argv[i], "--", 2) != 0)
            explain_usage();
        take_option(&request, argv[i] + 2, argv[i + 1]);
    }
    measure_groups(&request);
    return 0;
}
