/* The primitives of device.h on a GPU. Blocks are one-dimensional and made of whole warps. */
#ifndef MILLRACE_DETAIL_DEVICE_CUDA_H
#define MILLRACE_DETAIL_DEVICE_CUDA_H

#define MR_WARP_WIDTH 32U
#define MR_WARP_MASK 0xffffffffU

MR_FN struct mr_group mr_group_within(struct mr_group block, uint32_t kind)
{
    uint32_t width = kind == MR_THREAD ? 1 : kind == MR_WARP ? MR_WARP_WIDTH : block.width;
    struct mr_group group = {kind, block.lane % width, width, NULL};
    return group;
}

MR_FN void mr_group_sync(struct mr_group group)
{
    if (group.kind == MR_BLOCK)
        __syncthreads();
    else if (group.kind == MR_WARP)
        __syncwarp();
}

MR_FN bool mr_group_any(struct mr_group group, bool flag)
{
    if (group.kind == MR_BLOCK)
        return __syncthreads_or(flag);
    mr_group_sync(group);
    return group.kind == MR_WARP ? __any_sync(MR_WARP_MASK, flag) : flag;
}

MR_FN uint64_t mr_group_share(struct mr_group group, uint64_t value)
{
    __shared__ uint64_t cell;
    if (group.kind != MR_BLOCK)
        return group.kind == MR_WARP ? __shfl_sync(MR_WARP_MASK, value, 0) : value;
    if (group.lane == 0)
        cell = value;
    __syncthreads();
    value = cell;
    __syncthreads();
    return value;
}

MR_FN uint64_t mr_group_reduce(struct mr_group group, enum mr_reduction how, uint64_t value)
{
    __shared__ uint64_t cells[MR_WARP_WIDTH];
    if (group.kind == MR_THREAD)
        return value;
    for (uint32_t step = MR_WARP_WIDTH / 2; step; step /= 2)
        value = mr_combine(how, value, __shfl_xor_sync(MR_WARP_MASK, value, step));
    if (group.kind == MR_WARP)
        return value;
    if (group.lane % MR_WARP_WIDTH == 0)
        cells[group.lane / MR_WARP_WIDTH] = value;
    __syncthreads();
    value = cells[0];
    for (uint32_t warp = 1; warp < group.width / MR_WARP_WIDTH; warp++)
        value = mr_combine(how, value, cells[warp]);
    __syncthreads();
    return value;
}

MR_FN uint64_t mr_clock_ns(void)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

MR_FN void mr_pause(uint32_t)
{
}

#define MR_DEFINE_LOAD(name, instruction)                                                          \
    MR_FN uint64_t name(const uint64_t *word)                                                      \
    {                                                                                              \
        uint64_t value;                                                                            \
        asm volatile(instruction ".u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");           \
        return value;                                                                              \
    }

#define MR_DEFINE_STORE(name, instruction)                                                         \
    MR_FN void name(uint64_t *word, uint64_t value)                                                \
    {                                                                                              \
        asm volatile(instruction ".u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");           \
    }

MR_DEFINE_LOAD(mr_load_relaxed, "ld.relaxed.gpu")
MR_DEFINE_LOAD(mr_load_relaxed_sys, "ld.relaxed.sys")
MR_DEFINE_LOAD(mr_load_acquire, "ld.acquire.gpu")
MR_DEFINE_LOAD(mr_load_acquire_sys, "ld.acquire.sys")
MR_DEFINE_STORE(mr_store_relaxed, "st.relaxed.gpu")
MR_DEFINE_STORE(mr_store_relaxed_sys, "st.relaxed.sys")
MR_DEFINE_STORE(mr_store_release, "st.release.gpu")
MR_DEFINE_STORE(mr_store_release_sys, "st.release.sys")

MR_FN void mr_store_fence_sys(uint64_t *word, uint64_t value)
{
    mr_store_relaxed_sys(word, value);
    asm volatile("fence.sc.sys;" : : : "memory");
}

#define mr_load_ordered_sys mr_load_relaxed_sys

MR_FN uint64_t mr_atomic_add(uint64_t *word, uint64_t value)
{
    return atomicAdd((unsigned long long *)word, value);
}

