#include "figures.h"

#include "bench.h"

#include <math.h>
#include <stdio.h>

static json_t *figures, *headlines, *curves;
static json_t *runs;                                     /* an array of values for each name */
static json_t *new_figures, *new_headlines, *new_curves; /* of the run in progress */

void figures_begin(json_t *report)
{
    json_object_set_new(report, "figures", figures = json_object());
    json_object_set_new(report, "headline", headlines = json_object());
    json_object_set_new(report, "curves", curves = json_object());
    json_object_set_new(report, "runs", runs = json_object());
    new_figures = json_object();
    new_headlines = json_object();
    new_curves = json_object();
}

static void append(json_t *arrays, const char *name, json_t *value)
{
    if (!json_object_get(arrays, name))
        json_object_set_new(arrays, name, json_array());
    json_array_append(json_object_get(arrays, name), value);
}

double record(const char *name, double value)
{
    if (!isfinite(value))
        return value;
    printf("  %-34s %10.3f\n", name, value);
    json_object_set_new(new_figures, name, json_real(value));
    return value;
}

void headline(const char *name, double value)
{
    if (!isfinite(value))
        return;
    printf("* %-34s %10.3f\n", name, value);
    json_object_set_new(new_headlines, name, json_real(value));
}

void record_point(const char *curve, const struct field *fields)
{
    json_t *point = json_object();
    printf("  %-18s", curve);
    for (const struct field *field = fields; field->name; field++) {
        double value = field->value;
        if (!isfinite(value))
            continue;
        bool is_whole = value == floor(value); /* a size must keep all its digits */
        printf(is_whole ? " %s=%.0f" : " %s=%.3f", field->name, value);
        json_object_set_new(point, field->name,
                            is_whole ? json_integer((json_int_t)value) : json_real(value));
    }
    putchar('\n');
    append(new_curves, curve, point);
    json_decref(point);
}

struct summary {
    size_t count;
    double least, median, most;
};

static struct summary summarise(const char *name)
{
    const json_t *array = json_object_get(runs, name);
    size_t count = json_array_size(array);
    double values[MOST_RUNS] = {0};
    for (size_t i = 0; i < count; i++)
        values[i] = json_real_value(json_array_get(array, i));
    double least = percentile(values, count, 0); /* which sorts them */
    return (struct summary){count, least, (values[(count - 1) / 2] + values[count / 2]) / 2,
                            values[count - 1]};
}

static void take_medians(json_t *medians, json_t *latest)
{
    const char *name;
    json_t *value;
    json_object_foreach (latest, name, value) {
        append(runs, name, value);
        json_object_set_new(medians, name, json_real(summarise(name).median));
    }
    json_object_clear(latest);
}

void figures_end_run(void)
{
    take_medians(figures, new_figures);
    take_medians(headlines, new_headlines);
    json_object_update(curves, new_curves);
    json_object_clear(new_curves);
}

void figures_print_ranges(void)
{
    const char *name;
    json_t *value;
    json_object_foreach (headlines, name, value) {
        struct summary all = summarise(name);
        if (all.count > 1)
            printf("* %-34s %10.3f, the median of %zu runs from %.3f to %.3f\n", name, all.median,
                   all.count, all.least, all.most);
    }
}
