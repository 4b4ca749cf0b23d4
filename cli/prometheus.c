/* Prometheus' text format, version 0.0.4. */
#include "status.h"

#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

#define MOST_SERIES 4

/* The series of a family are told apart by `label`, whose values are their keys in the status. */
struct family {
    const char *name;
    const char *help;
    const char *label;
    const char *keys[MOST_SERIES + 1];
};

/* clang-format off */
static const struct family of_pipeline[] = {
    {"accepted_total", "Messages accepted.", NULL, {"accepted"}},
    {"verdicts_total", "Accepted messages by their verdict.", "verdict",
     {"passed", "filtered", "dropped", "failed"}},
    {"lost_total", "Messages lost, as far as they could be counted.", NULL, {"lost"}},
    {"loss_causes", "Causes of loss so far. With any, the exit status is 1.", NULL, {"loss_causes"}},
    {"launches_total", "Times that the kernels were launched.", NULL, {"launches"}},
    {"resident", "1 while kernels are on the device.", NULL, {"resident"}},
    {"heartbeat_age_seconds", "Time since the producer's kernel was seen to run.", NULL,
     {"heartbeat_age"}},
    {"pinned_bytes", "Host memory held in rings and the pool.", NULL, {"pinned_bytes"}},
    {"attached_clients", "Processes attached to the shm server.", NULL, {"attached"}},
    {"stalls_total", "Times that messages stood still for 2 s.", NULL, {"stalls"}},
    {"stalled_seconds", "The length of the present stall.", NULL, {"stalled_for"}},
    {0},
};

static const struct family of_source[] = {
    {"source_accepted_total", "Messages accepted from a source.", NULL, {"accepted"}},
    {"source_dropped_total", "Messages of a source that were never accepted.", "cause",
     {"refused", "shed", "overflowed", "lost"}},
    {"source_losses_total", "Times that a source lost something, counted or not.", NULL, {"losses"}},
    {"source_peers", "Peers that a source has now.", NULL, {"peers"}},
    {"ring_messages", "Messages in a source's ring.", "place", {"in_stages", "in_sinks"}},
    {"ring_fill_ratio", "How full a source's ring is.", NULL, {"fill"}},
    {0},
};

static const struct family of_stage[] = {
    {"stage_verdicts_total", "Messages by what a stage did with them.", "verdict",
     {"passed", "filtered", "failed"}},
    {"stage_reloads_total", "Times that a stage took its files again.", NULL, {"reloads"}},
    {"stage_reloads_refused_total", "Times that a stage kept its old files.", NULL, {"refused_reloads"}},
    {"stage_resident", "1 while a stage's kernel is on the device.", NULL, {"resident"}},
    {"stage_heartbeat_age_seconds", "Time since a stage's kernel was seen to run.", NULL,
     {"heartbeat_age"}},
    {0},
};

static const struct family of_sink[] = {
    {"sink_sent_total", "Messages handed to a sink's file or peer.", NULL, {"sent"}},
    {"sink_dropped_total", "Messages that a sink did not send.", "cause", {"shed", "lost"}},
    {"sink_losses_total", "Times that a sink lost something, counted or not.", NULL, {"losses"}},
    {"sink_peers", "Peers that a sink has now.", NULL, {"peers"}},
    {"sink_backlog_messages", "Finished messages that wait for a sink.", NULL, {"backlog"}},
    {"sink_takes_dead_letters", "1 for a sink of dead letters.", NULL, {"takes_dead_letters"}},
    {0},
};
/* clang-format on */

static void write_heading(FILE *to, const char *name, const char *help, const char *type)
{
    fprintf(to, "# HELP millrace_%s %s\n# TYPE millrace_%s %s\n", name, help, name, type);
}

static void write_escaped(FILE *to, const char *text)
{
    for (; *text; text++) {
        if (*text == '\\' || *text == '"' || *text == '\n')
            fputc('\\', to);
        fputc(*text == '\n' ? 'n' : *text, to);
    }
}

static void write_value(FILE *to, const json_t *value)
{
    if (json_is_null(value))
        fputs(" NaN\n", to);
    else if (json_is_integer(value))
        fprintf(to, " %" PRIu64 "\n", (uint64_t)json_integer_value(value));
    else
        fprintf(to, " %.15g\n", json_number_value(value));
}

