/* Links the files that object= names into the consumer, with link-time optimisation. */
#ifndef MILLRACE_RUNTIME_STAGE_CUSTOM_CUDA_LINK_H
#define MILLRACE_RUNTIME_STAGE_CUSTOM_CUDA_LINK_H

#include <runtime/backend/cuda/nvjitlink_library.h>
#include <runtime/stage/custom/cache.h>

/* `compiled` comes with the consumer's LTO-IR as its code. That is replaced by the cubin, and the
 * linker's warnings are added to the log. `target` is such as "-arch=sm_90". */
int mr_gpu_link(const struct mr_nvjitlink *linker, const struct mr_build *build, const char *target,
                bool needs_ptx, struct mr_compiled *compiled);

#endif
