#include "offer.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#define SEED 0x6d696c6c72616365
#define SECONDS 0.05
#define LEAST_MESSAGES 1500 /* which make a run longer at a low rate */
#define SAMPLES_PER_S 2e5   /* at most */
#define LEAD_NS 1e6         /* for the threads to reach their cores */
#define UNTIMED_S 0.005     /* at the start of each run */
#define GRACE 1.2           /* times the length of a run, after which the sender gives up */
#define LEAST_TAIL 3        /* samples beyond a percentile */
#define FLOOD_RATE 1e11

struct run {
    struct carrier *carrier;
    double period_ns, most_seconds;
    double start_ns; /* the sender sets it before its first message */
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

static double waited_us(const struct run *run, uint64_t number, double time_ns)
{
    return (time_ns - run->start_ns - due_in_periods(number) * run->period_ns) / 1e3;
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
        if (due > sent)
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
    for (struct patience patience = {0}; received < run->count;) {
        size_t count = carrier->receive(carrier, carrier->next + received);
        received += count;
        if (sampled < received)
            for (double time_ns = now_ns(); sampled < received; sampled += run->stride)
                run->times_us[samples++] = waited_us(run, sampled, time_ns);
        keep_polling(&patience, count > 0);
    }
    run->samples = samples;
    return NULL;
}

static struct outcome perform(struct run *run, uint32_t bytes)
{
    run->carrier->begin(run->carrier, bytes);
    pthread_t receiver = start_on(READER_CPU, receive_all, run);
    pthread_join(start_on(WRITER_CPU, send_on_time, run), NULL);
    pthread_join(receiver, NULL);
    run->end_ns = now_ns();
    run->carrier->next += run->count;
    return (struct outcome){
        .p50_us = NAN,
        .p99_us = NAN,
        .p999_us = NAN,
        .msg_per_s = (double)run->count * 1e9 / (run->end_ns - run->start_ns),
        .mean_batch = (double)run->count / fmax((double)run->sends, 1),
    };
}

static double percentile_if_sampled(const struct run *run, double percent)
{
    bool has_enough = round((double)run->samples * (1 - percent / 100)) >= LEAST_TAIL;
    return has_enough ? percentile(run->times_us, run->samples, percent) : NAN;
}

static struct outcome offer_load(struct carrier *carrier, struct traffic traffic, double seconds)
{
    uint64_t untimed = (uint64_t)(traffic.rate * UNTIMED_S);
    uint64_t timed = (uint64_t)(traffic.rate * seconds);
    struct run run = {
        .carrier = carrier,
        .period_ns = 1e9 / traffic.rate,
        .most_seconds = GRACE * (UNTIMED_S + seconds),
        .first_sample = untimed,
        .stride = (uint64_t)ceil(traffic.rate / SAMPLES_PER_S) | 1, /* out of step with batches */
        .count = untimed + timed,
    };
    /* The mix has a period of 12, and all of its sizes must be sampled. */
    if (run.stride % 3 == 0)
        run.stride += 2;
    run.times_us = allocate_apart((timed / run.stride + 1) * sizeof *run.times_us);
    struct outcome outcome = perform(&run, traffic.bytes);
    outcome.fell_behind = run.count < untimed + timed;
    for (uint64_t n = untimed + run.samples * run.stride; n < untimed + timed; n += run.stride)
        run.times_us[run.samples++] = waited_us(&run, n, run.end_ns);
    outcome.p50_us = percentile_if_sampled(&run, 50);
    outcome.p99_us = percentile_if_sampled(&run, 99);
    outcome.p999_us = percentile_if_sampled(&run, 99.9);
    free(run.times_us);
    return outcome;
}

static struct outcome offer_flood(struct carrier *carrier, uint32_t bytes, double seconds)
{
    struct run run = {
        .carrier = carrier,
        .period_ns = 1e9 / FLOOD_RATE,
        .most_seconds = seconds,
        .first_sample = UINT64_MAX,
        .count = UINT64_MAX,
    };
    return perform(&run, bytes);
}

struct outcome offer(struct carrier *carrier, struct traffic traffic)
{
    if (traffic.rate == FLOOD)
        return offer_flood(carrier, traffic.bytes, seconds_or(SECONDS));
    return offer_load(carrier, traffic, seconds_or(fmax(SECONDS, LEAST_MESSAGES / traffic.rate)));
}

void warm_up(struct carrier *carrier)
{
    offer_flood(carrier, IMIX, SECONDS);
}

static double median_at(const struct outcome *runs, size_t count, size_t offset)
{
    double values[MOST_RUNS];
    for (size_t i = 0; i < count; i++)
        values[i] = *(const double *)((const char *)&runs[i] + offset);
    return percentile(values, count, 50);
}

struct outcome median_outcome(const struct outcome *runs, size_t count)
{
    size_t behind = 0;
    for (size_t i = 0; i < count; i++)
        behind += runs[i].fell_behind;
    return (struct outcome){
        .p50_us = median_at(runs, count, offsetof(struct outcome, p50_us)),
        .p99_us = median_at(runs, count, offsetof(struct outcome, p99_us)),
        .p999_us = median_at(runs, count, offsetof(struct outcome, p999_us)),
        .msg_per_s = median_at(runs, count, offsetof(struct outcome, msg_per_s)),
        .mean_batch = median_at(runs, count, offsetof(struct outcome, mean_batch)),
        .fell_behind = 2 * behind >= count,
    };
}
