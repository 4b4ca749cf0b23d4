/* spectrum:N emits a power spectrum for every `average` frames of N samples.
 *
 * Slices work out the spectra that a message completes. The frames after those belong to a later
 * message's spectrum, and slices of two messages run in no order, so the step adds these frames to
 * the sums in the source's state. That costs about as much as copying their samples there and back
 * would, and needs no memory that grows with `average`. The flush emits an unfinished average. */
#include "../signal/settings.h"

#define MR_STAGE_HELP "turns a stream of samples into power spectra"
#define MR_STAGE_ARGUMENT "size"
#define MR_STAGE_FLUSH
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(int, size, "", "the number of bins, a power of two from 64 to 16384")                        \
    X(choice, window, "hann|rect|hamming|blackman|blackmanharris", "the window on each frame")     \
    X(int, average, "1", "frames in each spectrum")                                                \
    X(flag, shift, "", "put zero frequency in the middle, as fftshift does")                       \
    SIGNAL_OPTIONS(X)                                                                              \
    X(table, weights, "", "")

#include "../signal/stream.h"
#include "envelope.h"

#define LEAST_TILE_POINTS 2048U /* small frames go side by side, to keep the threads busy */
#define SLICE_POINTS 65536U
#define SUM_DEPTH 16U         /* sums that each thread has in flight */
#define MOST_PLAIN_FRAMES 16U /* whose sum needs no compensation */

#ifdef __CUDACC__
#define THREAD_BINS (MR_FFT_MOST_POINTS / MR_STAGE_THREADS)
#else
#define THREAD_BINS MR_FFT_MOST_POINTS /* a block may have a single thread */
#endif

struct spectrum_state {
    struct stream_state input; /* it keeps the samples of the unfinished frame */
    uint64_t recipe;           /* the options that the rest was gathered under */
    uint64_t discarded;        /* samples, at changes of those */
    uint32_t size, frames;     /* of the sums */
    float totals[MR_FFT_MOST_POINTS] MR_ALIGNED(16);
    float errors[MR_FFT_MOST_POINTS];
    struct mr_complex ring[MR_FFT_MOST_POINTS];
    struct envelope envelope; /* of the latest message, while there are frames */
};

/* Kahan's sums, whose error does not grow with the number of terms. */
struct sums {
    float *totals;
    float *errors; /* for this thread's bins, error_stride apart */
    uint32_t error_stride;
};

/* Frames are numbered from the start of the first spectrum that a message adds to, so the message
 * has those from piece.phase on. */
struct frames {
    struct piece piece;
    uint32_t size, average;
};

MR_FN struct frames frames_make(const struct mr_call *call, struct piece piece)
{
    struct frames frames = {piece, (uint32_t)mr_option(call, size),
                            (uint32_t)mr_option(call, average)};
    return frames;
}

MR_FN uint32_t frames_end(struct frames frames)
{
    return frames.piece.phase + (frames.piece.past + frames.piece.count) / frames.size;
}

MR_FN uint32_t spectra_in_slice(struct frames frames)
{
    return (uint32_t)mr_max(SLICE_POINTS / frames.size / frames.average, 1);
}

/* Adds the power of the tile's frames [from, to) to the sums, or starts them with it. A bin always
 * has the same thread, so the sums need no barrier. */
MR_FN void add_power(const struct mr_call *call, struct mr_fft fft, uint32_t from, uint32_t to,
                     struct sums sums, bool starts)
{
    uint32_t size = 1U << fft.order, width = mr_width(call);
    uint32_t flip = mr_option(call, shift) ? size / 2 : 0;
    bool compensates = mr_option(call, average) > MOST_PLAIN_FRAMES;
    float *error = sums.errors;
    MR_ROLLED
    for (uint32_t first = mr_lane(call); first < size; first += SUM_DEPTH * width) {
        float held[SUM_DEPTH], added[SUM_DEPTH];
        MR_UNROLLED
        for (uint32_t k = 0, bin = first; k < SUM_DEPTH; k++, bin += width) {
            bool goes_on = !starts && bin < size;
            held[k] = goes_on ? sums.totals[bin] : 0;
            added[k] = goes_on && compensates ? error[(size_t)k * sums.error_stride] : 0;
        }
        MR_ROLLED
        for (uint32_t frame = from; frame < to; frame++) {
            MR_UNROLLED
            for (uint32_t k = 0, bin = first; k < SUM_DEPTH; k++, bin += width) {
                added[k] += mr_complex_power(mr_fft_bin(fft, frame, (bin ^ flip) & (size - 1)));
            }
        }
        MR_UNROLLED
        for (uint32_t k = 0, bin = first; k < SUM_DEPTH; k++, bin += width) {
            float total = held[k] + added[k];
            if (bin < size)
                sums.totals[bin] = total;
            if (bin < size && compensates)
                error[(size_t)k * sums.error_stride] = added[k] - (total - held[k]);
        }
        error += (size_t)SUM_DEPTH * sums.error_stride;
    }
}

