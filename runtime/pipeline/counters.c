/* Every count comes from the verdicts in host memory, so it survives a fault of the device. */
#include "counters.h"

#include <runtime/endpoint/endpoint.h>
#include <runtime/launch/process.h>
#include <runtime/queue/mailbox.h>
#include <runtime/queue/occupancy.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>
#include <runtime/stage/instance.h>

struct mr_tally mr_furthest_tally(const mr_pipeline *pipeline, uint32_t lane,
                                  struct mr_fates *fates)
{
    const mr_reader *furthest = pipeline->readers[0];
    for (uint32_t i = 1; i < pipeline->reader_count; i++)
        if (mr_reader_tally(pipeline->readers[i], lane).sequence >
            mr_reader_tally(furthest, lane).sequence)
            furthest = pipeline->readers[i];
    return mr_post_read(&furthest->posts[lane], fates);
}

static void add_outcome(struct mr_outcome *sum, struct mr_tally tally, const struct mr_fates *fates)
{
    mr_tally_add_verdicts(&sum->tally, tally);
    for (uint32_t i = 0; i < MR_MAX_HOPS; i++) {
        sum->fates.at[i].filtered += fates->at[i].filtered;
        sum->fates.at[i].failed += fates->at[i].failed;
        sum->fates.at[i].passed += fates->at[i].passed;
    }
}

static void walk_to_end(struct mr_cursor *cursor)
{
    while (mr_cursor_find(cursor, true)) {
        struct mr_entry entry = mr_cursor_entry(cursor);
        mr_cursor_advance(cursor, &entry);
    }
}

static void settle_source(mr_pipeline *pipeline, uint32_t lane)
{
    struct mr_cursor cursor;
    struct mr_fates fates;
    mr_cursor_start(&cursor, &pipeline->writers[lane]->lane,
                    mr_furthest_tally(pipeline, lane, &fates), 0);
    cursor.fates = fates;
    walk_to_end(&cursor);
    mr_tally_add_verdicts(&pipeline->final_tally, cursor.tally);
    add_outcome(&pipeline->monitor->final_outcome, cursor.tally, &cursor.fates);
}

static void settle_sink(struct mr_endpoint *endpoint)
{
    const mr_pipeline *pipeline = endpoint->pipeline;
    const uint64_t *verdicts = pipeline->monitor->final_outcome.tally.verdicts;
    if (mr_takes_dead_letters(endpoint->reader)) {
        endpoint->owed = verdicts[MR_FAILED] + verdicts[MR_DROPPED];
        return;
    }
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        struct mr_cursor cursor;
        mr_cursor_start(&cursor, &pipeline->writers[i]->lane, mr_reader_tally(endpoint->reader, i),
                        endpoint->reader->branch);
        walk_to_end(&cursor);
        endpoint->owed += cursor.tally.verdicts[MR_OUTPUT];
    }
}

void mr_counters_settle(mr_pipeline *pipeline)
{
    /* The lock keeps large messages in place while a reader releases them under the walk. */
    pthread_mutex_lock(&pipeline->pool.mutex);
    for (uint32_t i = 0; i < pipeline->source_count; i++)
        settle_source(pipeline, i);
    for (struct mr_endpoint *endpoint = pipeline->endpoints; endpoint; endpoint = endpoint->next)
        if (endpoint->kind->sink)
            settle_sink(endpoint);
    pthread_mutex_unlock(&pipeline->pool.mutex);
}

uint64_t mr_failed_inputs(const mr_pipeline *pipeline, bool of_servers)
{
    bool has_ended = pipeline->phase == MR_ENDED;
    uint64_t requests = 0, others = 0;
    for (uint32_t i = 0; i < pipeline->source_count; i++) {
        const struct mr_endpoint *source = pipeline->writers[i]->source;
        uint64_t failed = mr_furthest_tally(pipeline, i, NULL).verdicts[MR_FAILED];
        *(source && source->kind->server ? &requests : &others) += failed;
    }
    if (has_ended)
        others = pipeline->monitor->final_outcome.tally.verdicts[MR_FAILED] - requests;
    return of_servers ? requests : others;
}

uint64_t mr_unborrowed(const mr_writer *writer)
{
    const mr_pipeline *pipeline = writer->pipeline;
    uint64_t accepted = mr_lane_accepted(&writer->lane), least = accepted;
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        if (!mr_takes_dead_letters(pipeline->readers[i]))
            least = mr_min(least, mr_reader_tally(pipeline->readers[i], writer->index).sequence);
    return accepted - least;
}

