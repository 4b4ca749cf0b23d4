/* millrace-bench: Millrace through its public API, beside the bare hardware in the same run. */
#include "bench.h"

#include <jansson.h>
#include <math.h>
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
    {"processes", measure_processes}, {"load", measure_load},
    {"sizes", measure_sizes},         {"scaling", measure_scaling},
    {"resources", measure_resources}, {"peers", measure_peers},
#ifdef HAS_SIGNAL_PEERS
    {"signal", measure_signal},
#endif
};

static json_t *figures, *headlines, *curves, *changed_options;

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

void record_point(const char *curve, const struct field *fields)
{
    json_t *point = json_object();
    printf("  %-18s", curve);
    for (const struct field *field = fields; field->name; field++) {
        double value = field->value;
        if (!isfinite(value))
            continue;
        bool is_whole = value == floor(value); /* a size must keep all its digits */
        printf(is_whole ? " %s=%.0f" : " %s=%.3f", field->name, value);
        json_object_set_new(point, field->name,
                            is_whole ? json_integer((json_int_t)value) : json_real(value));
    }
    putchar('\n');
    if (!json_object_get(curves, curve))
        json_object_set_new(curves, curve, json_array());
    json_array_append_new(json_object_get(curves, curve), point);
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
    fputs("Usage: millrace-bench [--json FILE] [--only GROUP[,GROUP]...] [--OPTION VALUE]...\n"
          "  OPTION is one of those of millrace run, such as --lease or --blocks.\n"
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

/* The file is written after each group, so that a failure loses only that group's figures. */
static void measure_groups(unsigned chosen, const char *json_path)
{
    json_t *report =
        json_pack("{s:i,s:s,s:o,s:o,s:o,s:o,s:o}", "version", FORMAT_VERSION, "millrace",
                  mr_version(), "hardware", describe_hardware(), "options", changed_options,
                  "figures", figures, "headline", headlines, "curves", curves);
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        if (!(chosen >> i & 1))
            continue;
        double start_ns = now_ns();
        groups[i].measure();
        printf("%s took %.1f s\n", groups[i].name, (now_ns() - start_ns) / 1e9);
        if (json_path &&
            json_dump_file(report, json_path, JSON_INDENT(2) | JSON_REAL_PRECISION(5)) < 0)
            die("cannot write '%s'", json_path);
    }
    json_decref(report);
}

int main(int argc, char **argv)
{
    const char *json_path = NULL;
    unsigned chosen = ~0U;
    if (argc == 4 && strcmp(argv[1], CHILD_FLAG) == 0)
        return run_as_child(argv[2], argv[3][0] - '0');
    setvbuf(stdout, NULL, _IOLBF, 0);
    figures = json_object();
    headlines = json_object();
    curves = json_object();
    changed_options = json_object();
    for (int i = 1; i < argc; i += 2) {
        if (i + 1 == argc || strncmp(argv[i], "--", 2) != 0)
            explain_usage();
        const char *name = argv[i] + 2, *value = argv[i + 1];
        if (strcmp(name, "json") == 0)
            json_path = value;
        else if (strcmp(name, "only") == 0)
            chosen = parse_groups(argv[i + 1]);
        else if (must(mr_options_set(&bench_options, name, value)) == 0)
            json_object_set_new(changed_options, name, json_string(value));
    }
    measure_groups(chosen, json_path);
    return 0;
}
