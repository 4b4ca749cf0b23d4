/* Judges GPUs, for a choice among them and for people to read. */
#include "backend.h"
#include <runtime/base/print.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define LOAD_STEP_PERCENT 10 /* smaller differences are noise */
#define LOW_MEMORY_BYTES (INT64_C(1) << 30)

const char *mr_gpu_obstacle(const struct mr_gpu *gpu)
{
    if (gpu->architecture < MR_LEAST_ARCHITECTURE)
        return "the kernels need sm_75 or later";
    if (gpu->mode == MR_MODE_PROHIBITED)
        return "its compute mode prohibits contexts";
    if (gpu->mode == MR_MODE_EXCLUSIVE && gpu->other_processes > 0 && gpu->has_mps != 1 &&
        !gpu->is_ours)
        return "its compute mode is exclusive, and another process has it";
    return NULL;
}

/* What is unknown counts as the worst. */
static bool is_less_busy(const struct mr_gpu *a, const struct mr_gpu *b)
{
    unsigned load_a = (unsigned)a->load_percent / LOAD_STEP_PERCENT;
    unsigned load_b = (unsigned)b->load_percent / LOAD_STEP_PERCENT;
    if (load_a != load_b)
        return load_a < load_b;
    if (a->other_processes != b->other_processes)
        return (unsigned)a->other_processes < (unsigned)b->other_processes;
    return a->free_bytes > b->free_bytes;
}

int mr_device_info_least_busy(const struct mr_device_info *info)
{
    const struct mr_gpu *best = NULL;
    for (const struct mr_gpu *gpu = info->gpus; gpu < info->gpus + info->count; gpu++)
        if (!mr_gpu_obstacle(gpu) && (!best || is_less_busy(gpu, best)))
            best = gpu;
    if (best)
        return (int)(best - info->gpus);
    return mr_fail(MR_EDEVICE, "no GPU can be used; the first is %s, and %s", info->gpus->name,
                   mr_gpu_obstacle(info->gpus));
}

/* ---- Describing ---- */

static void print_use(FILE *to, const struct mr_gpu *gpu)
{
    if (gpu->load_percent == MR_UNKNOWN)
        fputs("  load:            unknown\n", to);
    else
        fprintf(to, "  load:            %d%%\n", gpu->load_percent);
    fprintf(to, "  memory:          %" PRIu64 " MiB", gpu->total_bytes >> 20);
    if (gpu->free_bytes != MR_UNKNOWN)
        fprintf(to, ", %" PRIu64 " MiB free", (uint64_t)gpu->free_bytes >> 20);
    if (gpu->other_processes == MR_UNKNOWN)
        fputs("\n  other processes: unknown", to);
    else
        fprintf(to, "\n  other processes: %d", gpu->other_processes);
    for (uint32_t i = 0; i < gpu->pid_count; i++)
        fprintf(to, "%s%u", i ? ", " : " (pid ", gpu->pids[i]);
    if (gpu->pid_count)
        fputs(gpu->other_processes > (int)gpu->pid_count ? ", ...)" : ")", to);
    fputc('\n', to);
}

static void print_warnings(FILE *to, const struct mr_gpu *gpu)
{
    const char *warnings[5];
    size_t count = 0;
    if (gpu->other_processes > 0 && gpu->has_mps != 1)
        warnings[count++] = "other processes take turns with the kernels, for milliseconds each";
    if (gpu->other_processes > 0 && gpu->has_mps == 1)
        warnings[count++] = "other MPS clients can take the SMs that a launch needs";
    if (gpu->load_percent >= LOAD_STEP_PERCENT)
        warnings[count++] = "it is busy, so a launch may wait for room";
    if (gpu->has_watchdog)
        warnings[count++] = "a display shares it, and its watchdog keeps the lease on";
    if (gpu->free_bytes != MR_UNKNOWN && gpu->free_bytes < LOW_MEMORY_BYTES)
        warnings[count++] = "under 1 GiB is free, so large messages may find no memory";
    for (size_t i = 0; i < count; i++)
        fprintf(to, "  %-17s%s\n", i ? "" : "latency:", warnings[i]);
    if (count == 0)
        fputs("  latency:         nothing known would hurt it\n", to);
}

static void print_gpu(FILE *to, uint32_t index, const struct mr_gpu *gpu)
{
    static const char *const modes[] = {"default", "exclusive", "prohibited"};
    static const char *const states[] = {"unknown", "off", "on"};
    fprintf(to, "%u: %s, sm_%u, %u SMs\n  uuid:            %s\n", index, gpu->name,
            gpu->architecture, gpu->processors, gpu->uuid);
    print_use(to, gpu);
    fprintf(to, "  compute mode:    %s\n  watchdog:        %s\n  MPS:             %s\n",
            modes[gpu->mode], states[1 + gpu->has_watchdog], states[1 + gpu->has_mps]);
    if (mr_gpu_obstacle(gpu))
        fprintf(to, "  unusable:        %s\n", mr_gpu_obstacle(gpu));
    else
        print_warnings(to, gpu);
    fputc('\n', to);
}

static void print_device_info(FILE *to, const struct mr_device_info *info)
{
    for (uint32_t i = 0; i < info->count; i++)
        print_gpu(to, i, &info->gpus[i]);
    if (*info->nvml_failure)
        fprintf(to, "The load is unknown: %s.\n", info->nvml_failure);
    int best = mr_device_info_least_busy(info);
    if (best < 0)
        fputs("None of these can be used.\n", to);
    else
        fprintf(to, "The device \"auto\" is now %d.\n", best);
}

static void print_devices(FILE *to)
{
    struct mr_device_info info;
    if (mr_cuda_backend.device_info(true, &info) == 0)
        print_device_info(to, &info);
    else
        fprintf(to, "No GPU: %s.\nThe cpu back end runs the same kernels on host threads.\n",
                mr_last_error());
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible)
        fprintf(to, "CUDA_VISIBLE_DEVICES is '%s', which hides every other GPU.\n", visible);
}

char *mr_describe_devices(void)
{
    return mr_print_to_string(print_devices);
}
