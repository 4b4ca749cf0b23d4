#include "json.h"

#include "cli.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local bool has_lacked_memory;

static void *allocate(size_t size)
{
    void *memory = malloc(size);
    has_lacked_memory |= !memory;
    return memory;
}

void watch_json_memory(void)
{
    json_set_alloc_funcs(allocate, free);
}

bool json_lacked_memory(void)
{
    bool has_lacked = has_lacked_memory;
    has_lacked_memory = false;
    return has_lacked;
}

/* The length of the UTF-8 character that starts here, or 0. */
static size_t character_size(const char *text)
{
    unsigned char first = (unsigned char)*text;
    size_t size = 1U + (first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
    json_t *character = json_stringn(text, strnlen(text, size));
    json_decref(character);
    return character ? size : 0;
}

/* JSON holds only Unicode, so bytes that are not UTF-8 are read as Latin-1. */
json_t *json_text(const char *text)
{
    json_t *string = json_string(text);
    char wide[2 * PATH_MAX], *end = wide;
    while (!string && *text && end + 4 < wide + sizeof wide) {
        size_t size = character_size(text);
        const char as_latin[] = {(char)(0xc0 | (unsigned char)*text >> 6), (char)(*text & 0xbf)};
        end = mempcpy(end, size ? text : as_latin, size ? size : sizeof as_latin);
        text += size ? size : 1;
    }
    return string ? string : json_stringn(wide, (size_t)(end - wide));
}

void put_count(json_t *object, const char *key, uint64_t count)
{
    json_object_set_new(object, key, json_integer((json_int_t)count));
}

/* In indented text a number is the last word of its line, and any string there ends in a quote. */
static int put_line(FILE *to, const char *line)
{
    const char *word = strrchr(line, ' ');
    char *rest;
    long long integer = word ? strtoll(word, &rest, 10) : 0;
    if (integer >= 0 || (*rest && strcmp(rest, ",") != 0))
        return fprintf(to, "%s\n", line);
    return fprintf(to, "%.*s %" PRIu64 "%s\n", (int)(word - line), line, (uint64_t)integer, rest);
}

bool dump_json(FILE *to, const json_t *object, size_t flags)
{
    char *text = json_dumps(object, JSON_INDENT(2) | flags);
    bool is_written = text && !has_lacked_memory; /* it may leave out a key, and go on */
    for (char *rest = text; rest && is_written;)
        is_written = put_line(to, strsep(&rest, "\n")) >= 0;
    free(text);
    return is_written;
}

static json_t *object_at(json_t *parent, const char *key)
{
    if (!json_object_get(parent, key))
        json_object_set_new(parent, key, json_object());
    return json_object_get(parent, key);
}

void put_stage_metrics(json_t *entry, const mr_pipeline *pipeline, unsigned index)
{
    struct mr_stage_metric metric = {.struct_size = sizeof metric};
    for (unsigned i = 0; mr_stage_metric(pipeline, index, i, &metric) == 0; i++) {
        if (metric.is_gauge)
            json_object_set_new(object_at(entry, "gauges"), metric.name,
                                isfinite(metric.value) ? json_real(metric.value) : json_null());
        else
            put_count(object_at(entry, "counters"), metric.name, metric.count);
        json_object_set_new(object_at(entry, "help"), metric.name, json_text(metric.help));
    }
}

json_t *list_losses(mr_pipeline *pipeline)
{
    json_t *losses = json_array();
    struct mr_loss loss = {.struct_size = sizeof loss};
    for (unsigned i = 0; mr_pipeline_loss(pipeline, i, &loss) == 0; i++) {
        json_t *entry = add_entry(losses, loss.name);
        put_count(entry, "count", loss.count);
        put_count(entry, "times", loss.times);
        json_object_set_new(entry, "text", json_text(loss.text));
    }
    return losses;
}

const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

json_t *add_entry(json_t *list, const char *spec)
{
    json_t *entry = json_pack("{s:o}", "spec", json_text(spec));
    return json_array_append_new(list, entry) == 0 ? entry : NULL;
}

json_t *add_named_entry(json_t *list, const char *spec)
{
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%.*s", name_length(spec), spec);
    return add_entry(list, name);
}

void put_verdicts(json_t *object, const struct mr_counters *counts)
{
    put_count(object, "accepted", counts->accepted);
    put_count(object, "passed", counts->passed);
    put_count(object, "filtered", counts->filtered);
    put_count(object, "dropped", counts->dropped);
    put_count(object, "failed", counts->failed);
}