#define MR_DEFINE_ADD(name, type)                                                                  \
    MR_FN type name(type *number, type value)                                                      \
    {                                                                                              \
        return atomicAdd(number, value);                                                           \
    }

MR_DEFINE_ADD(mr_atomic_add_u32, uint32_t)
MR_DEFINE_ADD(mr_atomic_add_float, float)
MR_DEFINE_ADD(mr_atomic_add_double, double)

MR_FN uint64_t mr_atomic_max(uint64_t *word, uint64_t value)
{
    return atomicMax((unsigned long long *)word, value);
}

MR_FN uint64_t mr_atomic_add_ordered(uint64_t *word, uint64_t value)
{
    uint64_t old;
    asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(value)
                 : "memory");
    return old;
}

MR_FN uint64_t mr_atomic_arrive(uint64_t *word)
{
    return mr_atomic_add_ordered(word, 1);
}

MR_FN uint64_t mr_atomic_swap(uint64_t *word, uint64_t value)
{
    uint64_t old;
    asm volatile("atom.acq_rel.gpu.exch.b64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(value)
                 : "memory");
    return old;
}

MR_FN bool mr_atomic_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    uint64_t old;
    asm volatile("atom.acq_rel.gpu.cas.b64 %0, [%1], %2, %3;"
                 : "=l"(old)
                 : "l"(word), "l"(expected), "l"(value)
                 : "memory");
    return old == expected;
}

#define MR_DEFINE_VECTOR_LOAD(name, instruction)                                                   \
    MR_FN struct mr_vector name(const struct mr_vector *from)                                      \
    {                                                                                              \
        struct mr_vector value;                                                                    \
        asm volatile(instruction ".v2.u64 {%0, %1}, [%2];"                                         \
                     : "=l"(value.low), "=l"(value.high)                                           \
                     : "l"(from)                                                                   \
                     : "memory");                                                                  \
        return value;                                                                              \
    }

#define MR_DEFINE_VECTOR_STORE(name, instruction)                                                  \
    MR_FN void name(struct mr_vector *to, struct mr_vector value)                                  \
    {                                                                                              \
        asm volatile(instruction ".v2.u64 [%0], {%1, %2};"                                         \
                     :                                                                             \
                     : "l"(to), "l"(value.low), "l"(value.high)                                    \
                     : "memory");                                                                  \
    }

MR_DEFINE_VECTOR_LOAD(mr_load_fresh, "ld.global.cv")
MR_DEFINE_VECTOR_LOAD(mr_poll_vector, "ld.relaxed.gpu.global")
MR_DEFINE_VECTOR_LOAD(mr_poll_vector_sys, "ld.relaxed.sys.global")
MR_DEFINE_VECTOR_STORE(mr_post_vector, "st.relaxed.gpu.global")
MR_DEFINE_VECTOR_STORE(mr_post_vector_sys, "st.relaxed.sys.global")

MR_DEFINE_LOAD(mr_poll_word, "ld.relaxed.gpu.global")
MR_DEFINE_STORE(mr_post_word, "st.relaxed.gpu.global")
MR_DEFINE_STORE(mr_post_add, "red.relaxed.gpu.global.add")
MR_DEFINE_STORE(mr_post_max, "red.relaxed.gpu.global.max")

#define MR_DEFINE_FETCH(name, instruction)                                                         \
    MR_FN uint64_t name(uint64_t *word, uint64_t value)                                            \
    {                                                                                              \
        asm volatile(instruction ".u64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");       \
        return value;                                                                              \
    }

MR_DEFINE_FETCH(mr_fetch_add, "atom.relaxed.gpu.global.add")
MR_DEFINE_FETCH(mr_fetch_max, "atom.relaxed.gpu.global.max")

MR_FN uint64_t mr_fetch_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %2, %0;"
                 : "+l"(value)
                 : "l"(word), "l"(expected)
                 : "memory");
    return value;
}

MR_FN uint32_t mr_ticks(void)
{
    uint32_t ticks;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(ticks));
    return ticks;
}

#define mr_peek_vector mr_load_fresh
#define mr_log2(value) (31U - (uint32_t)__clz((int)(value)))

MR_FN void mr_fence(void)
{
    asm volatile("fence.acq_rel.gpu;" : : : "memory");
}

MR_FN void mr_fence_sys(void)
{
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

#endif
