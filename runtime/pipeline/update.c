/* Changes to a pipeline that is streaming. Both work by retiring the kernels and launching anew. */
#include <runtime/launch/launcher.h>
#include <runtime/launch/process.h>
#include <runtime/stage/instance.h>

#include <stdlib.h>
#include <sys/stat.h>

static int check_fit(const struct mr_setup *first, const struct mr_setup *next)
{
    const struct mr_bound *was = &first->bound, *now = &next->bound;
    bool has_more_outputs =
        now->outputs > was->outputs ||
        (now->bytes_per_output &&
         (!was->bytes_per_output || now->bytes_per_output < was->bytes_per_output));
    const char *need = NULL;
    if (now->growth_256 > was->growth_256 || now->extra_bytes > was->extra_bytes ||
        now->extra_parts > was->extra_parts || has_more_outputs ||
        now->flush_bytes > was->flush_bytes || now->flush_outputs > was->flush_outputs)
        need = "room for output";
    else if (now->scratch_bytes > was->scratch_bytes ||
             next->workspace_bytes > first->workspace_bytes)
        need = "working memory";
    else if (next->shared_state_bytes > first->shared_state_bytes ||
             next->source_state_bytes > first->source_state_bytes)
        need = "state";
    if (next->output.element != first->output.element ||
        next->output.sample_rate != first->output.sample_rate)
        return mr_fail(MR_EINVAL, "another type or rate of output takes a restart");
    if (next->flush_period_ns != first->flush_period_ns)
        return mr_fail(MR_EINVAL, "another period for its flushes takes a restart");
    return need ? mr_fail(MR_EINVAL, "it needs more %s than at the start, which takes a restart",
                          need)
                : 0;
}

/* A pipe would give nothing the second time, or wait for ever for a writer. */
static int check_rereadable(const struct mr_stage_info *info, const struct mr_spec *spec)
{
    for (const struct mr_option_info *option = info->options; *option->name; option++) {
        const char *path = mr_spec_value(spec, option->name);
        struct stat file;
        if (!path)
            path = strcmp(option->name, info->argument) == 0 ? spec->argument : option->fallback;
        if (strstr(option->type, "file") && stat(path, &file) == 0 && !S_ISREG(file.st_mode))
            return mr_fail(MR_EINVAL, "'%s' is not a regular file, so it cannot be read again",
                           path);
    }
    return 0;
}

static int make_version(mr_pipeline *pipeline, const struct mr_instance *instance, const char *text,
                        enum mr_file_wait wait, struct mr_parameters **out)
{
    struct mr_surroundings surroundings =
        mr_instance_surroundings(pipeline, instance, &instance->input.format);
    surroundings.wait = wait;
    struct mr_spec spec, first = {0};
    int32_t part = instance->part;
    int rc = mr_spec_parse(text, &spec);
    rc = rc < 0 ? rc : mr_spec_parse(instance->spec, &first);
    rc = rc < 0 ? rc : mr_spec_part(&spec, &part);
    if (rc == 0 && (strcmp(spec.kind, first.kind) != 0 || part != instance->part ||
                    (instance->custom && strcmp(spec.argument, first.argument) != 0)))
        rc = mr_fail(MR_EINVAL,
                     "an update of %s keeps its kind, its code and its part=", instance->name);
    if (rc == 0 && instance->custom)
        rc = mr_custom_check_unchanged(instance->custom, &first, &spec);
    if (instance->custom)
        mr_custom_strip(&spec);
    rc = rc < 0 ? rc : check_rereadable(instance->stage->info, &spec);
    if (rc == 0)
        rc = mr_parameters_make(instance->stage, &spec, surroundings, out);
    mr_spec_free(&spec);
    mr_spec_free(&first);
    if (rc == 0)
        rc = mr_stream_check(&instance->input, &(*out)->setup);
    if (rc < 0)
        return rc;
    return check_fit(&instance->first_setup, &(*out)->setup);
}

