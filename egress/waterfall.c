/* The sink waterfall:, which draws a row of numbers from each message: into a PNG, or on a
 * terminal.
 *
 * Rows go into a history of a fixed size, and the picture is drawn from that now and then. So a
 * slow terminal misses frames, and never rows. */
#include "waterfall.h"

#include "part.h"

#include <transport/file/channel.h>
#include <transport/file/compression.h>

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define LEAST_PIXELS 16
#define MOST_PIXELS 4096
#define PNG_PERIOD_NS (2 * MR_SECOND)
#define TERMINAL_PERIOD_NS (100 * MR_MS)
#define SCROLL_NS (10 * MR_SECOND) /* after which a terminal's picture stops shrinking */
#define LAST_FRAME_NS MR_SECOND    /* that a terminal has to take it, even in an abort */

enum scale { AUTO_SCALE, LINEAR, DECIBELS };
enum bins { AUTO_BINS, PLAIN, FFT, SHIFTED };

struct options {
    int32_t part;
    uint32_t element;
    int scale, bins;
    int64_t width, height, merge;
    double least, most, rate, centre;
    uint64_t period_ns;
};

struct waterfall {
    struct options options;
    struct mr_channel channel;
    bool is_terminal;

    struct mr_format format; /* the stream's, as the options complete it */
    uint32_t shown_bins;     /* of each row */
    uint32_t first_bin;      /* the leftmost */
    struct mr_history history;
    struct mr_legend legend;
    uint64_t began_ns, drawn_ns, drawn_rows;

    struct mr_screen screen; /* at the latest frame */
    char *frame;
    size_t frame_size, written;
};

/* ---- Options ---- */

static int read_real(const struct mr_spec *spec, const char *name, double *out)
{
    const char *text = mr_spec_value(spec, name);
    int rc = text ? mr_parse_real(name, text, out) : 0;
    if (rc == 0 && fabs(*out) > 1e38)
        return mr_fail(MR_EINVAL, "%s: %s is past the limit of 1e38", name, text);
    return rc;
}

static int read_meaning(struct options *options, const struct mr_spec *spec)
{
    int rc = mr_spec_element(spec, "format", &options->element);
    if (rc == 0)
        rc = mr_spec_choice(spec, "scale", "auto|linear|db", &options->scale);
    if (rc == 0)
        rc = mr_spec_choice(spec, "bins", "auto|plain|fft|shifted", &options->bins);
    if (rc == 0)
        rc = read_real(spec, "centre", &options->centre);
    if (rc == 0)
        rc = read_real(spec, "rate", &options->rate);
    if (rc == 0 && mr_spec_value(spec, "rate") && options->rate < 1e-30)
        return mr_fail(MR_EINVAL, "rate: give the samples in a second, such as 2.4e6");
    return rc;
}

static int read_look(struct options *options, const struct mr_spec *spec)
{
    const char *period = mr_spec_value(spec, "every");
    int rc = mr_spec_integer(spec, "width", LEAST_PIXELS, MOST_PIXELS, &options->width);
    if (rc == 0)
        rc = mr_spec_integer(spec, "height", LEAST_PIXELS, MOST_PIXELS, &options->height);
    if (rc == 0)
        rc = mr_spec_integer(spec, "merge", 1, INT32_MAX, &options->merge);
    if (rc == 0 && period)
        rc = mr_parse_duration("every", period, &options->period_ns);
    if (rc == 0)
        rc = read_real(spec, "min", &options->least);
    if (rc == 0)
        rc = read_real(spec, "max", &options->most);
    if (rc == 0 && options->least >= options->most)
        return mr_fail(MR_EINVAL, "min=%g is not below max=%g", options->least, options->most);
    return rc;
}

static int check_target(const struct waterfall *waterfall, const struct mr_spec *spec)
{
    if (waterfall->is_terminal && (mr_spec_value(spec, "width") || mr_spec_value(spec, "height")))
        return mr_fail(MR_EINVAL, "width= and height= are for a PNG; a terminal has its own size");
    if (waterfall->is_terminal)
        return 0;
    if (!mr_has_suffix(spec->argument, ".png") ||
        !mr_channel_will_be_named_file(&waterfall->channel))
        return mr_fail(MR_EINVAL, "it is neither a terminal nor a file whose name ends in .png; "
                                  "write waterfall:NAME.png");
    return mr_png_check(spec->argument);
}

