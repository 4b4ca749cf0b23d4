/* Stands in for NVRTC in a build without a CUDA toolkit. */
#include <runtime/stage/custom/cache.h>

int mr_gpu_compiler_open(uint32_t architecture, struct mr_compiler **out)
{
    (void)architecture, (void)out;
    return mr_fail(MR_EDEVICE, "this build has no GPU kernels: install a CUDA toolkit and rebuild");
}

int mr_gpu_compiler_open_alone(struct mr_compiler **out)
{
    return mr_gpu_compiler_open(0, out);
}