int mr_pipeline_counters(const mr_pipeline *pipeline, struct mr_counters *out)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    enum mr_run_phase phase = pipeline->phase;
    struct mr_counters counters = {.sink_count = pipeline->reader_count};
    struct mr_tally sum = phase == MR_ENDED ? pipeline->final_tally : (struct mr_tally){0};
    for (uint32_t i = 0; phase != MR_CONFIGURING && i < pipeline->source_count; i++) {
        if (phase != MR_ENDED)
            mr_tally_add_verdicts(&sum, mr_furthest_tally(pipeline, i, NULL));
        counters.accepted += mr_lane_accepted(&pipeline->writers[i]->lane);
        counters.refused += pipeline->writers[i]->refused;
    }
    for (uint32_t i = 0; phase != MR_CONFIGURING && i < pipeline->client_count; i++) {
        const mr_client *client = pipeline->clients[i];
        if (phase != MR_ENDED) {
            mr_client_add_verdicts(client, &sum);
            counters.accepted += mr_client_accepted(client);
        }
        counters.refused += mr_load_relaxed(&client->post->refused);
    }
    uint32_t attached = 0;
    if (phase != MR_CONFIGURING && pipeline->sessions.capacity) {
        struct mr_tally sessions = mr_sessions_tally(pipeline, &attached);
        mr_tally_add_verdicts(&sum, sessions);
        counters.accepted += sessions.sequence;
        counters.excused = sessions.verdicts[MR_FAILED] + sessions.verdicts[MR_DROPPED];
        sum.verdicts[MR_DROPPED] +=
            phase == MR_ENDED ? sessions.sequence - mr_verdict_count(&sessions) : 0;
    }
    counters.attached = attached;
    counters.excused += phase == MR_CONFIGURING ? 0 : mr_failed_inputs(pipeline, true);
    counters.accepted += phase == MR_ENDED ? pipeline->final_requests : 0;
    counters.passed = sum.verdicts[MR_PASSED];
    counters.filtered = sum.verdicts[MR_FILTERED];
    counters.dropped = sum.verdicts[MR_DROPPED];
    counters.failed = sum.verdicts[MR_FAILED];
    counters.launches = pipeline->relay.number;
    counters.pinned_bytes =
        pipeline->arena.mapped_bytes + pipeline->pool.bytes + pipeline->sessions.pinned_bytes;
    counters.resident = phase != MR_CONFIGURING && mr_relay_is_resident(pipeline);
    return mr_fill_sized(out, &counters, sizeof counters);
}

int mr_source_counters(const mr_pipeline *pipeline, unsigned index, struct mr_source_counters *out)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    uint32_t count = pipeline->launcher ? pipeline->source_count : pipeline->writer_count;
    if (index >= count)
        return mr_fail(MR_EINVAL, "there is no source %u; the pipeline has %u", index, count);
    const mr_writer *writer = pipeline->writers[index];
    const struct mr_endpoint *source = writer->source;
    struct mr_source_counters counters = {
        .name = "writer", .accepted = mr_lane_accepted(&writer->lane), .refused = writer->refused};
    if (source) {
        uint64_t missed = source->missed;
        uint64_t reported = source->reader ? 0 : source->losses.count;
        counters.name = source->spec;
        counters.shed = source->reader ? missed : source->shed;
        counters.overflowed = source->reader ? 0 : missed;
        counters.dropped = counters.shed + counters.overflowed + reported;
        counters.lost = reported + (source->full == MR_FULL_BLOCK ? missed : 0);
        counters.losses = source->losses.times;
        counters.peers = source->peers;
        counters.read_bytes = source->read_bytes;
        counters.total_bytes = source->total_bytes;
        counters.is_finite = source->is_replayable;
        counters.has_ended = source->is_done;
    }
    struct mr_occupancy level = mr_lane_level(writer);
    counters.in_stages = level.accepted - level.delivered;
    counters.in_sinks = level.delivered - level.released;
    counters.fill = level.fill;
    return mr_fill_sized(out, &counters, sizeof counters);
}

