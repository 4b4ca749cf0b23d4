/* The primitives that let one source run as a CUDA kernel and as host threads.
 *
 * A group is the set of threads that work on one thing together: a thread, a warp or a block.
 * Every thread of a group must make the same mr_group_* calls in the same order.
 * On the cpu back end a warp is a whole block, of mr_options.cpu_width threads. */
#ifndef MILLRACE_DEVICE_H
#define MILLRACE_DEVICE_H

#include "detail/standard.h"

#define MR_THREAD 1
#define MR_WARP 2
#define MR_BLOCK 3

/* For functions, for those too long to be copied into each caller, and for tables at file scope. */
#ifdef __CUDACC__
#define MR_FN static __device__ __forceinline__
#define MR_NOINLINE_FN static __device__ __noinline__
#define MR_CONSTANT static __device__ const
#else
#define MR_FN static inline
#define MR_NOINLINE_FN static __attribute__((unused))
#define MR_CONSTANT static const
#endif

/* Ahead of a loop. */
#ifdef __CUDACC__
#define MR_ROLLED _Pragma("unroll 1")
#define MR_UNROLLED _Pragma("unroll")
#else
#define MR_ROLLED
#define MR_UNROLLED _Pragma("GCC unroll 16")
#endif

#define MR_ALIGNED(bytes) __attribute__((aligned(bytes)))

/* Sixteen aligned bytes: the widest access, and so the quickest way to walk a part. */
struct MR_ALIGNED(16) __attribute__((may_alias)) mr_vector {
    uint64_t low, high;
};

struct mr_team;

struct mr_group {
    uint32_t kind;        /* MR_THREAD, MR_WARP or MR_BLOCK */
    uint32_t lane, width; /* this thread's place in the group, and the group's size */
    struct mr_team *team; /* cpu back end only */
};

enum mr_reduction { MR_SUM, MR_MIN, MR_MAX, MR_XOR, MR_SUM_DOUBLE, MR_MIN_DOUBLE, MR_MAX_DOUBLE };

MR_FN uint64_t mr_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

MR_FN uint64_t mr_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

MR_FN uint64_t mr_double_bits(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MR_FN double mr_bits_double(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

MR_FN bool mr_is_nan(uint64_t bits)
{
    return bits << 1 > 0xffeULL << 52;
}

MR_FN uint64_t mr_combine(enum mr_reduction how, uint64_t a, uint64_t b)
{
    switch (how) {
    case MR_MIN: return mr_min(a, b);
    case MR_MAX: return mr_max(a, b);
    case MR_XOR: return a ^ b;
    case MR_SUM_DOUBLE: return mr_double_bits(mr_bits_double(a) + mr_bits_double(b));
    case MR_MIN_DOUBLE: return mr_bits_double(b) < mr_bits_double(a) || mr_is_nan(a) ? b : a;
    case MR_MAX_DOUBLE: return mr_bits_double(b) > mr_bits_double(a) || mr_is_nan(a) ? b : a;
    default: return a + b;
    }
}

/* Each back end supplies:
 *
 *   mr_group_sync(group)                a barrier, which also orders the group's memory accesses
 *   mr_group_any(group, flag)           a barrier; true if any thread's flag is
 *   mr_group_share(group, value)        lane 0's value
 *   mr_group_reduce(group, how, value)  all threads' values combined
 *   mr_group_within(block, kind)        this thread's group inside a block
 *   mr_clock_ns()                       a coarse clock, for deadlines
 *   mr_pause(spins)                     called in every wait, with the number of rounds so far
 *   mr_load_relaxed, mr_load_acquire, mr_store_relaxed, mr_store_release
 *                                       on 8-byte words; the _sys forms reach the host too
 *   mr_store_fence_sys, mr_load_ordered_sys
 *                                       sequentially consistent, for a store and a load after it
 *   mr_atomic_add, mr_atomic_max        relaxed; return the old value; device memory only
 *   mr_atomic_arrive, mr_atomic_swap_if add one, compare and swap; both acquire and release
 *   mr_atomic_add_ordered, mr_atomic_swap
 *                                       likewise
 *   mr_atomic_add_u32, mr_atomic_add_float, mr_atomic_add_double
 *                                       as mr_atomic_add
 *   mr_load_fresh(vector)               reads host memory past every cache of the device
 *
 * The rest is for Millrace's own rings:
 *
 *   mr_poll_word, mr_poll_vector, mr_post_word, mr_post_vector
 *                                       On a GPU these are relaxed, and each 8 bytes stand alone.
 *                                       Host threads acquire and release, which costs them nothing.
 *   mr_fetch_add, mr_fetch_max, mr_fetch_swap_if
 *                                       relaxed atomics, for a word that is not on chip. A thread
 *                                       does not wait for one until it needs the old value.
 *   mr_post_add, mr_post_max            the same with no old value, so that it never waits
 *   mr_ticks()                          a quicker clock, which wraps and counts about nanoseconds
 *   mr_log2(value)                      rounded down, of a value other than 0
 *   mr_fence, mr_fence_sys              order the posts that follow after all earlier accesses
 *   mr_peek_vector(vector)              mr_load_fresh() of bytes that may be changing */
#ifdef __CUDACC__
#include "detail/device_cuda.h"
#else
#include "detail/device_cpu.h"
#endif

/* Both are relaxed, ignore a NaN, and return the old value. */
MR_FN double mr_atomic_extreme(double *number, enum mr_reduction how, double value)
{
    for (uint64_t *word = (uint64_t *)number;;) {
        uint64_t old = mr_load_relaxed(word), next = mr_combine(how, old, mr_double_bits(value));
        if (next == old || mr_atomic_swap_if(word, old, next))
            return mr_bits_double(old);
    }
}

#define mr_atomic_min_double(number, value) mr_atomic_extreme(number, MR_MIN_DOUBLE, value)
#define mr_atomic_max_double(number, value) mr_atomic_extreme(number, MR_MAX_DOUBLE, value)

#endif
