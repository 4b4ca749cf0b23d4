#include "cli.h"
#include "json.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUMMARY_VERSION 1

/* ---- For programs ---- */

static void put_sources(json_t *summary, const mr_pipeline *pipeline)
{
    json_t *sources = json_array();
    struct mr_source_counters source = {.struct_size = sizeof source};
    for (unsigned i = 0; mr_source_counters(pipeline, i, &source) == 0; i++) {
        json_t *entry = add_entry(sources, source.name);
        put_count(entry, "accepted", source.accepted);
        put_count(entry, "refused", source.refused);
        put_count(entry, "dropped", source.dropped);
        put_count(entry, "lost", source.lost);
    }
    json_object_set_new(summary, "sources", sources);
}

static void put_stages(json_t *summary, const mr_pipeline *pipeline)
{
    json_t *stages = json_array();
    struct mr_stage_counters stage = {.struct_size = sizeof stage};
    for (unsigned i = 0; mr_stage_counters(pipeline, i, &stage) == 0; i++) {
        json_t *entry = add_named_entry(stages, stage.name);
        put_count(entry, "left_over", stage.left_over);
        put_stage_metrics(entry, pipeline, i);
    }
    json_object_set_new(summary, "stages", stages);
}

static void put_sinks(json_t *summary, const mr_pipeline *pipeline)
{
    json_t *sinks = json_array(), *dead_letters = json_array();
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    for (unsigned i = 0; mr_sink_counters(pipeline, i, &sink) == 0; i++) {
        json_t *entry = add_entry(sink.takes_dead_letters ? dead_letters : sinks, sink.name);
        put_count(entry, "sent", sink.sent);
        put_count(entry, "dropped", sink.dropped);
        put_count(entry, "lost", sink.lost);
    }
    json_object_set_new(summary, "sinks", sinks);
    if (json_array_size(dead_letters))
        json_object_set(summary, "dead_letters", dead_letters);
    json_decref(dead_letters);
}

static json_t *make_summary(mr_pipeline *pipeline, const char *failure)
{
    struct mr_counters counts = {.struct_size = sizeof counts};
    mr_pipeline_counters(pipeline, &counts);
    json_t *summary = json_pack("{s:i,s:s}", "version", SUMMARY_VERSION, "backend",
                                mr_pipeline_backend(pipeline));
    put_verdicts(summary, &counts);
    put_count(summary, "refused", counts.refused);
    put_sources(summary, pipeline);
    put_stages(summary, pipeline);
    put_sinks(summary, pipeline);
    json_object_set_new(summary, "losses", list_losses(pipeline));
    json_object_set_new(summary, "error", failure ? json_text(failure) : json_null());
    return summary;
}

/* As /dev/stderr is, when the shell has sent that to a log. */
static bool is_a_standard_stream(const char *path)
{
    struct stat file, stream;
    if (stat(path, &file) < 0)
        return false;
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        if (fstat(fd, &stream) == 0 && stream.st_dev == file.st_dev && stream.st_ino == file.st_ino)
            return true;
    return false;
}

static bool write_json(const json_t *summary, const char *path)
{
    FILE *file = fopen(path, is_a_standard_stream(path) ? "ae" : "we");
    bool is_written = file && dump_json(file, summary, 0);
    if (file && fclose(file) != 0)
        is_written = false;
    if (!is_written)
        say("--summary: cannot write '%s': %s", path, strerror(errno));
    return is_written;
}

static bool write_summary(mr_pipeline *pipeline, const char *failure, const char *path)
{
    json_t *summary = make_summary(pipeline, failure);
    bool is_whole = !json_lacked_memory();
    if (!is_whole)
        say("--summary: no memory for it");
    bool is_written = is_whole && write_json(summary, path);
    json_decref(summary);
    return is_written;
}

void summary_begin(mr_pipeline *pipeline, const char *path)
{
    struct stat file;
    if (path && stat(path, &file) == 0 && S_ISREG(file.st_mode) && !is_a_standard_stream(path))
        write_summary(pipeline, "the run has not ended, or was killed", path);
}

/* ---- For people ---- */

static void say_stage(const mr_pipeline *pipeline, unsigned index,
                      const struct mr_stage_counters *stage)
{
    int length = name_length(stage->name);
    if (stage->left_over)
        say("%.*s: %" PRIu64 " samples were left over", length, stage->name, stage->left_over);
    struct mr_stage_metric metric = {.struct_size = sizeof metric};
    for (unsigned i = 0; mr_stage_metric(pipeline, index, i, &metric) == 0; i++) {
        if (metric.is_gauge)
            say("%.*s: %s %g", length, stage->name, metric.name, metric.value);
        else
            say("%.*s: %s %" PRIu64, length, stage->name, metric.name, metric.count);
    }
}

static void say_counts(const mr_pipeline *pipeline, const struct mr_counters *counts)
{
    say("accepted %" PRIu64 ": passed %" PRIu64 ", filtered %" PRIu64 ", dropped %" PRIu64
        ", failed %" PRIu64 "; refused %" PRIu64,
        counts->accepted, counts->passed, counts->filtered, counts->dropped, counts->failed,
        counts->refused);
    if (counts->excused)
        say("%" PRIu64 " of the failed and dropped were clients', and are theirs to report",
            counts->excused);
    struct mr_source_counters source = {.struct_size = sizeof source};
    for (unsigned i = 0; mr_source_counters(pipeline, i, &source) == 0; i++)
        if (source.dropped)
            say("%.*s: dropped %" PRIu64 " before they were accepted", name_length(source.name),
                source.name, source.dropped);
    struct mr_stage_counters stage = {.struct_size = sizeof stage};
    for (unsigned i = 0; mr_stage_counters(pipeline, i, &stage) == 0; i++)
        say_stage(pipeline, i, &stage);
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    for (unsigned i = 0; mr_sink_counters(pipeline, i, &sink) == 0; i++)
        say("%.*s: sent %" PRIu64 "%s, dropped %" PRIu64, name_length(sink.name), sink.name,
            sink.sent, sink.takes_dead_letters ? " dead letters" : "", sink.dropped);
}

/* Returns whether there are any. */
static bool say_losses(mr_pipeline *pipeline)
{
    struct mr_loss loss = {.struct_size = sizeof loss};
    unsigned i = 0;
    for (; mr_pipeline_loss(pipeline, i, &loss) == 0; i++) {
        if (loss.count)
            say("%s: lost %" PRIu64 ": %s", loss.name, loss.count, loss.text);
        else
            say("%s: lost an unknown amount: %s", loss.name, loss.text);
    }
    return i > 0;
}

enum status summarise(mr_pipeline *pipeline, const char *failure, const char *path)
{
    struct mr_counters counts = {.struct_size = sizeof counts};
    mr_pipeline_counters(pipeline, &counts);
    if (failure)
        say("%s", failure);
    say_counts(pipeline, &counts);
    bool has_lost = say_losses(pipeline);
    if (path && !write_summary(pipeline, failure, path))
        return FAILED;
    return failure || has_lost || counts.dropped + counts.failed != counts.excused ? FAILED : CLEAN;
}
