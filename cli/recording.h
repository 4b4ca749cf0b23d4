/* Messages that `millrace check` keeps in memory: its input, and the results of a run. */
#ifndef MILLRACE_CLI_RECORDING_H
#define MILLRACE_CLI_RECORDING_H

#include "cli.h"

#include <millrace/format.h>

#define MOST_SOURCES 64

struct messages {
    struct mr_message *list; /* each owns its parts, and has neither data nor size */
    size_t count, capacity;
};

/* Start it zeroed. */
struct recording {
    struct messages sources[MOST_SOURCES];
    struct mr_format format;
    uint64_t count, bytes;
    uint64_t statuses[MR_DROPPED + 1];
    struct mr_stage_metric *counters; /* of all stages; each owns its name, which has the stage's */
    size_t counter_count;
};

/* Both return false if there is no memory. The first copies a borrowed message. */
bool recording_add(struct recording *recording, const struct mr_message *message);
bool recording_add_counters(struct recording *recording, const mr_pipeline *pipeline);

void recording_free(struct recording *recording);

enum likeness {
    SAME,
    SAME_IF_FLOATS, /* the outputs have no type, but look like floats and differ in the last bits */
    DIFFERENT,
};

/* Compares two runs' results, and describes the first difference in `text`. */
enum likeness compare_results(const struct recording *first, const struct recording *other,
                              char *text, size_t size);

#endif
