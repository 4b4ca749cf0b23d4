/* Draws a waterfall as a PNG, with a palette: the colour map, and then greys for the lettering. */
#include "waterfall.h"

#include <runtime/endpoint/endpoint.h>

#ifdef MR_HAS_PNG

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define PAPER (MR_NO_SHADE + 1)
#define INK 255

/* In pixels: */
#define LETTER_WIDTH 9
#define LETTER_HEIGHT 11
#define TICK 5
#define BAR_WIDTH 16
#define BAR_GAP 20
#define LEFT 96 /* these two have space for labels of USUAL_LETTERS */
#define RIGHT (BAR_GAP + BAR_WIDTH + 92)
#define TOP 36
#define BOTTOM 56
#define DOWN_SPACING 40 /* the least between ticks */
#define BAR_SPACING 32

#define USUAL_LETTERS 8

struct canvas {
    uint8_t *pixels;
    int width, height;
};

struct box {
    int x, y, width, height;
};

/* ---- Lettering ---- */

/* Strokes, between spaces, through points of two hexadecimal digits: x from 0 to 6, and y from 0 at
 * the top of a capital to a on the base line. These are the letters that the axes use. */
static const char *const glyphs[128] = {
    ['0'] = "20110307192a4a596763514020",
    ['1'] = "12303a 1a5a",
    ['2'] = "0211204051626355090a6a",
    ['3'] = "0120405162634525 456768594a2a09",
    ['4'] = "5a5040060767",
    ['5'] = "6010052444556668594a2a09",
    ['6'] = "5030110408192a4a59686655442406",
    ['7'] = "0060612a",
    ['8'] = "25030220406263452507082a4a686745",
    ['9'] = "1a3a59666251402011020415264664",
    ['.'] = "29393a2a29",
    [','] = "393a2c",
    ['-'] = "1656",
    ['+'] = "0666 3339",
    ['/'] = "501b",
    ['('] = "5033395c",
    [')'] = "1033391c",
    ['B'] = "0545636240000a4a686745",
    ['G'] = "614020110307192a4a696535",
    ['H'] = "000a 606a 0565",
    ['M'] = "0a0036606a",
    ['a'] = "1343656a 662608091a4a68",
    ['b'] = "000a 05234365684a2a08",
    ['c'] = "64432305082a4a69",
    ['d'] = "606a 65432305082a4a68",
    ['e'] = "066665432305082a5a",
    ['f'] = "6040313a 1363",
    ['i'] = "13333a 1a5a 3031",
    ['k'] = "000a 5307 266a",
    ['l'] = "10303a 1a5a",
    ['m'] = "030a 041323343a 344353646a",
    ['n'] = "030a 052353646a",
    ['o'] = "2305082a4a68654323",
    ['p'] = "030d 05234365684a2a08",
    ['q'] = "636d 65432305082a4a68",
    ['r'] = "131a 15335364",
    ['s'] = "53130405165768695a0a",
    ['t'] = "20293a5a 0353",
    ['u'] = "03091a4a68 636a",
    ['w'] = "031a355a63",
    ['y'] = "033a 632d0d",
    ['z'] = "03630a6a",
};

static float distance_to_stroke(float x, float y, const int from[2], const int to[2])
{
    float dx = (float)(to[0] - from[0]), dy = (float)(to[1] - from[1]);
    x -= (float)from[0];
    y -= (float)from[1];
    float along = fminf(fmaxf((x * dx + y * dy) / (dx * dx + dy * dy), 0), 1);
    x -= along * dx;
    y -= along * dy;
    return sqrtf(x * x + y * y);
}

