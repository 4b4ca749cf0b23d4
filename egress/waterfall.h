/* The parts of the sink waterfall:. waterfall.c takes rows into a history, waterfall_picture.c
 * turns that into shades and labels, and the other two draw those as a PNG or on a terminal. */
#ifndef MILLRACE_EGRESS_WATERFALL_H
#define MILLRACE_EGRESS_WATERFALL_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MR_SHADES 240         /* of the colour map */
#define MR_NO_SHADE MR_SHADES /* where there is no number */
#define MR_MAX_TICKS 16

/* The rows so far, thinned to a size that can be drawn. A cell has the greatest of the numbers that
 * it covers, or NaN. */
struct mr_history {
    float *cells; /* a ring of lines */
    uint32_t columns, capacity;
    uint32_t first, count;
    uint64_t line_rows; /* in each line; the newest may have fewer */
    uint64_t first_row, rows;
};

/* From the oldest. */
static inline float *mr_history_line(const struct mr_history *history, uint32_t line)
{
    return history->cells +
           (size_t)((history->first + line) % history->capacity) * history->columns;
}

/* As fmaxf(), which is a call. */
static inline float mr_cell_max(float cell, float number)
{
    return number > cell || isnan(cell) ? number : cell;
}

/* What the cells stand for. */
struct mr_legend {
    const char *quantity; /* across, unless that is in hertz */
    bool is_in_hertz;
    double left, right; /* at the outer edges of the first and last bins */
    double row_seconds; /* or 0 */
    bool is_decibels, needs_logarithm;
    double least, most; /* the levels, or NaN to choose them from the cells */
};

struct mr_axis {
    double from, to;
    bool is_whole; /* ticks belong only at whole numbers */
    char title[32];
};

struct mr_tick {
    uint32_t at;
    char label[24];
};

struct mr_picture {
    const struct mr_history *history;
    bool needs_logarithm;
    struct mr_axis across, down, levels;
};

/* ---- waterfall_picture.c ---- */

struct mr_picture mr_picture_make(const struct mr_history *history, const struct mr_legend *legend);

/* Gives line `y` of the picture at this size. */
void mr_picture_shade(const struct mr_picture *picture, uint32_t width, uint32_t height, uint32_t y,
                      uint8_t *shades);

/* Chooses round numbers along an axis of `length` places, and returns how many. Between two there
 * are `margin` places, and `letter` more for each letter of a label. */
unsigned mr_axis_ticks(const struct mr_axis *axis, uint32_t length, uint32_t letter,
                       uint32_t margin, struct mr_tick ticks[MR_MAX_TICKS]);

void mr_shade_colour(unsigned shade, uint8_t rgb[3]);

/* ---- waterfall_png.c ---- */

/* Fails unless a PNG could take this path's place. */
int mr_png_check(const char *path);

/* Replaces the file in one step. The size is without the axes. */
int mr_png_write(const struct mr_picture *picture, uint32_t width, uint32_t height,
                 const char *path);

/* ---- waterfall_terminal.c ---- */

struct mr_screen {
    uint32_t columns, rows;
};

struct mr_screen mr_screen_measure(int fd);

/* The lines of a picture that it can show. */
uint32_t mr_screen_lines(struct mr_screen screen);

/* Gives the text that draws the picture, for free(). `before` is the screen at the frame before, or
 * zeros. */
int mr_screen_draw(const struct mr_picture *picture, struct mr_screen screen,
                   struct mr_screen before, char **text, size_t *size);

#endif