/* A message that began under an old version finishes under it. */
static bool is_in_use(const mr_pipeline *pipeline, const struct mr_parameters *version)
{
    for (uint32_t i = 0; i < mr_lane_count(pipeline); i++)
        if (mr_lane_progress(pipeline, i).delivered <
            mr_min(version->replaced_at[i], mr_lane_progress(pipeline, i).accepted))
            return true;
    return false;
}

/* Needs the kernels quiesced. */
static void install(mr_pipeline *pipeline, struct mr_instance *instance,
                    struct mr_parameters *version)
{
    for (uint32_t i = 0; i < mr_lane_count(pipeline); i++)
        instance->parameters->replaced_at[i] = mr_lane_progress(pipeline, i).accepted;
    version->older = instance->parameters;
    instance->parameters = version;
    while (version->older && is_in_use(pipeline, version->older))
        version = version->older;
    mr_parameters_free(version->older);
    version->older = NULL;
}

static int replace(mr_pipeline *pipeline, unsigned index, struct mr_parameters *version)
{
    int rc = mr_launcher_quiesce(pipeline);
    if (rc < 0) {
        mr_parameters_free(version);
        return rc;
    }
    version->facts = pipeline->instances[index]->parameters->facts;
    rc = mr_parameters_upload(version, pipeline->devices, pipeline->device_count);
    if (rc == 0) {
        for (uint32_t i = 0; i < pipeline->device_count; i++)
            pipeline->seats[i].launches[index + 1].options = version->options[i];
        install(pipeline, pipeline->instances[index], version);
    } else {
        mr_parameters_free(version);
    }
    mr_launcher_resume(pipeline);
    return rc;
}

int mr_stage_update(mr_pipeline *pipeline, unsigned index, const char *spec)
{
    int rc = mr_pipeline_require_started(pipeline, "updating a stage");
    rc = rc < 0 ? rc : mr_shm_client_forbid(pipeline, "an update");
    if (rc < 0)
        return rc;
    if (index >= pipeline->chain.count)
        return mr_fail(MR_EINVAL, "there is no stage %u; the pipeline has %u", index,
                       pipeline->chain.count);
    struct mr_instance *instance = pipeline->instances[index];
    char *text = strdup(spec                    ? spec
                        : instance->latest_spec ? instance->latest_spec
                                                : instance->spec);
    if (!text)
        return mr_fail(MR_ENOMEM, "no memory for a spec");
    struct mr_parameters *version = NULL;
    /* A caller that names a file knows that it is ready. A signal can come in the middle of a
     * write. */
    rc = make_version(pipeline, instance, text, spec ? MR_AS_IT_IS : MR_ONCE_WRITTEN, &version);
    if (rc < 0)
        mr_parameters_free(version);
    else
        rc = replace(pipeline, index, version);
    if (rc < 0)
        mr_describe_failure("%s: %s; the old version stays in force", instance->name,
                            mr_last_error());
    instance->updates += rc == 0;
    instance->refused_updates += rc < 0;
    free(rc < 0 ? text : instance->latest_spec);
    instance->latest_spec = rc < 0 ? instance->latest_spec : text;
    return rc;
}

void mr_pipeline_cancel(mr_pipeline *pipeline)
{
    if (pipeline->phase == MR_CONFIGURING || mr_is_inherited(pipeline))
        return;
    if (pipeline->shm_client)
        mr_shm_client_tell(pipeline->shm_client, MR_NOTICE_CANCEL,
                           mr_lane_progress(pipeline, 0).accepted);
    for (uint32_t lane = 0; lane < mr_lane_count(pipeline); lane++) {
        bool flushes = lane >= pipeline->source_count && lane < pipeline->writer_count;
        uint64_t count = flushes ? 0 : mr_lane_progress(pipeline, lane).accepted;
        for (uint32_t i = 0; i < pipeline->device_count; i++)
            mr_atomic_max(&pipeline->seats[i].control->cancelled[lane], count);
    }
    mr_relaunch(pipeline);
}