static int waterfall_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct waterfall *waterfall = endpoint->self = calloc(1, sizeof *waterfall);
    if (!waterfall)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = mr_channel_open(&waterfall->channel, endpoint, spec->argument);
    if (rc < 0)
        return rc;
    waterfall->is_terminal = waterfall->channel.fd >= 0 && isatty(waterfall->channel.fd);
    endpoint->needs_idle_flush = endpoint->takes_images_only = true;
    struct options *options = &waterfall->options;
    *options =
        (struct options){.width = 1024,
                         .height = 512,
                         .least = NAN,
                         .most = NAN,
                         .period_ns = waterfall->is_terminal ? TERMINAL_PERIOD_NS : PNG_PERIOD_NS};
    rc = mr_spec_part(spec, &options->part);
    if (rc == 0)
        rc = read_meaning(options, spec);
    if (rc == 0)
        rc = read_look(options, spec);
    if (rc < 0)
        return rc;
    return check_target(waterfall, spec);
}

static void waterfall_close(struct mr_endpoint *endpoint)
{
    struct waterfall *waterfall = endpoint->self;
    mr_channel_close(&waterfall->channel);
    free(waterfall->history.cells);
    free(waterfall->frame);
    free(waterfall);
}

/* ---- What the rows are ---- */

static int settle_element(struct mr_format *format, uint32_t given)
{
    if (given && format->element && given != format->element)
        return mr_fail(MR_EINVAL, "format=%s contradicts the stream, which holds %s",
                       mr_element_name(given), mr_element_name(format->element));
    if (given)
        format->element = given;
    if (format->has_frames && !format->element)
        return mr_fail(MR_EINVAL, "the stream holds pixels; put the stage profile before it, or "
                                  "give their type with format=");
    if (!format->element)
        return mr_fail(MR_EINVAL, "nothing says what the rows hold; add format=, such as "
                                  "format=f32, or put the stage spectrum before it");
    if ((format->element & ~MR_COMPLEX) == MR_F16)
        return mr_fail(MR_EINVAL, "it does not read 16-bit floats; convert them to f32");
    if (!format->row_elements && format->sample_rate > 0)
        return mr_fail(MR_EINVAL, "the stream holds samples, and not rows; put a stage such as "
                                  "spectrum:1024 or chunk:4KiB before it");
    return 0;
}

static int settle_bins(struct mr_format *format, const struct options *options)
{
    if (options->bins != AUTO_BINS) {
        format->spectrum &= MR_IS_DECIBELS;
        format->spectrum |= options->bins == PLAIN ? 0 : MR_IS_SPECTRUM;
        format->spectrum |= options->bins == SHIFTED ? MR_IS_SHIFTED : 0;
    }
    double known = format->input_rate;
    if (known > 0 && options->rate > 0 && fabs(options->rate - known) > 1e-6 * known)
        return mr_fail(MR_EINVAL,
                       "rate=%.7g contradicts the stream, which had %.7g samples a second; remove "
                       "the option",
                       options->rate, known);
    if (options->rate > 0)
        format->input_rate = (float)options->rate;
    if (!(format->spectrum & MR_IS_SPECTRUM) && (options->rate > 0 || options->centre != 0))
        return mr_fail(MR_EINVAL, "rate= and centre= are for spectra; if these are, give the order "
                                  "of their bins with bins=fft or bins=shifted");
    if (options->centre != 0 && format->input_rate == 0)
        return mr_fail(MR_EINVAL, "centre= needs the rate of the samples, which the stream does "
                                  "not give; add rate=");
    return 0;
}

