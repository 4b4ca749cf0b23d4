/* The signal stages' work on the CPU, by FFTW and VOLK. */
#ifndef MILLRACE_BENCH_SIGNAL_PEERS_H
#define MILLRACE_BENCH_SIGNAL_PEERS_H

#include <complex.h>
#include <stddef.h>
#include <stdint.h>

#define TAP_COUNT 1024
#define BIN_COUNT 4096
#define AVERAGE 16
#define CHANNELS 1024
#define CHANNEL_TAPS 16
#define PERIOD (1U << 19) /* samples after which the input repeats, and so the outputs do */
#define RUN_NS 40e6

/* Seeded noise and low-pass filters, for both sides. */
struct workload {
    const float complex *samples;
    const int8_t *bytes; /* the same as ci8 */
    float taps[TAP_COUNT], bank_taps[CHANNELS * CHANNEL_TAPS];
};

struct peer_rates {
    double one_core, all_cores; /* samples in a nanosecond */
};

void workload_make(struct workload *work);
void workload_free(struct workload *work);

/* Each records its figures, and leaves one period of output in `expected`. */
struct peer_rates peer_fir(const struct workload *work, float *expected);
struct peer_rates peer_spectrum(const struct workload *work, float *expected);
struct peer_rates peer_channelise(const struct workload *work, float *expected);

/* Ends the program if the two differ by more than rounding. `peak` is the largest value. */
void check_values(const float *got, const float *expected, size_t count, float peak);
float peak_of(const float *values, size_t count);

#endif
