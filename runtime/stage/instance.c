#include "instance.h"

#include <runtime/endpoint/endpoint.h>
#include <runtime/launch/process.h>
#include <runtime/queue/writer.h>

#include <inttypes.h>
#include <stdlib.h>

#define RUNTIME_SHARED_BYTES (44 << 10) /* at most, of a block's shared memory */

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

static void free_instance(struct mr_instance *instance)
{
    mr_parameters_free(instance->parameters);
    mr_custom_close(instance->custom);
    free(instance->latest_spec);
    free(instance->name);
    free(instance->spec);
    free(instance);
}

static int load_stage(const mr_pipeline *pipeline, struct mr_instance *instance,
                      struct mr_spec *spec)
{
    if (strcmp(spec->kind, "custom") != 0)
        return find_stage(pipeline, spec->kind, &instance->stage);
    int rc =
        mr_custom_open(spec, pipeline->device.architecture, &pipeline->settings, &instance->custom);
    if (rc == 0)
        instance->stage = &instance->custom->stage;
    mr_custom_strip(spec);
    return rc;
}

/* A T4 (sm_75) gives a block 64 KiB of shared memory, and every later GPU at least 99. */
static uint32_t most_workspace_bytes(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->device_count; i++)
        if (pipeline->devices[i].architecture == 75)
            return (64 << 10) - RUNTIME_SHARED_BYTES;
    return (99 << 10) - RUNTIME_SHARED_BYTES;
}

struct mr_surroundings mr_instance_surroundings(const mr_pipeline *pipeline,
                                                const struct mr_instance *instance,
                                                const struct mr_format *input)
{
    return (struct mr_surroundings){instance->name, &pipeline->settings, input,
                                    most_workspace_bytes(pipeline), MR_AS_IT_IS};
}

static int fill_instance(mr_pipeline *pipeline, struct mr_instance *instance)
{
    struct mr_spec spec;
    int rc = mr_spec_parse(instance->spec, &spec);
    rc = rc < 0 ? rc : load_stage(pipeline, instance, &spec);
    rc = rc < 0 ? rc : mr_spec_part(&spec, &instance->part);
    if (rc == 0)
        rc = mr_parameters_make(instance->stage, &spec,
                                mr_instance_surroundings(pipeline, instance, NULL),
                                &instance->parameters);
    mr_spec_free(&spec);
    return rc < 0 && *instance->name ? mr_fail_in(rc, instance->name) : rc;
}

int mr_stage_add(mr_pipeline *pipeline, const char *spec)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a stage");
    rc = rc < 0 ? rc : mr_shm_client_forbid(pipeline, "a stage");
    if (rc < 0)
        return rc;
    if (pipeline->chain.count == MR_MAX_STAGES)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d stages", MR_MAX_STAGES);
    struct mr_instance *instance = calloc(1, sizeof *instance);
    if (!instance)
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    instance->spec = strdup(spec ? spec : "");
    instance->name = instance->spec ? mr_spec_name(instance->spec) : NULL;
    rc = instance->name ? fill_instance(pipeline, instance)
                        : mr_fail(MR_ENOMEM, "no memory for a stage");
    if (rc < 0) {
        free_instance(instance);
        return rc;
    }
    instance->branch = pipeline->branch_count;
    instance->first_setup = instance->parameters->setup;
    pipeline->chain.bounds[pipeline->chain.count] = instance->parameters->setup.bound;
    pipeline->instances[pipeline->chain.count++] = instance;
    return 0;
}

int mr_instance_settle(mr_pipeline *pipeline, uint32_t index, const struct mr_stream *input)
{
    struct mr_instance *instance = pipeline->instances[index];
    instance->input = *input;
    if (instance->parameters) {
        int rc = mr_parameters_settle(instance->parameters, &instance->input.format);
        if (rc < 0)
            return rc;
        instance->first_setup = instance->parameters->setup;
        pipeline->chain.bounds[index] = instance->first_setup.bound;
    }
    return mr_stream_check(input, &instance->first_setup);
}

int mr_stages_prepare(mr_pipeline *pipeline)
{
    uint64_t(*words)[MR_MAX_QUEUES], packet_sources = 0, live_captures = 0;
    size_t bytes = pipeline->chain.count * sizeof *words;
    int rc = mr_arena_add(&pipeline->arena, &pipeline->device, MR_MAPPED, bytes, &words);
    if (rc < 0)
        return rc;
    memset(words, 0, bytes);
    for (uint32_t i = 0; i < pipeline->writer_count; i++) {
        const struct mr_endpoint *source = pipeline->writers[i]->source;
        packet_sources |= (uint64_t)mr_writer_format(pipeline->writers[i])->has_packets << i;
        live_captures |= (uint64_t)(source && source->is_live_capture) << i;
    }
    for (uint32_t i = 0; i < pipeline->chain.count; i++) {
        pipeline->instances[i]->parameters->facts =
            (struct mr_stream_facts){packet_sources, words[i], live_captures};
        pipeline->instances[i]->left_over = (_Atomic uint64_t *)words[i];
    }
    return 0;
}