static void describe_levels(struct waterfall *waterfall)
{
    const struct mr_format *format = &waterfall->format;
    struct mr_legend *legend = &waterfall->legend;
    int scale = waterfall->options.scale;
    bool is_power = format->spectrum & MR_IS_SPECTRUM || format->element & MR_COMPLEX;
    legend->is_decibels = format->spectrum & MR_IS_DECIBELS;
    legend->needs_logarithm =
        !legend->is_decibels && (scale == DECIBELS || (scale == AUTO_SCALE && is_power));
    legend->is_decibels |= legend->needs_logarithm;
    legend->least = waterfall->options.least;
    legend->most = waterfall->options.most;
}

/* A spectrum is drawn from its lowest frequency up, which for real samples is zero. */
static void describe_bins(struct waterfall *waterfall, uint32_t bins)
{
    const struct mr_format *format = &waterfall->format;
    struct mr_legend *legend = &waterfall->legend;
    waterfall->shown_bins = bins;
    legend->quantity = "bin";
    legend->left = -0.5;
    legend->right = bins - 0.5;
    if (!(format->spectrum & MR_IS_SPECTRUM))
        return;
    uint32_t half = bins / 2, negative = format->spectrum & MR_IS_MIRRORED ? 0 : half;
    uint32_t zero_at = format->spectrum & MR_IS_SHIFTED ? half : 0;
    waterfall->first_bin = (zero_at + bins - negative) % bins;
    if (format->spectrum & MR_IS_MIRRORED)
        waterfall->shown_bins = half + 1;
    legend->quantity = "frequency (cycles/sample)";
    legend->is_in_hertz = format->input_rate > 0;
    double spacing = (legend->is_in_hertz ? format->input_rate : 1.0) / bins;
    legend->left = waterfall->options.centre - (negative + 0.5) * spacing;
    legend->right = legend->left + waterfall->shown_bins * spacing;
    if (legend->is_in_hertz)
        legend->row_seconds = format->row_samples / (double)format->input_rate;
}

static int waterfall_start(struct mr_endpoint *endpoint, bool is_final)
{
    struct waterfall *waterfall = endpoint->self;
    if (is_final)
        return 0;
    waterfall->format = endpoint->format;
    int rc = settle_element(&waterfall->format, waterfall->options.element);
    if (rc == 0 && !waterfall->options.element)
        rc = mr_sink_require_typed_sources(endpoint);
    if (rc == 0)
        rc = settle_bins(&waterfall->format, &waterfall->options);
    if (rc < 0)
        return rc;
    describe_levels(waterfall);
    describe_bins(waterfall, (uint32_t)mr_max(waterfall->format.row_elements, 1));
    waterfall->history.line_rows = mr_max((uint64_t)waterfall->options.merge, 1);
    return 0;
}

/* ---- The history ---- */

static int begin_history(struct waterfall *waterfall, uint32_t bins)
{
    struct mr_history *history = &waterfall->history;
    waterfall->format.row_elements = bins;
    describe_bins(waterfall, bins);
    history->columns = (uint32_t)mr_min(waterfall->shown_bins, (uint64_t)waterfall->options.width);
    history->capacity = (uint32_t)waterfall->options.height;
    history->cells = calloc((size_t)history->columns * history->capacity, sizeof *history->cells);
    waterfall->began_ns = mr_clock_ns();
    if (!waterfall->is_terminal)
        waterfall->drawn_ns = waterfall->began_ns;
    return history->cells ? 0 : mr_fail(MR_ENOMEM, "no memory for the picture");
}

/* A line that is left over goes on as the first half of one. */
static void halve(struct mr_history *history)
{
    for (uint32_t line = 0; line < history->count; line++) {
        float *to = mr_history_line(history, line / 2);
        const float *from = mr_history_line(history, line);
        for (uint32_t column = 0; column < history->columns; column++)
            to[column] = line % 2 ? mr_cell_max(to[column], from[column]) : from[column];
    }
    history->count = (history->count + 1) / 2;
    history->line_rows *= 2;
}

static void drop_oldest(struct mr_history *history)
{
    history->first = (history->first + 1) % history->capacity;
    history->count--;
    history->first_row += history->line_rows;
}

static bool needs_line(const struct mr_history *history)
{
    return history->rows == history->first_row + history->count * history->line_rows;
}

