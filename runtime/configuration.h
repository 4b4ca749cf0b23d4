/* One version of a stage's options and tables: read from a spec, set up, and put on the device. */
#ifndef MILLRACE_RUNTIME_CONFIGURATION_H
#define MILLRACE_RUNTIME_CONFIGURATION_H

#include "file.h"
#include "memory.h"
#include "spec.h"

/* A field of a stage's struct mr_stage_options. */
union MR_ALIGNED(16) mr_option_value {
    int64_t integer;
    float single;
    double real;
    struct mr_bytes bytes;
};

/* What a stage is set up for. All that it points to must outlive the configuration. */
struct mr_surroundings {
    const char *name;
    const struct mr_settings *settings;
    const struct mr_format *input; /* NULL before the start */
    uint32_t most_workspace_bytes;
    enum mr_file_wait wait; /* for the files that its options name */
};

struct mr_configuration {
    struct mr_setup setup; /* first, so that its callbacks can find the rest */
    const struct mr_stage *stage;
    struct mr_surroundings surroundings;
    union mr_option_value given[MR_MAX_OPTIONS + 1];  /* by the spec */
    union mr_option_value values[MR_MAX_OPTIONS + 1]; /* as the set-up left them */
    struct mr_host_table *files, *tables; /* the host memory of the former, and of the set-up */
    bool needs_input;                     /* the latest set-up has asked for the input */
    bool is_repeat;                       /* an earlier one got as far as asking */
    struct mr_stream_facts facts;
    const void *options[MR_MAX_SEATS]; /* their copy on each device */
    struct mr_holdings holdings;
    struct mr_configuration *older;     /* versions that messages in flight may still use */
    uint64_t replaced_at[MR_MAX_LANES]; /* messages accepted by then */
};

/* With no input, a set-up that asks for one is unfinished until mr_configuration_settle(). */
int mr_configuration_make(const struct mr_stage *stage, const struct mr_spec *spec,
                          struct mr_surroundings surroundings, struct mr_configuration **out);

/* Runs the set-up again if it depends on the input. No file is read again. */
int mr_configuration_settle(struct mr_configuration *configuration, const struct mr_format *input);

/* Puts changed `facts` on the first device, after an upload. Needs the keeper's hold. */
int mr_configuration_upload_facts(const struct mr_configuration *configuration,
                                  const struct mr_device *device);

/* Moves it to the devices. Needs the keeper's hold, and so does freeing it afterwards. */
int mr_configuration_upload(struct mr_configuration *configuration, const struct mr_device *devices,
                            uint32_t count);

/* Frees the older versions too. Takes NULL. */
void mr_configuration_free(struct mr_configuration *configuration);

#endif
