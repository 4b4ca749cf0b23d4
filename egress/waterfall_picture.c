/* What a waterfall looks like at any size: its levels, its colours and the ticks of its axes. */
#include "waterfall.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAMPLES 4096      /* cells from which the lower level is chosen */
#define FLOOR_SHARE 0.05  /* of the cells, that lie below it */
#define MOST_DECIBELS 120 /* between the levels; what is lower is rounding */

static double level_of(const struct mr_picture *picture, float cell)
{
    if (!picture->needs_logarithm || isnan(cell))
        return cell;
    return cell > 0 ? 10 * log10f(cell) : -INFINITY;
}

/* The least of 1, 2 and 5 times a power of ten that is no smaller. */
static double round_step(double least)
{
    double power = pow(10, floor(log10(least)));
    if (least <= power)
        return power;
    if (least <= 2 * power)
        return 2 * power;
    return least <= 5 * power ? 5 * power : 10 * power;
}

/* ---- Levels ---- */

static int compare_floats(const void *one, const void *other)
{
    float a = *(const float *)one, b = *(const float *)other;
    return (a > b) - (a < b);
}

/* The floor is a low quantile, so that a few deep cells do not wash the picture out. The top is the
 * greatest cell, since that is often the one that matters. */
static void measure_levels(const struct mr_picture *picture, double *low, double *high)
{
    const struct mr_history *history = picture->history;
    float samples[SAMPLES], greatest = -INFINITY;
    float least = picture->needs_logarithm ? 0 : -INFINITY;
    size_t count = 0, seen = 0;
    size_t stride = ((size_t)history->count * history->columns / SAMPLES + 1) | 1;
    for (uint32_t line = 0; line < history->count; line++) {
        const float *cells = mr_history_line(history, line);
        for (uint32_t column = 0; column < history->columns; column++) {
            if (!(cells[column] > least && cells[column] < INFINITY))
                continue;
            greatest = mr_cell_max(greatest, cells[column]);
            if (seen++ % stride == 0)
                samples[count++] = cells[column];
        }
    }
    *low = *high = 0;
    if (!count)
        return;
    qsort(samples, count, sizeof *samples, compare_floats);
    *low = level_of(picture, samples[(size_t)(FLOOR_SHARE * (double)count)]);
    *high = level_of(picture, greatest);
}

/* They are rounded outwards, so that a live picture does not flicker. */
static struct mr_axis choose_levels(const struct mr_picture *picture,
                                    const struct mr_legend *legend)
{
    double low, high;
    measure_levels(picture, &low, &high);
    if (legend->is_decibels)
        low = fmax(low, high - MOST_DECIBELS);
    if (high > low) {
        double step = round_step((high - low) / 50);
        low = floor(low / step) * step;
        high = ceil(high / step) * step;
    }
    struct mr_axis levels = {.from = isnan(legend->least) ? low : legend->least,
                             .to = isnan(legend->most) ? high : legend->most};
    if (levels.from >= levels.to && isnan(legend->most))
        levels.to = levels.from + fmax(1, fabs(levels.from) / 10);
    else if (levels.from >= levels.to)
        levels.from = levels.to - fmax(1, fabs(levels.to) / 10);
    snprintf(levels.title, sizeof levels.title, "%s", legend->is_decibels ? "dB" : "");
    return levels;
}

/* ---- Axes ---- */

static struct mr_axis choose_across(const struct mr_legend *legend)
{
    static const char *const prefixes[] = {"", "k", "M", "G"};
    struct mr_axis axis = {.from = legend->left, .to = legend->right};
    if (!legend->is_in_hertz) {
        axis.is_whole = axis.to - axis.from >= 1 && strcmp(legend->quantity, "bin") == 0;
        snprintf(axis.title, sizeof axis.title, "%s", legend->quantity);
        return axis;
    }
    size_t prefix = 0;
    for (; prefix < 3 && fmax(fabs(axis.from), fabs(axis.to)) >= 2000; prefix++) {
        axis.from /= 1000;
        axis.to /= 1000;
    }
    snprintf(axis.title, sizeof axis.title, "frequency (%sHz)", prefixes[prefix]);
    return axis;
}

static struct mr_axis choose_down(const struct mr_history *history, const struct mr_legend *legend)
{
    double unit = legend->row_seconds > 0 ? legend->row_seconds : 1;
    struct mr_axis axis = {.from = unit * (double)history->first_row,
                           .is_whole = legend->row_seconds == 0};
    axis.to = axis.from + unit * fmax(1, (double)(history->count * history->line_rows));
    snprintf(axis.title, sizeof axis.title, "%s", axis.is_whole ? "row" : "time (s)");
    return axis;
}

