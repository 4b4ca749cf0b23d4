#include "baselines.h"

#include "cuda_check.h"

#include <algorithm>
#include <cstring>

namespace
{

constexpr unsigned WORDS = 8;
constexpr uint64_t ECHO_LIMIT_NS = 20'000'000'000;
constexpr unsigned MOST_SMS = 1024, VISIT_NS = 30'000;

struct Mailboxes {
    alignas(4096) volatile uint64_t in[WORDS];
    alignas(4096) volatile uint64_t out[WORDS];
};

Mailboxes *boxes;
uint64_t *middle;
cudaStream_t stream;
cudaGraphExec_t graph;

__global__ void echo(Mailboxes *mail, uint64_t last)
{
    uint64_t end = clock_ns() + ECHO_LIMIT_NS, seen = 0;
    for (unsigned polls = 1; seen < last && (polls % 64 || clock_ns() < end); polls++) {
        uint64_t word = mail->in[0];
        if (word != seen)
            mail->out[0] = seen = word;
    }
}

__global__ void pass_on(const volatile uint64_t *from, volatile uint64_t *to)
{
    to[threadIdx.x] = from[threadIdx.x];
}

/* Each block stays long enough for the others to spread over every SM that has space. */
__global__ void visit(volatile uint8_t *visited)
{
    unsigned sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    visited[sm % MOST_SMS] = 1;
    for (uint64_t end = clock_ns() + VISIT_NS; clock_ns() < end;)
        continue;
}

void begin()
{
    check(cudaHostAlloc(&boxes, sizeof *boxes, cudaHostAllocMapped));
    memset((void *)boxes, 0, sizeof *boxes);
    check(cudaMalloc(&middle, sizeof boxes->in));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
}

void await(const volatile uint64_t &word, uint64_t value)
{
    for (uint64_t spins = 0; word != value; spins++)
        if (spins > 10'000'000'000)
            fail("no answer");
}

} // namespace

void echo_begin(uint32_t rounds)
{
    begin();
    echo<<<1, 1, 0, stream>>>(boxes, rounds);
    check(cudaGetLastError());
}

void echo_round_trip(void *, uint32_t round)
{
    boxes->in[0] = round;
    await(boxes->out[0], round);
}

void graph_begin(void)
{
    begin();
    cudaGraph_t recorded;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    pass_on<<<1, WORDS, 0, stream>>>(boxes->in, middle);
    pass_on<<<1, WORDS, 0, stream>>>(middle, boxes->out);
    check(cudaStreamEndCapture(stream, &recorded));
    check(cudaGraphInstantiateWithFlags(&graph, recorded, 0));
    check(cudaGraphDestroy(recorded));
}

void graph_round_trip(void *, uint32_t round)
{
    for (unsigned i = 0; i < WORDS; i++)
        boxes->in[i] = uint64_t{round} * WORDS + i;
    check(cudaGraphLaunch(graph, stream));
    for (unsigned i = 0; i < WORDS; i++)
        await(boxes->out[i], uint64_t{round} * WORDS + i);
}

void baseline_end(void)
{
    check(cudaStreamSynchronize(stream));
    if (graph)
        check(cudaGraphExecDestroy(graph));
    graph = nullptr;
    check(cudaStreamDestroy(stream));
    check(cudaFree(middle));
    check(cudaFreeHost(boxes));
}

double engines_gb_per_s(void)
{
    constexpr size_t BYTES = size_t{256} << 20;
    uint64_t *host[2], *device[2];
    cudaStream_t streams[2];
    for (int i = 0; i < 2; i++) {
        check(cudaHostAlloc(&host[i], BYTES, cudaHostAllocMapped));
        check(cudaMalloc(&device[i], BYTES));
        check(cudaStreamCreateWithFlags(&streams[i], cudaStreamNonBlocking));
        for (size_t word = 0; word < BYTES / 8; word++)
            host[i][word] = word * 0x9e3779b97f4a7c15;
        check(cudaMemcpy(device[i], host[i], BYTES, cudaMemcpyDefault));
    }
    double best = 0;
    for (int attempt = 0; attempt < 5; attempt++) {
        auto start = steady::now();
        check(cudaMemcpyAsync(device[0], host[0], BYTES, cudaMemcpyDefault, streams[0]));
        check(cudaMemcpyAsync(host[1], device[1], BYTES, cudaMemcpyDefault, streams[1]));
        check(cudaDeviceSynchronize());
        std::chrono::duration<double, std::nano> spent = steady::now() - start;
        best = std::max(best, BYTES / spent.count());
    }
    for (int i = 0; i < 2; i++) {
        check(cudaFreeHost(host[i]));
        check(cudaFree(device[i]));
        check(cudaStreamDestroy(streams[i]));
    }
    return best;
}

/* What it allocates is kept, since a free would wait for the pipeline's kernels to leave. */
unsigned count_free_sms(void)
{
    static uint8_t *visited;
    static cudaStream_t own_stream;
    static int sms, shared_bytes;
    if (!visited) {
        check(cudaHostAlloc(&visited, MOST_SMS, cudaHostAllocMapped));
        check(cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking));
        check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
        check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
        check(
            cudaFuncSetAttribute(visit, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    }
    memset(visited, 0, MOST_SMS);
    visit<<<2 * sms, 1, shared_bytes, own_stream>>>(visited);
    check(cudaGetLastError());
    spin_until_idle(own_stream);
    return std::count(visited, visited + MOST_SMS, 1);
}
