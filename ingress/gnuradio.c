#include "gnuradio.h"

#include <inttypes.h>

int mr_gnuradio_open(struct mr_gnuradio *radio, const struct mr_spec *spec)
{
    int64_t item_bytes = 0;
    int rc = mr_spec_flag(spec, "keep_tags", &radio->keeps_tags);
    bool passes_tags = radio->keeps_tags;
    if (rc == 0)
        rc = mr_spec_flag(spec, "pass_tags", &passes_tags);
    if (rc == 0)
        rc = mr_spec_flag(spec, "allow_gaps", &radio->allows_gaps);
    if (rc == 0)
        rc = mr_spec_integer(spec, "item_size", 1, INT32_MAX, &item_bytes);
    if (rc < 0)
        return rc;
    if (!passes_tags && (radio->keeps_tags || radio->allows_gaps || item_bytes))
        return mr_fail(MR_EINVAL, "keep_tags, allow_gaps and item_size= are about GNU Radio's tag "
                                  "header, so add pass_tags");
    radio->offsets.unit_bytes = radio->offsets.item_bytes = (uint64_t)item_bytes;
    if (passes_tags)
        radio->policy = MR_HEADER_EXPECTED;
    else if (!mr_spec_value(spec, "pass_tags"))
        radio->policy = MR_HEADER_NOTED;
    return 0;
}

/* These join the messages' bytes, after which no reader could find the headers among them. */
static bool has_sink_of_samples(const struct mr_endpoint *endpoint)
{
    for (const struct mr_endpoint *other = endpoint->all->first; other; other = other->next)
        if (other->kind->sink && !mr_sink_takes_dead_letters(other) && mr_sink_gets_inputs(other) &&
            (strcmp(other->kind->name, "raw") == 0 || strcmp(other->kind->name, "npy") == 0))
            return true;
    return false;
}

void mr_gnuradio_start(struct mr_gnuradio *radio, const struct mr_endpoint *endpoint)
{
    if (radio->policy == MR_HEADER_NOTED && mr_endpoint_feeds_headers(endpoint))
        radio->policy = MR_HEADER_IGNORED;
    if (radio->policy == MR_HEADER_NOTED &&
        (mr_endpoint_feeds_samples(endpoint) || has_sink_of_samples(endpoint)))
        radio->policy = MR_HEADER_REFUSED;
    /* GNU Radio often sends I and Q of 8 or 16 bits as items of their own. */
    uint32_t sample_bytes = mr_endpoint_sample_bytes(endpoint);
    if (!radio->offsets.unit_bytes)
        radio->offsets.unit_bytes = sample_bytes > 4 ? sample_bytes : 1;
}

static const char *look_for_header(struct mr_gnuradio *radio, const struct mr_endpoint *endpoint,
                                   struct mr_part frame)
{
    if (!mr_tag_header_is_likely(frame.data, frame.size))
        return NULL;
    if (radio->policy == MR_HEADER_REFUSED)
        return "a message that starts with a GNU Radio tag header, which would pass for samples; "
               "add pass_tags to the source, or pass_tags=off to keep its bytes";
    mr_endpoint_note(endpoint, "messages start with a GNU Radio tag header, and keep it; to take "
                               "it off, add pass_tags");
    radio->policy = MR_HEADER_IGNORED;
    return NULL;
}

static void check_offset(struct mr_gnuradio *radio, struct mr_endpoint *endpoint, uint64_t offset,
                         uint64_t bytes)
{
    const struct mr_tag_offsets latest = radio->offsets;
    if (mr_tag_offsets_advance(&radio->offsets, offset, bytes) || radio->allows_gaps)
        return;
    mr_endpoint_lose(
        endpoint, 0,
        "the tag header's offset went from %" PRIu64 " to %" PRIu64 " after %" PRIu64
        " bytes, so samples were lost or the sender restarted; allow_gaps accepts that",
        latest.offset, offset, latest.bytes);
}

const char *mr_gnuradio_take(struct mr_gnuradio *radio, struct mr_endpoint *endpoint,
                             struct mr_message *message, struct mr_part parts[MR_GNURADIO_PARTS])
{
    uint32_t count = message->part_count - 1;
    const struct mr_part frame = message->parts[count];
    if (radio->policy == MR_HEADER_IGNORED)
        return NULL;
    if (radio->policy != MR_HEADER_EXPECTED)
        return look_for_header(radio, endpoint, frame);
    if (count > 1)
        return "a message of over two parts, where GNU Radio sends at most a key and the samples";
    uint64_t offset;
    size_t header_bytes = mr_tag_header_parse(frame.data, frame.size, &offset);
    if (!header_bytes && mr_tag_header_is_likely(frame.data, frame.size))
        return "a message whose GNU Radio tags are damaged, or of an unknown type";
    if (!header_bytes)
        return "a message with no GNU Radio tag header; turn on Pass Tags in the sender, or remove "
               "pass_tags";
    check_offset(radio, endpoint, offset, frame.size - header_bytes);
    if (header_bytes > MR_TAG_HEADER_BYTES && !radio->keeps_tags && !radio->has_noted_tags) {
        mr_endpoint_note(endpoint, "the stream has tags, which are left out; keep_tags keeps them");
        radio->has_noted_tags = true;
    }
    parts[0] = message->parts[0];
    if (radio->keeps_tags)
        parts[count++] = (struct mr_part){frame.data, header_bytes};
    parts[count++] =
        (struct mr_part){(const uint8_t *)frame.data + header_bytes, frame.size - header_bytes};
    message->parts = parts;
    message->part_count = count;
    return NULL;
}
