/* What a pipeline takes from the machine when idle, at a trickle and at saturation. */
#include "baselines/baselines.h"
#include "common/flood.h"

#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define SETTLE_US 50000
#define PARKING_US 300000
#define WATCH_US 400000
#define TRICKLE_PERIOD_NS 1000000
#define PROBES 9

struct trickle {
    struct rig rig;
    atomic_bool is_ending;
};

/* One thread that sleeps between messages, as a light user's would. */
static void *trickle_until_the_end(void *argument)
{
    struct trickle *trickle = argument;
    for (double due_ns = now_ns(); !trickle->is_ending;) {
        round_trip_us(trickle->rig);
        due_ns += TRICKLE_PERIOD_NS;
        struct timespec due = {(time_t)due_ns / 1000000000, (long)due_ns % 1000000000};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
    return NULL;
}

static void record_for(const char *state, const char *figure, double value)
{
    char name[64];
    snprintf(name, sizeof name, "used_%s_%s", state, figure);
    record(name, value);
}

/* The median leaves out the moments when one launch hands over to the next. */
static double median_free_sms(void)
{
    double counts[PROBES];
    for (int i = 0; i < PROBES; i++) {
        counts[i] = count_free_sms();
        usleep(1700);
    }
    return percentile(counts, PROBES, 50);
}

/* `all_sms` is 0 where there is no GPU. */
static void watch(const char *state, mr_pipeline *pipeline, double all_sms)
{
    struct mr_counters counters = {.struct_size = sizeof counters};
    usleep(SETTLE_US);
    double start_ns = now_ns(), start_cpu_ns = process_cpu_ns();
    usleep(WATCH_US);
    record_for(state, "cores", (process_cpu_ns() - start_cpu_ns) / (now_ns() - start_ns));
    must(mr_pipeline_counters(pipeline, &counters));
    record_for(state, "pinned_mib", (double)counters.pinned_bytes / (1 << 20));
    if (all_sms > 0)
        record_for(state, "sms", all_sms - median_free_sms());
}

void measure_resources(void)
{
    double all_sms = skips_baseline("counting SMs") ? 0 : record("sms", median_free_sms());
    struct flood *flood = flood_open((struct flood_plan){.size = 64, .feeds = 1});
    struct trickle trickle = {.rig = flood_rig(flood)};
    mr_pipeline *pipeline = trickle.rig.pipeline;

    flood_begin(flood, COPIED);
    watch("saturated", pipeline, all_sms);
    flood_end(flood);

    pthread_t thread = start_on(READER_CPU, trickle_until_the_end, &trickle);
    watch("trickle", pipeline, all_sms);
    trickle.is_ending = true;
    pthread_join(thread, NULL);

    usleep(PARKING_US);
    watch("idle", pipeline, all_sms);
    flood_close(flood);
}
