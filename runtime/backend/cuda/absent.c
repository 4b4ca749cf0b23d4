/* Stands in for the cuda back end in a build without a CUDA toolkit. */
#include <runtime/backend/backend.h>

static int refuse(void)
{
    return mr_fail(MR_EDEVICE, "this build has no GPU kernels: install a CUDA toolkit and rebuild");
}

static int absent_device_info(bool with_load, struct mr_device_info *out)
{
    (void)with_load, (void)out;
    return refuse();
}

static int absent_open(struct mr_device *device)
{
    (void)device;
    return refuse();
}

const struct mr_backend_ops mr_cuda_backend = {
    .name = "cuda", .device_info = absent_device_info, .open = absent_open};
