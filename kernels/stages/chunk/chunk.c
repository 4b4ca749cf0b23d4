/* chunk:BYTES cuts each source's stream into messages of that size, however it arrived.
 *
 * The bytes that no finished chunk ends with, and the overlap, are held in a ring in the source's
 * state. The step moves them to the start of the message's first chunk, and puts the input's tail
 * in the ring. Slices do the other copies, from that first chunk and from the input. Chunks that
 * lie aligned within the input are forwarded. */
#define MR_STAGE_HELP "cuts a stream into messages of one size"
#define MR_STAGE_ARGUMENT "size"
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS 256
#define MR_STAGE_STEP
#define MR_STAGE_FLUSH
#define MR_STAGE_SETUP
#define MR_STAGE_SCRATCH_BYTES sizeof(struct plan)
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(size, size, "", "the bytes in each chunk")                                                   \
    X(size, overlap, "0", "bytes that a chunk repeats from the one before")                        \
    X(choice, last, "short|pad|drop", "what becomes of an unfinished chunk at the end")            \
    X(text, format, "", "the samples' type, if the stream does not say")                           \
    X(table, element, "", "")
#define MR_STAGE_METRICS(X)                                                                        \
    X(loss, lost_parts,                                                                            \
      "times that the last chunk left without its other parts, which were over 3 or over 4 KiB")

#include "../shaping/bytes.h"
#include "../shaping/envelope.h"

#define MOST_CHUNK_BYTES (128U << 20)
#define MOST_REPEATS 1024U /* of a byte, in chunks that overlap */
#define SLICE_BYTES 65536U
#define CHUNKS_BETWEEN_LOOKS 1024U

enum last_chunk { SHORT, PAD, DROP };

struct MR_ALIGNED(16) stream {
    uint32_t size, hop; /* as the options were at the first message, whatever an update says */
    uint32_t at, held;  /* in the ring */
    uint32_t repeated;  /* of those held, the bytes that have been in a chunk */
};

/* The ring follows it. */
struct chunk_state {
    struct stream stream;
    struct envelope envelope MR_ALIGNED(16); /* of the latest message */
};

/* For the slices. Chunk i starts at i * hop, in the held bytes and the input put together. */
struct plan {
    uint32_t size, hop, held;
    uint32_t copied; /* the chunks that are not forwarded, which come first */
};

MR_FN uint8_t *ring_of(struct chunk_state *state)
{
    return (uint8_t *)(state + 1);
}

/* Copies the first `size` bytes that are held. */
MR_FN void ring_read(const struct mr_call *call, struct chunk_state *state, struct stream stream,
                     uint8_t *to, uint32_t size)
{
    uint32_t first = (uint32_t)mr_min(size, stream.size - stream.at);
    bytes_copy(mr_lane(call), mr_width(call), to, ring_of(state) + stream.at, first);
    bytes_copy(mr_lane(call), mr_width(call), to + first, ring_of(state), size - first);
}

/* Fills in the end of what `stream` holds, from the end of the input. */
MR_FN void ring_write(const struct mr_call *call, struct chunk_state *state, struct stream stream)
{
    struct mr_bytes in = mr_input(call);
    uint32_t size = (uint32_t)mr_min(in.size, stream.held);
    uint32_t at = (stream.at + stream.held - size) % stream.size;
    uint32_t first = (uint32_t)mr_min(size, stream.size - at);
    const uint8_t *from = in.data + in.size - size;
    bytes_copy(mr_lane(call), mr_width(call), ring_of(state) + at, from, first);
    bytes_copy(mr_lane(call), mr_width(call), ring_of(state), from + first, size - first);
}

MR_FN void report_left_over(const struct mr_call *call, uint32_t bytes)
{
    mr_set_left_over(call, bytes / sample_bytes(call), bytes % sample_bytes(call));
}

MR_FN uint32_t count_copied(const struct mr_call *call, struct stream stream, uint32_t count)
{
    uint32_t begun = (stream.held + stream.hop - 1) / stream.hop; /* before this input */
    if (begun >= count || (count > begun + 1 && stream.hop % sizeof(struct mr_vector)))
        return count;
    return may_forward(mr_input(call).data + (begun * stream.hop - stream.held)) ? begun : count;
}

/* Returns the step's verdict so far. One input can make millions of chunks, so it may yield. */
MR_FN int open_chunks(struct mr_call *call, struct plan plan, uint32_t count)
{
    for (uint32_t i = (uint32_t)mr_progress(call); i < count;) {
        if (i >= plan.copied)
            emit_forwarded(call, i * plan.hop - plan.held, plan.size);
        else if (!mr_rewrite(call, plan.size).size)
            return MR_FAIL;
        if (++i % CHUNKS_BETWEEN_LOOKS == 0 && mr_should_yield(call))
            return mr_yield(call, i);
    }
    if (plan.copied)
        mr_cut(call, (plan.copied * plan.size - 1) / SLICE_BYTES + 1);
    return MR_PASS;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    struct chunk_state *state = (struct chunk_state *)mr_source_state(call);
    struct stream stream = state->stream;
    if (!stream.size) {
        stream.size = (uint32_t)mr_option(call, size);
        stream.hop = stream.size - (uint32_t)mr_option(call, overlap);
    }
    uint32_t total = stream.held + (uint32_t)mr_input(call).size;
    uint32_t count = total < stream.size ? 0 : (total - stream.size) / stream.hop + 1;
    struct plan plan = {stream.size, stream.hop, stream.held, count_copied(call, stream, count)};
    int verdict = open_chunks(call, plan, count);
    if (verdict != MR_PASS)
        return verdict;
    mr_sync(call); /* the outputs can be found */
    if (plan.copied)
        ring_read(call, state, stream, mr_rewritten(call, 0).data, stream.held);
    mr_sync(call); /* the state has been read */
    stream.at = (stream.at + count * stream.hop) % stream.size;
    stream.held = total - count * stream.hop;
    if (count)
        stream.repeated = stream.size - stream.hop;
    ring_write(call, state, stream);
    envelope_keep(call, &state->envelope);
    report_left_over(call, stream.held - stream.repeated);
    if (mr_lane(call) == 0) {
        state->stream = stream;
        *(struct plan *)mr_scratch(call) = plan;
    }
    return MR_ABSORB;
}

