/* Against the size of a message: the rate of a stream, and the round trip of a lone one. */
#include "baselines/flipper.h"
#include "common/flood.h"

#include <math.h>
#include <string.h>

#define LEAST_BYTES 16
#define SIZES 12 /* each four times the one before */
#define MOST_BYTES (LEAST_BYTES << 2 * (SIZES - 1))
#define SLICED_FROM_BYTES 65536
#define POOLED_FROM_BYTES (8U << 20)
#define MOST_WATCHED_BYTES 65536 /* reading more takes longer than any flag does */
#define MOST_ROUNDS 1000
#define LEAST_ROUNDS 9
#define ROUNDS_BYTES (64U << 20) /* for all the rounds of one size */

/* Every way starts with the message in its pinned memory, and ends with the answer there. */
struct lone {
    double (*time_ns)(const struct lone *lone, uint64_t number);
    size_t size;
    struct rig rig;
    struct flipper flipper;
    double p50_us;
};

static double through_pipeline(const struct lone *lone, uint64_t number)
{
    void *data;
    struct mr_message answer;
    int rc;
    must(mr_writer_reserve(lone->rig.writer, lone->size, 0, &data, WAIT_MS));
    message_fill(data, lone->size, number);
    struct patience patience = {0};
    double start_ns = now_ns();
    must(mr_writer_commit(lone->rig.writer));
    while ((rc = mr_reader_borrow(lone->rig.reader, &answer, 1, 0)) == MR_EAGAIN)
        keep_polling(&patience, false);
    double spent_ns = now_ns() - start_ns;
    must(rc);
    if (answer.size != lone->size)
        die("an answer has %zu bytes", answer.size);
    message_check(answer.data, lone->size, number, FLIPPED);
    mr_reader_release(lone->rig.reader);
    return spent_ns;
}

static double until_told(const struct lone *lone, uint64_t number)
{
    message_fill(lone->flipper.input, lone->size, number);
    double start_ns = now_ns();
    flipper_run(lone->flipper, lone->size);
    double spent_ns = now_ns() - start_ns;
    message_check(lone->flipper.output, lone->size, number, FLIPPED);
    return spent_ns;
}

static double until_seen(const struct lone *lone, uint64_t number)
{
    message_fill(lone->flipper.input, lone->size, number);
    memset(lone->flipper.output, 0, lone->size);
    struct patience patience = {0};
    double start_ns = now_ns();
    flipper_submit(lone->flipper, lone->size);
    while (!message_is(lone->flipper.output, lone->size, number, FLIPPED))
        keep_polling(&patience, false);
    return now_ns() - start_ns;
}

static void *time_rounds(void *argument)
{
    struct lone *lone = argument;
    double times_us[MOST_ROUNDS];
    size_t rounds =
        (size_t)fmin(fmax(ROUNDS_BYTES / (double)lone->size, LEAST_ROUNDS), MOST_ROUNDS);
    for (size_t round = 0; round < rounds; round++) {
        /* The last launch retires meanwhile, and sends do not lock onto the GPU's polls. */
        double pause_ns = 20000 + (double)(round * 1543 % 2500);
        for (double until_ns = now_ns() + pause_ns; now_ns() < until_ns;)
            continue;
        times_us[round] = lone->time_ns(lone, round) / 1e3;
    }
    lone->p50_us = percentile(times_us, rounds, 50);
    return NULL;
}

static double median_us(struct lone lone)
{
    pthread_join(start_on(READER_CPU, time_rounds, &lone), NULL);
    return lone.p50_us;
}

/* Returns the round trip. */
static double measure_pipeline(size_t size)
{
    struct flood_plan plan = {.size = size, .feeds = 1, .is_sliced = size >= SLICED_FROM_BYTES};
    struct flood *flood = flood_open(plan);
    double seconds = 0.04 + (double)size * 2e-9; /* so that filling and draining count for little */
    if (size >= POOLED_FROM_BYTES)               /* untimed, while the pool grows */
        flood_median_rate(flood, PREFILLED, 0.1);
    double copied = flood_median_rate(flood, COPIED, seconds);
    double prefilled = flood_median_rate(flood, PREFILLED, seconds);
    double rtt_us = median_us((struct lone){through_pipeline, size, .rig = flood_rig(flood)});
    flood_close(flood);
    RECORD_POINT("sizes_millrace", {"bytes", (double)size},
                 {"copied_gb_per_s", copied * (double)size / 1e9},
                 {"prefilled_gb_per_s", prefilled * (double)size / 1e9}, {"rtt_us", rtt_us});
    return rtt_us;
}

/* The better of two ways to learn that the answer has come. Raises `worst` to the ratio of each
 * of our long round trips to this one. */
static void measure_baseline(const char *curve, struct technique technique, const double *ours_us,
                             double *worst)
{
    struct flipper flipper = flipper_open(technique, MOST_BYTES);
    for (size_t size = LEAST_BYTES; size <= MOST_BYTES; size *= 4, ours_us++) {
        double rtt_us = median_us((struct lone){until_told, size, .flipper = flipper});
        if (size <= MOST_WATCHED_BYTES)
            rtt_us = fmin(rtt_us, median_us((struct lone){until_seen, size, .flipper = flipper}));
        RECORD_POINT(curve, {"bytes", (double)size}, {"rtt_us", rtt_us});
        if (size >= SLICED_FROM_BYTES)
            *worst = fmax(*worst, *ours_us / rtt_us);
    }
    flipper_close(flipper);
}

void measure_sizes(void)
{
    double ours_us[SIZES], worst = 0;
    for (size_t i = 0; i < SIZES; i++)
        ours_us[i] = measure_pipeline((size_t)LEAST_BYTES << 2 * i);
    if (skips_baseline("a launch for each message"))
        return;
    measure_baseline("sizes_launch", (struct technique){.copies = false}, ours_us, &worst);
    measure_baseline("sizes_copy_launch", (struct technique){.copies = true}, ours_us, &worst);
    headline("large_over_launch", worst);
}
