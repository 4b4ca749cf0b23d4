#include "format.h"

#include "instance.h"
#include <runtime/endpoint/endpoint.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>

#include <kernels/room.h>
#include <millrace/packet.h>

int mr_reader_format(const mr_reader *reader, struct mr_format *out)
{
    int rc = mr_pipeline_require_started(reader->pipeline, "asking for a format");
    if (rc == 0)
        *out = reader->pipeline->result_formats[reader->branch];
    if (rc == 0 && mr_takes_dead_letters(reader))
        *out = reader->pipeline->input_format;
    return rc;
}

bool mr_endpoint_has_packet_tag(const struct mr_endpoint *endpoint,
                                const struct mr_message *message)
{
    return message->tag & MR_PACKET && message->source < endpoint->pipeline->writer_count &&
           mr_writer_format(endpoint->pipeline->writers[message->source])->has_packets;
}

/* Keeps what is true of both. */
static void narrow(struct mr_format *format, const struct mr_format *other)
{
    if (format->element != other->element)
        format->element = MR_UNTYPED;
    if (format->row_elements != other->row_elements)
        format->row_elements = 0;
    if (format->sample_rate != other->sample_rate)
        format->sample_rate = 0;
}

/* A source that does not know its type is taken to have that of the others. */
static void add_source(struct mr_stream *stream, const struct mr_format *source, bool is_first)
{
    struct mr_format *format = &stream->format;
    if (is_first)
        *format = *source;
    narrow(format, source);
    format->has_packets |= source->has_packets;
    if (source->has_link_type && !format->has_link_type) {
        format->has_link_type = true;
        format->link_type = source->link_type;
    }
    uint32_t *rivals = stream->rival_elements;
    if (!rivals[0])
        rivals[0] = source->element;
    else if (source->element && source->element != rivals[0])
        rivals[1] = source->element;
    format->element = rivals[1] ? MR_UNTYPED : rivals[0];
}

static struct mr_stream merge_sources(const mr_pipeline *pipeline)
{
    struct mr_stream stream = {0};
    for (uint32_t i = 0; i < pipeline->writer_count; i++)
        add_source(&stream, mr_writer_format(pipeline->writers[i]), i == 0);
    return stream;
}

int mr_stream_check(const struct mr_stream *stream, const struct mr_setup *setup)
{
    uint32_t element = stream->format.element, taken = setup->sample_type;
    if (!taken)
        return 0;
    if (stream->rival_elements[1])
        return mr_fail(MR_EINVAL, "one source holds %s and another %s, and it takes one type",
                       mr_element_name(stream->rival_elements[0]),
                       mr_element_name(stream->rival_elements[1]));
    if (element && element != taken)
        return mr_fail(MR_EINVAL, "it would read %s samples, but the stream holds %s",
                       mr_element_name(taken), mr_element_name(element));
    if (setup->guesses_type && stream->untyped_by && stream->last_element != taken)
        return mr_fail(MR_EINVAL, "%s does not say what it makes of %s samples; give format=",
                       stream->untyped_by, mr_element_name(stream->last_element));
    return 0;
}

/* Outputs carry their input's tag, so has_packets passes through any stage. */
static void pass_through(struct mr_stream *stream, const struct mr_instance *instance)
{
    const struct mr_setup *setup = &instance->first_setup;
    struct mr_format *format = &stream->format;
    uint32_t element = setup->sample_type ? setup->sample_type : format->element;
    bool writes = mr_bound_writes(&setup->bound);
    if (!writes && !setup->output.element) {
        format->element = element;
        return;
    }
    format->element = setup->output.element;
    format->row_elements = setup->output.row_elements;
    format->sample_rate = setup->output.sample_rate;
    format->has_link_type = false;
    stream->rival_elements[1] = MR_UNTYPED;
    stream->is_rewritten |= writes;
    if (format->element) {
        stream->untyped_by = NULL;
    } else if (element) {
        stream->untyped_by = instance->name;
        stream->last_element = element;
    }
}

/* Each branch starts from the stream as the stages before the branches leave it. */
static int follow_chain(mr_pipeline *pipeline, struct mr_stream stream)
{
    struct mr_stream trunk = stream;
    for (uint32_t i = 0; i < pipeline->chain.count; i++) {
        struct mr_instance *instance = pipeline->instances[i];
        if (pipeline->chain.tests >> i & 1)
            stream = trunk;
        int rc = mr_instance_settle(pipeline, i, &stream);
        if (rc < 0)
            return mr_fail_in(rc, instance->name);
        if (!pipeline->sample_type && !stream.is_rewritten) {
            pipeline->sample_type = instance->first_setup.sample_type;
            pipeline->skips_headers = instance->first_setup.skips_headers;
        }
        pass_through(&stream, instance);
        pipeline->result_formats[instance->branch] = stream.format;
        if (!instance->branch)
            trunk = stream;
    }
    return 0;
}

int mr_formats_resolve(mr_pipeline *pipeline)
{
    struct mr_stream stream = merge_sources(pipeline);
    struct mr_format *results = pipeline->result_formats;
    pipeline->input_format = stream.format;
    int rc = follow_chain(pipeline, stream);
    if (rc < 0)
        return rc;
    if (pipeline->branch_count)
        results[0] = results[1];
    for (uint32_t branch = 2; branch <= pipeline->branch_count; branch++)
        narrow(&results[0], &results[branch]);
    for (struct mr_endpoint *endpoint = pipeline->endpoints; endpoint; endpoint = endpoint->next) {
        if (!endpoint->kind->sink)
            continue;
        endpoint->format = results[endpoint->reader->branch];
        if (mr_takes_dead_letters(endpoint->reader))
            endpoint->format = pipeline->input_format;
    }
    return 0;
}
