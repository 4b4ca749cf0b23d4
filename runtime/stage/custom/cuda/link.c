#include "link.h"

#include <stdlib.h>
#include <string.h>

struct job {
    const struct mr_nvjitlink *linker;
    const struct mr_build *build;
    const char *target;
    struct mr_contents consumer;
    struct mr_link *link;
};

static int check(int result)
{
    return result == 0 ? 0 : mr_fail(MR_EDEVICE, "nvJitLink has failed (error %d)", result);
}

/* Adds the product to what `out` holds. */
static int fetch(const struct job *job, struct mr_link_product product, struct mr_contents *out)
{
    size_t size;
    int rc = check(product.get_size(job->link, &size));
    if (rc < 0 || size == 0)
        return rc;
    uint8_t *data = realloc(out->data, out->size + size + 1);
    if (!data)
        return mr_fail(MR_ENOMEM, "no memory for the compiled stage");
    memset(data + out->size, 0, size + 1);
    rc = check(product.get(job->link, data + out->size));
    *out = (struct mr_contents){data, out->size + size};
    return rc;
}

/* `refused` is the input that it would not take, or NULL. */
static int reject(const struct job *job, int result, const char *refused)
{
    struct mr_contents log = {0};
    int rc = fetch(job, job->linker->error_log, &log);
    const char *text = log.data ? (const char *)log.data : "";
    int size = (int)strnlen(text, MR_ERROR_BYTES / 2), version = job->linker->version;
    while (size && text[size - 1] == '\n')
        size--;
    if (rc == 0 && refused)
        rc = mr_fail(MR_EINVAL,
                     "nvJitLink %d.%d cannot read '%s' (error %d); if a later CUDA compiler made "
                     "it, install an nvJitLink that is as new\n%.*s",
                     version / 1000, version % 1000 / 10, refused, result, size, text);
    else if (rc == 0)
        rc = mr_fail(MR_EINVAL, "it does not link (error %d):\n%.*s", result, size, text);
    free(log.data);
    return rc;
}

static int type_of(const char *path)
{
    if (mr_ends_with(path, ".ptx"))
        return MR_NVJITLINK_PTX;
    return mr_ends_with(path, ".fatbin") ? MR_NVJITLINK_FATBIN : MR_NVJITLINK_LTOIR;
}

/* The link goes on to succeed after an input that was refused, so this is the only sign of it. */
static int add(const struct job *job, struct mr_contents input, const char *name)
{
    int result = job->linker->add(job->link, type_of(name), input.data, input.size, name);
    return result == 0 ? 0 : reject(job, result, name);
}

static int add_file(const struct job *job, const char *path)
{
    struct mr_contents file;
    int rc = mr_file_read(path, &file);
    if (rc < 0)
        return rc;
    rc = add(job, file, path);
    free(file.data);
    return rc;
}

static int link_inputs(const struct job *job)
{
    const struct mr_objects *objects = &job->build->gpu_objects;
    int rc = add(job, job->consumer, job->build->source);
    for (size_t i = 0; rc == 0 && i < objects->count; i++)
        rc = add_file(job, objects->paths[i]);
    if (rc < 0)
        return rc;
    int result = job->linker->complete(job->link);
    return result == 0 ? 0 : reject(job, result, NULL);
}

static int make(struct job *job, bool is_ptx, struct mr_compiled *out)
{
    const char *options[5] = {job->target, "-lto"};
    uint32_t count = 2;
    if (is_ptx)
        options[count++] = "-ptx";
    if (job->build->is_debug) {
        options[count++] = "-g";
        options[count++] = "-O0";
    }
    const struct mr_nvjitlink *linker = job->linker;
    job->link = NULL;
    int rc = check(linker->create(&job->link, count, options));
    if (rc == 0)
        rc = link_inputs(job);
    if (rc == 0 && is_ptx)
        rc = fetch(job, linker->ptx, &out->sections[MR_SECTION_PTX]);
    if (rc == 0 && !is_ptx)
        rc = fetch(job, linker->cubin, &out->sections[MR_SECTION_CODE]);
    if (rc == 0 && !is_ptx)
        rc = fetch(job, linker->error_log, &out->sections[MR_SECTION_LOG]);
    if (job->link) /* even a call that fails makes one */
        linker->destroy(&job->link);
    return rc;
}

int mr_gpu_link(const struct mr_nvjitlink *linker, const struct mr_build *build, const char *target,
                bool needs_ptx, struct mr_compiled *compiled)
{
    struct job job = {linker, build, target, compiled->sections[MR_SECTION_CODE], NULL};
    compiled->sections[MR_SECTION_CODE] = (struct mr_contents){0};
    struct mr_contents *log = &compiled->sections[MR_SECTION_LOG];
    log->size = strlen((const char *)log->data); /* NVRTC counts the zero at its end */
    int rc = make(&job, false, compiled);
    if (rc == 0 && needs_ptx)
        rc = make(&job, true, compiled);
    free(job.consumer.data);
    return rc;
}
