#include "device_option.h"

#include "error.h"

#include <stdlib.h>
#include <strings.h>

static int parse_name(const char *word, size_t size, struct mr_device_name *out)
{
    if (size && size < 10 && strspn(word, "0123456789") == size) {
        out->index = (uint32_t)strtoul(word, NULL, 10);
        return 0;
    }
    bool has_prefix = !strncasecmp(word, "GPU-", MR_UUID_PREFIX_BYTES) ||
                      !strncasecmp(word, "MIG-", MR_UUID_PREFIX_BYTES);
    if (!has_prefix || size == MR_UUID_PREFIX_BYTES || size >= MR_UUID_BYTES ||
        strspn(word + MR_UUID_PREFIX_BYTES, "0123456789abcdefABCDEF-") !=
            size - MR_UUID_PREFIX_BYTES)
        return mr_fail(MR_EINVAL,
                       "device: '%.*s' is neither an index nor a UUID such as GPU-8f6e...; write "
                       "one of those, a list of them, auto or all",
                       (int)size, word);
    memcpy(out->uuid, word, size);
    return 0;
}

int mr_choice_parse(const char *text, struct mr_choice *out)
{
    *out = (struct mr_choice){.kind = !text                   ? MR_CHOOSE_FIRST
                                      : !strcmp(text, "auto") ? MR_CHOOSE_AUTO
                                      : !strcmp(text, "all")  ? MR_CHOOSE_ALL
                                                              : MR_CHOOSE_NAMED};
    if (!text || out->kind != MR_CHOOSE_NAMED)
        return 0;
    for (;; text++) {
        size_t size = strcspn(text, ",");
        if (out->count == MR_MAX_DEVICES)
            return mr_fail(MR_EINVAL, "device: a pipeline takes at most %d devices",
                           MR_MAX_DEVICES);
        int rc = parse_name(text, size, &out->names[out->count++]);
        text += size;
        if (rc < 0 || !*text)
            return rc;
    }
}
