/* How a compiled kernel or stage presents itself to the runtime. */
#ifndef MILLRACE_KERNELS_MODULE_H
#define MILLRACE_KERNELS_MODULE_H

#include "layout.h"

/* These hold no pointers, so that they can be read back from a GPU image too. */
struct mr_option_info {
    char type[12], name[36], fallback[96], help[112];
};

enum mr_metric_kind { MR_COUNTER, MR_GAUGE, MR_LOSS };

struct mr_metric_info {
    uint8_t kind; /* an mr_metric_kind */
    char name[47], help[112];
};

struct mr_stage_info {
    uint32_t layout_version;
    uint32_t group, threads, workspace_bytes;
    struct mr_bound bound;
    uint64_t shared_state_bytes, source_state_bytes, key_table_bytes, task_memory_bytes;
    uint32_t has_setup, has_flush, has_tasks, has_absorb, keeps_order;
    char help[160], reasons[1024];
    char argument[36];                                 /* the option that KIND:ARGUMENT sets */
    struct mr_option_info options[MR_MAX_OPTIONS + 1]; /* ended by an empty name */
    struct mr_metric_info metrics[MR_MAX_METRICS + 1]; /* likewise */
};

#ifndef __CUDACC__

static inline bool mr_option_is_required(const struct mr_option_info *option)
{
    return *option->fallback == *MR_REQUIRED;
}

/* Its default, or its choices. */
static inline const char *mr_option_fallback(const struct mr_option_info *option)
{
    return option->fallback + mr_option_is_required(option);
}

struct mr_kernel {
    void (*on_cpu)(const struct mr_launch *launch, struct mr_group group, void *memory);
    size_t memory_bytes; /* for each block on the cpu, less the workspace */
    const void *image;   /* for CUDA, or NULL */
};

struct mr_stage {
    uint32_t layout_version; /* stays first in every layout */
    const char *name;
    const struct mr_stage_info *info;
    int (*setup)(struct mr_setup *setup, void *options); /* or NULL */
    struct mr_kernel kernel;
};

/* The build names the symbol of a kernel's GPU image, if it has one. */
#ifdef MR_IMAGE
extern const unsigned char MR_IMAGE[];
#else
#define MR_IMAGE NULL
#endif

#endif

#endif
