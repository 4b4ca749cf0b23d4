/* The devices that answer to a run's settings. */
#ifndef MILLRACE_RUNTIME_BACKEND_CHOICE_H
#define MILLRACE_RUNTIME_BACKEND_CHOICE_H

#include "backend.h"

/* An shm client has none of its own, and its first only speaks for the server's back end. */
struct mr_devices {
    uint32_t count;
    struct mr_device list[MR_MAX_DEVICES];
    char detail[512]; /* names them, and says why */
};

/* Picks the back end, and opens the devices. */
int mr_devices_open(struct mr_devices *out, const struct mr_settings *settings);

#endif
