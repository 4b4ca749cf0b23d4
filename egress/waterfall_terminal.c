/* Draws a waterfall on a terminal, with two pixels in each character.
 *
 * A frame sets no mode, and puts the cursor and the colours back. So the terminal is left clean
 * however the process ends, and notes go on scrolling in the rows below the picture. */
#include "waterfall.h"

#include <runtime/endpoint/endpoint.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define UPPER_HALF "\xe2\x96\x80"
#define PLAIN "\033[0m"
#define END_ROW PLAIN "\033[K\n"

#define MOST_COLUMNS 1024
#define MOST_ROWS 256
#define LEFT 9       /* columns, for the times */
#define RIGHT 13     /* for the colour bar */
#define AXIS_ROWS 2  /* for the ticks, and for the titles */
#define NOTE_ROWS 3  /* with the cursor's */
#define LEAST_PLOT 2 /* columns and rows */

struct pen {
    FILE *out;
    bool has_true_colour;
    int colours[MR_NO_SHADE + 1];
    int upper, lower; /* those in force, or -1 */
};

struct mr_screen mr_screen_measure(int fd)
{
    struct winsize size;
    if (ioctl(fd, TIOCGWINSZ, &size) < 0 || !size.ws_col || !size.ws_row)
        return (struct mr_screen){80, 24};
    return (struct mr_screen){(uint32_t)mr_min(size.ws_col, MOST_COLUMNS),
                              (uint32_t)mr_min(size.ws_row, MOST_ROWS)};
}

uint32_t mr_screen_lines(struct mr_screen screen)
{
    return 2 * ((uint32_t)mr_max(screen.rows, AXIS_ROWS + NOTE_ROWS + LEAST_PLOT) - AXIS_ROWS -
                NOTE_ROWS);
}

/* ---- Colours ---- */

/* Of xterm's cube, whose steps are 0, 95, 135, 175, 215 and 255. */
static int nearest_step(int value)
{
    if (value < 115)
        return value >= 48;
    return (value - 35) / 40;
}

static void mix_colours(struct pen *pen)
{
    const char *kind = getenv("COLORTERM");
    pen->has_true_colour = kind && (strcmp(kind, "truecolor") == 0 || strcmp(kind, "24bit") == 0);
    for (unsigned shade = 0; shade <= MR_NO_SHADE; shade++) {
        uint8_t rgb[3];
        mr_shade_colour(shade, rgb);
        if (pen->has_true_colour)
            pen->colours[shade] = rgb[0] << 16 | rgb[1] << 8 | rgb[2];
        else
            pen->colours[shade] =
                16 + 36 * nearest_step(rgb[0]) + 6 * nearest_step(rgb[1]) + nearest_step(rgb[2]);
    }
}

static void set_colour(const struct pen *pen, int layer, int *in_force, int colour)
{
    if (colour == *in_force)
        return;
    *in_force = colour;
    if (pen->has_true_colour)
        fprintf(pen->out, "\033[%d;2;%d;%d;%dm", layer, colour >> 16, colour >> 8 & 255,
                colour & 255);
    else
        fprintf(pen->out, "\033[%d;5;%dm", layer, colour);
}

static void put_pixels(struct pen *pen, const uint8_t *upper, const uint8_t *lower, uint32_t count)
{
    pen->upper = pen->lower = -1;
    for (uint32_t x = 0; x < count; x++) {
        set_colour(pen, 48, &pen->lower, pen->colours[lower[x]]);
        if (pen->colours[upper[x]] == pen->lower) {
            fputc(' ', pen->out);
            continue;
        }
        set_colour(pen, 38, &pen->upper, pen->colours[upper[x]]);
        fputs(UPPER_HALF, pen->out);
    }
    fputs(PLAIN, pen->out);
}

/* ---- The frame ---- */

static const char *label_at(const struct mr_tick *ticks, unsigned count, uint32_t at)
{
    for (unsigned i = 0; i < count; i++)
        if (ticks[i].at == at)
            return ticks[i].label;
    return "";
}

