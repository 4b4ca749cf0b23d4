/* millrace-bench: Millrace through its public API, beside the bare hardware in the same run. */
#include "bench.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FORMAT_VERSION 1

struct mr_options bench_options = {.struct_size = sizeof bench_options, .backend = MR_BACKEND_CUDA};

static const struct {
    const char *name;
    void (*measure)(void);
} groups[] = {
    {"latency", measure_latency},     {"throughput", measure_throughput},
    {"sockets", measure_sockets},     {"datagrams", measure_datagrams},
    {"detector", measure_detector},   {"idleness", measure_idleness},
    {"processes", measure_processes},
#ifdef HAS_SIGNAL_PEERS
    {"signal", measure_signal},
#endif
};

static json_t *figures, *headlines, *changed_options;

double record(const char *name, double value)
{
    printf("  %-34s %10.3f\n", name, value);
    json_object_set_new(figures, name, json_real(value));
    return value;
}

void headline(const char *name, double value)
{
    printf("* %-34s %10.3f\n", name, value);
    json_object_set_new(headlines, name, json_real(value));
}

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
    fputs("Usage: millrace-bench [--json FILE] [--only GROUP] [--OPTION VALUE]...\n"
          "  GROUP is latency, throughput, sockets, datagrams, detector, idleness,\n"
          "  processes or signal.\n"
          "  OPTION is one of those of millrace run, such as --lease or --blocks.\n",
          stderr);
    _exit(2);
}

int main(int argc, char **argv)
{
    const char *json_path = NULL, *only = NULL;
    if (argc == 4 && strcmp(argv[1], CHILD_FLAG) == 0)
        return run_as_child(argv[2], argv[3][0] - '0');
    setvbuf(stdout, NULL, _IOLBF, 0);
    figures = json_object();
    headlines = json_object();
    changed_options = json_object();
    for (int i = 1; i < argc; i += 2) {
        if (i + 1 == argc || strncmp(argv[i], "--", 2) != 0)
            explain_usage();
        const char *name = argv[i] + 2, *value = argv[i + 1];
        if (strcmp(name, "json") == 0)
            json_path = value;
        else if (strcmp(name, "only") == 0)
            only = value;
        else if (must(mr_options_set(&bench_options, name, value)) == 0)
            json_object_set_new(changed_options, name, json_string(value));
    }
    json_t *hardware = describe_hardware();
    for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
        if (!only || strcmp(only, groups[i].name) == 0)
            groups[i].measure();
    if (json_object_size(figures) == 0)
        explain_usage();
    json_t *report = json_pack("{s:i,s:s,s:o,s:o,s:o,s:o}", "version", FORMAT_VERSION, "millrace",
                               mr_version(), "hardware", hardware, "options", changed_options,
                               "figures", figures, "headline", headlines);
    if (json_path && json_dump_file(report, json_path, JSON_INDENT(2) | JSON_REAL_PRECISION(5)) < 0)
        die("cannot write '%s'", json_path);
    json_decref(report);
    return 0;
}
