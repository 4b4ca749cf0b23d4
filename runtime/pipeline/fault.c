#include "fault.h"
#include "pipeline.h"

#include <runtime/queue/occupancy.h>

#include <inttypes.h>
#include <stdio.h>

/* These keep the counts from being cut off the end of the text. */
#define NAME_BYTES 120
#define MOST_SOURCES 16

MR_PRINTF(2) static void append(mr_pipeline *pipeline, const char *format, ...)
{
    size_t used = strlen(pipeline->run.failure_text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(pipeline->run.failure_text + used, sizeof pipeline->run.failure_text - used, format,
              arguments);
    va_end(arguments);
}

static struct mr_held without_verdict(const mr_pipeline *pipeline, uint32_t source)
{
    const mr_writer *writer = pipeline->path.writers[source];
    uint64_t first = writer->final_count, end = mr_writer_accepted(writer);
    return (struct mr_held){source, (uint32_t)(end - first), first, end - 1};
}

static void name_messages(mr_pipeline *pipeline)
{
    uint64_t requests = pipeline->final_requests.verdicts[MR_DROPPED], count = 0;
    struct mr_held held[MR_MAX_QUEUES];
    uint32_t sources = 0;
    for (uint32_t i = 0; i < pipeline->path.source_count; i++) {
        held[sources] = without_verdict(pipeline, i);
        count += held[sources].count;
        sources += held[sources].count > 0;
    }
    append(pipeline, "; %" PRIu64 " in flight", count);
    for (uint32_t i = 0; i < sources && i < MOST_SOURCES; i++) {
        char words[128];
        mr_held_describe(&pipeline->path, held[i], words, sizeof words);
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
    pthread_mutex_lock(&pipeline->run.failure_mutex);
    if (pipeline->run.failure == MR_EDEVICE) {
        append(pipeline,
               pipeline->stages.chain.count == 1 ? "; the stage was" : "; the stages were");
        for (uint32_t i = 0; i < pipeline->stages.chain.count; i++)
            append(pipeline, "%s '%.*s'", i ? "," : "", NAME_BYTES,
                   pipeline->stages.instances[i]->name);
        name_messages(pipeline);
    }
    pthread_mutex_unlock(&pipeline->run.failure_mutex);
}
