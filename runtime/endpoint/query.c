/* What a source or a sink may ask about the rest of the pipeline. */
#include "endpoint.h"

#include <runtime/queue/reader.h>

#include <kernels/bound.h>

#include <millrace/packet.h>

bool mr_endpoint_has_live_source(const struct mr_endpoint *endpoint)
{
    for (const struct mr_endpoint *other = endpoint->all->first; other; other = other->next)
        if (other->is_live)
            return true;
    return false;
}

const struct mr_format *mr_writer_format(const mr_writer *writer)
{
    return writer->source ? &writer->source->format : &writer->format;
}

bool mr_endpoint_has_packet_tag(const struct mr_endpoint *endpoint,
                                const struct mr_message *message)
{
    const struct mr_path *path = endpoint->path;
    return message->tag & MR_PACKET && message->source < path->writer_count &&
           mr_writer_format(path->writers[message->source])->has_packets;
}

bool mr_endpoint_feeds_samples(const struct mr_endpoint *endpoint)
{
    const struct mr_stages *stages = endpoint->path->stages;
    uint32_t branch = endpoint->kind->sink ? endpoint->reader->branch : 0;
    return (branch ? stages->branches[branch].sample_type : stages->sample_type) != MR_UNTYPED;
}

int mr_source_require_one_use(const struct mr_endpoint *endpoint, const char *remedy)
{
    if (!endpoint->path->stages->only_some_take_samples)
        return 0;
    return mr_fail(MR_EINVAL,
                   "only some branches take samples, so it cannot tell whether to read raw bytes "
                   "or lines; %s",
                   remedy);
}

bool mr_endpoint_feeds_headers(const struct mr_endpoint *endpoint)
{
    return endpoint->path->stages->skips_headers;
}

const char *mr_endpoint_find_stage_with_state(const struct mr_endpoint *endpoint)
{
    const struct mr_stages *stages = endpoint->path->stages;
    for (uint32_t i = 0; i < stages->chain.count; i++)
        if (stages->instances[i]->first_setup.source_state_bytes)
            return stages->instances[i]->name;
    return NULL;
}

static bool rewrites_for(const struct mr_endpoint *sink, uint32_t stage)
{
    const struct mr_stages *stages = sink->path->stages;
    uint32_t own = sink->reader->branch, branch = stages->instances[stage]->branch;
    bool is_ahead = own ? !branch || branch == own : !stages->branches[branch].is_tee;
    return is_ahead && mr_bound_writes(&stages->chain.bounds[stage]);
}

const char *mr_sink_find_last_rewriter(const struct mr_endpoint *sink)
{
    const struct mr_stages *stages = sink->path->stages;
    for (uint32_t i = stages->chain.count; i-- > 0;)
        if (rewrites_for(sink, i))
            return stages->instances[i]->name;
    return NULL;
}

bool mr_sink_gets_inputs(const struct mr_endpoint *sink)
{
    return !mr_sink_find_last_rewriter(sink);
}

int mr_sink_require_one_type(const struct mr_endpoint *sink)
{
    const uint32_t *rivals = sink->path->stages->instances[0]->input.rival_elements;
    if (!rivals[1] || sink->format.element || mr_sink_takes_dead_letters(sink) ||
        !mr_sink_gets_inputs(sink))
        return 0;
    return mr_fail(
        MR_EINVAL,
        "one source holds %s and another %s, and it takes one type; give each source its own run",
        mr_element_name(rivals[0]), mr_element_name(rivals[1]));
}

int mr_sink_require_typed_sources(const struct mr_endpoint *sink)
{
    if (mr_sink_takes_dead_letters(sink) || !mr_sink_gets_inputs(sink) ||
        mr_endpoint_feeds_samples(sink))
        return 0;
    return mr_stream_check_untyped(&sink->path->stages->instances[0]->input, MR_UNTYPED);
}

static bool is_continuous(const struct mr_format *format)
{
    return format->element && !format->row_elements && !format->has_frames;
}

int mr_sink_require_one_stream(const struct mr_endpoint *sink)
{
    const struct mr_path *path = sink->path;
    uint32_t streams = 0;
    for (uint32_t i = 0; i < path->source_count; i++) {
        struct mr_format format = *mr_writer_format(path->writers[i]);
        if (!format.element)
            format.element = path->stages->input_format.element;
        streams += is_continuous(&format);
    }
    if (streams < 2 || !is_continuous(&sink->format) || mr_sink_takes_dead_letters(sink))
        return mr_sink_require_one_type(sink);
    return mr_fail(MR_EINVAL,
                   "the samples of %u sources would be interleaved in arbitrary blocks; give each "
                   "source its own run, with append to join them in one file",
                   streams);
}

uint32_t mr_endpoint_sample_bytes(const struct mr_endpoint *endpoint)
{
    return MR_ELEMENT_BYTES(endpoint->path->stages->sample_type);
}

uint32_t mr_endpoint_row_bytes(const struct mr_endpoint *endpoint)
{
    return endpoint->path->stages->row_bytes;
}

int mr_source_check_shape(const struct mr_endpoint *source, const uint64_t *shape,
                          size_t axis_count)
{
    return mr_stages_check_shape(source->path->stages, shape, axis_count);
}
