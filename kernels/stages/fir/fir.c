/* fir:TAPS_FILE filters a stream of samples, by overlap-save. Taps that would fill over half of a
 * tile are cut into sections, whose outputs are added up. */
#include "../signal/settings.h"

#define MR_STAGE_HELP "filters a stream of samples with the taps in a file"
#define MR_STAGE_ARGUMENT "taps"
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(text_file, taps, "", "the filter's taps, as text")                                           \
    X(int, decimate, "1", "keep one output in this many")                                          \
    X(int, fft, "0", "points in each FFT; 0 picks 2048, or 4096 for over 512 taps if it fits")     \
    SIGNAL_OPTIONS(X)                                                                              \
    X(table, plan, "", "")                                                                         \
    X(table, responses, "", "")

#include "../signal/stream.h"
#include "convolve.h"

#define MOST_TAPS 65536U
#define SLICE_POINTS 32768U /* enough that handing out a slice costs little beside it */

struct MR_ALIGNED(16) fir_plan {
    uint32_t order, tap_count;
    uint32_t sections, section_taps;
    uint32_t tile_outputs, slice_tiles;
    uint32_t output_bytes;
};

struct fir_state {
    struct stream_state input;
    uint32_t keep; /* the most history that any taps have needed, so longer ones can come back */
    struct mr_complex ring[MOST_TAPS];
};

MR_FN uint32_t divided_up(uint32_t count, uint32_t each)
{
    return (count + each - 1) / each;
}

/* piece.phase is the first sample that has an output. */
MR_FN uint32_t output_count(const struct mr_call *call, struct piece piece)
{
    if (piece.count <= piece.phase)
        return 0;
    return divided_up(piece.count - piece.phase, (uint32_t)mr_option(call, decimate));
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    struct fir_plan plan = *(const struct fir_plan *)mr_option(call, plan).data;
    struct fir_state *state = (struct fir_state *)mr_source_state(call);
    struct stream stream = state->input.stream;
    uint32_t keep = (uint32_t)mr_max(state->keep, plan.tap_count - 1);
    uint64_t decimate = (uint64_t)mr_option(call, decimate);
    if (stream_check(call) != MR_PASS)
        return MR_FAIL;
    struct piece piece = stream_measure(call, stream);
    piece.phase = (uint32_t)(decimate - 1 - (stream.samples + decimate - 1) % decimate);
    uint32_t outputs = output_count(call, piece);
    piece.past = outputs ? (uint32_t)mr_min(stream.kept, plan.tap_count - 1) : 0;
    stream = stream_advance(call, &state->input, stream,
                            target_make(state->ring, MOST_TAPS - 1, false), piece, keep);
    mr_set_left_over(call, 0, stream.stub_bytes);
    if (mr_lane(call) == 0)
        state->keep = keep;
    if (outputs == 0)
        return MR_ABSORB;
    mr_rewrite(call, (uint64_t)outputs * plan.output_bytes);
    mr_cut(call, divided_up(divided_up(outputs, plan.tile_outputs), plan.slice_tiles));
    return MR_PASS;
}

/* Writes or adds the tile's outputs. Each thread has the same ones in every section. */
MR_FN void store_outputs(const struct mr_call *call, struct fir_plan plan, uint8_t *to,
                         uint32_t count, bool adds)
{
    const struct mr_complex *tile = (const struct mr_complex *)mr_workspace(call);
    uint32_t decimate = (uint32_t)mr_option(call, decimate);
    for (uint32_t i = mr_lane(call); i < count; i += mr_width(call)) {
        struct mr_complex conjugate = tile[mr_fft_place(plan.section_taps - 1 + i * decimate)];
        if (plan.output_bytes == sizeof(float)) {
            float *out = (float *)to + i;
            *out = (adds ? *out : 0) + conjugate.re;
        } else {
            struct mr_complex *out = (struct mr_complex *)to + i,
                              sum = adds ? *out : mr_complex_make(0, 0);
            *out = mr_complex_make(sum.re + conjugate.re, sum.im - conjugate.im);
        }
    }
}