static int digit_value(char digit)
{
    return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

static float distance_to_glyph(const char *glyph, int x, int y)
{
    float least = INFINITY;
    for (const char *at = glyph; at[2]; at += at[2] == ' ' ? 3 : 2) {
        if (at[2] == ' ')
            continue;
        const int from[] = {digit_value(at[0]), digit_value(at[1])};
        const int to[] = {digit_value(at[2]), digit_value(at[3])};
        least = fminf(least, distance_to_stroke((float)x, (float)y, from, to));
    }
    return least;
}

static void put_pixel(struct canvas canvas, int x, int y, uint8_t colour)
{
    if (x >= 0 && x < canvas.width && y >= 0 && y < canvas.height)
        canvas.pixels[(size_t)y * (size_t)canvas.width + (size_t)x] = colour;
}

static void put_glyph(struct canvas canvas, int left, int top, const char *glyph)
{
    for (int y = -1; y <= LETTER_HEIGHT + 3; y++) {
        for (int x = -1; x < LETTER_WIDTH - 1; x++) {
            float cover = fminf(1.15F - distance_to_glyph(glyph, x, y), 1);
            if (cover > 0)
                put_pixel(canvas, left + x, top + y, (uint8_t)(PAPER + cover * (INK - PAPER)));
        }
    }
}

enum anchor { AT_START, AT_MIDDLE, AT_END };

static void put_text(struct canvas canvas, int x, int top, enum anchor anchor, const char *text)
{
    x -= ((int)strlen(text) * LETTER_WIDTH - 3) * (int)anchor / 2;
    for (; *text; text++, x += LETTER_WIDTH)
        if (glyphs[*text & 127])
            put_glyph(canvas, x, top, glyphs[*text & 127]);
}

/* ---- The figure ---- */

static void fill(struct canvas canvas, struct box box, uint8_t colour)
{
    for (int y = box.y; y < box.y + box.height; y++)
        for (int x = box.x; x < box.x + box.width; x++)
            put_pixel(canvas, x, y, colour);
}

static void put_frame(struct canvas canvas, struct box box)
{
    fill(canvas, (struct box){box.x - 1, box.y - 1, box.width + 2, box.height + 2}, INK);
}

static void put_axes(struct canvas canvas, const struct mr_picture *picture, struct box plot)
{
    struct mr_tick ticks[MR_MAX_TICKS];
    int bottom = plot.y + plot.height;
    unsigned count = mr_axis_ticks(&picture->across, (uint32_t)plot.width, LETTER_WIDTH, 36, ticks);
    for (unsigned i = 0; i < count; i++) {
        int x = plot.x + (int)ticks[i].at;
        fill(canvas, (struct box){x, bottom, 1, TICK + 1}, INK);
        put_text(canvas, x, bottom + TICK + 6, AT_MIDDLE, ticks[i].label);
    }
    put_text(canvas, plot.x + plot.width / 2, bottom + 33, AT_MIDDLE, picture->across.title);
    count = mr_axis_ticks(&picture->down, (uint32_t)plot.height, 0, DOWN_SPACING, ticks);
    for (unsigned i = 0; i < count; i++) {
        int y = plot.y + (int)ticks[i].at;
        fill(canvas, (struct box){plot.x - TICK - 1, y, TICK, 1}, INK);
        put_text(canvas, plot.x - TICK - 8, y - LETTER_HEIGHT / 2, AT_END, ticks[i].label);
    }
    put_text(canvas, plot.x - TICK - 8, plot.y - 26, AT_END, picture->down.title);
}

static void put_bar(struct canvas canvas, const struct mr_axis *levels, struct box bar)
{
    int bottom = bar.y + bar.height - 1, right = bar.x + bar.width;
    put_frame(canvas, bar);
    for (int up = 0; up < bar.height; up++)
        fill(canvas, (struct box){bar.x, bottom - up, bar.width, 1},
             (uint8_t)((2 * up + 1) * MR_SHADES / (2 * bar.height)));
    struct mr_tick ticks[MR_MAX_TICKS];
    unsigned count = mr_axis_ticks(levels, (uint32_t)bar.height, 0, BAR_SPACING, ticks);
    for (unsigned i = 0; i < count; i++) {
        int y = bottom - (int)ticks[i].at;
        fill(canvas, (struct box){right, y, TICK + 1, 1}, INK);
        put_text(canvas, right + TICK + 6, y - LETTER_HEIGHT / 2, AT_START, ticks[i].label);
    }
    put_text(canvas, bar.x + bar.width / 2, bar.y - 26, AT_MIDDLE, levels->title);
}

/* What a margin must grow by, for the longest label of an upright axis. */
static int extra_width(const struct mr_axis *axis, uint32_t height, uint32_t spacing)
{
    struct mr_tick ticks[MR_MAX_TICKS];
    unsigned count = mr_axis_ticks(axis, height, 0, spacing, ticks);
    size_t letters = USUAL_LETTERS;
    for (unsigned i = 0; i < count; i++)
        letters = mr_max(letters, strlen(ticks[i].label));
    return (int)(letters - USUAL_LETTERS) * LETTER_WIDTH;
}

static void draw(struct canvas canvas, const struct mr_picture *picture, struct box plot)
{
    memset(canvas.pixels, PAPER, (size_t)canvas.width * (size_t)canvas.height);
    put_frame(canvas, plot);
    for (int y = 0; y < plot.height; y++)
        mr_picture_shade(picture, (uint32_t)plot.width, (uint32_t)plot.height, (uint32_t)y,
                         canvas.pixels + (size_t)(plot.y + y) * (size_t)canvas.width + plot.x);
    put_axes(canvas, picture, plot);
    put_bar(canvas, &picture->levels,
            (struct box){plot.x + plot.width + BAR_GAP, plot.y, BAR_WIDTH, plot.height});
}

/* ---- The file ---- */

/* A new file beside the one that it will replace. */
struct draft {
    FILE *file;
    char target[PATH_MAX], path[PATH_MAX + 32];
};

static int fail_to_write(const struct draft *draft, int error)
{
    return mr_fail(MR_EIO, "cannot replace '%s': %s", draft->target, mr_strerror(error));
}

/* A symbolic link stays, and so do the permissions. */
static int open_draft(struct draft *draft, const char *path)
{
    if (!realpath(path, draft->target))
        snprintf(draft->target, sizeof draft->target, "%s", path);
    const char *slash = strrchr(draft->target, '/');
    int folder_bytes = slash ? (int)(slash + 1 - draft->target) : 0;
    snprintf(draft->path, sizeof draft->path, "%.*s.millrace-%x-%" PRIx64, folder_bytes,
             draft->target, (unsigned)gettid(), mr_clock_ns());
    draft->file = fopen(draft->path, "wxe");
    if (!draft->file)
        return fail_to_write(draft, errno);
    struct stat old;
    if (stat(draft->target, &old) == 0)
        fchmod(fileno(draft->file), old.st_mode & 0777);
    return 0;
}

int mr_png_check(const char *path)
{
    struct draft draft;
    if (open_draft(&draft, path) < 0)
        return MR_EINVAL;
    fclose(draft.file);
    remove(draft.path);
    return 0;
}

static int encode(struct canvas canvas, const struct draft *draft)
{
    uint8_t palette[INK + 1][3];
    for (unsigned i = 0; i < PAPER; i++)
        mr_shade_colour(i, palette[i]);
    for (int i = PAPER; i <= INK; i++)
        memset(palette[i], 255 - 224 * (i - PAPER) / (INK - PAPER), 3);
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .width = (png_uint_32)canvas.width,
                       .height = (png_uint_32)canvas.height,
                       .format = PNG_FORMAT_RGB_COLORMAP,
                       .colormap_entries = INK + 1};
    if (png_image_write_to_stdio(&image, draft->file, 0, canvas.pixels, 0, palette))
        return 0;
    if (ferror(draft->file))
        return fail_to_write(draft, errno);
    return mr_fail(MR_EIO, "cannot make the PNG: %s", image.message);
}

