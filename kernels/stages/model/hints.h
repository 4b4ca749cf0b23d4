/* What the stage tells a GPU's compiler, and what stands in for that on the host. */
#ifndef MILLRACE_MODEL_HINTS_H
#define MILLRACE_MODEL_HINTS_H

#ifdef __CUDACC__
#define IS_FULL_WIDTH true /* a block has all its threads */
#define UNROLLED _Pragma("unroll")
#define UNROLLED_BY_2 _Pragma("unroll 2")
#define UNROLLED_BY_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
#define multiply_add __fmaf_rn
#define IS_IN_DEVICE_MEMORY(pointer) __builtin_assume(__isGlobal(pointer))
#define IS_ON_CHIP(pointer) __builtin_assume(__isShared(pointer))
#define prefetch(address) asm volatile("prefetch.global.L1 [%0];" : : "l"(address))
/* Has the loads before it begin together. To spare registers, the compiler would put each off until
 * it is needed, and so wait for one after another. */
#define begin_loads() __syncwarp(__activemask())
#else
#define IS_FULL_WIDTH false
#define UNROLLED
#define UNROLLED_BY_2
#define UNROLLED_BY_4
#define ROLLED
#define multiply_add(a, b, c) ((a) * (b) + (c))
#define IS_IN_DEVICE_MEMORY(pointer) ((void)0)
#define IS_ON_CHIP(pointer) ((void)0)
#define prefetch(address) ((void)(address))
#define begin_loads() ((void)0)
#endif

/* A copy to the workspace that the thread does not wait for until await_copies(). */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define copy_later(to, from)                                                                       \
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"                                        \
                 :                                                                                 \
                 : "r"((uint32_t)__cvta_generic_to_shared(to)), "l"(from)                          \
                 : "memory")
#define await_copies() asm volatile("cp.async.wait_all;" : : : "memory")
#else
#define copy_later(to, from) (*(to) = *(from))
#define await_copies() ((void)0)
#endif

#endif
