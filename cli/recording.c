#include "recording.h"

#include <stdlib.h>
#include <string.h>

/* The list of parts and their bytes are one allocation. */
static struct mr_part *copy_parts(const struct mr_message *message, size_t *bytes)
{
    *bytes = 0;
    for (uint32_t i = 0; i < message->part_count; i++)
        *bytes += message->parts[i].size;
    struct mr_part *parts = malloc(message->part_count * sizeof *parts + *bytes + 1);
    if (!parts)
        return NULL;
    char *next = (char *)(parts + message->part_count);
    for (uint32_t i = 0; i < message->part_count; i++) {
        parts[i] = (struct mr_part){next, message->parts[i].size};
        if (parts[i].size)
            next = mempcpy(next, message->parts[i].data, parts[i].size);
    }
    return parts;
}

bool recording_add(struct recording *recording, const struct mr_message *message)
{
    struct messages *messages = &recording->sources[message->source];
    if (messages->count == messages->capacity) {
        size_t capacity = 2 * messages->capacity + 64;
        struct mr_message *list = reallocarray(messages->list, capacity, sizeof *list);
        if (!list)
            return false;
        messages->list = list;
        messages->capacity = capacity;
    }
    size_t bytes;
    struct mr_message copy = *message;
    copy.data = NULL;
    copy.size = 0;
    copy.time_ns = message->time_ns ? message->time_ns : MR_TIME_ZERO;
    copy.parts = copy_parts(message, &bytes);
    if (!copy.parts)
        return false;
    messages->list[messages->count++] = copy;
    recording->count++;
    recording->bytes += bytes;
    recording->statuses[message->status]++;
    return true;
}

static bool add_counter(struct recording *recording, const char *stage,
                        struct mr_stage_metric counter)
{
    struct mr_stage_metric *counters =
        reallocarray(recording->counters, recording->counter_count + 1, sizeof counter);
    if (!counters)
        return false;
    recording->counters = counters;
    char *name;
    if (asprintf(&name, "%s of %.*s", counter.name, name_length(stage), stage) < 0)
        return false;
    counters[recording->counter_count++] =
        (struct mr_stage_metric){.name = name, .count = counter.count};
    return true;
}

bool recording_add_counters(struct recording *recording, const mr_pipeline *pipeline)
{
    struct mr_stage_counters stage = {.struct_size = sizeof stage};
    struct mr_stage_metric metric = {.struct_size = sizeof metric};
    for (unsigned i = 0; mr_stage_counters(pipeline, i, &stage) == 0; i++)
        for (unsigned nth = 0; mr_stage_metric(pipeline, i, nth, &metric) == 0; nth++)
            if (!metric.is_gauge && !add_counter(recording, stage.name, metric))
                return false;
    return true;
}

void recording_free(struct recording *recording)
{
    for (size_t source = 0; source < MOST_SOURCES; source++) {
        struct messages *messages = &recording->sources[source];
        for (size_t i = 0; i < messages->count; i++)
            free((void *)messages->list[i].parts);
        free(messages->list);
    }
    for (size_t i = 0; i < recording->counter_count; i++)
        free((void *)recording->counters[i].name);
    free(recording->counters);
    *recording = (struct recording){0};
}
