#include "instance.h"
#include "match.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define RUNTIME_SHARED_BYTES (38 << 10) /* at most, of a block's shared memory */

/* The shared memory that a GPU gives a block. Every one after a T4 has at least 99 KiB. */
static uint32_t shared_kib(uint32_t architecture)
{
    switch (architecture) {
    case 75: return 64;
    case 80: return 163;
    case 90:
    case 100: return 227;
    default: return 99;
    }
}

static uint32_t most_workspace_bytes(const struct mr_devices *devices)
{
    uint32_t kib = shared_kib(devices->list[0].architecture);
    for (uint32_t i = 1; i < devices->count; i++)
        kib = (uint32_t)mr_min(kib, shared_kib(devices->list[i].architecture));
    return (kib << 10) - RUNTIME_SHARED_BYTES;
}

int mr_instance_set_up(struct mr_instance *instance, const struct mr_spec *spec,
                       const struct mr_settings *settings, const struct mr_devices *devices)
{
    const struct mr_setup_context context = {instance->name, settings, NULL,
                                             most_workspace_bytes(devices), MR_AS_IT_IS};
    int rc = mr_spec_part(spec, &instance->part);
    if (rc == 0)
        rc = mr_parameters_make(instance->stage, spec, context, &instance->parameters);
    if (rc == 0)
        instance->first_setup = instance->parameters->setup;
    return rc;
}

/* Until it is settled, a stage is set up for a stream of which nothing is known. */
int mr_instance_settle(struct mr_instance *instance, const struct mr_stream *input)
{
    const struct mr_setup *setup = &instance->first_setup;
    uint32_t own_element = setup->takes_any_type ? setup->output.element : setup->sample_type;
    instance->input = *input;
    if (instance->parameters) {
        int rc = mr_parameters_settle(instance->parameters, &instance->input.format);
        if (rc == 0)
            rc = mr_match_skip_labels(instance->parameters, input->labels);
        if (rc < 0)
            return rc;
        instance->first_setup = instance->parameters->setup;
    }
    int rc = mr_stream_check(input, setup);
    if (rc < 0 || !setup->sample_type)
        return rc;
    return mr_stream_check_untyped(input, own_element);
}

void mr_instance_free(struct mr_instance *instance)
{
    mr_parameters_free(instance->parameters);
    mr_custom_close(instance->custom);
    free(instance->latest_spec);
    free(instance->name);
    free(instance->spec);
    free(instance);
}

/* ---- Updates ---- */

static bool may_make_more(const struct mr_bound *was, const struct mr_bound *now)
{
    if (now->bytes_per_output &&
        (!was->bytes_per_output || now->bytes_per_output < was->bytes_per_output))
        return true;
    return now->outputs > was->outputs || now->growth_256 > was->growth_256 ||
           now->extra_bytes > was->extra_bytes || now->extra_parts > was->extra_parts ||
           now->flush_bytes > was->flush_bytes || now->flush_outputs > was->flush_outputs ||
           now->bytes_in_tag > was->bytes_in_tag || now->ignores_cuts < was->ignores_cuts;
}

/* The kind of memory of which `next` needs more than `first`, or NULL. */
static const char *find_shortage(const struct mr_setup *first, const struct mr_setup *next)
{
    if (may_make_more(&first->bound, &next->bound))
        return "room for output";
    if (next->bound.scratch_bytes > first->bound.scratch_bytes ||
        next->workspace_bytes > first->workspace_bytes ||
        next->task_memory_bytes > first->task_memory_bytes)
        return "working memory";
    if (next->shared_state_bytes > first->shared_state_bytes ||
        next->source_state_bytes > first->source_state_bytes)
        return "state";
    return NULL;
}

static int check_fit(const struct mr_setup *first, const struct mr_setup *next)
{
    if (next->output.element != first->output.element ||
        next->output.sample_rate != first->output.sample_rate)
        return mr_fail(MR_EINVAL, "another type or rate of output takes a restart");
    if (next->row_bytes != first->row_bytes)
        return mr_fail(MR_EINVAL, "to go from rows of %u bytes to rows of %u takes a restart",
                       first->row_bytes, next->row_bytes);
    if (!next->step_above_bytes != !first->step_above_bytes)
        return mr_fail(MR_EINVAL, "to begin or cease to keep order takes a restart");
    if (next->allows_losses != first->allows_losses)
        return mr_fail(MR_EINVAL, "to begin or cease to allow losses takes a restart");
    if (first->scratch_may_move && !next->scratch_may_move)
        return mr_fail(MR_EINVAL, "to keep the scratch from moving takes a restart");
    if (next->flush_period_ns != first->flush_period_ns)
        return mr_fail(MR_EINVAL, "another period for its flushes takes a restart");
    const char *shortage = find_shortage(first, next);
    if (!shortage)
        return 0;
    return mr_fail(MR_EINVAL, "it needs more %s than at the start, which takes a restart",
                   shortage);
}

/* A pipe would give nothing the second time, or wait for ever for a writer. */
static int check_rereadable(const struct mr_stage_info *info, const struct mr_spec *spec)
{
    for (const struct mr_option_info *option = info->options; *option->name; option++) {
        const char *path = mr_spec_value(spec, option->name);
        struct stat file;
        if (!path)
            path = strcmp(option->name, info->argument) == 0 ? spec->argument : option->fallback;
        if (mr_option_names_file(option) && stat(path, &file) == 0 && !S_ISREG(file.st_mode))
            return mr_fail(MR_EINVAL, "'%s' is not a regular file, so it cannot be read again",
                           path);
    }
    return 0;
}