int mr_stages_admit(mr_pipeline *pipeline, uint32_t source, bool has_packets)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->chain.count; i++) {
        struct mr_instance *instance = pipeline->instances[i];
        uint64_t *sources = &instance->parameters->facts.packet_sources;
        instance->left_by_clients += atomic_exchange(&instance->left_over[source], 0) >> 8;
        if ((*sources >> source & 1) == has_packets)
            continue;
        *sources ^= UINT64_C(1) << source;
        rc = mr_parameters_upload_facts(instance->parameters, &pipeline->device);
    }
    return rc;
}

uint64_t mr_instance_left_over(const struct mr_instance *instance)
{
    const _Atomic uint64_t *words = instance->left_over;
    uint64_t samples = instance->left_by_clients;
    for (uint32_t source = 0; words && source < MR_MAX_QUEUES; source++)
        samples += words[source] >> 8;
    return samples;
}

/* A client's bad request does not fail its server. */
uint64_t mr_instance_stray_bytes(const mr_pipeline *pipeline, uint32_t index)
{
    const _Atomic uint64_t *words = pipeline->instances[index]->left_over;
    if (!words || pipeline->phase != MR_ENDED)
        return 0;
    uint64_t bytes = 0;
    for (uint32_t source = 0; source < pipeline->source_count; source++) {
        const struct mr_endpoint *endpoint = pipeline->writers[source]->source;
        if (!endpoint || !endpoint->kind->server)
            bytes += words[source] & 255;
    }
    return bytes;
}

int mr_instance_stand_in(mr_pipeline *pipeline, const struct mr_served_stage *served)
{
    struct mr_instance *instance = calloc(1, sizeof *instance);
    if (!instance)
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    instance->name = strndup(served->name, sizeof served->name);
    instance->custom = calloc(1, sizeof *instance->custom);
    if (!instance->name || !instance->custom) {
        free_instance(instance);
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    }
    memcpy(instance->custom->info.reasons, served->reasons, sizeof served->reasons - 1);
    instance->custom->stage.info = &instance->custom->info;
    instance->stage = &instance->custom->stage;
    instance->branch = served->branch;
    instance->first_setup.bound = served->bound;
    instance->first_setup.sample_type = served->sample_type;
    instance->first_setup.output = served->output;
    pipeline->instances[pipeline->chain.count++] = instance;
    return 0;
}

bool mr_instance_may_emit_several(const struct mr_instance *instance)
{
    const struct mr_bound *bound = &instance->first_setup.bound;
    return bound->outputs > 1 || bound->bytes_per_output || instance->stage->info->has_flush;
}

void mr_stages_explain(const mr_pipeline *pipeline, uint32_t source, uint64_t sequence,
                       struct mr_result result)
{
    static const char *const common[MR_STAGE_REASON] = {
        [MR_PAST_BOUND] = "its output is past the stage's declared bound, or an earlier stage's",
        [MR_TOO_MANY_KEYS] = "its key is one more than MR_STAGE_KEYS allows",
        [MR_LACKS_PART] = "it lacks the part that part= names",
    };
    uint32_t hop = result.span.at % 32, reason = result.span.at / 32 % MR_REASON_LIMIT;
    struct mr_instance *instance =
        hop && hop <= pipeline->chain.count ? pipeline->instances[hop - 1] : NULL;
    if (!instance || instance->has_explained[reason])
        return;
    instance->has_explained[reason] = true;
    const char *text = reason < MR_STAGE_REASON ? common[reason] : instance->stage->info->reasons;
    for (uint32_t i = MR_STAGE_REASON; i < reason && text; i++)
        text = strchr(text, '|') ? strchr(text, '|') + 1 : NULL;
    text = text && *text ? text : "the stage gave no reason";
    mr_note(&pipeline->settings, "%s: failed message %" PRIu64 " of source %u: %.*s",
            instance->name, sequence, source, (int)strcspn(text, "|"), text);
}

void mr_stages_free(mr_pipeline *pipeline)
{
    while (pipeline->chain.count)
        free_instance(pipeline->instances[--pipeline->chain.count]);
    while (pipeline->registrations) {
        struct mr_registration *registration = pipeline->registrations;
        pipeline->registrations = registration->next;
        free(registration);
    }
}
