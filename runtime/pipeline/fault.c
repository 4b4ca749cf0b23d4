#include "fault.h"

#include "counters.h"
#include <runtime/queue/writer.h>
#include <runtime/stage/instance.h>

#include <inttypes.h>
#include <stdio.h>

/* These keep the counts from being cut off the end of the text. */
#define NAME_BYTES 120
#define MOST_SOURCES 16

MR_PRINTF(2) static void append(mr_pipeline *pipeline, const char *format, ...)
{
    size_t used = strlen(pipeline->failure_text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(pipeline->failure_text + used, sizeof pipeline->failure_text - used, format,
              arguments);
    va_end(arguments);
}

static struct mr_held without_verdict(const mr_pipeline *pipeline, uint32_t source)
{
    struct mr_cursor cursor;
    mr_cursor_start(&cursor, &pipeline->writers[source]->lane,
                    mr_furthest_tally(pipeline, source, NULL), 0);
    mr_cursor_find(&cursor, true);
    return (struct mr_held){source, (uint32_t)(cursor.end - cursor.abandoned), cursor.abandoned,
                            cursor.end - 1};
}

static void name_messages(mr_pipeline *pipeline)
{
    uint64_t requests = pipeline->final_tally.verdicts[MR_DROPPED], count = 0;
    struct mr_held held[MR_MAX_QUEUES];
    uint32_t sources = 0;
    for (uint32_t i = 0; i < pipeline->source_count; i++) {
        held[sources] = without_verdict(pipeline, i);
        count += held[sources].count;
        sources += held[sources].count > 0;
    }
    append(pipeline, "; %" PRIu64 " in flight", count);
    for (uint32_t i = 0; i < sources && i < MOST_SOURCES; i++) {
        char words[128];
        mr_held_describe(pipeline, held[i], words, sizeof words);
        append(pipeline, "%s%s", i ? ", " : ": ", words);
    }
    if (sources > MOST_SOURCES)
        append(pipeline, ", and those of %u more sources", sources - MOST_SOURCES);
    if (requests)
        append(pipeline, "; %" PRIu64 " requests of clients were dropped", requests);
}

/* A fault takes all of the device's memory with it, so nothing tells which stage it was in. */
void mr_fault_explain(mr_pipeline *pipeline)
{
    pthread_mutex_lock(&pipeline->failure_mutex);
    if (pipeline->failure == MR_EDEVICE) {
        append(pipeline, pipeline->chain.count == 1 ? "; the stage was" : "; the stages were");
        for (uint32_t i = 0; i < pipeline->chain.count; i++)
            append(pipeline, "%s '%.*s'", i ? "," : "", NAME_BYTES, pipeline->instances[i]->name);
        name_messages(pipeline);
    }
    pthread_mutex_unlock(&pipeline->failure_mutex);
}
