/* Latency against offered load: Millrace, and the best batching that each CUDA technique allows. */
#include "offer.h"

#include <math.h>
#include <stdio.h>

#define LEAST_SECONDS 0.25
#define LEAST_MESSAGES 3000 /* enough for a p99.9 */
#define TRIAL_SECONDS 0.015
#define TRIAL_MESSAGES 50
#define FLOOD_SECONDS 0.04
#define HOPELESS 1.3 /* times the rate of a flood */

static const double rates[] = {1e3, 1e4, 1e5, 3e5, 1e6, 3e6, 1e7, 3e7, 6e7, 1e8, 2e8};

static const struct {
    const char *name;
    struct technique technique;
} baselines[] = {
    {"launch", {.copies = false, .graphs = false}},
    {"graph", {.copies = false, .graphs = true}},
    {"copy_launch", {.copies = true, .graphs = false}},
    {"copy_graph", {.copies = true, .graphs = true}},
};

/* A batch leaves once a slot is free and `gather_us` worth of messages are due. */
static const struct policy {
    unsigned slots, limit, gather_us;
} policies[] = {
    {MOST_SLOTS, MOST_BATCH, 0}, {1, MOST_BATCH, 0}, {2, MOST_BATCH, 0},  {4, MOST_BATCH, 0},
    {MOST_SLOTS, 2048, 0},       {4, MOST_BATCH, 8}, {4, MOST_BATCH, 32},
};

/* Returns how many messages a batch waits for. */
static size_t adopt(struct carrier *carrier, const struct policy *policy, double rate)
{
    batch_carrier_tune(carrier, policy->slots, policy->limit);
    return (size_t)fmin(fmax(rate * policy->gather_us / 1e6, 1), policy->limit);
}

/* The one with the lowest median in a short trial, or the first if none keeps up. */
static const struct policy *best_policy(struct carrier *carrier, double rate)
{
    const struct policy *best = policies;
    double best_us = INFINITY, seconds = fmax(TRIAL_SECONDS, TRIAL_MESSAGES / rate);
    for (const struct policy *each = policies; each < policies + COUNT_OF(policies); each++) {
        size_t gather = adopt(carrier, each, rate);
        if (each->gather_us && gather == 1)
            continue;
        struct outcome trial = offer_load(carrier, (struct offer){rate, seconds, gather});
        if (trial.kept_up && trial.p50_us < best_us) {
            best = each;
            best_us = trial.p50_us;
        }
    }
    return best;
}

/* A stall of the machine should not end a curve, so a failure gets a second try. */
static bool measure_point(const char *curve, struct carrier *carrier, double rate, bool batches)
{
    for (int attempt = 0; attempt < 2; attempt++) {
        const struct policy *policy = batches ? best_policy(carrier, rate) : NULL;
        struct offer offer = {rate, fmax(LEAST_SECONDS, LEAST_MESSAGES / rate),
                              policy ? adopt(carrier, policy, rate) : 1};
        struct outcome outcome = offer_load(carrier, offer);
        if (!outcome.kept_up)
            continue;
        RECORD_POINT(curve, {"msg_per_s", rate}, {"p50_us", outcome.p50_us},
                     {"p99_us", outcome.p99_us}, {"p99.9_us", outcome.p999_us},
                     {"mean_batch", outcome.mean_batch},
                     {"slots", policy ? (double)policy->slots : NAN},
                     {"least_batch", policy ? (double)offer.gather : NAN},
                     {"most_batch", policy ? (double)policy->limit : NAN});
        return true;
    }
    return false;
}

static void tune_for_flood(struct carrier *carrier)
{
    const struct policy *best = policies;
    double best_rate = 0;
    for (const struct policy *each = policies; each < policies + COUNT_OF(policies); each++) {
        adopt(carrier, each, 0);
        double rate = each->gather_us ? 0 : offer_flood(carrier, TRIAL_SECONDS);
        if (rate > best_rate) {
            best = each;
            best_rate = rate;
        }
    }
    adopt(carrier, best, 0);
}

/* The flood comes first, and so touches every page before any latency is timed. */
static void measure_way(const char *way, struct carrier *carrier, bool batches)
{
    char name[64];
    double floods[RUNS];
    if (batches)
        tune_for_flood(carrier);
    for (int run = 0; run < RUNS; run++)
        floods[run] = offer_flood(carrier, FLOOD_SECONDS);
    snprintf(name, sizeof name, "load_%s_most_mmsg_per_s", way);
    double most = 1e6 * record(name, percentile(floods, RUNS, 50) / 1e6);
    snprintf(name, sizeof name, "load_%s", way);
    for (size_t i = 0; i < COUNT_OF(rates); i++)
        if (rates[i] > HOPELESS * most || !measure_point(name, carrier, rates[i], batches))
            break;
    carrier->close(carrier);
}

void measure_load(void)
{
    measure_way("millrace", pipeline_carrier(), false);
    if (skips_without_gpu("launches and graphs over batches"))
        return;
    for (size_t i = 0; i < COUNT_OF(baselines); i++)
        measure_way(baselines[i].name, batch_carrier(baselines[i].technique), true);
}
