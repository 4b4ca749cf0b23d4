#include "frames_peer.h"

#include "common/bench.h"

#include <endian.h>
#include <lz4.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES 8192
#define BLOCK_PIXELS (BLOCK_BYTES / 2)
#define PLANE_BYTES (BLOCK_PIXELS / 8)
#define HEADER_BYTES 12
#define INVALID 0xffff
#define BACKGROUND 1.0 /* photons in a pixel, which sets how well the frames compress */
#define COPIES 4       /* of the sums, so that neighbours in one bin do not wait for each other */

#ifdef __x86_64__
#define FOR_THIS_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_THIS_CPU
#endif

/* ---- The frames ---- */

static double uniform(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (double)(*state >> 11) / 0x1p53;
}

static uint16_t poisson(uint64_t *state, double mean)
{
    uint16_t count = 0;
    double term = exp(-mean), left = uniform(state) - term;
    while (left > 0 && count < 100) {
        term *= mean / ++count;
        left -= term;
    }
    return count;
}

/* Noise, a bright pixel in every few thousand, and the gaps between modules. */
static void expose(uint16_t *pixels, uint64_t seed)
{
    for (size_t i = 0; i < PIXELS; i++) {
        pixels[i] = poisson(&seed, BACKGROUND);
        if (uniform(&seed) < 0.0003)
            pixels[i] = (uint16_t)(2000 * uniform(&seed));
        if (i / SIDE % 550 >= 512 || (i % SIDE >= 1018 && i % SIDE < 1030))
            pixels[i] = INVALID;
    }
}

static void compress(struct exposure *exposure, const uint16_t *pixels)
{
    uint8_t *at = exposure->bytes = allocate_apart(2 * FRAME_BYTES);
    at = mempcpy(at, (uint32_t[]){0, htobe32(FRAME_BYTES), htobe32(BLOCK_BYTES)}, HEADER_BYTES);
    for (const uint16_t *end = pixels + PIXELS; pixels < end; pixels += BLOCK_PIXELS) {
        uint8_t planes[16][PLANE_BYTES] = {0};
        for (size_t i = 0; i < BLOCK_PIXELS; i++)
            for (unsigned bit = 0; pixels[i] >> bit; bit++)
                planes[bit][i / 8] |= (pixels[i] >> bit & 1) << i % 8;
        int size =
            LZ4_compress_default((char *)planes, (char *)at + 4, BLOCK_BYTES, 2 * BLOCK_BYTES - 8);
        at = (uint8_t *)mempcpy(at, &(uint32_t){htobe32((uint32_t)size)}, 4) + size;
    }
    exposure->size = (size_t)(at - exposure->bytes);
}

static void expect(struct outcome *outcome, const uint16_t *pixels, const uint16_t *bins)
{
    double sums[RINGS + 1] = {0}, counts[RINGS + 1] = {0};
    for (size_t i = 0; i < PIXELS; i++) {
        if (pixels[i] == INVALID)
            continue;
        outcome->count += pixels[i] > THRESHOLD;
        sums[bins[i]] += pixels[i];
        counts[bins[i]]++;
    }
    for (size_t bin = 0; bin < RINGS; bin++)
        outcome->profile[bin] = (float)(sums[bin] / fmax(counts[bin], 1));
}

void exposures_make(struct exposures *exposures)
{
    uint16_t *pixels = allocate_apart(FRAME_BYTES);
    *exposures = (struct exposures){.bins = allocate_apart(FRAME_BYTES)};
    for (int y = 0, i = 0; y < SIDE; y++) {
        for (int x = 0; x < SIDE; x++, i++) {
            double radius = hypot(x - SIDE / 2.0, y - SIDE / 2.0);
            exposures->bins[i] =
                radius < 20 ? MASKED : (uint16_t)(radius * RINGS / (0.7072 * SIDE));
            exposures->bin_sizes[exposures->bins[i]]++;
        }
    }
    for (size_t i = 0; i < FRAME_COUNT; i++) {
        expose(pixels, i + 1);
        compress(&exposures->each[i], pixels);
        expect(&exposures->each[i].expected, pixels, exposures->bins);
    }
    free(pixels);
}

void exposures_free(struct exposures *exposures)
{
    for (size_t i = 0; i < FRAME_COUNT; i++)
        free(exposures->each[i].bytes);
    free(exposures->bins);
}

void check_outcome(const struct exposure *exposure, uint32_t count, const float *profile)
{
    if (count != exposure->expected.count)
        die("a frame has %u pixels over the threshold, and not %u", count,
            exposure->expected.count);
    for (size_t bin = 0; bin < RINGS; bin++)
        if (profile[bin] != exposure->expected.profile[bin])
            die("bin %zu of a profile is %g, and not %g", bin, profile[bin],
                exposure->expected.profile[bin]);
}

/* ---- The peer ---- */

typedef uint8_t bytes32 __attribute__((vector_size(32)));
typedef uint64_t words4 __attribute__((vector_size(32)));

/* Within each half of the vectors, which is what one instruction does. */
#define FOUR_PAIRS(at)                                                                             \
    (at), (at) + 32, (at) + 1, (at) + 33, (at) + 2, (at) + 34, (at) + 3, (at) + 35
