/* One version of a stage's options and tables: read from a spec, set up, and put on the device. */
#ifndef MILLRACE_RUNTIME_CONFIGURATION_H
#define MILLRACE_RUNTIME_CONFIGURATION_H

#include "memory.h"
#include "spec.h"

/* A field of a stage's struct mr_stage_options. */
union MR_ALIGNED(16) mr_option_value {
    int64_t integer;
    float single;
    double real;
    struct mr_bytes bytes;
};

struct mr_configuration {
    struct mr_setup setup; /* first, so that its callbacks can find the rest */
    const struct mr_stage_info *info;
    const struct mr_settings *settings;
    const char *name;
    union mr_option_value values[MR_MAX_OPTIONS + 1];
    struct mr_host_table *tables;      /* the host memory that the values point to */
    const void *options[MR_MAX_SEATS]; /* their copy on each device */
    struct mr_holdings holdings;
    struct mr_configuration *older;     /* versions that messages in flight may still use */
    uint64_t replaced_at[MR_MAX_LANES]; /* messages accepted by then */
};

/* `name` and `settings` must outlive it. */
int mr_configuration_make(const struct mr_stage *stage, const struct mr_spec *spec,
                          const char *name, const struct mr_settings *settings,
                          struct mr_configuration **out);

/* Moves it to the devices. Needs the keeper's hold, and so does freeing it afterwards. */
int mr_configuration_upload(struct mr_configuration *configuration, const struct mr_device *devices,
                            uint32_t count);

/* Frees the older versions too. Takes NULL. */
void mr_configuration_free(struct mr_configuration *configuration);

#endif