static void put_plot(struct pen *pen, const struct mr_picture *picture, uint32_t width,
                     uint32_t rows)
{
    struct mr_tick times[MR_MAX_TICKS], levels[MR_MAX_TICKS];
    unsigned time_count = mr_axis_ticks(&picture->down, rows, 0, 3, times);
    unsigned level_count = mr_axis_ticks(&picture->levels, rows, 0, 2, levels);
    for (uint32_t row = 0; row < rows; row++) {
        uint8_t upper[MOST_COLUMNS], lower[MOST_COLUMNS];
        mr_picture_shade(picture, width, 2 * rows, 2 * row, upper);
        mr_picture_shade(picture, width, 2 * rows, 2 * row + 1, lower);
        const char *time = label_at(times, time_count, row);
        fprintf(pen->out, "\r%*s ", LEFT - 1, strlen(time) < LEFT ? time : "");
        put_pixels(pen, upper, lower, width);
        uint32_t up = rows - 1 - row;
        memset(upper, (int)((4 * up + 3) * MR_SHADES / (4 * rows)), 2);
        memset(lower, (int)((4 * up + 1) * MR_SHADES / (4 * rows)), 2);
        fputc(' ', pen->out);
        put_pixels(pen, upper, lower, 2);
        const char *level = label_at(levels, level_count, up);
        fprintf(pen->out, " %s" END_ROW, strlen(level) < RIGHT - 4 ? level : "");
    }
}

/* Writes the text about a column, as far as that keeps it within the row. */
static void put_centred(char *row, uint32_t columns, uint32_t column, const char *text)
{
    size_t size = mr_min(strlen(text), columns);
    /* NOLINTNEXTLINE(bugprone-not-null-terminated-result): the row goes on */
    memcpy(row + mr_min(column - mr_min(column, size / 2), columns - size), text, size);
}

static void put_axis(const struct pen *pen, const struct mr_picture *picture, uint32_t width)
{
    const struct mr_axis *axis = &picture->across;
    struct mr_tick ticks[MR_MAX_TICKS];
    char labels[MOST_COLUMNS], title[MOST_COLUMNS];
    uint32_t columns = LEFT + width + RIGHT - 1;
    memset(labels, ' ', columns);
    memset(title, ' ', columns);
    unsigned count = mr_axis_ticks(axis, width, 1, 4, ticks);
    for (unsigned i = 0; i < count; i++)
        put_centred(labels, columns, LEFT + ticks[i].at, ticks[i].label);
    put_centred(title, columns, LEFT / 2, picture->down.title);
    put_centred(title, columns, LEFT + width + 2, picture->levels.title);
    put_centred(title, columns, LEFT + width / 2, axis->title);
    fprintf(pen->out, "\r%.*s" END_ROW "\r%.*s\033[K", (int)columns, labels, (int)columns, title);
}

/* The first frame scrolls what was on the screen away. A resize may have left pieces anywhere. */
static void make_space(FILE *out, struct mr_screen screen, struct mr_screen before)
{
    for (uint32_t row = 1; !before.rows && row < screen.rows; row++)
        fputc('\n', out);
    if (screen.rows != before.rows || screen.columns != before.columns)
        fprintf(out, "\033[H\033[J\033[%uH", screen.rows);
}

static void put_frame(struct pen *pen, const struct mr_picture *picture, struct mr_screen screen)
{
    if (screen.columns < LEFT + RIGHT + LEAST_PLOT ||
        screen.rows < AXIS_ROWS + NOTE_ROWS + LEAST_PLOT)
        return;
    uint32_t width = screen.columns - LEFT - RIGHT;
    fputs("\0337\033[H", pen->out);
    put_plot(pen, picture, width, mr_screen_lines(screen) / 2);
    put_axis(pen, picture, width);
    fputs("\0338", pen->out);
}

int mr_screen_draw(const struct mr_picture *picture, struct mr_screen screen,
                   struct mr_screen before, char **text, size_t *size)
{
    struct pen pen = {.out = open_memstream(text, size)};
    if (!pen.out)
        return mr_fail(MR_ENOMEM, "no memory for the picture");
    mix_colours(&pen);
    make_space(pen.out, screen, before);
    put_frame(&pen, picture, screen);
    bool has_failed = ferror(pen.out);
    if (fclose(pen.out) == 0 && !has_failed && *text)
        return 0;
    *size = 0;
    return mr_fail(MR_ENOMEM, "no memory for the picture");
}