/* `role` is NULL for the pipeline's own. Two sinks may have one spec, but not one index. */
static void write_series(FILE *to, const struct family *family, const json_t *owner,
                         const char *role, size_t index)
{
    for (const char *const *key = family->keys; *key; key++) {
        fprintf(to, "millrace_%s", family->name);
        if (role) {
            fprintf(to, "{%s=\"%zu\",spec=\"", role, index);
            write_escaped(to, text_at(owner, "spec"));
            fputc('"', to);
        }
        if (family->label)
            fprintf(to, "%c%s=\"%s\"", role ? ',' : '{', family->label, *key);
        if (role || family->label)
            fputc('}', to);
        write_value(to, json_object_get(owner, *key));
    }
}

/* `owners` is the status itself, or one of its lists. */
static void write_families(FILE *to, const struct family *family, const json_t *owners,
                           const char *role)
{
    for (; family->name; family++) {
        write_heading(to, family->name, family->help,
                      strstr(family->name, "_total") ? "counter" : "gauge");
        if (!role)
            write_series(to, family, owners, NULL, 0);
        for (size_t i = 0; i < json_array_size(owners); i++)
            write_series(to, family, json_array_get(owners, i), role, i);
    }
}

/* Their names go in a label, since two stages may use one name in different ways. */
static void write_declared(FILE *to, const json_t *stages, const char *key, const char *family,
                           const char *type)
{
    bool has_heading = false;
    for (size_t i = 0; i < json_array_size(stages); i++) {
        const char *name;
        json_t *stage = json_array_get(stages, i), *value;
        json_object_foreach (json_object_get(stage, key), name, value) {
            if (!has_heading)
                write_heading(to, family, "What a stage declares under this name.", type);
            has_heading = true;
            fprintf(to, "millrace_%s{stage=\"%zu\",spec=\"", family, i);
            write_escaped(to, text_at(stage, "spec"));
            fprintf(to, "\",name=\"%s\"}", name);
            write_value(to, value);
        }
    }
}

static void write_health(FILE *to, const json_t *status)
{
    write_heading(to, "info", "The release and the back end.", "gauge");
    fprintf(to, "millrace_info{version=\"%s\",backend=\"%s\"} 1\n", text_at(status, "release"),
            text_at(status, "backend"));
    write_heading(to, "state", "1 for the pipeline's present state.", "gauge");
    for (const char *const *name = state_names; *name; name++)
        fprintf(to, "millrace_state{state=\"%s\"} %d\n", *name,
                strcmp(*name, text_at(status, "state")) == 0);
    const json_t *bottleneck = json_object_get(status, "bottleneck");
    write_heading(to, "bottleneck", "1 for what sets the pace, or has stalled.", "gauge");
    fprintf(to, "millrace_bottleneck{at=\"%s\"", text_at(bottleneck, "at"));
    if (json_is_integer(json_object_get(bottleneck, "index")))
        fprintf(to, ",index=\"%.0f\"", number_at(bottleneck, "index"));
    fputs("} 1\n", to);
}

static void write_latency(FILE *to, const json_t *status)
{
    const json_t *buckets = json_object_get(status, "latency_buckets");
    json_int_t count = 0;
    write_heading(to, "latency_seconds", "Samples of the time from acceptance to the first sink.",
                  "histogram");
    for (size_t i = 0; i < json_array_size(buckets); i++) {
        count += json_integer_value(json_array_get(buckets, i));
        if (i + 1 < json_array_size(buckets))
            fprintf(to, "millrace_latency_seconds_bucket{le=\"%.15g\"}", bucket_seconds(i));
        else
            fputs("millrace_latency_seconds_bucket{le=\"+Inf\"}", to);
        fprintf(to, " %" JSON_INTEGER_FORMAT "\n", count);
    }
    fputs("millrace_latency_seconds_sum", to);
    write_value(to, json_object_get(status, "latency_sum"));
    fprintf(to, "millrace_latency_seconds_count %" JSON_INTEGER_FORMAT "\n", count);
}

void write_prometheus(FILE *to, const json_t *status)
{
    write_health(to, status);
    write_families(to, of_pipeline, status, NULL);
    write_latency(to, status);
    write_families(to, of_source, json_object_get(status, "sources"), "source");
    const json_t *stages = json_object_get(status, "stages");
    write_families(to, of_stage, stages, "stage");
    write_declared(to, stages, "counters", "stage_events_total", "counter");
    write_declared(to, stages, "gauges", "stage_value", "gauge");
    write_families(to, of_sink, json_object_get(status, "sinks"), "sink");
}
