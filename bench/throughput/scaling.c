/* Rates of small and large messages against the number of writers, of sockets and of blocks. */
#include "common/flood.h"

#define SMALL_BYTES 64
#define LARGE_BYTES 65536
#define MOST_SOCKETS 4
#define MOST_BLOCKS 32
#define SECONDS 0.04

static double rate_of(struct flood_plan plan, size_t size, enum filling filling)
{
    plan.size = size;
    struct flood *flood = flood_open(plan);
    double rate = flood_median_rate(flood, filling, plan.over_zeromq ? 2 * SECONDS : SECONDS);
    flood_close(flood);
    return rate;
}

static void measure_point(const char *curve, unsigned count, struct flood_plan plan,
                          enum filling large_filling)
{
    double small = rate_of(plan, SMALL_BYTES, COPIED);
    double large = rate_of(plan, LARGE_BYTES, large_filling);
    RECORD_POINT(curve, {"count", count}, {"small_mmsg_per_s", small / 1e6},
                 {"large_gb_per_s", large * LARGE_BYTES / 1e9});
}

void measure_scaling(void)
{
    for (unsigned count = 1; count <= MOST_FEEDS; count *= 2)
        measure_point("scaling_writers", count, (struct flood_plan){.feeds = count}, COPIED);
    for (unsigned count = 1; count <= MOST_SOCKETS; count *= 2)
        measure_point("scaling_sockets", count,
                      (struct flood_plan){.feeds = count, .over_zeromq = true}, COPIED);
    /* Prefilled, or the one writer's copy would hide what the blocks can do. */
    for (unsigned count = 1; count <= MOST_BLOCKS; count *= 2)
        measure_point("scaling_blocks", count, (struct flood_plan){.feeds = 1, .blocks = count},
                      PREFILLED);
}
