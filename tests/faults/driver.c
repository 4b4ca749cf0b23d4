#pragma GCC visibility push(default)
#include "driver.h"
#pragma GCC visibility pop

#include "strike.h"

#include <runtime/stage/stages.h>

#include <stdio.h>
#include <stdlib.h>

#define MOST_MODULES 64

struct CUmod_st {
    CUcontext context;
    const struct mr_kernel *kernel;
    struct mr_program *program;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
};

extern const struct mr_kernel mr_producer_kernel;
extern const struct mr_stage mr_stage_pass;

struct mock_driver mock_driver;

static _Thread_local CUcontext contexts[8];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* for the programs */
static struct CUmod_st modules[MOST_MODULES];

CUcontext current_context(void)
{
    return contexts[depth];
}

CUstreamCaptureMode current_capture_mode(void)
{
    return capture_mode;
}

/* Any call may come while another thread captures a graph, and only a relaxed one is harmless. */
CUresult admit(const char *name)
{
    if (!is_primary(current_context()) || capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        mock_driver.offence = name;
    return strikes(name) ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

/* What is made in one context is of no use in another. The application's streams have none. */
void check_owner(CUcontext owner, const char *name)
{
    if (owner && owner != current_context())
        mock_driver.offence = name;
}

static void check_launch(const struct mr_launch *launch)
{
    check_memory(launch->version.options, "a launch with another GPU's options");
    check_memory(launch->version.older, "a launch with another GPU's older options");
    check_memory(launch->in_flight, "a launch with another GPU's in-flight table");
    const struct mr_plan *plan = launch->plan;
    if (!plan)
        return;
    check_memory(launch->device, "a launch with another GPU's state");
    check_memory(launch->rings, "a launch with another GPU's rings");
    for (uint32_t i = 0; i < MR_POOL_SEGMENTS; i++) {
        check_memory(plan->pool.device[i], "a launch with another GPU's pool");
        check_pinned(plan->pool.host[i], plan->pool.pinned_bytes[i], "a pool that is not pinned");
    }
    for (uint32_t i = 0; i < plan->open_count; i++)
        check_memory(plan->queues[plan->open[i]].device_bytes, "a launch with another GPU's queue");
}

static bool is_running(struct mr_program *program, unsigned side)
{
    pthread_mutex_lock(&mutex);
    bool is = program && mr_cpu_backend.is_running(program, side);
    pthread_mutex_unlock(&mutex);
    return is;
}

CUresult admit_after_kernels(const char *name)
{
    for (unsigned i = 0, spins = 0; i < 2 * MOST_MODULES; i++) {
        while (is_running(modules[i / 2].program, i % 2)) {
            mock_driver.waited_in = name;
            mr_pause(spins++);
        }
    }
    return admit(name);
}

void *acquire(size_t bytes)
{
    is_spared = true;
    void *memory = aligned_alloc(256, (bytes + 255) / 256 * 256);
    is_spared = false;
    mock_driver.resources++;
    return memory;
}

/* A release that reports a failure has released all the same: the caller can do no more. */
CUresult release(void *memory, CUresult result)
{
    mock_driver.resources--;
    free(memory);
    return result;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */

/* ---- Contexts ---- */

CUresult cuInit(unsigned flags)
{
    return flags || strikes(__func__) ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char **text)
{
    *text = result ? "a staged failure" : "no error";
    return CUDA_SUCCESS;
}

/* These three only change the thread's own state, and are never made to fail. */
CUresult cuCtxPushCurrent(CUcontext context)
{
    contexts[++depth] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    *context = contexts[depth--];
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

/* ---- Kernels ---- */

CUresult cuModuleLoadData(CUmodule *out, const void *image)
{
    if (admit_after_kernels(__func__))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUmodule module = modules;
    while (module->kernel)
        module++;
    module->context = current_context();
    module->kernel = is_compiled_image(image) ? &mr_stage_pass.kernel : &mr_producer_kernel;
    for (const struct mr_stage *const *stage = mr_built_in_stages; *stage; stage++)
        if ((*stage)->kernel.image == image)
            module->kernel = &(*stage)->kernel;
    mock_driver.resources++;
    *out = module;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
    CUresult result = admit_after_kernels(__func__);
    if (module->program)
        mr_cpu_backend.unload(module->program);
    *module = (struct CUmod_st){0};
    return release(NULL, result);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    *function = (CUfunction)module;
    return strcmp(name, "mr_kernel_main") == 0 ? admit(__func__) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value)
{
    (void)function, (void)which, (void)value;
    return admit(__func__);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                        unsigned threads, unsigned height, unsigned width, unsigned workspace_bytes,
                        CUstream stream, void **arguments, void **extra)
{
    (void)blocks, (void)rows, (void)layers, (void)height, (void)width, (void)extra;
    CUmodule module = (CUmodule)function;
    const struct mr_launch *launch = arguments[0];
    static struct mr_run run = {.settings.cpu_width = 1};
    const struct mr_program_request request = {.kernel = module->kernel,
                                               .threads = threads,
                                               .workspace_bytes = workspace_bytes,
                                               .run = &run};
    check_owner(module->context, __func__);
    check_owner(stream->context, __func__);
    check_launch(launch);
    if (is_running(stream->program, stream->side))
        mock_driver.offence = "a launch behind a resident kernel";
    if (admit(__func__))
        return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    pthread_mutex_lock(&mutex);
    is_spared = true;
    int rc = module->program ? 0 : mr_cpu_backend.load(&request, &module->program);
    if (rc >= 0)
        rc = mr_cpu_backend.launch(module->program, launch);
    is_spared = false;
    stream->program = module->program;
    stream->side = launch->number % 2;
    pthread_mutex_unlock(&mutex);
    return rc < 0 ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

/* ---- Streams and events ---- */

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -1;
    return admit(__func__);
}

CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority)
{
    if (flags != CU_STREAM_NON_BLOCKING || priority != -1)
        mock_driver.offence = __func__;
    if (admit(__func__))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = memset(acquire(sizeof **out), 0, sizeof **out);
    (*out)->context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
    return release(stream, admit(__func__));
}

/* A failure here means that the device has faulted, so it is only reported once work has ended. */
CUresult cuStreamQuery(CUstream stream)
{
    check_owner(stream->context, __func__);
    if (is_running(stream->program, stream->side))
        return CUDA_ERROR_NOT_READY;
    return current_context()->has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : admit(__func__);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    for (uint32_t spins = 0; is_running(stream->program, stream->side); spins++)
        mr_pause(spins);
    return admit(__func__);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    *status = stream && stream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                             : CU_STREAM_CAPTURE_STATUS_NONE;
    return admit(__func__);
}

CUresult cuEventCreate(CUevent *out, unsigned flags)
{
    if (admit(__func__) || flags != CU_EVENT_DISABLE_TIMING)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = acquire(sizeof **out);
    (*out)->context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    return release(event, admit(__func__));
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    check_owner(event->context, __func__);
    check_owner(stream ? stream->context : NULL, __func__);
    event->stream = stream && stream->is_busy ? stream : NULL; /* an idle one may be destroyed */
    return admit(__func__);
}

CUresult cuEventQuery(CUevent event)
{
    return event->stream && event->stream->is_busy ? CUDA_ERROR_NOT_READY : admit(__func__);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */
