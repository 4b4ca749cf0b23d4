#include "signal_peers.h"

#include "common/bench.h"

#include <fftw3.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <volk/volk.h>

#define LEAST_POINTS 2048U
#define MOST_POINTS 32768U
#define MARGIN MOST_POINTS /* samples before and after the period, which continue it */
#define DIRECT_SAMPLES 8192U
#define PLANNING_S 0.3
#define BANK_ROWS 32U               /* that are filtered at a time */
#define BANK_STRIDE (CHANNELS + 8U) /* so that a column does not fall in one set of the cache */
#define REGISTER_ROWS 8U
#define UNROLLED _Pragma("GCC unroll 16")
#define BUFFER_POINTS ((BANK_ROWS + CHANNEL_TAPS) * BANK_STRIDE)

_Static_assert(BUFFER_POINTS >= MOST_POINTS, "the buffers serve every method");

struct worker;

/* One way to do the work, which threads share. */
struct method {
    size_t (*lap)(const struct worker *worker); /* returns the samples that it took */
    const struct workload *work;
    unsigned points;
    fftwf_plan forward, backward;
    float complex *response;
    float *weights; /* the window, or the taps in the order of their use */
};

/* Each thread has a stream of its own, and shares only the input and the tables. */
struct worker {
    const struct method *method;
    float complex *first, *second, *out;
    double until_ns, samples;
};

static void *allocate(size_t bytes)
{
    void *data = aligned_alloc(64, bytes);
    if (!data)
        die("no memory for the signal peers");
    return memset(data, 0, bytes);
}

/* It cuts off at 1 / (2 * width) of the rate. `count` is even. */
static void make_low_pass(float *taps, int count, double width)
{
    for (int i = 0; i < count; i++) {
        double t = i - (count - 1) / 2.0;
        taps[i] = (float)(sin(M_PI * t / width) / (M_PI * t));
    }
}

void workload_make(struct workload *work)
{
    float complex *samples = allocate((PERIOD + 2 * MARGIN) * sizeof *samples);
    for (uint64_t i = 0, state = 1; i < PERIOD; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        samples[i] = ((float)(int16_t)(state >> 48) + (float)(int16_t)(state >> 32) * I) / 32768;
    }
    memcpy(samples + PERIOD, samples, sizeof *samples * 2 * MARGIN);
    work->samples = samples + MARGIN;
    int8_t *bytes = allocate(2 * (PERIOD + 2 * MARGIN));
    for (size_t i = 0; i < 2 * (PERIOD + 2 * MARGIN); i++)
        bytes[i] = (int8_t)floorf(128 * ((const float *)samples)[i]);
    work->bytes = bytes + 2 * MARGIN;
    make_low_pass(work->taps, TAP_COUNT, 4);
    make_low_pass(work->bank_taps, CHANNELS * CHANNEL_TAPS, CHANNELS);
}

void workload_free(struct workload *work)
{
    free((float complex *)work->samples - MARGIN);
    free((int8_t *)work->bytes - 2 * MARGIN);
}

float peak_of(const float *values, size_t count)
{
    float peak = 0;
    for (size_t i = 0; i < count; i++)
        peak = fmaxf(peak, fabsf(values[i]));
    return peak;
}

void check_values(const float *got, const float *expected, size_t count, float peak)
{
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(got[i] - expected[i]) <= 1e-5F * peak))
            die("an output is %g where FFTW's is %g", got[i], expected[i]);
}

/* Going backwards, each block overwrites the wrapped start of the one after it. So the transforms
 * read the input and write the output in place, and nothing is copied. */
static size_t lap_overlap_save(const struct worker *worker)
{
    const struct method *method = worker->method;
    size_t hop = method->points - TAP_COUNT, blocks = (PERIOD + hop - 1) / hop;
    float complex *in = (float complex *)method->work->samples - TAP_COUNT;
    for (size_t block = blocks; block--;) {
        fftwf_execute_dft(method->forward, in + block * hop, worker->first);
        volk_32fc_x2_multiply_32fc(worker->first, worker->first, method->response, method->points);
        fftwf_execute_dft(method->backward, worker->first, worker->out + block * hop);
    }
    return blocks * hop;
}

