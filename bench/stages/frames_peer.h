/* A detector's frames, and the CPU's way through them: liblz4, bitshuffle undone in vectors, and
 * then the count and the profile, all while a block is in the first cache. */
#ifndef MILLRACE_BENCH_FRAMES_PEER_H
#define MILLRACE_BENCH_FRAMES_PEER_H

#include <stddef.h>
#include <stdint.h>

#define SIDE 2048
#define PIXELS ((size_t)SIDE * SIDE)
#define FRAME_BYTES (2 * PIXELS)
#define FRAME_COUNT 4 /* that differ */
#define RINGS 1000
#define MASKED RINGS /* in the peer's table */
#define THRESHOLD 20
#define LEAST 50

struct outcome {
    uint32_t count; /* of pixels over the threshold */
    float profile[RINGS];
};

struct exposure {
    uint8_t *bytes; /* compressed */
    size_t size;
    struct outcome expected; /* from the pixels as they were made */
};

struct exposures {
    struct exposure each[FRAME_COUNT];
    uint16_t *bins;
    uint32_t bin_sizes[RINGS + 1];
};

void exposures_make(struct exposures *exposures);
void exposures_free(struct exposures *exposures);

/* Ends the program unless every bit is as expected. */
void check_outcome(const struct exposure *exposure, uint32_t count, const float *profile);

/* Each thread takes whole frames. */
double peer_frames_per_s(const struct exposures *exposures, size_t threads, double run_ns);

#endif
