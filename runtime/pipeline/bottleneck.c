/* Finds what sets the pace of a stream that moves: messages pile up just ahead of it. One look can
 * mislead, so each is a vote. */
#include "watch.h"

#define VOTE 256
#define SURE (3 * VOTE) /* about five votes in a row */

static uint32_t fade(uint32_t votes, bool has_another)
{
    return votes * 3 / 4 + (has_another ? VOTE : 0);
}

static uint32_t most_voted(const uint32_t *votes, uint32_t count)
{
    uint32_t most = 0;
    for (uint32_t i = 1; i < count; i++)
        most = votes[i] > votes[most] ? i : most;
    return most;
}

static void vote(const mr_pipeline *pipeline, struct mr_watch *watch)
{
    uint64_t in_stages = 0, in_sinks = 0, least_released = UINT64_MAX;
    for (uint32_t i = 0; i < pipeline->path.writer_count && !mr_run_is_paused(&pipeline->run);
         i++) {
        const struct mr_occupancy *queue = &watch->queues[i];
        if (queue->fill < MR_TIGHT_FILL && queue->released >= watch->queues_before[i].accepted)
            continue;
        in_stages += queue->accepted - queue->delivered;
        in_sinks += queue->delivered - queue->released;
    }
    uint32_t slowest = 0;
    for (uint32_t i = 0; i < pipeline->path.reader_count; i++) {
        uint64_t released = mr_reader_released(pipeline->path.readers[i]);
        slowest = released < least_released ? i : slowest;
        least_released = mr_min(least_released, released);
    }
    watch->for_sources = fade(watch->for_sources, !in_stages && !in_sinks);
    watch->for_stages = fade(watch->for_stages, in_stages > in_sinks);
    for (uint32_t i = 0; i < pipeline->path.reader_count; i++)
        watch->for_sink[i] =
            fade(watch->for_sink[i], i == slowest && in_sinks && in_sinks >= in_stages);
}

/* The host sees only the ends of a chain. While one stays behind, the in-flight table tells who is
 * busy. */
static void blame_stages(mr_pipeline *pipeline, struct mr_watch *watch, struct mr_health *health)
{
    uint32_t count = pipeline->stages.chain.count;
    if (count > 1 && watch->for_stages >= SURE && watch->looked_ns - watch->voted_ns >= MR_SECOND) {
        watch->voted_ns = watch->looked_ns;
        watch->wants_held = true;
    }
    for (uint32_t i = 0; watch->has_held && i < count; i++)
        watch->for_stage[i] = fade(watch->for_stage[i], watch->held[i + 1].count > 0);
    uint32_t index = most_voted(watch->for_stage, count);
    if (count > 1 && watch->for_stage[index] < VOTE / 2)
        mr_blame(health, MR_AT_STAGE, MR_ALL, "the stages, or the link to them");
    else
        mr_blame(health, MR_AT_STAGE, index, "the stage %s",
                 pipeline->stages.instances[index]->name);
}

void mr_find_bottleneck(mr_pipeline *pipeline, struct mr_watch *watch, struct mr_health *health)
{
    vote(pipeline, watch);
    uint32_t sink = most_voted(watch->for_sink, pipeline->path.reader_count);
    if (watch->is_quiet || watch->for_sources >= mr_max(watch->for_stages, watch->for_sink[sink]))
        mr_blame(health, MR_AT_SOURCES, MR_ALL, "the sources, since the pipeline keeps up");
    else if (watch->for_stages > watch->for_sink[sink])
        blame_stages(pipeline, watch, health);
    else if (pipeline->path.readers[sink]->sink)
        mr_blame(health, MR_AT_SINK, sink, "the sink %s", pipeline->path.readers[sink]->sink->name);
    else
        mr_blame(health, MR_AT_SINK, sink, "reader %u", sink);
}
