/* What cannot be spread over several seats, and why. */
#include "pipeline.h"
#include "step.h"

/* Each device would keep a copy of its own, and see only some of the messages. */
static const char *unsplittable_state(const struct mr_step *step)
{
    if (step->first_setup.source_state_bytes)
        return "it carries state from each message of a source to the next";
    if (step->first_setup.shared_state_bytes)
        return "it keeps state that all messages share";
    if (step->stage->info->key_table_bytes)
        return "it keeps state for each key, and a key's messages would go to any device";
    return NULL;
}

static int check_step(const mr_pipeline *pipeline, const struct mr_step *step)
{
    const char *reason = unsplittable_state(step);
    if (reason)
        return mr_fail(MR_EINVAL, "%s: it cannot be split among %u devices, since %s; name one",
                       step->name, pipeline->seat_count, reason);
    uint32_t first = pipeline->device.architecture;
    for (uint32_t i = 1; step->custom && step->custom->image.data && i < pipeline->seat_count; i++)
        if (pipeline->devices[i].architecture != first)
            return mr_fail(MR_EINVAL,
                           "%s: source is compiled for one architecture, and the devices have "
                           "sm_%u and sm_%u; compile it ahead of time",
                           step->name, first, pipeline->devices[i].architecture);
    return 0;
}

int mr_seats_check(const mr_pipeline *pipeline)
{
    if (pipeline->seat_count <= 1)
        return 0;
    if (pipeline->has_device_reader)
        return mr_fail(MR_EINVAL,
                       "a reader on the device needs a single device, since results "
                       "would lie on any of %u; name one",
                       pipeline->seat_count);
    if (pipeline->client_count)
        return mr_fail(MR_EINVAL, "a client needs a single device, since its mailbox is in one "
                                  "device's memory; name one");
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->chain.count; i++)
        rc = check_step(pipeline, pipeline->steps[i]);
    return rc;
}
