#include "format.h"

#include <runtime/base/error.h>

#include <kernels/bound.h>

void mr_format_narrow(struct mr_format *format, const struct mr_format *other)
{
    bool overlaps = mr_format_overlaps(format) || mr_format_overlaps(other);
    if (format->element != other->element)
        format->element = MR_UNTYPED;
    if (format->row_elements != other->row_elements)
        format->row_elements = 0;
    if (format->image_width != other->image_width)
        format->image_width = 0;
    if (format->sample_rate != other->sample_rate)
        format->sample_rate = 0;
    if (format->spectrum != other->spectrum)
        format->spectrum = 0;
    if (format->row_samples != other->row_samples)
        format->row_samples = 0;
    if (format->input_rate != other->input_rate)
        format->input_rate = 0;
    format->has_frames &= other->has_frames;
    if (overlaps && !mr_format_overlaps(format))
        format->spectrum |= MR_HAS_OVERLAP;
}

/* The stream has the type of those sources that know theirs. */
void mr_stream_add_source(struct mr_stream *stream, const struct mr_format *source, bool is_first)
{
    struct mr_format *format = &stream->format;
    if (is_first)
        *format = *source;
    mr_format_narrow(format, source);
    format->has_packets |= source->has_packets;
    if (source->has_link_type && !format->has_link_type) {
        format->has_link_type = true;
        format->link_type = source->link_type;
    }
    stream->has_untyped_source |= !source->element;
    uint32_t *rivals = stream->rival_elements;
    if (!rivals[0])
        rivals[0] = source->element;
    else if (source->element && source->element != rivals[0])
        rivals[1] = source->element;
    format->element = rivals[1] ? MR_UNTYPED : rivals[0];
}

int mr_stream_check_untyped(const struct mr_stream *stream, uint32_t own_element)
{
    uint32_t element = stream->format.element;
    if (!stream->has_untyped_source || !element || element == own_element)
        return 0;
    return mr_fail(MR_EINVAL,
                   "one source holds %s, and another does not say what it holds; give each source "
                   "its own run, or if they hold the same, give format=%s to a raw source, or to a "
                   "stage or sink that has that option",
                   mr_element_name(element), mr_element_name(element));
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
    if (!element && stream->format.has_frames && !(setup->takes_any_type && taken == MR_U8))
        return mr_fail(MR_EINVAL,
                       "it would read %s samples, but the stream holds a detector's frames, and "
                       "only each one's tag gives its type and compression",
                       mr_element_name(taken));
    if (element && element != taken)
        return mr_fail(MR_EINVAL, "it would read %s samples, but the stream holds %s",
                       mr_element_name(taken), mr_element_name(element));
    if (setup->guesses_type && stream->untyped_by && stream->last_element != taken)
        return mr_fail(MR_EINVAL, "%s does not say what it makes of %s samples; give format=",
                       stream->untyped_by, mr_element_name(stream->last_element));
    return 0;
}

/* Outputs carry their input's tag, so has_packets passes through any stage. */
void mr_stream_pass_through(struct mr_stream *stream, const struct mr_setup *setup,
                            const char *name)
{
    struct mr_format *format = &stream->format;
    uint32_t element = format->element;
    if (setup->sample_type && !setup->takes_any_type)
        element = setup->sample_type;
    bool writes = mr_bound_writes(&setup->bound);
    if (writes || setup->sample_type || setup->output.element)
        stream->has_untyped_source = false;
    if (!writes && !setup->output.element) {
        format->element = element;
        return;
    }
    format->element = setup->output.element;
    format->row_elements = setup->output.row_elements;
    format->image_width = setup->output.image_width;
    format->sample_rate = setup->output.sample_rate;
    format->spectrum = setup->output.spectrum;
    format->row_samples = setup->output.row_samples;
    format->input_rate = setup->output.input_rate;
    format->has_link_type = false;
    format->has_frames = setup->output.has_frames || (format->has_frames && format->element);
    stream->rival_elements[1] = MR_UNTYPED;
    stream->is_rewritten |= writes;
    if (format->element) {
        stream->untyped_by = NULL;
    } else if (element) {
        stream->untyped_by = name;
        stream->last_element = element;
    }
}
