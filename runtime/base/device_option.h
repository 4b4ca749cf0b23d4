/* What the device option asks for. */
#ifndef MILLRACE_RUNTIME_BASE_DEVICE_OPTION_H
#define MILLRACE_RUNTIME_BASE_DEVICE_OPTION_H

#include <kernels/layout.h>

#define MR_UUID_PREFIX_BYTES 4 /* "GPU-" or "MIG-" */
#define MR_UUID_BYTES 41       /* those, 36 characters and a zero */

enum mr_choice_kind { MR_CHOOSE_FIRST, MR_CHOOSE_AUTO, MR_CHOOSE_ALL, MR_CHOOSE_NAMED };

struct mr_device_name {
    uint32_t index;
    char uuid[MR_UUID_BYTES]; /* or the start of one; empty for an index */
};

struct mr_choice {
    enum mr_choice_kind kind;
    uint32_t count;
    struct mr_device_name names[MR_MAX_DEVICES];
};

/* Takes NULL. */
int mr_choice_parse(const char *text, struct mr_choice *out);

#endif
