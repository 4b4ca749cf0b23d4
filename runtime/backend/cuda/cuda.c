/* The cuda back end, on the driver API. */
#include "driver.h"
#include "sharing.h"

#include <stdio.h>
#include <stdlib.h>

/* More gain little, and take SMs from the application. */
#define MOST_CONSUMER_BLOCKS 16
#define MOST_PRODUCER_BLOCKS 8

struct mr_program {
    uint32_t gpu;
    CUmodule module;
    CUfunction function;
    CUstream streams[2];
    uint32_t threads, workspace_bytes;
};

struct mr_mark {
    uint32_t gpu;
    CUevent event;
};

static int cuda_open(struct mr_device *device)
{
    struct mr_gpu gpu;
    int rc = mr_driver_open();
    if (rc < 0)
        return rc;
    rc = mr_driver_describe(device->index, &gpu);
    if (rc < 0)
        return rc;
    if (gpu.architecture < MR_LEAST_ARCHITECTURE)
        return mr_fail(MR_EDEVICE, "%s is sm_%u, and the kernels need sm_%d or later", gpu.name,
                       gpu.architecture, MR_LEAST_ARCHITECTURE);
    rc = mr_driver_check_architecture(gpu.architecture);
    if (rc < 0)
        return rc;
    snprintf(device->name, sizeof device->name, "%s", gpu.name);
    snprintf(device->uuid, sizeof device->uuid, "%s", gpu.uuid);
    device->architecture = gpu.architecture;
    device->processors = gpu.processors;
    device->consumer_blocks =
        (uint32_t)mr_min(mr_max(device->processors / 8, 2), MOST_CONSUMER_BLOCKS);
    device->producer_blocks = (uint32_t)mr_min(device->consumer_blocks, MOST_PRODUCER_BLOCKS);
    device->has_watchdog = gpu.has_watchdog;
    return mr_driver_connect(device->index);
}

static int cuda_allocate(const struct mr_device *device, enum mr_memory kind, size_t bytes,
                         void **out)
{
    const unsigned mapped = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    CUdeviceptr address = 0;
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    CUresult result = kind == MR_MAPPED ? mr_driver.cuMemHostAlloc(out, bytes, mapped)
                                        : mr_driver.cuMemAlloc(&address, bytes);
    mr_driver_leave(mode);
    if (kind == MR_ON_DEVICE)
        memcpy(out, &address, sizeof address);
    char what[64];
    snprintf(what, sizeof what, kind == MR_MAPPED ? "pin %zu bytes" : "get %zu bytes on the GPU",
             bytes);
    return mr_driver_check(result, what);
}

static void cuda_release(const struct mr_device *device, enum mr_memory kind, void *memory)
{
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    if (kind == MR_MAPPED)
        mr_driver.cuMemFreeHost(memory);
    else
        mr_driver.cuMemFree((CUdeviceptr)memory);
    mr_driver_leave(mode);
}

/* High priority lets a successor in ahead of the application's queued kernels. */
static CUresult create_stream(CUstream *stream)
{
    int least, greatest;
    CUresult result = mr_driver.cuCtxGetStreamPriorityRange(&least, &greatest);
    if (result)
        return result;
    return mr_driver.cuStreamCreateWithPriority(stream, CU_STREAM_NON_BLOCKING, greatest);
}

static int cuda_upload(const struct mr_device *device, void *to, const void *from, size_t bytes)
{
    CUstream stream;
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    CUresult result = create_stream(&stream);
    if (result == CUDA_SUCCESS) {
        result = from ? mr_driver.cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, stream)
                      : mr_driver.cuMemsetD8Async((CUdeviceptr)to, 0, bytes, stream);
        if (result == CUDA_SUCCESS)
            result = mr_driver.cuStreamSynchronize(stream);
        mr_driver.cuStreamDestroy(stream);
    }
    mr_driver_leave(mode);
    return mr_driver_check(result, "copy to the GPU");
}

static CUresult start(const struct mr_program *program, struct mr_launch launch)
{
    void *arguments[] = {&launch};
    return mr_driver.cuLaunchKernel(program->function, launch.blocks, 1, 1, program->threads, 1, 1,
                                    program->workspace_bytes, program->streams[launch.number % 2],
                                    arguments, NULL);
}

/* A first launch can load code or grow the stack, either of which waits for resident kernels. */
static CUresult warm_up(struct mr_program *program, unsigned side)
{
    CUresult result = create_stream(&program->streams[side]);
    if (result == CUDA_SUCCESS)
        result = start(program, (struct mr_launch){.number = side, .blocks = 1});
    if (result)
        return result;
    return mr_driver.cuStreamSynchronize(program->streams[side]);
}

