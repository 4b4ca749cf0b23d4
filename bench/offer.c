#include "offer.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#define SEED 0x6d696c6c72616365
#define SAMPLES_PER_S 2e5 /* at most */
#define LEAD_NS 1e6       /* for the threads to reach their cores */
#define WARM_UP_S 0.005
#define LEAST_TAIL 3 /* samples beyond a percentile */
#define FLOOD_RATE 1e11

struct run {
    struct carrier *carrier;
    double period_ns, most_seconds;
    double start_ns; /* the sender sets it before its first message */
    size_t gather;
    uint64_t first_sample, stride;
    double *times_us;
    _Atomic uint64_t count; /* the sender lowers it if it gives up */
    uint64_t sends;
    size_t samples;
    double end_ns;
};

/* Message n falls due at a random point of the nth period, so both threads can work that out. */
static double due_in_periods(uint64_t number)
{
    uint64_t bits = (number + SEED) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (double)number + (double)(bits >> 40) * 0x1p-24;
}

static uint64_t due_by(const struct run *run, double time_ns)
{
    double periods = (time_ns - run->start_ns) / run->period_ns;
    if (periods < 0)
        return 0;
    uint64_t whole = (uint64_t)periods;
    return whole + (due_in_periods(whole) <= periods);
}

static void *send_on_time(void *argument)
{
    struct run *run = argument;
    struct carrier *carrier = run->carrier;
    uint64_t sent = 0, sends = 0, count = run->count;
    run->start_ns = now_ns() + LEAD_NS;
    double give_up_ns = run->start_ns + run->most_seconds * 1e9;
    for (double time_ns; sent < count && (time_ns = now_ns()) < give_up_ns;) {
        uint64_t due = due_by(run, time_ns);
        size_t taken = 0;
        if (due >= count || due >= sent + run->gather)
            taken =
                carrier->send(carrier, carrier->next + sent, (due < count ? due : count) - sent);
        sent += taken;
        sends += taken > 0;
        if (!taken)
            relax();
    }
    run->sends = sends;
    run->count = sent;
    return NULL;
}

static void *receive_all(void *argument)
{
    struct run *run = argument;
    struct carrier *carrier = run->carrier;
    uint64_t received = 0, sampled = run->first_sample;
    size_t samples = 0;
    double seen_ns = 0;
    for (struct patience patience = {0}; received < run->count;) {
        size_t count = carrier->receive(carrier, carrier->next + received, &seen_ns);
        received += count;
        for (; sampled < received; sampled += run->stride)
            run->times_us[samples++] =
                (seen_ns - run->start_ns - due_in_periods(sampled) * run->period_ns) / 1e3;
        keep_polling(&patience, count > 0);
    }
    run->samples = samples;
    run->end_ns = seen_ns;
    return NULL;
}

static void perform(struct run *run)
{
    pthread_t receiver = start_on(READER_CPU, receive_all, run);
    pthread_join(start_on(WRITER_CPU, send_on_time, run), NULL);
    pthread_join(receiver, NULL);
    run->carrier->next += run->count;
}

static double percentile_if_sampled(const struct run *run, double percent)
{
    bool has_enough = round((double)run->samples * (1 - percent / 100)) >= LEAST_TAIL;
    return has_enough ? percentile(run->times_us, run->samples, percent) : NAN;
}

/* Falling 1% short of the rate for a quarter of a second gives a median of over 1 ms. The cpu back
 * end shares its cores, and so is allowed more. */
static double most_median_us(void)
{
    return has_gpu() ? 1e3 : 1e5;
}

struct outcome offer_load(struct carrier *carrier, struct offer offer)
{
    uint64_t warm_up = (uint64_t)(offer.rate * WARM_UP_S);
    uint64_t timed = (uint64_t)(offer.rate * offer.seconds);
    struct run run = {
        .carrier = carrier,
        .period_ns = 1e9 / offer.rate,
        .most_seconds = WARM_UP_S + 2 * offer.seconds,
        .gather = offer.gather,
        .first_sample = warm_up,
        .stride = (uint64_t)ceil(offer.rate / SAMPLES_PER_S) | 1, /* out of step with batches */
        .count = warm_up + timed,
    };
    run.times_us = allocate_apart((timed / run.stride + 1) * sizeof *run.times_us);
    perform(&run);
    struct outcome outcome = {
        .p50_us = percentile_if_sampled(&run, 50),
        .p99_us = percentile_if_sampled(&run, 99),
        .p999_us = percentile_if_sampled(&run, 99.9),
        .mean_batch = (double)run.count / (double)run.sends,
    };
    outcome.kept_up = run.count == warm_up + timed && outcome.p50_us < most_median_us();
    free(run.times_us);
    return outcome;
}

double offer_flood(struct carrier *carrier, double seconds)
{
    struct run run = {
        .carrier = carrier,
        .period_ns = 1e9 / FLOOD_RATE,
        .most_seconds = seconds,
        .gather = 1,
        .first_sample = UINT64_MAX,
        .count = UINT64_MAX,
    };
    perform(&run);
    return run.count ? (double)run.count * 1e9 / (run.end_ns - run.start_ns) : 0;
}
