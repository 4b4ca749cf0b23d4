/* The screen of millrace top. */
#include "cli.h"
#include "status.h"

#include <stdbool.h>
#include <string.h>

#define COLUMNS 5
#define CELL 9 /* characters, on a wide screen */
#define NARROW_CELL 6
#define WIDE_SCREEN 72 /* from which there is space for a name after the cells */

enum form { COUNT, RATE, PERCENT, SECONDS };

struct column {
    const char *title, *key;
    enum form form;
};

struct table {
    const char *list, *role;
    struct column columns[COLUMNS];
};

/* clang-format off */
static const struct table tables[] = {
    {"sources", "source", {{"in/s", "accepted", RATE}, {"ring", "fill", PERCENT},
        {"refused", "refused", COUNT}, {"shed", "shed", COUNT}, {"overflow", "overflowed", COUNT}}},
    {"stages", "stage", {{"pass/s", "passed", RATE}, {"filter/s", "filtered", RATE},
        {"failed", "failed", COUNT}, {"resident", "resident", COUNT},
        {"heartbeat", "heartbeat_age", SECONDS}}},
    {"sinks", "sink", {{"out/s", "sent", RATE}, {"backlog", "backlog", COUNT},
        {"sent", "sent", COUNT}, {"shed", "shed", COUNT}, {"lost", "lost", COUNT}}},
};
/* clang-format on */

static struct words count_words(double count)
{
    static const char *const units[] = {"", "k", "M", "G", "T", "P"};
    size_t unit = 0;
    for (; count >= (unit ? 1000 : 10000) && unit + 1 < sizeof units / sizeof *units; unit++)
        count /= 1000;
    struct words words;
    snprintf(words.text, sizeof words.text, "%.*f%s", unit > 0, count, units[unit]);
    return words;
}

static struct words seconds_words(double seconds)
{
    struct words words;
    if (seconds >= 1 || seconds == 0)
        snprintf(words.text, sizeof words.text, "%.0f s", seconds);
    else if (seconds >= 1e-3)
        snprintf(words.text, sizeof words.text, "%.0f ms", seconds * 1e3);
    else
        snprintf(words.text, sizeof words.text, "%.0f us", seconds * 1e6);
    return words;
}

/* A counter that fell belongs to a new run. */
static double growth(double before, double now)
{
    return now >= before ? now - before : now;
}

static struct words rate_words(const json_t *before, const json_t *now, const char *key,
                               double seconds)
{
    return count_words(growth(number_at(before, key), number_at(now, key)) / seconds);
}

static struct words cell_words(struct column column, const json_t *before, const json_t *now,
                               double seconds)
{
    struct words words;
    switch (column.form) {
    case RATE: return rate_words(before, now, column.key, seconds);
    case SECONDS: return seconds_words(number_at(now, column.key));
    case COUNT: return count_words(number_at(now, column.key));
    default: snprintf(words.text, sizeof words.text, "%.0f%%", 100 * number_at(now, column.key));
    }
    return words;
}

static bool is_bottleneck(const json_t *status, const char *role, size_t index)
{
    const json_t *bottleneck = json_object_get(status, "bottleneck");
    const json_t *blamed = json_object_get(bottleneck, "index");
    return strcmp(text_at(bottleneck, "at"), role) == 0 &&
           (json_is_null(blamed) || (size_t)json_number_value(blamed) == index);
}

static void write_metric(FILE *to, const json_t *stage, const char *name, const char *value,
                         const char *rate)
{
    fprintf(to, "  %9s %9s    ", rate, value);
    write_safely(to, name, SIZE_MAX);
    fputs(": ", to);
    write_safely(to, text_at(json_object_get(stage, "help"), name), SIZE_MAX);
    fputc('\n', to);
}

/* A stage's own counters and gauges, under its row. */
static void write_metrics(FILE *to, const json_t *before, const json_t *now, double seconds)
{
    const char *name;
    json_t *counters = json_object_get(now, "counters"), *value;
    json_object_foreach (counters, name, value) {
        struct words rate =
            rate_words(json_object_get(before, "counters"), counters, name, seconds);
        write_metric(to, now, name, count_words(json_number_value(value)).text, rate.text);
    }
    json_object_foreach (json_object_get(now, "gauges"), name, value) {
        struct words words;
        snprintf(words.text, sizeof words.text, "%.4g", json_number_value(value));
        write_metric(to, now, name, json_is_null(value) ? "nan" : words.text, "");
    }
}

static void write_name(FILE *to, const json_t *row)
{
    fputs(number_at(row, "takes_dead_letters") > 0 ? "dead letters: " : "", to);
    write_safely(to, text_at(row, "spec"), SIZE_MAX);
    fputc('\n', to);
}

