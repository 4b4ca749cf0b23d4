/* What is known of the GPUs that the process can see, before any is used. */
#ifndef MILLRACE_RUNTIME_BACKEND_DEVICE_INFO_H
#define MILLRACE_RUNTIME_BACKEND_DEVICE_INFO_H

#include <runtime/base/options.h>

#define MR_MAX_GPUS 64
#define MR_LEAST_ARCHITECTURE 75
#define MR_LISTED_PROCESSES 8
#define MR_UNKNOWN (-1)

enum mr_compute_mode { MR_MODE_DEFAULT, MR_MODE_EXCLUSIVE, MR_MODE_PROHIBITED };

struct mr_gpu {
    char name[128], uuid[MR_UUID_BYTES];
    uint32_t architecture, processors;
    uint64_t total_bytes;
    enum mr_compute_mode mode;
    bool has_watchdog;
    bool is_ours; /* this process has a context there */
    int has_mps;  /* or MR_UNKNOWN */

    /* From NVML, or MR_UNKNOWN: */
    int load_percent, other_processes;
    int64_t free_bytes;
    uint32_t pids[MR_LISTED_PROCESSES], pid_count; /* some of those processes */
};

/* In CUDA's order, which follows CUDA_VISIBLE_DEVICES. */
struct mr_device_info {
    uint32_t count;
    struct mr_gpu gpus[MR_MAX_GPUS];
    char nvml_failure[160]; /* why no load is known, or empty */
};

/* Why no pipeline can run there, or NULL. */
const char *mr_gpu_obstacle(const struct mr_gpu *gpu);

/* Returns the index of the least busy GPU that has no obstacle, or an error. */
int mr_device_info_least_busy(const struct mr_device_info *info);

#endif
