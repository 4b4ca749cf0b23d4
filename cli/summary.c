#include "cli.h"
#include "json.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define SUMMARY_VERSION 1

static void report_sources(const mr_pipeline *pipeline, json_t *summary)
{
    json_t *sources = json_array();
    struct mr_source_counters source = {.struct_size = sizeof source};
    for (unsigned i = 0; mr_source_counters(pipeline, i, &source) == 0; i++) {
        if (source.dropped)
            say("%s: dropped %" PRIu64 " before they were accepted", source.name, source.dropped);
        json_t *entry = add_entry(sources, source.name);
        put_count(entry, "accepted", source.accepted);
        put_count(entry, "refused", source.refused);
        put_count(entry, "dropped", source.dropped);
        put_count(entry, "lost", source.lost);
    }
    json_object_set_new(summary, "sources", sources);
}

static void report_sinks(const mr_pipeline *pipeline, json_t *summary)
{
    json_t *sinks = json_array(), *dead_letters = json_array();
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    for (unsigned i = 0; mr_sink_counters(pipeline, i, &sink) == 0; i++) {
        say("%s: sent %" PRIu64 "%s, dropped %" PRIu64, sink.name, sink.sent,
            sink.takes_dead_letters ? " dead letters" : "", sink.dropped);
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

/* Returns whether there are any. */
static bool report_losses(mr_pipeline *pipeline, json_t *summary)
{
    struct mr_loss loss = {.struct_size = sizeof loss};
    unsigned i = 0;
    for (; mr_pipeline_loss(pipeline, i, &loss) == 0; i++) {
        if (loss.count)
            say("%s: lost %" PRIu64 ": %s", loss.name, loss.count, loss.text);
        else
            say("%s: lost an unknown amount: %s", loss.name, loss.text);
    }
    json_object_set_new(summary, "losses", list_losses(pipeline));
    return i > 0;
}

static bool write_summary(const json_t *summary, const char *path)
{
    if (json_lacked_memory()) {
        say("--summary: no memory for it");
        return false;
    }
    FILE *file = fopen(path, "we");
    bool is_written =
        file && json_dumpf(summary, file, JSON_INDENT(2)) == 0 && fputc('\n', file) != EOF;
    if (file && fclose(file) != 0)
        is_written = false;
    if (!is_written)
        say("--summary: cannot write '%s': %s", path, strerror(errno));
    return is_written;
}

enum status summarise(mr_pipeline *pipeline, const char *failure, const char *path)
{
    struct mr_counters counts = {.struct_size = sizeof counts};
    mr_pipeline_counters(pipeline, &counts);
    if (failure)
        say("%s", failure);
    say("accepted %" PRIu64 ": passed %" PRIu64 ", filtered %" PRIu64 ", dropped %" PRIu64
        ", failed %" PRIu64 "; refused %" PRIu64,
        counts.accepted, counts.passed, counts.filtered, counts.dropped, counts.failed,
        counts.refused);
    if (counts.excused)
        say("%" PRIu64 " of the failed and dropped were clients', and are theirs to report",
            counts.excused);
    json_t *summary = json_pack("{s:i,s:s}", "version", SUMMARY_VERSION, "backend",
                                mr_pipeline_backend(pipeline));
    put_verdicts(summary, &counts);
    put_count(summary, "refused", counts.refused);
    report_sources(pipeline, summary);
    report_sinks(pipeline, summary);
    bool has_lost = report_losses(pipeline, summary);
    json_object_set_new(summary, "error", failure ? json_text(failure) : json_null());
    bool is_written = !path || write_summary(summary, path);
    json_decref(summary);
    bool is_clean = !failure && !has_lost && counts.dropped + counts.failed == counts.excused;
    return is_clean && is_written ? CLEAN : FAILED;
}
