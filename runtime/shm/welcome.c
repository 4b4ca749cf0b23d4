#include "welcome.h"

#include <runtime/pipeline.h>
#include <runtime/step.h>

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static void describe(const mr_pipeline *pipeline, struct mr_welcome *welcome)
{
    const struct mr_device *device = &pipeline->device;
    welcome->is_cuda = !device->shares_cores;
    snprintf(welcome->device_name, sizeof welcome->device_name, "%s", device->name);
    snprintf(welcome->uuid, sizeof welcome->uuid, "%s", device->uuid);
    welcome->chain = pipeline->chain;
    for (uint32_t i = 0; i < pipeline->chain.count; i++) {
        struct mr_served_stage *stage = &welcome->stages[i];
        snprintf(stage->name, sizeof stage->name, "%s", pipeline->steps[i]->name);
        stage->branch = pipeline->steps[i]->branch;
        stage->sample_type = pipeline->steps[i]->first_setup.sample_type;
        stage->bound = pipeline->steps[i]->first_setup.bound;
        stage->output = pipeline->steps[i]->first_setup.output;
        memcpy(stage->reasons, pipeline->steps[i]->stage->info->reasons, sizeof stage->reasons);
    }
}

static int check(const mr_pipeline *pipeline, const struct mr_hello *hello, size_t size)
{
    uint64_t limit = pipeline->guests.max_bytes;
    if (size < sizeof hello->preamble || hello->preamble.magic != MR_WIRE_MAGIC)
        return mr_fail(MR_EINVAL, "it does not speak Millrace's protocol");
    int rc = mr_check_layout("client", hello->preamble.layout_version, MR_LAYOUT_VERSION);
    if (rc == 0 && size != sizeof *hello)
        return mr_fail(MR_EINVAL, "its hello has %zu bytes, not %zu", size, sizeof *hello);
    if (rc == 0 && hello->max_bytes > limit)
        return mr_fail(MR_EINVAL,
                       "max-message: %" PRIu64 " bytes is over the server's limit of %" PRIu64
                       "; raise max_message= in the server's spec",
                       hello->max_bytes, limit);
    return rc;
}

static void begin(struct mr_welcome *welcome)
{
    memset(welcome, 0, sizeof *welcome); /* the padding leaves the process too */
    welcome->preamble = (struct mr_preamble){MR_WIRE_MAGIC, MR_LAYOUT_VERSION};
}

void mr_welcome_refuse(int fd, int failure)
{
    struct mr_welcome welcome;
    begin(&welcome);
    welcome.failure = failure;
    snprintf(welcome.text, sizeof welcome.text, "%s", mr_last_error());
    mr_wire_send(fd, &welcome, sizeof welcome, NULL);
}

int mr_welcome_send(mr_pipeline *pipeline, int fd, const struct mr_hello *hello, size_t size,
                    struct mr_guest **guest)
{
    struct mr_welcome welcome;
    int fds[MR_WIRE_FDS] = {-1, -1};
    begin(&welcome);
    int rc = check(pipeline, hello, size);
    if (rc == 0) {
        describe(pipeline, &welcome);
        welcome.max_bytes = hello->max_bytes ? hello->max_bytes : pipeline->guests.max_bytes;
    }
    if (rc == 0 && hello->wishes & MR_WANTS_LANE)
        rc = mr_guest_admit(pipeline, hello, &welcome, fds, guest);
    welcome.failure = rc;
    snprintf(welcome.text, sizeof welcome.text, "%s", rc < 0 ? mr_last_error() : "");
    if (!mr_wire_send(fd, &welcome, sizeof welcome, rc < 0 ? NULL : fds) && rc == 0)
        rc = mr_wire_fail_to_send();
    for (size_t i = 0; i < MR_WIRE_FDS; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    return rc;
}
