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

/* Returns MR_PASS if all that follows skip= can be taken for samples. Ten bytes of a tag header
 * are known, for offsets below 2^56 and up to 65,535 tags, so samples do not pass for one. */
MR_FN int stream_check(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    uint64_t skip = (uint64_t)mr_option(call, skip);
    if (in.size && in.size < skip)
        return mr_fail_for(call, SHORTER_THAN_SKIP);
    if (in.size < TAG_HEADER_BYTES || skip > TAG_HEADER_BYTES || load_few(in.data, 2) != TAG_MAGIC)
        return MR_PASS;
    uint64_t tags = load_unaligned(in.data + 11, 8);
    if (in.data[2] < 1 || in.data[2] > 2 || in.data[10] || tags >> 16)
        return MR_PASS;
    if (tags)
        return mr_fail_for(call, HAS_TAGS);
    return skip == TAG_HEADER_BYTES ? MR_PASS : mr_fail_for(call, HAS_TAG_HEADER);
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
    uint32_t count = (stub_bytes + size - skip) / bytes;
    bool mends = stub_bytes && count;
    struct piece piece = {0, count, mends, skip + (mends ? bytes - stub_bytes : 0), 0};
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

/* Fills the scratch, moves the ring and *state on, and returns the stream after this piece, with up
 * to `keep` samples kept. `stream` is the state's as it was, and piece.past is at most stream.kept.
 * Its barrier follows every thread's reading of the state. */
MR_FN struct stream stream_advance(const struct mr_call *call, struct stream_state *state,
                                   struct stream stream, struct target ring, struct piece piece,
                                   uint32_t keep)
{
    uint32_t format = (uint32_t)mr_option(call, format), bytes = MR_ELEMENT_BYTES(format);
    uint32_t start = (uint32_t)stream.samples, size = (uint32_t)mr_input(call).size;
    uint32_t end = piece.data_at + (piece.count - piece.mended) * bytes;
    uint32_t old_stub_bytes = piece.count ? 0 : stream_stub_bytes(stream, bytes);
    struct stream next = {stream.samples + piece.count, old_stub_bytes + size - end,
                          (uint32_t)mr_min((uint64_t)stream.kept + piece.count, keep)};
    const uint8_t *data = mr_input(call).data + piece.data_at;
    samples_copy(call, target_make(piece_past(call), UINT32_MAX, false), 0, ring.data,
                 start - piece.past, ring.mask, piece.past);
    mr_sync(call);
    uint32_t first = piece.count - (uint32_t)mr_min(piece.count - piece.mended, keep);
    samples_decode(call, ring, start + first, data + (uint64_t)(first - piece.mended) * bytes,
                   format, piece.count - first);
    if (mr_lane(call) != 0)
        return next;
    state->stream = next;
    *(struct piece *)mr_scratch(call) = piece;
    if (piece.mended) {
        stub_add(call, state, stream.stub_bytes, piece.data_at - (bytes - stream.stub_bytes),
                 piece.data_at);
        struct mr_complex sample = sample_load(format, state->stub);
        piece_past(call)[piece.past] = sample;
        if (piece.count <= keep)
            target_put(ring, start, sample, 1);
    }
    stub_add(call, state, old_stub_bytes, end, size);
    return next;
}

MR_FN uint32_t clamped(int32_t value, uint32_t most)
{
    return value < 0 ? 0 : (uint32_t)value < most ? (uint32_t)value : most;
}

/* Fills the tile with the samples from `first` on, and zeros for those that the piece lacks.
 * The first barrier lets the tile's last readers finish. */
MR_FN void piece_load(const struct mr_call *call, struct piece piece, int32_t first,
                      struct target tile, uint32_t points)
{
    uint32_t format = (uint32_t)mr_option(call, format);
    uint32_t past_at = clamped(-(int32_t)piece.past - first, points);
    uint32_t data_at = clamped((int32_t)piece.mended - first, points);
    uint32_t end = clamped((int32_t)piece.count - first, points);
    mr_sync(call);
    if (data_at < end) {
        uint64_t index = (uint32_t)first + data_at - piece.mended;
        samples_decode(call, tile, data_at,
                       mr_input(call).data + piece.data_at + index * MR_ELEMENT_BYTES(format),
                       format, end - data_at);
    }
    samples_copy(call, tile, past_at, piece_past(call), (uint32_t)first + past_at + piece.past,
                 UINT32_MAX, data_at - past_at);
    samples_clear(call, tile, 0, past_at);
    samples_clear(call, tile, end, points);
    mr_sync(call);
}

#endif
