#include "status.h"

#include "cli.h"

static void put_seconds(json_t *object, const char *key, uint64_t ns)
{
    json_object_set_new(object, key, json_real((double)ns / 1e9));
}

const char *const state_names[] = {
    [MR_STATE_RUNNING] = "running", [MR_STATE_PARKED] = "parked",     [MR_STATE_PAUSED] = "paused",
    [MR_STATE_STALLED] = "stalled", [MR_STATE_STOPPING] = "stopping", [MR_STATE_ENDED] = "ended",
    [MR_STATE_FAILED] = "failed",   [MR_STATE_DEGRADED] = "degraded", NULL,
};

static json_t *list_sources(const mr_pipeline *pipeline)
{
    json_t *sources = json_array();
    struct mr_source_counters source = {.struct_size = sizeof source};
    for (unsigned i = 0; mr_source_counters(pipeline, i, &source) == 0; i++) {
        json_t *entry = add_named_entry(sources, source.name);
        put_count(entry, "accepted", source.accepted);
        put_count(entry, "refused", source.refused);
        put_count(entry, "shed", source.shed);
        put_count(entry, "lost", source.dropped - source.shed - source.overflowed);
        put_count(entry, "losses", source.losses);
        put_count(entry, "peers", source.peers);
        put_count(entry, "overflowed", source.overflowed);
        put_count(entry, "in_stages", source.in_stages);
        put_count(entry, "in_sinks", source.in_sinks);
        json_object_set_new(entry, "fill", json_real(source.fill));
    }
    return sources;
}

static json_t *list_stages(const mr_pipeline *pipeline)
{
    json_t *stages = json_array();
    struct mr_stage_counters stage = {.struct_size = sizeof stage};
    for (unsigned i = 0; mr_stage_counters(pipeline, i, &stage) == 0; i++) {
        json_t *entry = add_named_entry(stages, stage.name);
        put_count(entry, "passed", stage.passed);
        put_count(entry, "filtered", stage.filtered);
        put_count(entry, "failed", stage.failed);
        put_count(entry, "reloads", stage.updates);
        put_count(entry, "refused_reloads", stage.refused_updates);
        put_count(entry, "resident", stage.resident);
        put_seconds(entry, "heartbeat_age", stage.heartbeat_age_ns);
        put_stage_metrics(entry, pipeline, i);
    }
    return stages;
}

static json_t *list_sinks(const mr_pipeline *pipeline)
{
    json_t *sinks = json_array();
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    for (unsigned i = 0; mr_sink_counters(pipeline, i, &sink) == 0; i++) {
        json_t *entry = add_named_entry(sinks, sink.name);
        put_count(entry, "sent", sink.sent);
        put_count(entry, "shed", sink.dropped - sink.lost);
        put_count(entry, "lost", sink.lost);
        put_count(entry, "backlog", sink.backlog);
        put_count(entry, "losses", sink.losses);
        put_count(entry, "peers", sink.peers);
        put_count(entry, "takes_dead_letters", sink.takes_dead_letters);
    }
    return sinks;
}

static void put_latency(json_t *status, const mr_pipeline *pipeline)
{
    struct mr_latency latency = {.struct_size = sizeof latency};
    mr_pipeline_latency(pipeline, &latency);
    json_t *buckets = json_array();
    for (unsigned i = 0; i < MR_LATENCY_BUCKETS; i++)
        json_array_append_new(buckets, json_integer((json_int_t)latency.buckets[i]));
    json_object_set_new(status, "latency_buckets", buckets);
    put_seconds(status, "latency_sum", latency.sum_ns);
}

static void put_losses(json_t *status, mr_pipeline *pipeline)
{
    json_t *losses = list_losses(pipeline);
    uint64_t lost = 0;
    for (size_t i = 0; i < json_array_size(losses); i++)
        lost += (uint64_t)json_integer_value(json_object_get(json_array_get(losses, i), "count"));
    put_count(status, "lost", lost);
    put_count(status, "loss_causes", json_array_size(losses));
    json_object_set_new(status, "losses", losses);
}

static void put_health(json_t *status, mr_pipeline *pipeline)
{
    static const char *const places[] = {[MR_AT_SOURCES] = "sources",
                                         [MR_AT_STAGE] = "stage",
                                         [MR_AT_SINK] = "sink",
                                         [MR_AT_DEVICE] = "device"};
    struct mr_health health = {.struct_size = sizeof health};
    mr_pipeline_health(pipeline, &health);
    json_object_set_new(status, "state", json_string(state_names[health.state]));
    json_object_set_new(status, "bottleneck",
                        json_pack("{s:s,s:o,s:o}", "at", places[health.bottleneck], "index",
                                  health.index == MR_ALL ? json_null() : json_integer(health.index),
                                  "text", json_text(health.text)));
    put_count(status, "stalls", health.stalls);
    put_seconds(status, "stalled_for", health.stalled_ns);
    put_seconds(status, "heartbeat_age", health.heartbeat_age_ns);
}

json_t *take_status(mr_pipeline *pipeline)
{
    struct mr_counters counts = {.struct_size = sizeof counts};
    mr_pipeline_counters(pipeline, &counts);
    json_t *status = json_pack("{s:i,s:s,s:s,s:f}", "version", STATUS_VERSION, "release",
                               mr_version(), "backend", mr_pipeline_backend(pipeline), "clock",
                               clock_seconds(CLOCK_MONOTONIC));
    put_health(status, pipeline);
    put_verdicts(status, &counts);
    put_count(status, "launches", counts.launches);
    put_count(status, "pinned_bytes", counts.pinned_bytes);
    put_count(status, "resident", counts.resident);
    put_count(status, "attached", counts.attached);
    put_latency(status, pipeline);
    json_object_set_new(status, "sources", list_sources(pipeline));
    json_object_set_new(status, "stages", list_stages(pipeline));
    json_object_set_new(status, "sinks", list_sinks(pipeline));
    put_losses(status, pipeline);
    if (!json_lacked_memory())
        return status;
    json_decref(status);
    return NULL;
}