/* The picture shrinks to hold the whole run, unless it is to scroll. */
static void add_line(struct waterfall *waterfall)
{
    struct mr_history *history = &waterfall->history;
    uint32_t most = history->capacity;
    bool scrolls = waterfall->options.merge;
    if (waterfall->is_terminal) {
        most = (uint32_t)mr_min(most, mr_screen_lines(mr_screen_measure(waterfall->channel.fd)));
        scrolls |= mr_clock_ns() - waterfall->began_ns >= SCROLL_NS;
    }
    while (history->count >= most && needs_line(history))
        (scrolls ? drop_oldest : halve)(history);
    if (!needs_line(history))
        return;
    float *cells = mr_history_line(history, history->count++);
    for (uint32_t column = 0; column < history->columns; column++)
        cells[column] = NAN;
}

/* A part may lie at any address. */
#define READ(type, from)                                                                           \
    ((float)((const struct __attribute__((packed, may_alias)) { type number; } *)(from))->number)

static float read_number(uint32_t type, const uint8_t *from)
{
    switch (type) {
    case MR_I8: return READ(int8_t, from);
    case MR_I16: return READ(int16_t, from);
    case MR_I32: return READ(int32_t, from);
    case MR_I64: return READ(int64_t, from);
    case MR_U8: return READ(uint8_t, from);
    case MR_U16: return READ(uint16_t, from);
    case MR_U32: return READ(uint32_t, from);
    case MR_U64: return READ(uint64_t, from);
    case MR_F64: return READ(double, from);
    default: return READ(float, from);
    }
}

/* A complex number gives its power. Unsigned ones have their zero in the middle of their range. */
static float read_element(uint32_t element, const uint8_t *from)
{
    uint32_t type = element & ~MR_COMPLEX, bytes = MR_NUMBER_BYTES(element);
    if (type == element)
        return read_number(type, from);
    float zero = type & MR_UNSIGNED ? (float)(UINT64_MAX >> (64 - 8 * bytes)) / 2 : 0;
    float re = read_number(type, from) - zero, im = read_number(type, from + bytes) - zero;
    return re * re + im * im;
}

static void add_row(struct waterfall *waterfall, const uint8_t *row)
{
    struct mr_history *history = &waterfall->history;
    if (needs_line(history))
        add_line(waterfall);
    float *cells = mr_history_line(history, history->count - 1);
    uint32_t element = waterfall->format.element, bins = waterfall->format.row_elements;
    size_t bytes = MR_ELEMENT_BYTES(element);
    for (uint32_t column = 0, shown = 0, bin = waterfall->first_bin; column < history->columns;
         column++) {
        uint64_t end =
            ((column + 1ULL) * waterfall->shown_bins + history->columns / 2) / history->columns;
        for (; shown < end; shown++) {
            cells[column] = mr_cell_max(cells[column], read_element(element, row + bin * bytes));
            bin = bin + 1 == bins ? 0 : bin + 1;
        }
    }
    history->rows++;
}

static int waterfall_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct waterfall *waterfall = endpoint->self;
    const struct mr_format *format = &waterfall->format;
    struct mr_part part = mr_choose_part(waterfall->options.part, endpoint, message);
    if (!part.data || !mr_part_may_hold(part, format->element, endpoint, message))
        return 1;
    size_t bytes = MR_ELEMENT_BYTES(format->element), bins = part.size / bytes;
    if (!bins || part.size % bytes) {
        mr_sink_reject(endpoint, message, "a message of %zu bytes is no row of %s", part.size,
                       mr_element_name(format->element));
        return 1;
    }
    if (format->row_elements && bins != format->row_elements) {
        mr_sink_reject(endpoint, message,
                       "a message has %zu elements, and the picture's rows have %u", bins,
                       format->row_elements);
        return 1;
    }
    int rc = waterfall->history.cells ? 0 : begin_history(waterfall, (uint32_t)bins);
    if (rc < 0)
        return rc;
    add_row(waterfall, part.data);
    return 1;
}

/* ---- Drawing ---- */