struct mr_picture mr_picture_make(const struct mr_history *history, const struct mr_legend *legend)
{
    struct mr_picture picture = {.history = history,
                                 .needs_logarithm = legend->needs_logarithm,
                                 .across = choose_across(legend),
                                 .down = choose_down(history, legend)};
    picture.levels = choose_levels(&picture, legend);
    return picture;
}

static void put_label(struct mr_tick *tick, double value, double step)
{
    if (step < 1e-6 || step >= 1e7 || fabs(value) >= 1e12)
        snprintf(tick->label, sizeof tick->label, "%.9g", value);
    else
        snprintf(tick->label, sizeof tick->label, "%.*f", (int)fmax(0, -floor(log10(step) + 0.01)),
                 value);
}

unsigned mr_axis_ticks(const struct mr_axis *axis, uint32_t length, uint32_t letter,
                       uint32_t margin, struct mr_tick ticks[MR_MAX_TICKS])
{
    double span = axis->to - axis->from, least = fmax(span / (MR_MAX_TICKS - 2), axis->is_whole);
    while (least > 0 && least < 4 * span) {
        double step = round_step(least), first = ceil(axis->from / step - 1e-9);
        unsigned count = 0;
        size_t longest = 0;
        for (; count < MR_MAX_TICKS && first + count <= axis->to / step + 1e-9; count++) {
            double value = (first + count) * step;
            double at = (value - axis->from) / span * length;
            ticks[count].at = (uint32_t)fmin(fmax(at, 0), length - 1);
            put_label(&ticks[count], value, step);
            if (strlen(ticks[count].label) > longest)
                longest = strlen(ticks[count].label);
        }
        if (count < 2 || step / span * length >= (double)(margin + letter * longest))
            return count;
        least = 1.5 * step;
    }
    return 0;
}

/* ---- Shades ---- */

struct range {
    uint32_t from, to;
};

/* The cells of place `index`. Every cell is in some place, so that no peak is missed. */
static struct range cover(uint32_t index, uint32_t places, uint32_t cells)
{
    uint64_t at = 2ULL * index * cells;
    if (cells <= places) {
        uint32_t cell = (uint32_t)((at + cells) / (2ULL * places));
        return (struct range){cell, cell + 1};
    }
    return (struct range){(uint32_t)((at + places) / (2ULL * places)),
                          (uint32_t)((at + 2ULL * cells + places) / (2ULL * places))};
}

static uint8_t shade_of(const struct mr_picture *picture, float cell)
{
    if (isnan(cell))
        return MR_NO_SHADE;
    const struct mr_axis *levels = &picture->levels;
    double share = (level_of(picture, cell) - levels->from) / (levels->to - levels->from);
    return (uint8_t)fmin(fmax(share * MR_SHADES, 0), MR_SHADES - 1);
}

void mr_picture_shade(const struct mr_picture *picture, uint32_t width, uint32_t height, uint32_t y,
                      uint8_t *shades)
{
    const struct mr_history *history = picture->history;
    if (!history->count) {
        memset(shades, MR_NO_SHADE, width);
        return;
    }
    struct range lines = cover(y, height, history->count);
    for (uint32_t x = 0; x < width; x++) {
        struct range columns = cover(x, width, history->columns);
        float greatest = NAN;
        for (uint32_t line = lines.from; line < lines.to; line++)
            for (uint32_t column = columns.from; column < columns.to; column++)
                greatest = mr_cell_max(greatest, mr_history_line(history, line)[column]);
        shades[x] = shade_of(picture, greatest);
    }
}

/* Between ten even samples of viridis, by Stefan van der Walt and Nathaniel Smith (CC0). Its
 * lightness rises steadily, so it also reads in grey and to the colour-blind. */
void mr_shade_colour(unsigned shade, uint8_t rgb[3])
{
    static const uint8_t samples[][3] = {
        {68, 1, 84},    {72, 40, 120},  {62, 73, 137},  {49, 104, 142}, {38, 130, 142},
        {31, 158, 137}, {53, 183, 121}, {110, 206, 88}, {181, 222, 43}, {253, 231, 37},
    };
    if (shade >= MR_SHADES) {
        memset(rgb, 128, 3);
        return;
    }
    double place = 9.0 * shade / (MR_SHADES - 1);
    unsigned below = (unsigned)fmin(place, 8);
    for (unsigned i = 0; i < 3; i++)
        rgb[i] = (uint8_t)lround(samples[below][i] +
                                 (place - below) * (samples[below + 1][i] - samples[below][i]));
}