MR_FN bool is_finite(struct mr_complex value)
{
    return isfinite(value.re) && isfinite(value.im);
}

MR_FN void clear_spoilers(const struct mr_call *call, struct mr_fft fft)
{
    MR_ROLLED
    for (uint32_t i = mr_lane(call); i < fft.points; i += mr_width(call))
        if (!is_finite(fft.tile[i]))
            fft.tile[i] = mr_complex_make(0, 0);
    mr_sync(call);
}

/* Makes a NaN of each output whose `taps` newest samples, in the tile, are not all finite. Each
 * thread has a run of outputs, so that it looks at a sample once. */
MR_FN void spoil_outputs(const struct mr_call *call, struct fir_plan plan, uint8_t *to,
                         uint32_t count, uint32_t taps)
{
    const struct mr_complex *tile = (const struct mr_complex *)mr_workspace(call);
    uint32_t decimate = (uint32_t)mr_option(call, decimate),
             each = divided_up(count, mr_width(call));
    uint32_t first = mr_lane(call) * each, numbers = plan.output_bytes / (uint32_t)sizeof(float);
    uint32_t at = plan.section_taps - taps + first * decimate, spoiled_below = 0;
    MR_ROLLED
    for (uint32_t i = first; i < mr_min(first + each, count); i++) {
        uint32_t newest = plan.section_taps - 1 + i * decimate;
        for (; at <= newest; at++)
            if (!is_finite(tile[mr_fft_place(at)]))
                spoiled_below = at + taps;
        for (uint32_t k = 0; k < numbers && newest < spoiled_below; k++)
            ((float *)to)[i * numbers + k] = NAN;
    }
}

/* One NaN or infinity among the samples spoils all that the FFTs give. Then they are repeated
 * without it, and it spoils only the outputs that it would in a direct convolution. */
enum pass { PLAIN, WITHOUT_SPOILERS, SPOILING };

/* Adds one section's share to the `count` outputs at `to`, from the tile that starts at `sample`.
 */
MR_FN void filter_tile(const struct mr_call *call, struct fir_plan plan, struct piece piece,
                       uint32_t section, int32_t sample, uint8_t *to, uint32_t count)
{
    const struct mr_complex *responses = (const struct mr_complex *)mr_option(call, responses).data;
    struct mr_fft fft = {(struct mr_complex *)mr_workspace(call),
                         (const struct mr_complex *)mr_option(call, twiddles).data, plan.order,
                         1U << plan.order};
    MR_ROLLED
    for (uint32_t pass = PLAIN;; pass++) {
        piece_load(call, piece, sample, target_make(fft.tile, UINT32_MAX, true), fft.points);
        if (pass == SPOILING)
            break;
        if (pass == WITHOUT_SPOILERS)
            clear_spoilers(call, fft);
        fft_convolve(call, fft, responses + (uint64_t)section * fft.points);
        if (pass == PLAIN && !is_finite(fft.tile[0]))
            continue;
        store_outputs(call, plan, to, count, section > 0);
        if (pass == PLAIN)
            return;
    }
    uint32_t taps_left = plan.tap_count - section * plan.section_taps;
    spoil_outputs(call, plan, to, count, (uint32_t)mr_min(taps_left, plan.section_taps));
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct fir_plan plan = *(const struct fir_plan *)mr_option(call, plan).data;
    struct piece piece = *(const struct piece *)mr_scratch(call);
    uint8_t *out = mr_rewritten(call, 0).data;
    uint32_t decimate = (uint32_t)mr_option(call, decimate), outputs = output_count(call, piece);
    uint32_t each = divided_up(divided_up(outputs, plan.tile_outputs), mr_slice_count(call));
    uint32_t first = mr_slice(call) * each * plan.tile_outputs;
    uint32_t end = (uint32_t)mr_min(first + (uint64_t)each * plan.tile_outputs, outputs);
    for (; first < end; first += plan.tile_outputs) {
        for (uint32_t section = 0; section < plan.sections; section++) {
            uint32_t reach = (section + 1) * plan.section_taps - 1;
            filter_tile(call, plan, piece, section,
                        (int32_t)(piece.phase + first * decimate) - (int32_t)reach,
                        out + (uint64_t)first * plan.output_bytes,
                        (uint32_t)mr_min(end - first, plan.tile_outputs));
        }
    }
    return MR_PASS;
}