#define INTERLEAVE(a, b, at)                                                                       \
    __builtin_shufflevector(a, b, FOUR_PAIRS(at), FOUR_PAIRS((at) + 4), FOUR_PAIRS((at) + 16),     \
                            FOUR_PAIRS((at) + 20))
#define UNROLLED _Pragma("GCC unroll 16")

/* Transposes the bits of each eight planes, and then the bytes of all sixteen. */
FOR_THIS_CPU static void unshuffle(uint16_t *pixels, const uint8_t *planes)
{
    static const uint64_t masks[] = {0x5555555555555555, 0x3333333333333333, 0x0f0f0f0f0f0f0f0f};
    for (size_t column = 0; column < PLANE_BYTES; column += 32, pixels += 256) {
        words4 bits[16];
        bytes32 rows[2][16];
        UNROLLED
        for (size_t i = 0; i < 16; i++)
            memcpy(&bits[i], planes + i * PLANE_BYTES + column, 32);
        UNROLLED
        for (size_t round = 0; round < 3; round++) {
            UNROLLED
            for (size_t i = 0; i < 16; i++) {
                size_t step = (size_t)1 << round;
                if (i & step)
                    continue;
                words4 change = (bits[i] >> step ^ bits[i + step]) & masks[round];
                bits[i + step] ^= change;
                bits[i] ^= change << step;
            }
        }
        UNROLLED
        for (size_t i = 0; i < 16; i++)
            rows[0][i % 8 * 2 + i / 8] = (bytes32)bits[i];
        UNROLLED
        for (size_t round = 0; round < 4; round++) {
            const bytes32 *from = rows[round % 2];
            UNROLLED
            for (size_t i = 0; i < 8; i++) {
                rows[1 - round % 2][2 * i] = INTERLEAVE(from[i], from[i + 8], 0);
                rows[1 - round % 2][2 * i + 1] = INTERLEAVE(from[i], from[i + 8], 8);
            }
        }
        UNROLLED
        for (size_t i = 0; i < 16; i++) {
            memcpy(pixels + 8 * i, &rows[0][i], 16);
            memcpy(pixels + 8 * i + 128, (const uint8_t *)&rows[0][i] + 16, 16);
        }
    }
}

FOR_THIS_CPU static uint32_t count_block(const uint16_t *pixels)
{
    uint16_t count = 0;
    for (size_t i = 0; i < BLOCK_PIXELS; i++)
        count += (uint16_t)(pixels[i] + 1) > THRESHOLD + 1;
    return count;
}

/* An invalid pixel is counted in the high bits of its bin's sum. */
static void add_block(uint64_t sums[][COPIES], const uint16_t *pixels, const uint16_t *bins)
{
    for (size_t i = 0; i < BLOCK_PIXELS; i += COPIES) {
        UNROLLED
        for (size_t k = 0; k < COPIES; k++) {
            uint64_t value = pixels[i + k];
            sums[bins[i + k]][k] += value == INVALID ? 1ULL << 40 : value;
        }
    }
}

static void process(const struct exposures *exposures, const struct exposure *exposure)
{
    _Alignas(64) uint8_t planes[BLOCK_BYTES];
    _Alignas(64) uint16_t pixels[BLOCK_PIXELS];
    uint64_t sums[RINGS + 1][COPIES] = {0};
    struct outcome outcome = {0};
    const char *at = (const char *)exposure->bytes + HEADER_BYTES;
    for (size_t first = 0; first < PIXELS; first += BLOCK_PIXELS) {
        uint32_t size;
        memcpy(&size, at, sizeof size);
        size = be32toh(size);
        if (LZ4_decompress_safe(at + 4, (char *)planes, (int)size, BLOCK_BYTES) != BLOCK_BYTES)
            die("liblz4 refuses a block");
        at += 4 + size;
        unshuffle(pixels, planes);
        outcome.count += count_block(pixels);
        add_block(sums, pixels, exposures->bins + first);
    }
    for (size_t bin = 0; bin < RINGS; bin++) {
        uint64_t sum = 0;
        for (size_t k = 0; k < COPIES; k++)
            sum += sums[bin][k];
        double count = (double)(exposures->bin_sizes[bin] - (sum >> 40));
        outcome.profile[bin] = (float)((double)(sum % (1ULL << 40)) / fmax(count, 1));
    }
    check_outcome(exposure, outcome.count, outcome.profile);
}

struct worker {
    const struct exposures *exposures;
    pthread_t thread;
    double run_ns, frames_per_s;
};

static void *work(void *argument)
{
    struct worker *worker = argument;
    double start_ns = now_ns();
    size_t frames = 0;
    do
        process(worker->exposures, &worker->exposures->each[frames++ % FRAME_COUNT]);
    while (now_ns() < start_ns + worker->run_ns);
    worker->frames_per_s = (double)frames * 1e9 / (now_ns() - start_ns);
    return NULL;
}

double peer_frames_per_s(const struct exposures *exposures, size_t threads, double run_ns)
{
    struct worker *workers = allocate_apart(threads * sizeof *workers);
    double rate = 0;
    for (size_t i = 0; i < threads; i++) {
        workers[i] = (struct worker){.exposures = exposures, .run_ns = run_ns};
        workers[i].thread = start_on(-1, work, &workers[i]);
    }
    for (size_t i = 0; i < threads; i++) {
        pthread_join(workers[i].thread, NULL);
        rate += workers[i].frames_per_s;
    }
    free(workers);
    return rate;
}
