/* What the CUDA baselines share. */
#ifndef MILLRACE_BENCH_CUDA_CHECK_H
#define MILLRACE_BENCH_CUDA_CHECK_H

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

using steady = std::chrono::steady_clock;

inline void fail(const char *why)
{
    fprintf(stderr, "millrace-bench: a baseline failed: %s\n", why);
    _Exit(1);
}

inline void check(cudaError_t error)
{
    if (error != cudaSuccess)
        fail(cudaGetErrorString(error));
}

template <typename Condition> void spin_until(Condition holds)
{
    const auto deadline = steady::now() + std::chrono::seconds(20);
    for (unsigned spins = 1; !holds(); spins++)
        if (spins % 1024 == 0 && steady::now() > deadline)
            fail("no answer");
}

inline void spin_until_idle(cudaStream_t stream)
{
    cudaError_t state;
    spin_until([&] { return (state = cudaStreamQuery(stream)) != cudaErrorNotReady; });
    check(state);
    cudaGetLastError(); /* lest a "not ready" be taken for the failure of the next launch */
}

__device__ inline uint64_t clock_ns()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

#endif
