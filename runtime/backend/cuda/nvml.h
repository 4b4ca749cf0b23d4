/* NVML, found at run time. It comes with the driver but its header does not, so the little that is
 * used of its ABI is declared here. Every call returns 0 on success. */
#ifndef MILLRACE_RUNTIME_BACKEND_CUDA_NVML_H
#define MILLRACE_RUNTIME_BACKEND_CUDA_NVML_H

#include <runtime/backend/device_info.h>

#define MR_NVML_INSUFFICIENT_SIZE 7

struct mr_nvml_device;

struct mr_nvml_utilization {
    unsigned gpu, memory; /* percent of the latest sample period */
};

struct mr_nvml_memory {
    unsigned long long total, free, used;
};

struct mr_nvml_process {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
};

int nvmlInit_v2(void);
int nvmlShutdown(void);
const char *nvmlErrorString(int result);
int nvmlDeviceGetHandleByUUID(const char *uuid, struct mr_nvml_device **device);
int nvmlDeviceGetUtilizationRates(struct mr_nvml_device *device, struct mr_nvml_utilization *out);
int nvmlDeviceGetMemoryInfo(struct mr_nvml_device *device, struct mr_nvml_memory *out);
int nvmlDeviceGetComputeRunningProcesses_v2(struct mr_nvml_device *device, unsigned *count,
                                            struct mr_nvml_process *out);

/* Adds what NVML knows of each GPU. It fails only if NVML cannot start. */
int mr_nvml_measure(struct mr_device_info *info);

#endif
