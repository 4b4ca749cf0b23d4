/* Joins a source's messages into one stream of samples.
 *
 * The step keeps the newest samples, decoded, in a ring in the source's state, and copies those
 * that a message needs to its scratch. After that its slices depend on no other message. The ring
 * has the same size whatever the options, so an update finds the samples where they were. */
#ifndef MILLRACE_STAGES_SIGNAL_STREAM_H
#define MILLRACE_STAGES_SIGNAL_STREAM_H

#include "samples.h"

/* GNU Radio's: the magic number 0x5ff0, a version byte, a 64-bit offset and a 64-bit tag count. */
#define TAG_HEADER_BYTES 19
#define TAG_MAGIC 0x5ff0

/* What a source's next message starts from. */
struct MR_ALIGNED(16) stream {
    uint64_t samples;    /* whole ones so far */
    uint32_t stub_bytes; /* of one that a message ended in */
    uint32_t kept;       /* of the newest samples, in the ring */
};

struct stream_state {
    struct stream stream;
    uint8_t stub[MOST_SAMPLE_BYTES]; /* the first thread's alone */
};

/* A message's samples, numbered from the first that it completes. It starts the scratch, and the
 * samples from -past up to `mended` follow it. */
struct MR_ALIGNED(16) piece {
    uint64_t start; /* the samples of the stream before it */
    uint32_t past, count;
    uint32_t mended;  /* 1 if sample 0 began in an earlier message */
    uint32_t data_at; /* where the others start in the input */
    uint32_t phase;   /* the stage's own: how far the stream was between two outputs */
};

MR_FN struct mr_complex *piece_past(const struct mr_call *call)
{
    return (struct mr_complex *)((struct piece *)mr_scratch(call) + 1);
}

MR_FN uint32_t piece_scratch_bytes(uint32_t most_past)
{
    return (uint32_t)(sizeof(struct piece) + (most_past + 1) * sizeof(struct mr_complex));
}

/* Returns a signal_reason, or NO_FAULT if all that follows skip= can be taken for samples. Ten
 * bytes of a tag header are known, for offsets below 2^56 and up to 65,535 tags, so samples do not
 * pass for one. */
MR_FN uint32_t input_fault(struct mr_bytes in, uint64_t skip)
{
    if (in.size && in.size < skip)
        return SHORTER_THAN_SKIP;
    if (in.size < TAG_HEADER_BYTES || skip > TAG_HEADER_BYTES || load_few(in.data, 2) != TAG_MAGIC)
        return NO_FAULT;
    uint64_t tags = load_unaligned(in.data + 11, 8);
    if (in.data[2] < 1 || in.data[2] > 2 || in.data[10] || tags >> 16)
        return NO_FAULT;
    if (tags)
        return HAS_TAGS;
    return skip == TAG_HEADER_BYTES ? NO_FAULT : HAS_TAG_HEADER;
}

MR_FN int stream_check(struct mr_call *call)
{
    uint32_t fault = input_fault(mr_input(call), (uint64_t)mr_option(call, skip));
    return fault == NO_FAULT ? MR_PASS : mr_fail_for(call, fault);
}

/* A stub is too long only after an update has changed the format, and is then dropped. */
MR_FN uint32_t stream_stub_bytes(struct stream stream, uint32_t bytes)
{
    return stream.stub_bytes < bytes ? stream.stub_bytes : 0;
}

/* Leaves `past` and `phase` to the stage. */
MR_FN struct piece stream_measure(const struct mr_call *call, struct stream stream)
{
    uint32_t bytes = MR_ELEMENT_BYTES(mr_option(call, format));
    uint32_t size = (uint32_t)mr_input(call).size, stub_bytes = stream_stub_bytes(stream, bytes);
    uint32_t skip = (uint32_t)mr_min((uint64_t)mr_option(call, skip), size);
    uint32_t count = (stub_bytes + size - skip) >> mr_log2(bytes);
    bool mends = stub_bytes && count;
    struct piece piece = {
        stream.samples, 0, count, mends, skip + (mends ? bytes - stub_bytes : 0), 0};
    return piece;
}

/* Adds the input's bytes [from, to) to the stub, at `at`. */
MR_FN void stub_add(const struct mr_call *call, struct stream_state *state, uint32_t at,
                    uint32_t from, uint32_t to)
{
    MR_ROLLED
    for (; from < to; from++)
        state->stub[at++] = mr_input(call).data[from];
}

