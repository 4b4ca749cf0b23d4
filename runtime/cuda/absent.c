/* Stands in for the cuda back end in a build without a CUDA toolkit. */
#include <runtime/backend.h>
#include <runtime/custom/build.h>

static int absent_open(struct mr_device *device)
{
    (void)device;
    return mr_fail(MR_EDEVICE, "this build has no GPU kernels: install a CUDA toolkit and rebuild");
}

const struct mr_backend_ops mr_cuda_backend = {.name = "cuda", .open = absent_open};

int mr_build_for_gpu(struct mr_build *build, char path[PATH_MAX])
{
    (void)build;
    *path = '\0';
    return absent_open(NULL);
}
