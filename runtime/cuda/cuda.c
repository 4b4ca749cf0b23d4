/* The cuda back end, on the driver API. */
#include "driver.h"

#include <runtime/backend.h>

#include <stdio.h>
#include <stdlib.h>

#define LEAST_ARCHITECTURE 75

struct mr_program {
    CUmodule module;
    CUfunction function;
    CUstream streams[2];
    uint32_t threads, workspace_bytes;
};

static int cuda_open(struct mr_device *device)
{
    int rc = mr_driver_open();
    if (rc < 0)
        return rc;
    rc = mr_driver_check(
        mr_driver.cuDeviceGetName(device->name, sizeof device->name, mr_driver.device),
        "learn the GPU's name");
    int architecture = rc = rc < 0 ? rc : mr_driver_architecture();
    int processors = rc =
        rc < 0 ? rc : mr_driver_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    int has_watchdog = rc =
        rc < 0 ? rc : mr_driver_attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT);
    if (rc < 0)
        return rc;
    if (architecture < LEAST_ARCHITECTURE)
        return mr_fail(MR_EDEVICE, "%s is sm_%d, and the kernels need sm_%d or later", device->name,
                       architecture, LEAST_ARCHITECTURE);
    device->processors = (uint32_t)processors;
    device->producer_blocks = device->consumer_blocks =
        (uint32_t)mr_min(mr_max(device->processors / 8, 2), 16);
    /* More blocks that write to the host only starve the producer's reads of the link. */
    device->shipper_blocks = (uint32_t)mr_min(device->consumer_blocks, 8);
    device->has_watchdog = has_watchdog;
    return 0;
}

static int cuda_allocate(enum mr_memory kind, size_t bytes, void **out)
{
    const unsigned mapped = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    CUdeviceptr address = 0;
    CUstreamCaptureMode mode = mr_driver_enter();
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

static void cuda_release(enum mr_memory kind, void *memory)
{
    CUstreamCaptureMode mode = mr_driver_enter();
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
    return result ? result
                  : mr_driver.cuStreamCreateWithPriority(stream, CU_STREAM_NON_BLOCKING, greatest);
}

static int cuda_upload(void *to, const void *from, size_t bytes)
{
    CUstream stream;
    CUstreamCaptureMode mode = mr_driver_enter();
    CUresult result = create_stream(&stream);
    if (result == CUDA_SUCCESS) {
        result = from ? mr_driver.cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, stream)
                      : mr_driver.cuMemsetD8Async((CUdeviceptr)to, 0, bytes, stream);
        result = result ? result : mr_driver.cuStreamSynchronize(stream);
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
    result = result ? result : start(program, (struct mr_launch){.number = side, .blocks = 1});
    return result ? result : mr_driver.cuStreamSynchronize(program->streams[side]);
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
    return mr_driver_check(result ? result : warm_up(program, 1), "launch the kernel");
}

static void cuda_unload(struct mr_program *program)
{
    CUstreamCaptureMode mode = mr_driver_enter();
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
    uint32_t groups = mr_groups_in_block(request->group, request->threads);
    program->threads = request->threads;
    program->workspace_bytes = groups * (uint32_t)mr_padded(request->workspace_bytes);
    CUstreamCaptureMode mode = mr_driver_enter();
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
    CUstreamCaptureMode mode = mr_driver_enter();
    CUresult result = start(program, *launch);
    mr_driver_leave(mode);
    return mr_driver_check(result, "launch a kernel");
}

static int cuda_is_running(struct mr_program *program, unsigned side)
{
    CUstreamCaptureMode mode = mr_driver_enter();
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
    result = result ? result : mr_driver.cuEventRecord(*event, stream);
    return mr_driver_check(result, "record an event in the stream");
}

static int cuda_mark(void *stream, struct mr_mark **mark)
{
    CUevent event = (CUevent)*mark;
    CUstreamCaptureMode mode = mr_driver_enter();
    int rc = record(stream, &event);
    mr_driver_leave(mode);
    *mark = (struct mr_mark *)event;
    return rc;
}

static int cuda_peek(uint64_t *to, const uint64_t *from, size_t bytes, struct mr_mark **mark)
{
    CUstream stream;
    CUstreamCaptureMode mode = mr_driver_enter();
    int rc = mr_driver_check(create_stream(&stream), "make a stream");
    if (rc == 0) {
        rc = mr_driver_check(mr_driver.cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, stream),
                             "copy from the GPU");
        rc = rc < 0 ? rc : cuda_mark(stream, mark);
        mr_driver.cuStreamDestroy(stream);
    }
    mr_driver_leave(mode);
    return rc;
}

static bool cuda_has_passed(struct mr_mark *mark)
{
    CUstreamCaptureMode mode = mr_driver_enter();
    CUresult result = mr_driver.cuEventQuery((CUevent)mark);
    mr_driver_leave(mode);
    return result != CUDA_ERROR_NOT_READY;
}

static void cuda_unmark(struct mr_mark *mark)
{
    CUstreamCaptureMode mode = mr_driver_enter();
    mr_driver.cuEventDestroy((CUevent)mark);
    mr_driver_leave(mode);
}

const struct mr_backend_ops mr_cuda_backend = {
    .name = "cuda",
    .open = cuda_open,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .upload = cuda_upload,
    .load = cuda_load,
    .unload = cuda_unload,
    .launch = cuda_launch,
    .is_running = cuda_is_running,
    .mark = cuda_mark,
    .peek = cuda_peek,
    .has_passed = cuda_has_passed,
    .unmark = cuda_unmark,
};