/* Fills the scratch, and moves *state on but for `kept`. `stream` is the state's as it was, and
 * piece.past is at most stream.kept. Its barrier follows every thread's reading of the state and of
 * the ring. Returns the bytes of the new stub. */
MR_FN uint32_t stream_advance(const struct mr_call *call, struct stream_state *state,
                              struct stream stream, struct target ring, struct piece piece)
{
    uint32_t format = (uint32_t)mr_option(call, format), bytes = MR_ELEMENT_BYTES(format);
    uint32_t size = (uint32_t)mr_input(call).size;
    uint32_t end = piece.data_at + (piece.count - piece.mended) * bytes;
    uint32_t old_stub_bytes = piece.count ? 0 : stream_stub_bytes(stream, bytes);
    uint32_t stub_bytes = old_stub_bytes + size - end;
    samples_copy(target_make(call, piece_past(call), UINT32_MAX, false), 0, ring.data,
                 (uint32_t)piece.start - piece.past, ring.mask, piece.past);
    mr_sync(call);
    if (mr_lane(call) != 0)
        return stub_bytes;
    state->stream.samples = piece.start + piece.count;
    state->stream.stub_bytes = stub_bytes;
    *(struct piece *)mr_scratch(call) = piece;
    if (piece.mended) {
        stub_add(call, state, stream.stub_bytes, piece.data_at - (bytes - stream.stub_bytes),
                 piece.data_at);
        piece_past(call)[piece.past] = sample_load(format, state->stub);
    }
    stub_add(call, state, old_stub_bytes, end, size);
    return stub_bytes;
}

/* Where one of the samples from `mended` on lies in the input. */
MR_FN const uint8_t *piece_data(const struct mr_call *call, struct piece piece, uint32_t index)
{
    return mr_input(call).data + piece.data_at +
           (uint64_t)(index - piece.mended) * MR_ELEMENT_BYTES(mr_option(call, format));
}

/* After stream_advance(): puts the piece's samples [from, to) in the ring. */
MR_FN void stream_keep(const struct mr_call *call, struct target ring, struct piece piece,
                       uint32_t from, uint32_t to)
{
    if (from < piece.mended && from < to) {
        if (mr_lane(call) == 0)
            target_put(ring, (uint32_t)piece.start, piece_past(call)[piece.past], 1);
        from++;
    }
    if (from < to)
        samples_decode(ring, (uint32_t)piece.start + from, piece_data(call, piece, from),
                       (uint32_t)mr_option(call, format), to - from);
}

/* Does both, for a filter, which keeps the newest `keep` samples. */
MR_FN uint32_t stream_slide(const struct mr_call *call, struct stream_state *state,
                            struct stream stream, struct target ring, struct piece piece,
                            uint32_t keep)
{
    uint32_t stub_bytes = stream_advance(call, state, stream, ring, piece);
    stream_keep(call, ring, piece, piece.count - (uint32_t)mr_min(piece.count, keep), piece.count);
    if (mr_lane(call) == 0)
        state->stream.kept = (uint32_t)mr_min((uint64_t)stream.kept + piece.count, keep);
    return stub_bytes;
}

MR_FN uint32_t clamped(int32_t value, uint32_t most)
{
    return value < 0 ? 0 : (uint32_t)value < most ? (uint32_t)value : most;
}

/* Fills `points` places from `at` with the samples from `first` on, and with zeros for those that
 * the piece lacks. */
MR_FN void piece_load(const struct mr_call *call, struct piece piece, int32_t first,
                      struct target to, uint32_t at, uint32_t points)
{
    uint32_t past_at = clamped(-(int32_t)piece.past - first, points);
    uint32_t data_at = clamped((int32_t)piece.mended - first, points);
    uint32_t end = clamped((int32_t)piece.count - first, points);
    if (data_at < end)
        samples_decode(to, at + data_at, piece_data(call, piece, (uint32_t)first + data_at),
                       (uint32_t)mr_option(call, format), end - data_at);
    samples_copy(to, at + past_at, piece_past(call), (uint32_t)first + past_at + piece.past,
                 UINT32_MAX, data_at - past_at);
    samples_clear(to, at, at + past_at);
    samples_clear(to, at + end, at + points);
}

#endif