/* Adds the frames [first, end) to `sums`, or if it has no totals to their outputs. */
MR_FN void add_frames(const struct mr_call *call, struct frames frames, uint32_t first,
                      uint32_t end, struct sums sums)
{
    uint32_t size = frames.size, tile_frames = (uint32_t)mr_max(LEAST_TILE_POINTS / size, 1);
    struct mr_fft fft = mr_fft_make(mr_workspace(call), mr_option(call, twiddles), size, 0);
    struct target tile = {fft.tile, UINT32_MAX, true, (const float *)mr_option(call, weights).data,
                          size - 1};
    for (; first < end; first += tile_frames) {
        uint32_t count = (uint32_t)mr_min(end - first, tile_frames);
        fft.points = count * size;
        piece_load(call, frames.piece,
                   (int32_t)((first - frames.piece.phase) * size) - (int32_t)frames.piece.past,
                   tile, fft.points);
        mr_fft_forward(call, fft);
        for (uint32_t from = 0, to = 0; from < count; from = to) {
            uint32_t spectrum = (first + from) / frames.average;
            uint32_t done = (first + from) % frames.average;
            to = (uint32_t)mr_min(from + frames.average - done, count);
            struct sums own = sums;
            if (!own.totals)
                own.totals = (float *)mr_rewritten(call, spectrum).data;
            add_power(call, fft, from, to, own, done == 0);
        }
    }
}

MR_FN uint64_t recipe_of(const struct mr_call *call)
{
    return (uint64_t)(mr_option(call, average) << 32 | mr_option(call, size) << 8 |
                      mr_option(call, window) << 1 | mr_option(call, shift));
}

/* Makes the outputs, and starts the first from the sums so far. Returns false if they do not fit.
 */
MR_FN bool open_spectra(struct mr_call *call, struct frames frames, uint32_t count, float *sums)
{
    struct mr_buffer first = mr_rewrite(call, frames.size * sizeof *sums), last = first;
    for (uint32_t i = 1; i < count; i++)
        last = mr_rewrite(call, frames.size * sizeof *sums);
    if (last.size && frames.piece.phase)
        samples_copy(call, target_make((struct mr_complex *)first.data, UINT32_MAX, false), 0,
                     (const struct mr_complex *)sums, 0, UINT32_MAX, frames.size / 2);
    mr_cut(call, (count - 1) / spectra_in_slice(frames) + 1);
    return last.size;
}

/* The samples that have given no output, when `kept` are in the ring. */
MR_FN uint64_t samples_left(const struct spectrum_state *state, uint32_t kept)
{
    return state->discarded + (uint64_t)state->frames * state->size + kept;
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    struct spectrum_state *state = (struct spectrum_state *)mr_source_state(call);
    struct stream stream = state->input.stream;
    uint64_t discarded = state->discarded;
    uint32_t done = state->frames;
    if (state->recipe != recipe_of(call)) {
        discarded = samples_left(state, stream.kept);
        stream.kept = done = 0;
    }
    if (stream_check(call) != MR_PASS)
        return MR_FAIL;
    struct frames frames = frames_make(call, stream_measure(call, stream));
    uint32_t samples = stream.kept + frames.piece.count;
    frames.piece.past = samples >= frames.size ? stream.kept : 0;
    frames.piece.phase = done;
    stream = stream_advance(call, &state->input, stream,
                            target_make(state->ring, MR_FFT_MOST_POINTS - 1, false), frames.piece,
                            samples % frames.size);
    uint32_t end = frames_end(frames), spectra = end / frames.average, rest = end % frames.average;
    if (mr_lane(call) == 0) {
        state->recipe = recipe_of(call);
        state->discarded = discarded;
        state->size = frames.size;
        state->frames = rest;
    }
    mr_set_left_over(call, discarded + (uint64_t)rest * frames.size + stream.kept,
                     stream.stub_bytes);
    if (rest)
        envelope_keep(call, &state->envelope);
    if (spectra && !open_spectra(call, frames, spectra, state->totals))
        return MR_FAIL;
    struct sums sums = {state->totals, state->errors + mr_lane(call), mr_width(call)};
    add_frames(call, frames, spectra ? spectra * frames.average : done, end, sums);
    return spectra ? MR_PASS : MR_ABSORB;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct frames frames = frames_make(call, *(const struct piece *)mr_scratch(call));
    uint32_t each = spectra_in_slice(frames) * frames.average, first = mr_slice(call) * each;
    uint32_t end = frames_end(frames) / frames.average * frames.average;
    float errors[THREAD_BINS];
    if (frames.average > MOST_PLAIN_FRAMES) {
        MR_ROLLED
        for (uint32_t i = 0; i * mr_width(call) < frames.size; i++)
            errors[i] = 0;
    }
    struct sums sums = {NULL, errors, 1};
    add_frames(call, frames, (uint32_t)mr_max(first, frames.piece.phase),
               (uint32_t)mr_min(first + each, end), sums);
    return MR_PASS;
}