static int check_same_stage(const struct mr_instance *instance, const struct mr_spec *spec)
{
    struct mr_spec first;
    int32_t part = instance->part;
    int rc = mr_spec_parse(instance->spec, &first);
    if (rc == 0)
        rc = mr_spec_part(spec, &part);
    if (rc == 0 && (strcmp(spec->kind, first.kind) != 0 || part != instance->part ||
                    (instance->custom && strcmp(spec->argument, first.argument) != 0)))
        rc = mr_fail(MR_EINVAL,
                     "an update of %s keeps its kind, its code and its part=", instance->name);
    if (rc == 0 && instance->custom)
        rc = mr_custom_check_unchanged(instance->custom, &first, spec);
    mr_spec_free(&first);
    return rc;
}

int mr_instance_prepare_update(const struct mr_instance *instance, const char *text,
                               enum mr_file_wait wait, struct mr_parameters **out)
{
    struct mr_setup_context context = instance->parameters->context;
    context.input = &instance->input.format;
    context.wait = wait;
    struct mr_spec spec;
    int rc = mr_spec_parse(text, &spec);
    if (rc == 0 && !instance->custom && !*instance->stage->info->argument)
        mr_spec_take_argument_as_option(&spec);
    if (rc == 0)
        rc = check_same_stage(instance, &spec);
    if (instance->custom)
        mr_custom_strip(&spec);
    if (rc == 0)
        rc = check_rereadable(instance->stage->info, &spec);
    if (rc == 0)
        rc = mr_parameters_make(instance->stage, &spec, context, out);
    mr_spec_free(&spec);
    if (rc == 0)
        rc = mr_stream_check(&instance->input, &(*out)->setup);
    if (rc == 0)
        rc = mr_match_skip_labels(*out, instance->input.labels);
    if (rc < 0)
        return rc;
    return check_fit(&instance->first_setup, &(*out)->setup);
}

/* ---- Counts and failures ---- */

/* The two fields of a word that mr_set_left_over() has written. */
#define LEFT_SAMPLES(word) ((word) >> 8)
#define LEFT_BYTES(word) (255 & (word))

uint64_t mr_instance_left_over(const struct mr_instance *instance)
{
    const _Atomic uint64_t *words = instance->left_over;
    uint64_t samples = instance->left_by_clients;
    for (uint32_t source = 0; words && source < MR_MAX_QUEUES; source++)
        samples += LEFT_SAMPLES(words[source]);
    return samples;
}

uint64_t mr_instance_left_over_bytes(const struct mr_instance *instance, uint32_t source)
{
    const _Atomic uint64_t *words = instance->left_over;
    return words ? LEFT_BYTES(words[source]) : 0;
}

void mr_instance_forget_source(struct mr_instance *instance, uint32_t source)
{
    instance->left_by_clients += LEFT_SAMPLES(atomic_exchange(&instance->left_over[source], 0));
}

bool mr_instance_may_emit_several(const struct mr_instance *instance)
{
    const struct mr_bound *bound = &instance->first_setup.bound;
    return bound->outputs > 1 || bound->bytes_per_output || instance->stage->info->has_flush;
}

/* The phrase ends at the next '|', if there is one. */
static const char *phrase_of(const struct mr_instance *instance, uint32_t reason)
{
    static const char *const common[MR_STAGE_REASON] = {
        [MR_PAST_BYTES] =
            "its output of %1 bytes is past the bound of %2; raise MR_STAGE_GROWTH or "
            "MR_STAGE_EXTRA_BYTES, in this stage or one that repeats bytes before it",
        [MR_PAST_OUTPUTS] = "its %1 outputs are past the bound of %2; raise MR_STAGE_OUTPUTS, or "
                            "set MR_STAGE_BYTES_PER_OUTPUT",
        [MR_PAST_PARTS] = "the %1 parts of its outputs are past the bound of %2; raise "
                          "MR_STAGE_EXTRA_PARTS",
        [MR_CANNOT_WRITE] = "the stage made an output in a slice, which only its step may, or with "
                            "MR_STAGE_OUTPUTS at 0",
        [MR_PAST_INPUT] =
            "the stage forwarded up to byte %1 of a part that has %2, or is not there",
        [MR_TOO_MANY_KEYS] = "its key is one more than MR_STAGE_KEYS allows",
        [MR_LACKS_PART] = "it lacks the part that part= names",
    };
    const char *text = reason < MR_STAGE_REASON ? common[reason] : instance->stage->info->reasons;
    for (uint32_t i = MR_STAGE_REASON; i < reason && text; i++)
        text = strchr(text, '|') ? strchr(text, '|') + 1 : NULL;
    return text && *text && *text != '|' ? text : "the stage gave no reason";
}

void mr_instance_explain(const struct mr_instance *instance, struct mr_result failure, char *text,
                         size_t size)
{
    const char *at = phrase_of(instance, MR_ENDING_REASON(failure.span.at));
    for (size_t used = 0; *at && *at != '|' && used < size; at++) {
        if (at[0] != '%' || (at[1] != '1' && at[1] != '2')) {
            used += (size_t)snprintf(text + used, size - used, "%c", *at);
            continue;
        }
        uint32_t number = mr_packed_number(mr_ending_numbers(failure.span), *++at == '2');
        used += (size_t)snprintf(text + used, size - used, "%s%u",
                                 number & MR_IS_ROUNDED ? "about " : "", mr_number_value(number));
    }
}
