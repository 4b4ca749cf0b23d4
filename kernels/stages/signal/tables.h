/* Host code that the signal stages share. Tables are worked out in double, and rounded once. */
#ifndef MILLRACE_STAGES_SIGNAL_TABLES_H
#define MILLRACE_STAGES_SIGNAL_TABLES_H

#include <millrace/fft.h>

#include <inttypes.h>
#include <stdio.h>

#define TURN 6.283185307179586476925

static inline int check_range(struct mr_setup *setup, const char *name, int64_t value,
                              int64_t least, int64_t most)
{
    if (value >= least && value <= most)
        return 0;
    return setup->fail(setup, "%s: %" PRId64 " is not from %" PRId64 " to %" PRId64, name, value,
                       least, most);
}

static inline int check_points(struct mr_setup *setup, const char *name, int64_t points, int least)
{
    if (points >= least && points <= MR_FFT_MOST_POINTS && (points & (points - 1)) == 0)
        return 0;
    return setup->fail(setup, "%s: %" PRId64 " is not a power of two from %d to %d", name, points,
                       least, MR_FFT_MOST_POINTS);
}

/* The mr_element at this place in SIGNAL_FORMATS: MR_UNTYPED for auto, and past the last. */
static inline uint32_t format_at(int64_t index)
{
    const char *names = SIGNAL_FORMATS;
    for (; index > 0 && *names; names++)
        index -= *names == '|';
    char name[8];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(names, "|"), names);
    return mr_element_parse(name);
}

/* Leaves it at 0 if nothing gives it. */
static inline int choose_rate(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (!(options->rate >= 0 && isfinite(options->rate)))
        return setup->fail(setup, "rate: %g is not a number of samples a second", options->rate);
    double known = setup->input(setup).sample_rate;
    if (known > 0 && options->rate > 0 && fabs(options->rate - known) > 1e-9 * known)
        return setup->fail(setup,
                           "rate=%.12g contradicts the stream, which has %.12g samples a "
                           "second; remove the option",
                           options->rate, known);
    if (known > 0)
        options->rate = known;
    return 0;
}

/* Settles the options that the stages share. The runtime refuses a format= that the stream
 * contradicts. */
static inline int choose_format(struct mr_setup *setup, struct mr_stage_options *options)
{
    int rc = check_range(setup, "skip", options->skip, 0, 1 << 30);
    if (rc == 0)
        rc = choose_rate(setup, options);
    if (rc)
        return rc;
    uint32_t given = format_at(options->format), known = setup->input(setup).element;
    if (setup->input(setup).spectrum & (MR_IS_SPECTRUM | MR_HAS_CHANNELS) && known & MR_COMPLEX)
        return setup->fail(setup, "the stream holds several channels in turn, as from channelise; "
                                  "take one channel with fir's shift= and decimate= instead");
    bool is_readable = known == MR_UNTYPED;
    for (int64_t i = 1; format_at(i); i++)
        is_readable |= format_at(i) == known;
    if (!is_readable)
        return setup->fail(setup, "the stream holds %s, and it takes only %s; convert the samples",
                           mr_element_name(known), strchr(SIGNAL_FORMATS, '|') + 1);
    setup->sample_type = given ? given : known;
    setup->guesses_type = !setup->sample_type;
    if (setup->guesses_type)
        setup->sample_type = MR_CF32;
    setup->skips_headers = options->skip > 0;
    options->format = setup->sample_type;
    return 0;
}

/* Chunks that overlap repeat samples, so they move on through their stream more slowly. It is 0
 * if nothing says by how much. */
static inline double new_share(struct mr_format input)
{
    if (input.spectrum & MR_HAS_OVERLAP)
        return 0;
    if (input.spectrum || !input.row_samples || !input.row_elements)
        return 1;
    return (double)input.row_samples / input.row_elements;
}

/* For a filter, which would take the repeats for new samples. */
static inline int refuse_overlap(struct mr_setup *setup)
{
    if (new_share(setup->input(setup)) < 1)
        return setup->fail(setup, "the chunks before it overlap, so they are no stream of samples; "
                                  "leave out overlap=, since the filter keeps its own history");
    return 0;
}

/* Says that each output is a row of frequencies, which moves on by `row_samples` of the input. */
static inline void declare_bins(struct mr_setup *setup, const struct mr_stage_options *options,
                                bool is_shifted, uint64_t row_samples)
{
    setup->output.spectrum = MR_IS_SPECTRUM | (is_shifted ? MR_IS_SHIFTED : 0) |
                             (options->format & MR_COMPLEX ? 0 : MR_IS_MIRRORED);
    setup->output.row_samples =
        (uint32_t)llround((double)row_samples * new_share(setup->input(setup)));
    setup->output.input_rate = (float)options->rate;
}

static inline void *make_table(struct mr_setup *setup, struct mr_bytes *table, uint64_t bytes)
{
    void *data = setup->allocate(setup, bytes);
    *table = (struct mr_bytes){data, data ? bytes : 0};
    return data;
}

#endif
