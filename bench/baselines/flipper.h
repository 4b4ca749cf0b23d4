/* The flip stage's work in ordinary CUDA: a stream, with pinned input and output. */
#ifndef MILLRACE_BENCH_FLIPPER_H
#define MILLRACE_BENCH_FLIPPER_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct technique {
    bool copies; /* to the device and back; else the kernel works on mapped memory */
    bool graphs; /* one graph launch in place of the calls */
    bool flags;  /* the kernel raises a flag once its output is complete; not with copies */
};

struct flipper {
    char *input, *output;
    unsigned *flag; /* in mapped memory; the kernel sets it to 1 */
    struct flipper_gpu *gpu;
};

/* `capacity` is a power of two from 16. The output starts as zeros. */
struct flipper flipper_open(struct technique technique, size_t capacity);
void flipper_close(struct flipper flipper);

/* Starts on the first `bytes`, a multiple of 16, which a graph rounds up to a power of two. With
 * `flags`, the caller lowers the flag first. Otherwise nothing announces the end, and the quickest
 * way to learn of it is to watch the output. */
void flipper_submit(struct flipper flipper, size_t bytes);

/* The same, but spins until the output is complete: on a flag that the kernel raises, or after
 * copies on the stream. It uses no graph. */
void flipper_run(struct flipper flipper, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