int mr_sink_counters(const mr_pipeline *pipeline, unsigned index, struct mr_sink_counters *out)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    if (index >= pipeline->reader_count)
        return mr_fail(MR_EINVAL, "there is no sink %u; the pipeline has %u", index,
                       pipeline->reader_count);
    const mr_reader *reader = pipeline->readers[index];
    struct mr_endpoint *sink = reader->sink;
    bool has_ended = pipeline->phase == MR_ENDED;
    struct mr_sink_counters counters = {.name = "reader",
                                        .backlog = mr_reader_backlog(reader),
                                        .takes_dead_letters = mr_takes_dead_letters(reader)};
    if (sink) {
        counters.name = sink->spec;
        counters.sent = sink->sent;
        if (!has_ended)
            counters.sent = mr_max(counters.sent, mr_atomic_max(&sink->most_sent, counters.sent));
        counters.dropped = sink->shed;
        uint64_t outputs = has_ended ? sink->owed : 0;
        counters.lost = outputs - mr_min(outputs, counters.sent + counters.dropped);
        counters.lost = mr_max(counters.lost, sink->losses.count);
        counters.dropped += counters.lost;
        counters.losses = sink->losses.times;
        counters.peers = sink->peers;
    }
    for (uint32_t i = 0; !sink && reader->what & MR_READ_OUTPUTS && i < pipeline->writer_count; i++)
        counters.sent += mr_reader_tally(reader, i).verdicts[MR_OUTPUT];
    for (uint32_t i = 0; !sink && counters.takes_dead_letters && i < pipeline->source_count; i++) {
        struct mr_tally tally = mr_reader_tally(reader, i);
        counters.sent += tally.verdicts[MR_FAILED] + tally.verdicts[MR_DROPPED];
    }
    return mr_fill_sized(out, &counters, sizeof counters);
}

static struct mr_outcome outcome_so_far(const mr_pipeline *pipeline, enum mr_run_phase phase)
{
    if (phase == MR_ENDED)
        return pipeline->monitor->final_outcome;
    struct mr_outcome sum = {0};
    for (uint32_t i = 0; phase != MR_CONFIGURING && i < pipeline->source_count; i++) {
        struct mr_fates fates;
        struct mr_tally tally = mr_furthest_tally(pipeline, i, &fates);
        add_outcome(&sum, tally, &fates);
    }
    return sum;
}

/* An input has passed a stage if it passed the stage's whole branch, or ended later on its way. */
static void count_stage(const mr_pipeline *pipeline, uint32_t hop, struct mr_outcome outcome,
                        struct mr_stage_counters *out)
{
    const struct mr_fates *fates = &outcome.fates;
    const uint64_t *verdicts = outcome.tally.verdicts;
    uint32_t branch = pipeline->instances[hop - 1]->branch;
    out->filtered = hop == 1 ? verdicts[MR_FILTERED] : fates->at[hop].filtered;
    out->failed = hop == 1 ? verdicts[MR_FAILED] : fates->at[hop].failed;
    for (uint32_t other = 0; hop == 1 && other < MR_MAX_HOPS; other++) {
        out->filtered -= fates->at[other].filtered;
        out->failed -= fates->at[other].failed;
    }
    out->passed = branch ? fates->at[branch].passed : verdicts[MR_PASSED];
    for (uint32_t later = hop + 1; later <= pipeline->chain.count; later++)
        if (!branch || pipeline->instances[later - 1]->branch == branch)
            out->passed += fates->at[later].filtered + fates->at[later].failed;
}

int mr_stage_counters(const mr_pipeline *pipeline, unsigned index, struct mr_stage_counters *out)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    if (index >= pipeline->chain.count)
        return mr_fail(MR_EINVAL, "there is no stage %u; the pipeline has %u", index,
                       pipeline->chain.count);
    enum mr_run_phase phase = pipeline->phase;
    const struct mr_instance *instance = pipeline->instances[index];
    struct mr_stage_counters counters = {
        .name = instance->spec ? instance->spec : instance->name,
        .updates = instance->updates,
        .refused_updates = instance->refused_updates,
        .left_over = phase == MR_ENDED ? mr_instance_left_over(instance) : 0,
        .resident = phase != MR_CONFIGURING && mr_hop_is_resident(pipeline, index + 1),
        .heartbeat_age_ns = pipeline->monitor->pulses[index + 1].age_ns,
    };
    count_stage(pipeline, index + 1, outcome_so_far(pipeline, phase), &counters);
    return mr_fill_sized(out, &counters, sizeof counters);
}