/* On a narrow screen, each name has a line of its own above its numbers. */
static void write_table(FILE *to, const struct table *table, const json_t *before,
                        const json_t *now, double seconds, bool is_wide)
{
    const json_t *rows = json_object_get(now, table->list);
    int cell = is_wide ? CELL : NARROW_CELL;
    fputs("\n ", to);
    for (size_t i = 0; i < COLUMNS; i++)
        fprintf(to, " %*.*s", cell, cell, table->columns[i].title);
    fprintf(to, is_wide ? "  %s\n" : "\n", table->role);
    for (size_t index = 0; index < json_array_size(rows); index++) {
        const json_t *row = json_array_get(rows, index);
        const json_t *old_row = json_array_get(json_object_get(before, table->list), index);
        if (!is_wide)
            write_name(to, row);
        fputc(is_bottleneck(now, table->role, index) ? '>' : ' ', to);
        for (size_t i = 0; i < COLUMNS; i++)
            fprintf(to, " %*s", cell, cell_words(table->columns[i], old_row, row, seconds).text);
        fputs(is_wide ? "  " : "\n", to);
        if (is_wide)
            write_name(to, row);
        write_metrics(to, old_row, row, seconds);
    }
}

static double new_samples(const json_t *before, const json_t *now, size_t bucket)
{
    return growth(
        json_number_value(json_array_get(json_object_get(before, "latency_buckets"), bucket)),
        json_number_value(json_array_get(json_object_get(now, "latency_buckets"), bucket)));
}

static void write_latency(FILE *to, const json_t *before, const json_t *now)
{
    static const int percentiles[] = {50, 99, 100};
    double total = 0;
    for (size_t i = 0; i < MR_LATENCY_BUCKETS; i++)
        total += new_samples(before, now, i);
    fputs(total > 0 ? "latency:" : "latency: no samples", to);
    for (size_t p = 0; total > 0 && p < sizeof percentiles / sizeof *percentiles; p++) {
        size_t bucket = 0;
        double below = new_samples(before, now, 0);
        while (bucket + 1 < MR_LATENCY_BUCKETS && 100 * below < percentiles[p] * total)
            below += new_samples(before, now, ++bucket);
        bool is_past = bucket + 1 == MR_LATENCY_BUCKETS;
        fprintf(to, "%s %d%% %s %s", p ? "," : "", percentiles[p],
                is_past ? "reach past" : "within",
                seconds_words(bucket_seconds(bucket - is_past)).text);
    }
    fputc('\n', to);
}

static void write_losses(FILE *to, const json_t *losses)
{
    for (size_t i = 0; i < json_array_size(losses); i++) {
        const json_t *loss = json_array_get(losses, i);
        double count = number_at(loss, "count");
        fprintf(to, "lost %s: ", count > 0 ? count_words(count).text : "some");
        write_safely(to, text_at(loss, "spec"), SIZE_MAX);
        fputs(": ", to);
        write_safely(to, text_at(loss, "text"), SIZE_MAX);
        fputc('\n', to);
    }
}

void write_screen(FILE *to, const json_t *before, const json_t *now, unsigned columns)
{
    double seconds = number_at(now, "clock") - number_at(before, "clock");
    seconds = seconds > 0 ? seconds : 1;
    write_safely(to, text_at(now, "state"), SIZE_MAX);
    if (number_at(now, "stalled_for") > 0)
        fprintf(to, " for %s", seconds_words(number_at(now, "stalled_for")).text);
    fputs(" on ", to);
    write_safely(to, text_at(now, "backend"), SIZE_MAX);
    fprintf(to, "; launches %s, stalls %s, pinned %.0f MiB\n",
            count_words(number_at(now, "launches")).text,
            count_words(number_at(now, "stalls")).text, number_at(now, "pinned_bytes") / (1 << 20));
    fputs(strcmp(text_at(now, "state"), "degraded") == 0 ? "cause: " : "bottleneck: ", to);
    write_safely(to, text_at(json_object_get(now, "bottleneck"), "text"), SIZE_MAX);
    fprintf(
        to, "\naccepted %s: passed %s, filtered %s, dropped %s, failed %s\n",
        count_words(number_at(now, "accepted")).text, count_words(number_at(now, "passed")).text,
        count_words(number_at(now, "filtered")).text, count_words(number_at(now, "dropped")).text,
        count_words(number_at(now, "failed")).text);
    write_latency(to, before, now);
    write_losses(to, json_object_get(now, "losses"));
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        write_table(to, &tables[i], before, now, seconds, columns >= WIDE_SCREEN);
}