#ifndef __CUDACC__
#include "../signal/tables.h"
#include "taps.h"

static uint32_t default_points(const struct mr_setup *setup, const struct taps *taps)
{
    bool has_room = setup->most_workspace_bytes >= 4096 * sizeof(struct mr_complex);
    return taps->count > 512 && has_room ? 4096 : 2048;
}

static struct fir_plan make_plan(const struct mr_setup *setup,
                                 const struct mr_stage_options *options, const struct taps *taps)
{
    uint32_t points = options->fft ? (uint32_t)options->fft : default_points(setup, taps);
    struct fir_plan plan = {.order = (uint32_t)__builtin_ctz(points), .tap_count = taps->count};
    plan.sections = (uint32_t)mr_max(divided_up(taps->count, points / 2), 1);
    plan.section_taps = divided_up(taps->count, plan.sections);
    plan.tile_outputs = divided_up(points - plan.section_taps + 1, (uint32_t)options->decimate);
    plan.slice_tiles = divided_up(SLICE_POINTS / points, plan.sections);
    plan.output_bytes = options->format & MR_COMPLEX || taps->is_complex ? 8 : 4;
    return plan;
}

static int make_responses(struct mr_setup *setup, struct fir_plan plan, const struct taps *taps,
                          struct mr_bytes *table)
{
    size_t points = (size_t)1 << plan.order;
    struct mr_complex *responses =
        make_table(setup, table, plan.sections * points * sizeof *responses);
    double complex *padded = setup->allocate(setup, points * sizeof *padded);
    if (!responses || !padded)
        return setup->fail(setup, "no memory for the filter");
    for (size_t section = 0; section < plan.sections; section++) {
        for (size_t i = 0, tap = section * plan.section_taps; i < points; i++, tap++)
            padded[i] = i < plan.section_taps && tap < taps->count ? taps->values[tap] : 0;
        fft_make_response(padded, (uint32_t)points, responses + section * points);
    }
    return 0;
}

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    struct taps taps;
    int rc = check_range(setup, "decimate", options->decimate, 1, 1 << 20);
    if (rc == 0)
        rc = check_range(setup, "skip", options->skip, 0, 1 << 30);
    if (rc == 0 && options->fft)
        rc = check_points(setup, "fft", options->fft);
    if (rc == 0)
        rc = taps_read(setup, options->taps, MOST_TAPS, &taps);
    if (rc == 0)
        rc = choose_format(setup, options);
    if (rc)
        return rc;
    struct fir_plan *plan = make_table(setup, &options->plan, sizeof *plan);
    if (!plan)
        return setup->fail(setup, "no memory for the filter");
    *plan = make_plan(setup, options, &taps);
    setup->output.element = plan->output_bytes == sizeof(float) ? MR_F32 : MR_CF32;
    setup->output.sample_rate = setup->input(setup).sample_rate / (double)options->decimate;
    uint32_t input_bytes = MR_ELEMENT_BYTES(options->format) * (uint32_t)options->decimate;
    setup->bound.growth_256 = divided_up(256 * plan->output_bytes, input_bytes);
    setup->bound.extra_bytes = plan->output_bytes;
    setup->bound.scratch_bytes = piece_scratch_bytes(taps.count - 1);
    setup->source_state_bytes = sizeof(struct fir_state);
    setup->workspace_bytes = (uint32_t)sizeof(struct mr_complex) << plan->order;
    rc = mr_fft_make_twiddles(setup, 1U << plan->order, &options->twiddles);
    return rc ? rc : make_responses(setup, *plan, &taps, &options->responses);
}
#endif