static int save(struct canvas canvas, const char *path)
{
    struct draft draft;
    int rc = open_draft(&draft, path);
    if (rc < 0)
        return rc;
    rc = encode(canvas, &draft);
    if (fclose(draft.file) != 0 && rc == 0)
        rc = fail_to_write(&draft, errno);
    if (rc == 0 && rename(draft.path, draft.target) < 0)
        rc = fail_to_write(&draft, errno);
    if (rc < 0)
        remove(draft.path);
    return rc;
}

int mr_png_write(const struct mr_picture *picture, uint32_t width, uint32_t height,
                 const char *path)
{
    int left = LEFT + extra_width(&picture->down, height, DOWN_SPACING);
    int right = RIGHT + extra_width(&picture->levels, height, BAR_SPACING);
    struct box plot = {left, TOP, (int)width, (int)height};
    struct canvas canvas = {.width = left + plot.width + right,
                            .height = TOP + plot.height + BOTTOM};
    canvas.pixels = malloc((size_t)canvas.width * (size_t)canvas.height);
    if (!canvas.pixels)
        return mr_fail(MR_ENOMEM, "no memory for the picture");
    draw(canvas, picture, plot);
    int rc = save(canvas, path);
    free(canvas.pixels);
    return rc;
}

#else

int mr_png_check(const char *path)
{
    (void)path;
    return mr_fail(MR_EINVAL, "this build cannot write PNG files; install libpng-dev, and build it "
                              "again, or draw on a terminal with waterfall:-");
}

int mr_png_write(const struct mr_picture *picture, uint32_t width, uint32_t height,
                 const char *path)
{
    (void)picture, (void)width, (void)height;
    return mr_png_check(path);
}

#endif
