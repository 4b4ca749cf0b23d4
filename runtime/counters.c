/* Every count comes from the verdicts in host memory, so it survives a fault of the device. */
#include "client.h"
#include "port.h"
#include "process.h"
#include "reader.h"
#include "steward.h"
#include "writer.h"

static struct mr_tally furthest_tally(const mr_pipeline *pipeline, uint32_t lane)
{
    struct mr_tally furthest = {0};
    for (uint32_t i = 0; i < pipeline->reader_count; i++) {
        struct mr_tally tally = mr_reader_tally(pipeline->readers[i], lane);
        if (tally.sequence > furthest.sequence)
            furthest = tally;
    }
    return furthest;
}

static void add_verdicts(struct mr_tally *sum, struct mr_tally tally)
{
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        sum->verdicts[i] += tally.verdicts[i];
}

static struct mr_tally count_to_end(const mr_writer *writer, struct mr_tally from, uint32_t branch)
{
    struct mr_cursor cursor;
    mr_cursor_start(&cursor, &writer->lane, from, branch);
    while (mr_cursor_find(&cursor, true)) {
        struct mr_entry entry = mr_cursor_entry(&cursor);
        mr_cursor_advance(&cursor, &entry);
    }
    return cursor.tally;
}

void mr_counters_settle(mr_pipeline *pipeline)
{
    /* The lock keeps large messages in place while a reader releases them under the walk. */
    pthread_mutex_lock(&pipeline->pool.mutex);
    for (uint32_t i = 0; i < pipeline->source_count; i++)
        add_verdicts(&pipeline->final_tally,
                     count_to_end(pipeline->writers[i], furthest_tally(pipeline, i), 0));
    for (struct mr_port *port = pipeline->ports; port; port = port->next)
        for (uint32_t i = 0; port->kind->sink && i < pipeline->writer_count; i++)
            port->owed += count_to_end(pipeline->writers[i], mr_reader_tally(port->reader, i),
                                       port->reader->branch)
                              .verdicts[MR_OUTPUT];
    pthread_mutex_unlock(&pipeline->pool.mutex);
}

int mr_pipeline_counters(const mr_pipeline *pipeline, struct mr_counters *out)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    enum mr_phase_of_life phase = pipeline->phase;
    struct mr_counters counters = {.sink_count = pipeline->reader_count};
    struct mr_tally sum = phase == MR_ENDED ? pipeline->final_tally : (struct mr_tally){0};
    for (uint32_t i = 0; phase != MR_CONFIGURING && i < pipeline->source_count; i++) {
        if (phase != MR_ENDED)
            add_verdicts(&sum, furthest_tally(pipeline, i));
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
    counters.accepted += phase == MR_ENDED ? pipeline->final_requests : 0;
    counters.passed = sum.verdicts[MR_PASSED];
    counters.filtered = sum.verdicts[MR_FILTERED];
    counters.dropped = sum.verdicts[MR_DROPPED];
    counters.failed = sum.verdicts[MR_FAILED];
    counters.launches = pipeline->relay.number;
    counters.pinned_bytes = pipeline->holdings.mapped_bytes + pipeline->pool.bytes;
    counters.resident = phase != MR_CONFIGURING && mr_relay_is_resident(pipeline);
    return mr_fill_sized(out, &counters, sizeof counters);
}

int mr_source_counters(const mr_pipeline *pipeline, unsigned index, struct mr_source_counters *out)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    uint32_t count = pipeline->keeper ? pipeline->source_count : pipeline->writer_count;
    if (index >= count)
        return mr_fail(MR_EINVAL, "there is no source %u; the pipeline has %u", index, count);
    const mr_writer *writer = pipeline->writers[index];
    const struct mr_port *source = writer->source;
    struct mr_source_counters counters = {
        .name = "writer", .accepted = mr_lane_accepted(&writer->lane), .refused = writer->refused};
    if (source) {
        uint64_t missed = source->missed;
        counters.name = source->name;
        counters.dropped = missed + (source->reader ? 0 : source->shed);
        counters.lost = source->full == MR_FULL_BLOCK ? missed : 0;
        counters.read_bytes = source->read_bytes;
        counters.total_bytes = source->total_bytes;
    }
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
    const struct mr_port *sink = reader->sink;
    bool has_ended = pipeline->phase == MR_ENDED;
    struct mr_sink_counters counters = {.name = "reader"};
    if (sink) {
        counters.name = sink->name;
        counters.sent = sink->sent;
        counters.dropped = sink->shed;
        uint64_t outputs = has_ended ? sink->owed : 0;
        counters.lost = outputs - mr_min(outputs, counters.sent + counters.dropped);
        counters.dropped += counters.lost;
    }
    for (uint32_t i = 0; !sink && reader->what & MR_READ_OUTPUTS && i < pipeline->writer_count; i++)
        counters.sent += mr_reader_tally(reader, i).verdicts[MR_OUTPUT];
    return mr_fill_sized(out, &counters, sizeof counters);
}
