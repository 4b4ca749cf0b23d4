/* Describes every kind of endpoint and stage, from the tables that specs are checked against. */
#include <runtime/endpoint/kinds.h>

#include <runtime/base/print.h>
#include <runtime/stage/match.h>
#include <runtime/stage/stages.h>

#include <stdio.h>

static void describe_endpoints(FILE *out, const char *heading, const struct mr_kind *const *kinds)
{
    fprintf(out, "%s\n", heading);
    for (; *kinds; kinds++) {
        struct mr_word_list options = {0};
        for (const char *const *option = (*kinds)->options; *option; option++)
            mr_word_list_add(&options, *option);
        mr_word_list_add(&options, "full");
        fprintf(out, "  %s:%s\n", (*kinds)->name, (*kinds)->argument);
        fprintf(out, "      options: %s\n", options.text);
    }
}

static void describe_stage(FILE *out, const struct mr_stage *stage)
{
    const struct mr_stage_info *info = stage->info;
    fprintf(out, "  %s%s%s: %s\n", stage->name, *info->argument ? ":" : "", info->argument,
            info->help);
    for (const struct mr_option_info *option = info->options; *option->name; option++) {
        if (strcmp(option->type, "table") != 0)
            fprintf(out, "      %-9s %s%s%s: %s\n", option->name, option->type,
                    *option->fallback ? " " : "", mr_option_fallback(option), option->help);
    }
}

static void describe_kinds(FILE *out)
{
    describe_endpoints(out, "Sources", mr_source_kinds);
    fputs("\nStages (each also takes part)\n"
          "  custom:FILE: your own stage, from a .c, .cu or .so file\n"
          "      options: include, define, object, debug, and the stage's own\n",
          out);
    for (const struct mr_stage *const *stage = mr_built_in_stages; *stage; stage++)
        if (*stage != &mr_stage_match_ids)
            describe_stage(out, *stage);
    describe_endpoints(out, "\nSinks", mr_sink_kinds);
    describe_endpoints(out, "\nServers", mr_server_kinds);
}

char *mr_describe_kinds(void)
{
    return mr_print_to_string(describe_kinds);
}