static int prepare(struct mr_program *program, const void *image)
{
    CUresult result = mr_driver.cuModuleLoadData(&program->module, image);
    if (result == CUDA_SUCCESS)
        result =
            mr_driver.cuModuleGetFunction(&program->function, program->module, "mr_kernel_main");
    if (result)
        return mr_driver_check(result, "load the kernel");
    result = mr_driver.cuFuncSetAttribute(program->function,
                                          CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          (int)program->workspace_bytes);
    if (result)
        return mr_fail(MR_EINVAL, "this GPU cannot give a block %u bytes of workspace",
                       program->workspace_bytes);
    result = warm_up(program, 0);
    if (result == CUDA_SUCCESS)
        result = warm_up(program, 1);
    return mr_driver_check(result, "launch the kernel");
}

static void cuda_unload(struct mr_program *program)
{
    CUstreamCaptureMode mode = mr_driver_enter(program->gpu);
    for (unsigned side = 0; side < 2; side++)
        if (program->streams[side])
            mr_driver.cuStreamDestroy(program->streams[side]);
    if (program->module)
        mr_driver.cuModuleUnload(program->module);
    mr_driver_leave(mode);
    free(program);
}

static int cuda_load(const struct mr_program_request *request, struct mr_program **out)
{
    if (!request->kernel->image)
        return mr_fail(MR_EINVAL, "it was compiled without CUDA; rebuild it with a toolkit");
    struct mr_program *program = calloc(1, sizeof *program);
    if (!program)
        return mr_fail(MR_ENOMEM, "no memory for a kernel");
    program->gpu = request->device->index;
    program->threads = request->threads;
    program->workspace_bytes = request->workspaces * (uint32_t)mr_padded(request->workspace_bytes);
    CUstreamCaptureMode mode = mr_driver_enter(program->gpu);
    int rc = prepare(program, request->kernel->image);
    mr_driver_leave(mode);
    if (rc < 0) {
        cuda_unload(program);
        return rc;
    }
    *out = program;
    return 0;
}

static int cuda_launch(struct mr_program *program, const struct mr_launch *launch)
{
    CUstreamCaptureMode mode = mr_driver_enter(program->gpu);
    CUresult result = start(program, *launch);
    mr_driver_leave(mode);
    return mr_driver_check(result, "launch a kernel");
}

static int cuda_is_running(struct mr_program *program, unsigned side)
{
    CUstreamCaptureMode mode = mr_driver_enter(program->gpu);
    CUresult result = mr_driver.cuStreamQuery(program->streams[side]);
    mr_driver_leave(mode);
    return result == CUDA_ERROR_NOT_READY ? 1 : mr_driver_check(result, "go on after a GPU fault");
}

static int record(CUstream stream, CUevent *event)
{
    CUstreamCaptureStatus capture;
    CUresult result = mr_driver.cuStreamIsCapturing(stream, &capture);
    if (result == CUDA_SUCCESS && capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return mr_fail(MR_ESTATE, "the stream is in a graph capture; release after the replay");
    if (result == CUDA_SUCCESS && !*event)
        result = mr_driver.cuEventCreate(event, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS)
        result = mr_driver.cuEventRecord(*event, stream);
    return mr_driver_check(result, "record an event in the stream");
}

static int cuda_mark(const struct mr_device *device, void *stream, struct mr_mark **mark)
{
    struct mr_mark *made = *mark ? *mark : calloc(1, sizeof *made);
    if (!made)
        return mr_fail(MR_ENOMEM, "no memory for an event");
    made->gpu = device->index;
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    int rc = record(stream, &made->event);
    mr_driver_leave(mode);
    if (made->event)
        *mark = made;
    else
        free(made);
    return rc;
}

static int cuda_peek(const struct mr_device *device, uint64_t *to, const uint64_t *from,
                     size_t bytes, struct mr_mark **mark)
{
    CUstream stream = NULL;
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    int rc = mr_driver_check(create_stream(&stream), "make a stream");
    if (rc == 0) {
        rc = mr_driver_check(mr_driver.cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, stream),
                             "copy from the GPU");
        if (rc == 0)
            rc = cuda_mark(device, stream, mark);
        mr_driver.cuStreamDestroy(stream);
    }
    mr_driver_leave(mode);
    return rc;
}

static bool cuda_has_passed(struct mr_mark *mark)
{
    CUstreamCaptureMode mode = mr_driver_enter(mark->gpu);
    CUresult result = mr_driver.cuEventQuery(mark->event);
    mr_driver_leave(mode);
    return result != CUDA_ERROR_NOT_READY;
}

static void cuda_unmark(struct mr_mark *mark)
{
    CUstreamCaptureMode mode = mr_driver_enter(mark->gpu);
    mr_driver.cuEventDestroy(mark->event);
    mr_driver_leave(mode);
    free(mark);
}

const struct mr_backend_ops mr_cuda_backend = {
    .name = "cuda",
    .device_info = mr_driver_device_info,
    .open = cuda_open,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .upload = cuda_upload,
    .pin = mr_cuda_pin,
    .unpin = mr_cuda_unpin,
    .share = mr_cuda_share,
    .unshare = mr_cuda_unshare,
    .load = cuda_load,
    .unload = cuda_unload,
    .launch = cuda_launch,
    .is_running = cuda_is_running,
    .mark = cuda_mark,
    .peek = cuda_peek,
    .has_passed = cuda_has_passed,
    .unmark = cuda_unmark,
};