/* Returns 0 once the terminal has the whole frame, or MR_EAGAIN. */
static int write_frame(struct waterfall *waterfall)
{
    while (waterfall->written < waterfall->frame_size) {
        int64_t moved =
            mr_channel_transfer(&waterfall->channel, waterfall->frame + waterfall->written,
                                waterfall->frame_size - waterfall->written);
        if (moved < 0)
            return (int)moved;
        waterfall->written += (size_t)moved;
    }
    return 0;
}

static int draw_frame(struct waterfall *waterfall, const struct mr_picture *picture)
{
    struct mr_screen before = waterfall->screen;
    waterfall->screen = mr_screen_measure(waterfall->channel.fd);
    free(waterfall->frame);
    waterfall->frame = NULL;
    waterfall->frame_size = waterfall->written = 0;
    int rc = mr_screen_draw(picture, waterfall->screen, before, &waterfall->frame,
                            &waterfall->frame_size);
    if (rc < 0)
        return rc;
    return write_frame(waterfall);
}

static int draw(struct waterfall *waterfall)
{
    const struct options *options = &waterfall->options;
    struct mr_picture picture = mr_picture_make(&waterfall->history, &waterfall->legend);
    int rc = waterfall->is_terminal
                 ? draw_frame(waterfall, &picture)
                 : mr_png_write(&picture, (uint32_t)options->width, (uint32_t)options->height,
                                waterfall->channel.path);
    waterfall->drawn_ns = mr_clock_ns();
    if (rc == 0 || rc == MR_EAGAIN)
        waterfall->drawn_rows = waterfall->history.rows;
    return rc;
}

static bool is_stale(const struct waterfall *waterfall)
{
    if (waterfall->drawn_rows != waterfall->history.rows)
        return true;
    if (!waterfall->screen.rows)
        return false;
    struct mr_screen screen = mr_screen_measure(waterfall->channel.fd);
    return screen.rows != waterfall->screen.rows || screen.columns != waterfall->screen.columns;
}

/* A frame on its way counts as one message that has not left, so that this is called again soon. */
static int64_t waterfall_flush(struct mr_endpoint *endpoint)
{
    struct waterfall *waterfall = endpoint->self;
    int rc = write_frame(waterfall);
    if (rc == 0 && mr_clock_ns() - waterfall->drawn_ns >= waterfall->options.period_ns &&
        is_stale(waterfall))
        rc = draw(waterfall);
    return rc == MR_EAGAIN ? 1 : rc;
}

static int finish_frame(struct waterfall *waterfall, uint64_t deadline_ns)
{
    int rc;
    while ((rc = write_frame(waterfall)) == MR_EAGAIN && mr_clock_ns() < deadline_ns)
        mr_channel_wait(&waterfall->channel, -1, deadline_ns);
    return rc == MR_EAGAIN ? mr_fail(MR_EDEADLINE, "the terminal did not take the picture in time")
                           : rc;
}

/* A run with no rows still replaces its PNG, so that an old one is not taken for its result. */
static uint64_t waterfall_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc)
{
    struct waterfall *waterfall = endpoint->self;
    deadline_ns = mr_max(deadline_ns, mr_clock_ns() + LAST_FRAME_NS);
    *rc = finish_frame(waterfall, deadline_ns);
    if (*rc == 0 && (is_stale(waterfall) || !(waterfall->is_terminal || waterfall->history.rows)))
        *rc = draw(waterfall);
    if (*rc == MR_EAGAIN)
        *rc = finish_frame(waterfall, deadline_ns);
    return waterfall->history.rows - waterfall->drawn_rows;
}

static void waterfall_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    mr_channel_wait(&((struct waterfall *)endpoint->self)->channel, stop_fd, deadline_ns);
}

const struct mr_kind mr_waterfall_sink = {
    .name = "waterfall",
    .argument = "NAME.png, or waterfall:- for the terminal",
    .options = (const char *const[]){"min", "max", "scale", "rate", "centre", "bins", "merge",
                                     "width", "height", "every", "format", "part", NULL},
    .open = waterfall_open,
    .close = waterfall_close,
    .wait = waterfall_wait,
    .sink = &(const struct mr_sink_ops){waterfall_start, waterfall_send, waterfall_flush,
                                        waterfall_finish},
};
