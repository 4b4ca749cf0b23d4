/* What the hardware does with no Millrace in the way. Each ends the program if CUDA fails. */
#ifndef MILLRACE_BENCH_BASELINES_H
#define MILLRACE_BENCH_BASELINES_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One resident thread that echoes one word, for rounds 1 to `rounds`. */
void echo_begin(uint32_t rounds);
void echo_round_trip(void *unused, uint32_t round);

/* A CUDA graph of two kernels that pass 64 bytes through device memory, with the host polling. */
void graph_begin(void);
void graph_round_trip(void *unused, uint32_t round);

/* Ends either of those. */
void baseline_end(void);

/* The copy engines running both ways at once: the best of a few tries, each way. */
double engines_gb_per_s(void);

/* The SMs that a kernel gets now if it needs all of an SM's shared memory. Make the first call
 * while no pipeline runs. */
unsigned count_free_sms(void);

#ifdef __cplusplus
}
#endif

#endif
