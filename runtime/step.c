#include "step.h"

#include "process.h"

#include <inttypes.h>
#include <stdlib.h>

struct mr_registration {
    struct mr_registration *next;
    const struct mr_stage *stage;
};

extern const struct mr_stage mr_stage_bpf, mr_stage_fir, mr_stage_flows, mr_stage_match,
    mr_stage_pass, mr_stage_spectrum;

const struct mr_stage *const mr_built_in_stages[] = {
    &mr_stage_bpf,      &mr_stage_fir, &mr_stage_flows, &mr_stage_match, &mr_stage_pass,
    &mr_stage_spectrum, NULL};

int mr_stage_register(mr_pipeline *pipeline, const struct mr_stage *stage)
{
    if (mr_is_inherited(pipeline))
        return mr_require_own(pipeline);
    if (mr_check_layout("stage", stage->layout_version, MR_LAYOUT_VERSION) < 0)
        return MR_EINVAL;
    struct mr_registration *registration = malloc(sizeof *registration);
    if (!registration)
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    *registration = (struct mr_registration){pipeline->registrations, stage};
    pipeline->registrations = registration;
    return 0;
}

static int find_stage(const mr_pipeline *pipeline, const char *kind, const struct mr_stage **out)
{
    struct mr_word_list choices = {"custom"};
    for (const struct mr_registration *r = pipeline->registrations; r; r = r->next) {
        *out = r->stage;
        if (strcmp(r->stage->name, kind) == 0)
            return 0;
        mr_word_list_add(&choices, r->stage->name);
    }
    for (const struct mr_stage *const *stage = mr_built_in_stages; *stage; stage++) {
        *out = *stage;
        if (strcmp((*stage)->name, kind) == 0)
            return 0;
        mr_word_list_add(&choices, (*stage)->name);
    }
    return mr_fail(MR_EINVAL, "unknown stage '%s'; the stages are %s", kind, choices.text);
}

static void free_step(struct mr_step *step)
{
    mr_configuration_free(step->configuration);
    mr_custom_close(step->custom);
    free(step->latest_spec);
    free(step->name);
    free(step->spec);
    free(step);
}

static int load_stage(const mr_pipeline *pipeline, struct mr_step *step, struct mr_spec *spec)
{
    if (strcmp(spec->kind, "custom") != 0)
        return find_stage(pipeline, spec->kind, &step->stage);
    int rc = mr_custom_open(spec, pipeline->device.architecture, &step->custom);
    if (rc == 0)
        step->stage = &step->custom->stage;
    mr_custom_strip(spec);
    return rc;
}

static int fill_step(mr_pipeline *pipeline, struct mr_step *step)
{
    struct mr_spec spec;
    int rc = mr_spec_parse(step->spec, &spec);
    rc = rc < 0 ? rc : load_stage(pipeline, step, &spec);
    rc = rc < 0 ? rc : mr_spec_part(&spec, &step->part);
    if (rc == 0)
        rc = mr_configuration_make(step->stage, &spec, step->name, &pipeline->settings,
                                   &step->configuration);
    mr_spec_free(&spec);
    return rc < 0 && *step->name ? mr_fail_in(rc, step->name) : rc;
}

int mr_stage_add(mr_pipeline *pipeline, const char *spec)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a stage");
    rc = rc < 0 ? rc : mr_tether_forbid(pipeline, "a stage");
    if (rc < 0)
        return rc;
    if (pipeline->chain.count == MR_MAX_STAGES)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d stages", MR_MAX_STAGES);
    struct mr_step *step = calloc(1, sizeof *step);
    if (!step)
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    step->spec = strdup(spec ? spec : "");
    step->name = step->spec ? mr_spec_name(step->spec) : NULL;
    rc = step->name ? fill_step(pipeline, step) : mr_fail(MR_ENOMEM, "no memory for a stage");
    if (rc < 0) {
        free_step(step);
        return rc;
    }
    step->branch = pipeline->branch_count;
    step->first_setup = step->configuration->setup;
    pipeline->chain.bounds[pipeline->chain.count] = step->configuration->setup.bound;
    pipeline->steps[pipeline->chain.count++] = step;
    return 0;
}

int mr_step_stand_in(mr_pipeline *pipeline, const struct mr_served_stage *served)
{
    struct mr_step *step = calloc(1, sizeof *step);
    if (!step)
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    step->name = strndup(served->name, sizeof served->name);
    step->custom = calloc(1, sizeof *step->custom);
    if (!step->name || !step->custom) {
        free_step(step);
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    }
    memcpy(step->custom->info.reasons, served->reasons, sizeof served->reasons - 1);
    step->custom->stage.info = &step->custom->info;
    step->stage = &step->custom->stage;
    step->branch = served->branch;
    pipeline->steps[pipeline->chain.count++] = step;
    return 0;
}

bool mr_step_may_emit_several(const struct mr_step *step)
{
    const struct mr_bound *bound = &step->first_setup.bound;
    return bound->outputs > 1 || bound->bytes_per_output || step->stage->info->has_flush;
}

void mr_steps_explain(const mr_pipeline *pipeline, uint32_t source, uint64_t sequence,
                      struct mr_result result)
{
    static const char *const common[MR_STAGE_REASON] = {
        [MR_PAST_BOUND] = "its output is past the stage's declared bound, or an earlier stage's",
        [MR_TOO_MANY_KEYS] = "its key is one more than MR_STAGE_KEYS allows",
        [MR_LACKS_PART] = "it lacks the part that part= names",
    };
    uint32_t hop = result.span.at % 32, reason = result.span.at / 32 % MR_REASON_LIMIT;
    struct mr_step *step = hop && hop <= pipeline->chain.count ? pipeline->steps[hop - 1] : NULL;
    if (!step || step->has_explained[reason])
        return;
    step->has_explained[reason] = true;
    const char *text = reason < MR_STAGE_REASON ? common[reason] : step->stage->info->reasons;
    for (uint32_t i = MR_STAGE_REASON; i < reason && text; i++)
        text = strchr(text, '|') ? strchr(text, '|') + 1 : NULL;
    text = text && *text ? text : "the stage gave no reason";
    mr_note(&pipeline->settings, "%s: failed message %" PRIu64 " of source %u: %.*s", step->name,
            sequence, source, (int)strcspn(text, "|"), text);
}

void mr_steps_free(mr_pipeline *pipeline)
{
    while (pipeline->chain.count)
        free_step(pipeline->steps[--pipeline->chain.count]);
    while (pipeline->registrations) {
        struct mr_registration *registration = pipeline->registrations;
        pipeline->registrations = registration->next;
        free(registration);
    }
}
