/* The mock's GPUs, as the driver and NVML describe them. */
#pragma GCC visibility push(default)
#include "driver.h"
#pragma GCC visibility pop

#include "strike.h"

#include <runtime/backend/cuda/driver.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define TOTAL_MIB 8192U
#define NVML_NOT_SUPPORTED 3
#define NVML_NOT_FOUND 6
#define NVML_DRIVER_NOT_LOADED 9

struct machine machine;

void machine_reset(int count)
{
    memset(&mr_driver, 0, sizeof mr_driver);
    machine = (struct machine){.visible_count = count, .driver_version = CUDA_VERSION};
    for (int i = 0; i < MOCK_GPUS; i++) {
        machine.gpus[i].major = 9;
        machine.gpus[i].free_mib = TOTAL_MIB;
        machine.visible[i] = i;
    }
}

bool is_primary(CUcontext context)
{
    for (int i = 0; i < MOCK_GPUS; i++)
        if (context == &machine.gpus[i])
            return context->retains > 0;
    return false;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

/* ---- The driver. A CUdevice is a place in the machine. ---- */

static CUresult outcome(const char *name)
{
    return strikes(name) ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = machine.driver_version;
    return outcome(__func__);
}

CUresult cuDeviceGetCount(int *count)
{
    *count = machine.visible_count;
    return outcome(__func__);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    if (ordinal >= machine.visible_count)
        return CUDA_ERROR_INVALID_DEVICE;
    *device = machine.visible[ordinal];
    return outcome(__func__);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    snprintf(name, (size_t)size, "mock %d", device);
    return outcome(__func__);
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    *uuid = (CUuuid){{(char)0xab, (char)device}};
    return outcome(__func__);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    (void)device;
    *bytes = (size_t)TOTAL_MIB << 20;
    return outcome(__func__);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
{
    const struct CUctx_st *gpu = &machine.gpus[device];
    switch ((int)which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu->major; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT: *value = gpu->has_watchdog; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: *value = gpu->compute_mode; break;
    case MR_ATTRIBUTE_MPS_ENABLED: *value = gpu->has_mps; break;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: *value = 1; break;
    default: *value = 0;
    }
    return outcome(__func__);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    *flags = 0;
    *is_active = machine.gpus[device].retains > 0;
    return outcome(__func__);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    struct CUctx_st *gpu = &machine.gpus[device];
    if (gpu->compute_mode == CU_COMPUTEMODE_PROHIBITED ||
        (gpu->compute_mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && gpu->other_processes))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (strikes(__func__))
        return CUDA_ERROR_OUT_OF_MEMORY;
    gpu->retains++;
    *context = gpu;
    return CUDA_SUCCESS;
}

/* ---- NVML ---- */

int nvmlInit_v2(void)
{
    if (machine.lacks_nvml || strikes(__func__))
        return NVML_DRIVER_NOT_LOADED;
    machine.nvml_users++;
    return 0;
}

int nvmlShutdown(void)
{
    machine.nvml_users--;
    return 0;
}

const char *nvmlErrorString(int result)
{
    return result ? "a staged failure" : "no error";
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct mr_nvml_device **device)
{
    for (int i = 0; i < MOCK_GPUS; i++) {
        char own[64];
        snprintf(own, sizeof own, "%s-ab%02d0000-0000-0000-0000-000000000000",
                 machine.gpus[i].is_mig ? "MIG" : "GPU", i);
        *device = (struct mr_nvml_device *)&machine.gpus[i];
        if (strcmp(uuid, own) == 0)
            return strikes(__func__);
    }
    return NVML_NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(struct mr_nvml_device *device, struct mr_nvml_utilization *out)
{
    const struct CUctx_st *gpu = (struct CUctx_st *)device;
    *out = (struct mr_nvml_utilization){gpu->load_percent, 0};
    return gpu->is_mig ? NVML_NOT_SUPPORTED : strikes(__func__);
}

int nvmlDeviceGetMemoryInfo(struct mr_nvml_device *device, struct mr_nvml_memory *out)
{
    unsigned long long total = TOTAL_MIB, left = ((struct CUctx_st *)device)->free_mib;
    *out = (struct mr_nvml_memory){total << 20, left << 20, (total - left) << 20};
    return strikes(__func__);
}

/* The others have pids from 5000000, which is past the kernel's limit. */
int nvmlDeviceGetComputeRunningProcesses_v2(struct mr_nvml_device *device, unsigned *count,
                                            struct mr_nvml_process *out)
{
    const struct CUctx_st *gpu = (struct CUctx_st *)device;
    unsigned capacity = *count;
    *count = gpu->other_processes + (gpu->retains > 0);
    if (*count > capacity)
        return MR_NVML_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        out[i].pid = i < gpu->other_processes ? 5000000 + i : (unsigned)getpid();
    return strikes(__func__);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
