#include "flipper.h"

#include "cuda_check.h"

#include <algorithm>
#include <cstring>
#include <vector>

struct flipper_gpu {
    cudaStream_t stream;
    uint4 *staging;            /* with copies only */
    unsigned *finished_blocks; /* zero between launches */
    bool flags;
    std::vector<cudaGraphExec_t> graphs; /* the nth takes 16 << n bytes */
};

namespace
{

constexpr unsigned THREADS = 256, MOST_BLOCKS = 512;

__device__ void flip_share(const uint4 *from, uint4 *to, unsigned count)
{
    for (unsigned i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
        uint4 held = from[i];
        __stwt(&to[i], make_uint4(~held.x, ~held.y, ~held.z, ~held.w));
    }
}

__global__ void flip(const uint4 *from, uint4 *to, unsigned count)
{
    flip_share(from, to, count);
}

/* The last block to finish raises the flag. A lone block needs one fence, and no count. */
__global__ void flip_and_flag(const uint4 *from, uint4 *to, unsigned count, unsigned *finished,
                              volatile unsigned *flag)
{
    flip_share(from, to, count);
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    __threadfence_system();
    if (gridDim.x > 1) {
        if (atomicInc(finished, gridDim.x - 1) != gridDim.x - 1)
            return;
        __threadfence_system();
    }
    *flag = 1;
}

unsigned blocks_for(unsigned count)
{
    return std::min((count + THREADS - 1) / THREADS, MOST_BLOCKS);
}

void enqueue(flipper self, size_t bytes, bool flags)
{
    cudaStream_t stream = self.gpu->stream;
    uint4 *staging = self.gpu->staging;
    unsigned count = bytes / sizeof(uint4), blocks = blocks_for(count);
    if (staging) {
        check(cudaMemcpyAsync(staging, self.input, bytes, cudaMemcpyHostToDevice, stream));
        flip<<<blocks, THREADS, 0, stream>>>(staging, staging, count);
        check(cudaMemcpyAsync(self.output, staging, bytes, cudaMemcpyDeviceToHost, stream));
    } else if (flags) {
        flip_and_flag<<<blocks, THREADS, 0, stream>>>((uint4 *)self.input, (uint4 *)self.output,
                                                      count, self.gpu->finished_blocks, self.flag);
    } else {
        flip<<<blocks, THREADS, 0, stream>>>((uint4 *)self.input, (uint4 *)self.output, count);
    }
    check(cudaPeekAtLastError());
}

/* A graph for each size spares a batch both an update of the graph and a read of its size across
 * the link. The first launch of each, which uploads it, is made here. */
void add_graph(flipper self, size_t bytes)
{
    cudaGraph_t recorded;
    cudaGraphExec_t graph;
    check(cudaStreamBeginCapture(self.gpu->stream, cudaStreamCaptureModeThreadLocal));
    enqueue(self, bytes, self.gpu->flags);
    check(cudaStreamEndCapture(self.gpu->stream, &recorded));
    check(cudaGraphInstantiateWithFlags(&graph, recorded, 0));
    check(cudaGraphDestroy(recorded));
    check(cudaGraphLaunch(graph, self.gpu->stream));
    self.gpu->graphs.push_back(graph);
}

} // namespace

flipper flipper_open(struct technique technique, size_t capacity)
{
    flipper self = {nullptr, nullptr, nullptr, new flipper_gpu()};
    flipper_gpu &gpu = *self.gpu;
    gpu.flags = technique.flags;
    check(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking));
    check(cudaHostAlloc(&self.input, capacity, cudaHostAllocMapped));
    check(cudaHostAlloc(&self.output, capacity, cudaHostAllocMapped));
    check(cudaHostAlloc(&self.flag, sizeof *self.flag, cudaHostAllocMapped));
    check(cudaMalloc(&gpu.finished_blocks, sizeof *gpu.finished_blocks));
    check(cudaMemsetAsync(gpu.finished_blocks, 0, sizeof *gpu.finished_blocks, gpu.stream));
    if (technique.copies)
        check(cudaMalloc(&gpu.staging, capacity));
    memset(self.input, 0xff, capacity);
    enqueue(self, capacity, gpu.flags); /* loads the kernel, and zeroes the output */
    for (size_t bytes = sizeof(uint4); technique.graphs && bytes <= capacity; bytes *= 2)
        add_graph(self, bytes);
    spin_until_idle(gpu.stream);
    return self;
}

void flipper_close(flipper self)
{
    spin_until_idle(self.gpu->stream);
    for (cudaGraphExec_t graph : self.gpu->graphs)
        check(cudaGraphExecDestroy(graph));
    check(cudaStreamDestroy(self.gpu->stream));
    check(cudaFree(self.gpu->staging));
    check(cudaFree(self.gpu->finished_blocks));
    check(cudaFreeHost(self.flag));
    check(cudaFreeHost(self.input));
    check(cudaFreeHost(self.output));
    delete self.gpu;
}

void flipper_submit(flipper self, size_t bytes)
{
    if (self.gpu->graphs.empty())
        return enqueue(self, bytes, self.gpu->flags);
    size_t nth = 0;
    while (sizeof(uint4) << nth < bytes)
        nth++;
    check(cudaGraphLaunch(self.gpu->graphs[nth], self.gpu->stream));
}

void flipper_run(flipper self, size_t bytes)
{
    if (self.gpu->staging) {
        enqueue(self, bytes, false);
        return spin_until_idle(self.gpu->stream);
    }
    __atomic_store_n(self.flag, 0, __ATOMIC_RELEASE);
    enqueue(self, bytes, true);
    spin_until([&] { return __atomic_load_n(self.flag, __ATOMIC_ACQUIRE) != 0; });
}
