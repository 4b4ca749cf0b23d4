/* What cannot be spread over several devices, and why. */
#include "plan.h"

/* Each device would keep a copy of its own, and see only some of the messages. */
static const char *unsplittable_state(const struct mr_instance *instance)
{
    if (instance->first_setup.source_state_bytes)
        return "it carries state from each message of a source to the next";
    if (instance->first_setup.shared_state_bytes)
        return "it keeps state that all messages share";
    if (instance->stage->info->key_table_bytes)
        return "it keeps state for each key, and a key's messages would go to any device";
    return NULL;
}

static int check_instance(const struct mr_path *path, const struct mr_instance *instance)
{
    const char *reason = unsplittable_state(instance);
    if (reason)
        return mr_fail(MR_EINVAL, "%s: it cannot be split among %u devices, since %s; name one",
                       instance->name, path->devices->count, reason);
    uint32_t first = path->devices->list->architecture;
    for (uint32_t i = 1;
         instance->custom && instance->custom->image.data && i < path->devices->count; i++)
        if (path->devices->list[i].architecture != first)
            return mr_fail(MR_EINVAL,
                           "%s: source is compiled for one architecture, and the devices have "
                           "sm_%u and sm_%u; compile it ahead of time",
                           instance->name, first, path->devices->list[i].architecture);
    return 0;
}

int mr_plans_check_split(const struct mr_path *path)
{
    if (path->devices->count <= 1)
        return 0;
    if (path->has_device_reader)
        return mr_fail(MR_EINVAL,
                       "a reader on the device needs a single device, since results "
                       "would lie on any of %u; name one",
                       path->devices->count);
    if (path->mailbox_count)
        return mr_fail(MR_EINVAL, "a client needs a single device, since its mailbox is in one "
                                  "device's memory; name one");
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < path->stages->chain.count; i++)
        rc = check_instance(path, path->stages->instances[i]);
    return rc;
}
