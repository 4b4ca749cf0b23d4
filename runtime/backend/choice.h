/* The device option: what it asks for, and the devices that answer to it. */
#ifndef MILLRACE_RUNTIME_BACKEND_CHOICE_H
#define MILLRACE_RUNTIME_BACKEND_CHOICE_H

#include "device_info.h"

#include <kernels/layout.h>

#include <millrace/millrace.h>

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

/* Picks the back end, opens the devices, gives the pipeline a device on each, and says why. */
int mr_choice_open(mr_pipeline *pipeline);

#endif
