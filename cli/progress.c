#include "progress.h"

#include "cli.h"
#include "notes.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

#define FIRST_MS 1000 /* a shorter run shows nothing */
#define PERIOD_MS 250
#define DEFAULT_COLUMNS 80

struct progress {
    uint64_t read_bytes, total_bytes, messages;
};

static struct progress measure(const mr_pipeline *pipeline)
{
    struct progress progress = {0};
    struct mr_source_counters source = {.struct_size = sizeof source};
    for (unsigned i = 0; mr_source_counters(pipeline, i, &source) == 0; i++) {
        if (!source.total_bytes)
            continue;
        bool has_grown = source.read_bytes > source.total_bytes;
        progress.total_bytes += has_grown ? source.read_bytes : source.total_bytes;
        progress.read_bytes += source.read_bytes;
        progress.messages += source.accepted;
    }
    return progress;
}

static bool has_results_on_terminal(const mr_pipeline *pipeline)
{
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    for (unsigned i = 0; mr_sink_counters(pipeline, i, &sink) == 0; i++) {
        const char *colon = strchr(sink.name, ':');
        if (colon && colon[1] == '-' && (colon[2] == ',' || !colon[2]))
            return isatty(STDOUT_FILENO);
    }
    return false;
}

static bool is_wanted(const mr_pipeline *pipeline)
{
    const char *terminal = getenv("TERM");
    return isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0) &&
           measure(pipeline).total_bytes && !has_results_on_terminal(pipeline);
}

static bool is_in_background(void)
{
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    return foreground > 0 && foreground != getpgrp();
}

static int columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col
                                                                       : DEFAULT_COLUMNS;
}

static struct words size_words(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;
    struct words words;
    snprintf(words.text, sizeof words.text, "%.*f %s", unit > 0, bytes, units[unit]);
    return words;
}

static struct words time_words(uint64_t seconds)
{
    struct words words;
    snprintf(words.text, sizeof words.text, "%" PRIu64 ":%02u:%02u", seconds / 3600,
             (unsigned)(seconds / 60 % 60), (unsigned)(seconds % 60));
    return words;
}

/* A line that wrapped could not be erased. */
static void show(struct progress progress, double seconds)
{
    if (!progress.read_bytes || is_in_background())
        return;
    double done = (double)progress.read_bytes, total = (double)progress.total_bytes;
    char line[256];
    snprintf(line, sizeof line, "millrace: %d%% of %s, %s/s, %s left, %" PRIu64 " messages",
             (int)(100 * done / total), size_words(total).text, size_words(done / seconds).text,
             time_words((uint64_t)(seconds * (total - done) / done)).text, progress.messages);
    line[MIN((size_t)columns(), sizeof line) - 1] = '\0';
    notes_show(line);
}

int progress_wait(mr_pipeline *pipeline)
{
    double start = clock_seconds(CLOCK_MONOTONIC);
    int rc = mr_pipeline_wait(pipeline, is_wanted(pipeline) ? FIRST_MS : MR_FOREVER);
    for (; rc == MR_EAGAIN; rc = mr_pipeline_wait(pipeline, PERIOD_MS))
        show(measure(pipeline), clock_seconds(CLOCK_MONOTONIC) - start);
    return rc;
}