MR_FN int mr_stage_flush(struct mr_call *call)
{
    const struct spectrum_state *state = (const struct spectrum_state *)mr_source_state(call);
    if (!state->frames || state->recipe != recipe_of(call) || !state->envelope.part_count)
        return MR_PASS;
    struct mr_buffer out = envelope_emit(call, &state->envelope, state->size * sizeof(float));
    float scale = (float)mr_option(call, average) / (float)state->frames;
    for (uint64_t bin = mr_lane(call); bin < out.size / sizeof(float); bin += mr_width(call))
        ((float *)out.data)[bin] = state->totals[bin] * scale;
    struct stream stream = state->input.stream;
    mr_set_left_over(call, state->discarded + stream.kept, stream.stub_bytes);
    return MR_PASS;
}

#ifndef __CUDACC__
#include "../signal/tables.h"

/* Each window is a sum of cosines. They are in the order of the option's choices. */
static const double window_terms[][4] = {
    {0.5, -0.5}, {1}, {0.54, -0.46}, {0.42, -0.5, 0.08}, {0.35875, -0.48829, 0.14128, -0.01168},
};

/* The weights carry the whole scale, so the device only adds. */
static int make_weights(struct mr_setup *setup, struct mr_stage_options *options)
{
    const double *terms = window_terms[options->window];
    double size = (double)options->size;
    double scale = 1 / (terms[0] * size * sqrt((double)options->average));
    float *weights = make_table(setup, &options->weights, (size_t)options->size * sizeof *weights);
    if (!weights)
        return setup->fail(setup, "no memory for the window");
    for (int i = 0; i < options->size; i++) {
        double weight = 0;
        for (int k = 0; k < 4; k++)
            weight += terms[k] * cos(TURN * k * i / size);
        weights[i] = (float)(weight * scale);
    }
    return 0;
}

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    int rc = check_points(setup, "size", options->size);
    if (rc == 0)
        rc = check_range(setup, "average", options->average, 1, 65536);
    if (rc == 0)
        rc = check_range(setup, "skip", options->skip, 0, 1 << 30);
    if (rc == 0)
        rc = choose_format(setup, options);
    if (rc)
        return rc;
    uint32_t size = (uint32_t)options->size;
    uint64_t bin_bytes = MR_ELEMENT_BYTES(options->format) * (uint64_t)options->average;
    setup->bound.growth_256 = (uint32_t)((256 * sizeof(float) + bin_bytes - 1) / bin_bytes);
    setup->bound.extra_bytes = size * (uint32_t)sizeof(float);
    setup->bound.bytes_per_output = (uint32_t)mr_min(bin_bytes * size, UINT32_MAX);
    if (options->average > 1) {
        setup->bound.extra_parts = ENVELOPE_PARTS - 1;
        setup->bound.flush_bytes = ENVELOPE_BYTES;
    }
    setup->output = (struct mr_format){.element = MR_F32, .row_elements = size};
    setup->output.spectrum = MR_IS_SPECTRUM | (options->shift ? MR_IS_SHIFTED : 0) |
                             (options->format & MR_COMPLEX ? 0 : MR_IS_MIRRORED);
    setup->output.row_samples = size * (uint32_t)options->average;
    setup->output.input_rate = (float)setup->input(setup).sample_rate;
    setup->bound.scratch_bytes = piece_scratch_bytes(size - 1);
    setup->source_state_bytes = sizeof(struct spectrum_state);
    setup->workspace_bytes =
        (uint32_t)(mr_max(size, LEAST_TILE_POINTS) * sizeof(struct mr_complex));
    rc = mr_fft_make_twiddles(setup, size, &options->twiddles);
    return rc ? rc : make_weights(setup, options);
}
#endif
