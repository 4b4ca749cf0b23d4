#include "configuration.h"

#include "file.h"

#include <kernels/room.h>

#include <stdio.h>
#include <stdlib.h>

#define MAX_SOURCE_STATE_BYTES (1U << 30)

struct mr_host_table {
    struct mr_host_table *next;
    void *data;
};

/* In the order of TYPE_NAMES. Those from TEXT on are bytes. */
enum type { FLAG, INT, CHOICE, FLOAT, DOUBLE, DURATION, TEXT, BINARY_FILE, TEXT_FILE, TABLE };
#define TYPE_NAMES "flag|int|choice|float|double|duration|text|file|text_file|table"

static int type_of(const struct mr_option_info *option)
{
    return mr_parse_choice(option->name, option->type, TYPE_NAMES);
}

/* Takes ownership of `data`, even on failure. */
static void *adopt(struct mr_configuration *configuration, void *data)
{
    struct mr_host_table *table = data ? malloc(sizeof *table) : NULL;
    if (!table) {
        free(data);
        return NULL;
    }
    *table = (struct mr_host_table){configuration->tables, data};
    configuration->tables = table;
    return data;
}

static void free_tables(struct mr_configuration *configuration)
{
    while (configuration->tables) {
        struct mr_host_table *table = configuration->tables;
        configuration->tables = table->next;
        free(table->data);
        free(table);
    }
}

static void *setup_allocate(struct mr_setup *setup, uint64_t bytes)
{
    return adopt((struct mr_configuration *)setup, calloc(1, mr_max(bytes, 1)));
}

static int setup_fail(struct mr_setup *setup, const char *format, ...)
{
    (void)setup;
    va_list arguments;
    va_start(arguments, format);
    mr_describe_failure_v(format, arguments);
    va_end(arguments);
    return MR_EINVAL;
}

