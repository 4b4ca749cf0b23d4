/* What a pipeline costs while nothing happens, and how soon it starts and stops. */
#include "common/bench.h"

#include <math.h>
#include <unistd.h>

#define CYCLES 9
#define GAP_ROUNDS 7

static double median_start_ms(const char *stage, double *worst_stop_ms)
{
    double starts_ms[CYCLES];
    for (int i = 0; i < CYCLES; i++) {
        double before_ns = now_ns();
        struct rig rig = rig_start(stage);
        double started_ns = now_ns();
        mr_pipeline_stop(rig.pipeline, MR_DRAIN);
        must(mr_pipeline_wait(rig.pipeline, WAIT_MS));
        *worst_stop_ms = fmax(*worst_stop_ms, (now_ns() - started_ns) / 1e6);
        starts_ms[i] = (started_ns - before_ns) / 1e6;
        rig_end(rig);
    }
    return percentile(starts_ms, CYCLES, 50);
}

static void measure_start_and_stop(void)
{
    double worst_stop_ms = 0;
    record("start_p50_ms", median_start_ms("flip", &worst_stop_ms));
    record("cached_custom_start_p50_ms", median_start_ms(custom_flip(), &worst_stop_ms));
    record("empty_stop_worst_ms", worst_stop_ms);
}

/* By default the kernels park after 100 ms. */
static void measure_gaps(void)
{
    static const unsigned gaps_ms[] = {1, 10, 50, 150, 300};
    struct rig rig = rig_start("flip");
    round_trip_us(rig);
    for (size_t i = 0; i < COUNT_OF(gaps_ms); i++) {
        double times_us[GAP_ROUNDS];
        for (int round = 0; round < GAP_ROUNDS; round++) {
            usleep(gaps_ms[i] * 1000);
            times_us[round] = round_trip_us(rig);
        }
        RECORD_POINT("idle_gaps", {"gap_ms", gaps_ms[i]},
                     {"rtt_us", percentile(times_us, GAP_ROUNDS, 50)});
    }
    rig_end(rig);
}

void measure_idleness(void)
{
    measure_start_and_stop();
    measure_gaps();
    struct rig rig = rig_start("flip");
    struct mr_counters before = {.struct_size = sizeof before}, after = before;
    struct mr_message none;
    usleep(300000);
    must(mr_pipeline_counters(rig.pipeline, &before));
    double start_ns = now_ns(), start_cpu_ns = process_cpu_ns();
    if (mr_reader_borrow(rig.reader, &none, 1, 1000) != MR_EAGAIN)
        die("an idle pipeline gave a result");
    record("idle_core_percent", 100 * (process_cpu_ns() - start_cpu_ns) / (now_ns() - start_ns));
    must(mr_pipeline_counters(rig.pipeline, &after));
    record("idle_launches", (double)(after.launches - before.launches));
    record("idle_resident", (double)after.resident);
    record("idle_pinned_mib", (double)after.pinned_bytes / (1 << 20));
    rig_end(rig);
}