static size_t lap_direct(const struct worker *worker)
{
    const float complex *in = worker->method->work->samples - (TAP_COUNT - 1);
    for (size_t i = 0; i < DIRECT_SAMPLES; i++)
        volk_32fc_32f_dot_prod_32fc(worker->out + i, in + i, worker->method->weights, TAP_COUNT);
    return DIRECT_SAMPLES;
}

static size_t lap_spectrum(const struct worker *worker)
{
    const struct method *method = worker->method;
    for (size_t frame = 0; frame < PERIOD / BIN_COUNT; frame++) {
        float *sums = (float *)worker->out + frame / AVERAGE * BIN_COUNT;
        float *power = frame % AVERAGE ? (float *)worker->first : sums;
        volk_32fc_32f_multiply_32fc(worker->first, method->work->samples + frame * BIN_COUNT,
                                    method->weights, BIN_COUNT);
        fftwf_execute_dft(method->forward, worker->first, worker->second);
        volk_32fc_magnitude_squared_32f(power, worker->second, BIN_COUNT);
        if (power != sums)
            volk_32f_x2_add_32f(sums, sums, power, BIN_COUNT);
    }
    return PERIOD;
}

/* VOLK has no kernel for a bank's filters. This keeps their sums in vector registers, and so is
 * built for each width of those. The results go one place to the right. */