static void setup_note(struct mr_setup *setup, const char *format, ...)
{
    const struct mr_configuration *configuration = (struct mr_configuration *)setup;
    char note[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    mr_note(configuration->settings, "%s: %s", configuration->name, note);
}

static int read_bytes(struct mr_configuration *configuration, int type, const char *text,
                      struct mr_bytes *out)
{
    struct mr_contents contents = {NULL, strlen(text)};
    int rc = 0;
    if (type == TEXT || !*text)
        contents.data = (uint8_t *)strdup(text);
    else
        rc = (type == TEXT_FILE ? mr_file_read_text : mr_file_read)(text, &contents);
    if (rc < 0)
        return rc;
    *out = (struct mr_bytes){adopt(configuration, contents.data), contents.size};
    return out->data ? 0 : mr_fail(MR_ENOMEM, "no memory for an option");
}

/* `text` is NULL for an option that the spec leaves out. */
static int read_value(struct mr_configuration *configuration, const struct mr_option_info *option,
                      const char *text, union mr_option_value *value)
{
    int type = type_of(option), rc;
    if (!text && (type == CHOICE || !*option->fallback))
        return type < 0 ? type : 0;
    text = text ? text : option->fallback;
    bool flag;
    double real;
    switch (type) {
    case FLAG:
        rc = mr_parse_flag(option->name, text, &flag);
        value->integer = flag;
        return rc;
    case INT: return mr_parse_integer(option->name, text, INT64_MIN, INT64_MAX, &value->integer);
    case CHOICE:
        value->integer = rc = mr_parse_choice(option->name, text, option->fallback);
        return rc < 0 ? rc : 0;
    case FLOAT:
        rc = mr_parse_real(option->name, text, &real);
        value->single = (float)real;
        return rc;
    case DOUBLE: return mr_parse_real(option->name, text, &value->real);
    case DURATION: return mr_parse_duration(option->name, text, (uint64_t *)&value->integer);
    default: return type < 0 ? type : read_bytes(configuration, type, text, &value->bytes);
    }
}

static int check_words(const struct mr_stage_info *info, const struct mr_spec *spec)
{
    const char *names[MR_MAX_OPTIONS + 1];
    size_t count = 0;
    for (const struct mr_option_info *option = info->options; *option->name; option++) {
        bool is_argument = strcmp(option->name, info->argument) == 0;
        if (is_argument && !*spec->argument && !*option->fallback &&
            !mr_spec_value(spec, option->name))
            return mr_fail(MR_EINVAL, "write %s:%s, giving %s", spec->kind,
                           type_of(option) > TEXT ? "FILE" : "VALUE", option->help);
        if (type_of(option) != TABLE)
            names[count++] = option->name;
    }
    names[count++] = "part";
    if (*spec->argument && !*info->argument)
        return mr_fail(MR_EINVAL, "%s takes no argument, but was given '%s'", spec->kind,
                       spec->argument);
    return mr_spec_check(spec, names, count);
}

static int read_values(struct mr_configuration *configuration, const struct mr_spec *spec)
{
    const struct mr_stage_info *info = configuration->info;
    int rc = check_words(info, spec);
    for (size_t i = 0; rc == 0 && *info->options[i].name; i++) {
        const char *name = info->options[i].name, *text = mr_spec_value(spec, name);
        if (!text && *spec->argument && strcmp(name, info->argument) == 0)
            text = spec->argument;
        rc = read_value(configuration, &info->options[i], text, &configuration->values[i]);
    }
    return rc;
}

static int set_up(struct mr_configuration *configuration, const struct mr_stage *stage)
{
    struct mr_setup *setup = &configuration->setup;
    mr_name_failure("its set-up failed");
    if (stage->setup && stage->setup(setup, configuration->values) != 0)
        return MR_EINVAL;
    if (setup->source_state_bytes > MAX_SOURCE_STATE_BYTES)
        return mr_fail(MR_EINVAL, "its state for each source is over the limit of 1 GiB");
    if (mr_bound_writes(&setup->bound) != mr_bound_writes(&stage->info->bound))
        return mr_fail(MR_EINVAL, "its set-up cannot change whether MR_STAGE_OUTPUTS is 0");
    return 0;
}

int mr_configuration_make(const struct mr_stage *stage, const struct mr_spec *spec,
                          const char *name, const struct mr_settings *settings,
                          struct mr_configuration **out)
{
    const struct mr_stage_info *info = stage->info;
    struct mr_configuration *configuration = calloc(1, sizeof *configuration);
    if (!configuration)
        return mr_fail(MR_ENOMEM, "no memory for a stage's options");
    configuration->setup = (struct mr_setup){info->bound,
                                             info->shared_state_bytes,
                                             info->source_state_bytes,
                                             info->workspace_bytes,
                                             0,
                                             setup_allocate,
                                             setup_fail,
                                             setup_note};
    configuration->info = info;
    configuration->settings = settings;
    configuration->name = name;
    int rc = read_values(configuration, spec);
    rc = rc < 0 ? rc : set_up(configuration, stage);
    if (rc < 0) {
        mr_configuration_free(configuration);
        return rc;
    }
    *out = configuration;
    return 0;
}

static int upload_to(struct mr_configuration *configuration, const struct mr_device *device,
                     const void **options)
{
    const struct mr_option_info *infos = configuration->info->options;
    struct mr_holdings *holdings = &configuration->holdings;
    union mr_option_value values[MR_MAX_OPTIONS + 1];
    memcpy(values, configuration->values, sizeof values);
    for (size_t i = 0; *infos[i].name; i++) {
        struct mr_bytes *bytes = &values[i].bytes;
        if (type_of(&infos[i]) < TEXT)
            continue;
        int rc = mr_holdings_upload(holdings, device, bytes->data, bytes->size, &bytes->data);
        if (rc < 0)
            return rc;
    }
    return mr_holdings_upload(holdings, device, values, sizeof values, options);
}

int mr_configuration_upload(struct mr_configuration *configuration, const struct mr_device *devices,
                            uint32_t count)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < count; i++)
        rc = upload_to(configuration, &devices[i], &configuration->options[i]);
    free_tables(configuration);
    return rc;
}

void mr_configuration_free(struct mr_configuration *configuration)
{
    while (configuration) {
        struct mr_configuration *older = configuration->older;
        free_tables(configuration);
        mr_holdings_release(&configuration->holdings);
        free(configuration);
        configuration = older;
    }
}