/* Fills the bytes [from, to) of a chunk, as one of `width` threads. */
MR_FN void fill_chunk(const struct mr_call *call, struct plan plan, uint32_t chunk, uint32_t from,
                      uint32_t to, uint32_t width)
{
    uint32_t lane = mr_lane(call) % width, start = chunk * plan.hop;
    uint32_t old = plan.held - (uint32_t)mr_min(start, plan.held); /* its bytes that were held */
    uint32_t middle = (uint32_t)mr_min(mr_max(old, from), to);
    uint8_t *out = mr_rewritten(call, chunk).data;
    if (chunk && from < middle)
        bytes_copy(lane, width, out + from, mr_rewritten(call, 0).data + start + from,
                   middle - from);
    if (middle < to)
        bytes_copy(lane, width, out + middle, mr_input(call).data + (start + middle - plan.held),
                   to - middle);
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct plan plan = *(const struct plan *)mr_scratch(call);
    uint32_t from = mr_slice(call) * SLICE_BYTES;
    uint32_t to = (uint32_t)mr_min(from + SLICE_BYTES, (uint64_t)plan.copied * plan.size);
    uint32_t width = mr_width(call); /* for each chunk; small ones go side by side */
    while (width > 1 && width * sizeof(struct mr_vector) > plan.size)
        width /= 2;
    for (uint32_t chunk = from / plan.size + mr_lane(call) / width; chunk * plan.size < to;
         chunk += mr_width(call) / width) {
        uint32_t start = chunk * plan.size;
        fill_chunk(call, plan, chunk, (uint32_t)mr_max(from, start) - start,
                   (uint32_t)mr_min(to - start, plan.size), width);
    }
    return MR_PASS;
}

MR_FN int mr_stage_flush(struct mr_call *call)
{
    struct chunk_state *state = (struct chunk_state *)mr_source_state(call);
    struct stream stream = state->stream;
    uint32_t whole = stream.held - stream.held % sample_bytes(call);
    if (whole == stream.repeated || mr_option(call, last) == DROP)
        return MR_PASS;
    uint32_t size = mr_option(call, last) == PAD ? stream.size : whole;
    struct mr_buffer out = state->envelope.part_count ? envelope_emit(call, &state->envelope, size)
                                                      : mr_append(call, size);
    if (!out.size)
        return MR_FAIL;
    mr_lose(call, lost_parts, !state->envelope.part_count);
    ring_read(call, state, stream, out.data, whole);
    for (uint32_t i = whole + mr_lane(call); i < size; i += mr_width(call))
        out.data[i] = 0;
    report_left_over(call, stream.held - whole);
    if (size < stream.size && element_of(call) != MR_UNTYPED)
        mr_log(call,
               "the last chunk has %u of its %u bytes; where rows must be whole, give last=pad or "
               "last=drop",
               size, stream.size);
    return MR_PASS;
}

#ifndef __CUDACC__

static int check_sizes(struct mr_setup *setup, uint64_t size, uint64_t overlap)
{
    int rc = check_within(setup, "size", (int64_t)size, 1, MOST_CHUNK_BYTES);
    if (rc)
        return rc;
    uint64_t most = size - (size + MOST_REPEATS - 1) / MOST_REPEATS;
    return check_within(setup, "overlap", (int64_t)overlap, 0, (int64_t)most);
}

static int check_whole(struct mr_setup *setup, const char *name, uint64_t bytes)
{
    uint32_t element = setup->output.element;
    if (!element || bytes % MR_ELEMENT_BYTES(element) == 0)
        return 0;
    return setup->fail(setup, "%s: %" PRIu64 " is no whole number of %s samples, of %u bytes", name,
                       bytes, mr_element_name(element), MR_ELEMENT_BYTES(element));
}

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    int rc = check_sizes(setup, options->size, options->overlap);
    if (rc == 0)
        rc = keep_format(setup, options);
    if (rc == 0)
        rc = check_whole(setup, "size", options->size);
    if (rc == 0)
        rc = check_whole(setup, "overlap", options->overlap);
    if (rc)
        return rc;
    uint32_t size = (uint32_t)options->size;
    uint32_t hop = (uint32_t)mr_max(options->size - options->overlap, 1);
    uint32_t element = setup->output.element;
    if (element) {
        setup->sample_type = element; /* so a format= that the stream contradicts is refused */
        setup->output.row_elements = size / MR_ELEMENT_BYTES(element);
        setup->output.row_samples = hop / MR_ELEMENT_BYTES(element);
    } else if (options->overlap) {
        setup->output.spectrum |= MR_HAS_OVERLAP;
    }
    setup->bound.growth_256 = (uint32_t)((256ULL * size + hop - 1) / hop);
    setup->bound.extra_bytes = size;
    setup->bound.bytes_per_output = hop;
    /* Less than a chunk is held, and each chunk after the first takes a hop of new bytes. */
    setup->bound.ignores_cuts = 1;
    setup->bound.extra_parts = ENVELOPE_PARTS - 1;
    setup->bound.flush_bytes = ENVELOPE_BYTES;
    setup->source_state_bytes = sizeof(struct chunk_state) + size;
    return 0;
}

#endif