#define DEFINE_BANK_FILTER(name, bytes)                                                            \
    static void name(const struct worker *worker)                                                  \
    {                                                                                              \
        typedef float vector __attribute__((vector_size(bytes), aligned(4), may_alias));           \
        for (size_t column = 0; column < CHANNELS; column += (bytes) / sizeof(float complex)) {    \
            const float *weights = worker->method->weights + 2 * column;                           \
            for (size_t top = 0; top < BANK_ROWS; top += REGISTER_ROWS) {                          \
                const float complex *in = worker->first + top * BANK_STRIDE + column;              \
                float complex *out = worker->second + top * BANK_STRIDE + column + 1;              \
                vector sums[REGISTER_ROWS] = {0};                                                  \
                UNROLLED for (size_t t = 0; t < CHANNEL_TAPS; t++)                                 \
                    UNROLLED for (size_t row = 0; row < REGISTER_ROWS; row++) sums[row] +=         \
                    *(const vector *)(weights + 2 * t * BANK_STRIDE) *                             \
                    *(const vector *)(in + (row + t) * BANK_STRIDE);                               \
                UNROLLED for (size_t row = 0; row < REGISTER_ROWS; row++) *                        \
                    (vector *)(out + row * BANK_STRIDE) = sums[row];                               \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_BANK_FILTER(filter_bank_128, 16)
#ifdef __x86_64__
__attribute__((target("avx2,fma"))) DEFINE_BANK_FILTER(filter_bank_256, 32)
    __attribute__((target("avx512f"))) DEFINE_BANK_FILTER(filter_bank_512, 64)
#endif

        static void filter_bank(const struct worker *worker)
{
    void (*widest)(const struct worker *) = filter_bank_128;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        widest = filter_bank_256;
    if (__builtin_cpu_supports("avx512f"))
        widest = filter_bank_512;
#endif
    widest(worker);
}

static size_t lap_channelise(const struct worker *worker)
{
    const struct method *method = worker->method;
    const size_t history = CHANNEL_TAPS - 1;
    for (size_t top = 0; top < PERIOD / CHANNELS; top += BANK_ROWS) {
        const int8_t *in = method->work->bytes + 2 * CHANNELS * top - 2 * CHANNELS * history;
        for (size_t row = 0; row < history + BANK_ROWS; row++)
            volk_8i_s32f_convert_32f((float *)(worker->first + row * BANK_STRIDE),
                                     in + 2 * CHANNELS * row, 128, 2 * CHANNELS);
        filter_bank(worker);
        for (size_t row = 0; row < BANK_ROWS; row++) {
            float complex *sums = worker->second + row * BANK_STRIDE;
            sums[0] = sums[CHANNELS];
            fftwf_execute_dft(method->forward, sums, worker->out + (top + row) * CHANNELS);
        }
    }
    return PERIOD;
}

static struct worker worker_make(const struct method *method)
{
    size_t bytes = BUFFER_POINTS * sizeof(float complex);
    return (struct worker){.method = method,
                           .first = allocate(bytes),
                           .second = allocate(bytes),
                           .out = allocate((PERIOD + 2 * MARGIN) * sizeof(float complex))};
}

static void worker_free(struct worker *worker)
{
    free(worker->first);
    free(worker->second);
    free(worker->out);
}

static void *work_laps(void *argument)
{
    struct worker *worker = argument;
    for (worker->samples = 0; now_ns() < worker->until_ns;)
        worker->samples += (double)worker->method->lap(worker);
    return NULL;
}

/* `bytes` of the output, from sample `at`, go to `out`. This also has VOLK pick its kernels. */
static void take_output(const struct method *method, size_t at, float *out, size_t bytes)
{
    struct worker worker = worker_make(method);
    method->lap(&worker);
    memcpy(out, worker.out + at, bytes);
    worker_free(&worker);
}

static double median_rate(const struct method *method, size_t threads)
{
    struct worker workers[CPU_SETSIZE];
    pthread_t ids[CPU_SETSIZE];
    double rates[RUNS] = {0};
    for (size_t i = 0; i < threads; i++)
        workers[i] = worker_make(method);
    for (int run = 0; run < RUNS; run++) {
        double start_ns = now_ns();
        for (size_t i = 0; i < threads; i++) {
            workers[i].until_ns = start_ns + RUN_NS;
            ids[i] = start_on(threads == 1 ? WRITER_CPU : (int)i, work_laps, &workers[i]);
        }
        for (size_t i = 0; i < threads; i++) {
            pthread_join(ids[i], NULL);
            rates[run] += workers[i].samples;
        }
        rates[run] /= now_ns() - start_ns;
    }
    for (size_t i = 0; i < threads; i++)
        worker_free(&workers[i]);
    return percentile(rates, RUNS, 50);
}

static size_t core_count(void)
{
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (size_t)CPU_COUNT(&cpus) : 1;
}

static fftwf_plan make_plan(unsigned points, int sign)
{
    float complex *in = allocate(points * sizeof *in), *out = allocate(points * sizeof *out);
    fftwf_set_timelimit(PLANNING_S);
    fftwf_plan plan = fftwf_plan_dft_1d((int)points, in, out, sign, FFTW_MEASURE);
    if (!plan)
        die("FFTW cannot plan %u points", points);
    free(in);
    free(out);
    return plan;
}

static void method_free(struct method *method)
{
    fftwf_destroy_plan(method->forward);
    fftwf_destroy_plan(method->backward);
    free(method->response);
    free(method->weights);
}

static struct method overlap_save(const struct workload *work, unsigned points)
{
    struct method method = {.lap = lap_overlap_save, .work = work, .points = points};
    method.forward = make_plan(points, FFTW_FORWARD);
    method.backward = make_plan(points, FFTW_BACKWARD);
    method.response = allocate(points * sizeof *method.response);
    float complex *padded = allocate(points * sizeof *padded);
    for (size_t i = 0; i < TAP_COUNT; i++)
        padded[i] = work->taps[i] / (float)points;
    fftwf_execute_dft(method.forward, padded, method.response);
    free(padded);
    return method;
}

/* Returns the best size, whose rate goes in *best_rate. */
static struct method best_overlap_save(const struct workload *work, float *expected,
                                       double *best_rate)
{
    unsigned best = LEAST_POINTS;
    *best_rate = 0;
    for (unsigned points = LEAST_POINTS; points <= MOST_POINTS; points *= 2) {
        struct method method = overlap_save(work, points);
        take_output(&method, TAP_COUNT, expected, PERIOD * sizeof(float complex));
        double rate = median_rate(&method, 1);
        method_free(&method);
        best = rate > *best_rate ? points : best;
        *best_rate = fmax(rate, *best_rate);
    }
    return overlap_save(work, best); /* FFTW remembers its plans */
}

struct peer_rates peer_fir(const struct workload *work, float *expected)
{
    static float got[2 * DIRECT_SAMPLES];
    double fftw_rate;
    struct method fftw = best_overlap_save(work, expected, &fftw_rate);
    struct method volk = {.lap = lap_direct, .work = work, .weights = allocate(sizeof work->taps)};
    for (size_t i = 0; i < TAP_COUNT; i++)
        volk.weights[i] = work->taps[TAP_COUNT - 1 - i];
    take_output(&volk, 0, got, sizeof got);
    check_values(got, expected, 2 * DIRECT_SAMPLES, peak_of(expected, 2 * DIRECT_SAMPLES));
    double volk_rate = median_rate(&volk, 1);
    struct peer_rates rates = {fmax(fftw_rate, volk_rate),
                               median_rate(fftw_rate > volk_rate ? &fftw : &volk, core_count())};
    record("fir_volk_core_msample_per_s", 1e3 * volk_rate);
    record("fir_fftw_core_msample_per_s", 1e3 * fftw_rate);
    record("fir_fftw_points", fftw.points);
    record("fir_all_cores_msample_per_s", 1e3 * rates.all_cores);
    method_free(&fftw);
    free(volk.weights);
    return rates;
}

struct peer_rates peer_spectrum(const struct workload *work, float *expected)
{
    struct method method = {.lap = lap_spectrum,
                            .work = work,
                            .forward = make_plan(BIN_COUNT, FFTW_FORWARD),
                            .weights = allocate(BIN_COUNT * sizeof(float))};
    for (int i = 0; i < BIN_COUNT; i++)
        method.weights[i] =
            (float)((1 - cos(2 * M_PI * i / BIN_COUNT)) / BIN_COUNT / sqrt(AVERAGE));
    take_output(&method, 0, expected, PERIOD / AVERAGE * sizeof *expected);
    struct peer_rates rates = {median_rate(&method, 1), median_rate(&method, core_count())};
    record("spectrum_fftw_core_msample_per_s", 1e3 * rates.one_core);
    record("spectrum_all_cores_msample_per_s", 1e3 * rates.all_cores);
    method_free(&method);
    return rates;
}

/* The weights are rows like the samples', oldest first, with each tap for both I and Q. */
struct peer_rates peer_channelise(const struct workload *work, float *expected)
{
    struct method method = {.lap = lap_channelise,
                            .work = work,
                            .forward = make_plan(CHANNELS, FFTW_FORWARD),
                            .weights =
                                allocate(sizeof(float complex) * CHANNEL_TAPS * BANK_STRIDE)};
    for (size_t i = 0; i < COUNT_OF(work->bank_taps); i++) {
        float *pair = method.weights + 2 * (i / CHANNELS * BANK_STRIDE + i % CHANNELS);
        pair[0] = pair[1] = work->bank_taps[COUNT_OF(work->bank_taps) - 1 - i];
    }
    take_output(&method, 0, expected, PERIOD * sizeof(float complex));
    struct peer_rates rates = {median_rate(&method, 1), median_rate(&method, core_count())};
    record("channelise_fftw_core_msample_per_s", 1e3 * rates.one_core);
    record("channelise_all_cores_msample_per_s", 1e3 * rates.all_cores);
    method_free(&method);
    return rates;
}
