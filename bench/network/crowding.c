/* Lone messages while every host thread shares one core, with and without a thread that computes.
 * It shows what Millrace's waiting takes from that thread, and what it loses to it. */
#include "routes.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define SECONDS 1.0 /* for each route */
#define GAP_US 1000
#define MOST_TRIPS (MOST_SECONDS * 1000000 / GAP_US)

static void *compute(void *is_ending)
{
    while (!*(atomic_bool *)is_ending)
        continue;
    return NULL;
}

static double cpu_ns_of(pthread_t thread)
{
    clockid_t clock;
    if (pthread_getcpuclockid(thread, &clock) != 0)
        die("cannot find a thread's clock");
    return clock_ns(clock);
}

static void record_for(const struct route *route, const char *figure, double value)
{
    char name[64];
    snprintf(name, sizeof name, "%s_%s", route->name, figure);
    record(name, value);
}

/* Returns how many times it has put in `times_us`, which is one at least. */
static size_t time_trips(const struct route *route, double *times_us)
{
    size_t count = 0;
    double end_ns = now_ns() + seconds_or(SECONDS) * 1e9;
    do {
        usleep(GAP_US);
        times_us[count] = route_trip_us(route, count);
    } while (++count < MOST_TRIPS && now_ns() < end_ns);
    return count;
}

static void measure_route(const struct route *route)
{
    static double times_us[MOST_TRIPS];
    route_trip_us(route, 0); /* which waits for the connections */
    size_t count = time_trips(route, times_us);
    record_for(route, "one_core_p50_us", percentile(times_us, count, 50));
    record_for(route, "one_core_p99_us", percentile(times_us, count, 99));

    atomic_bool is_ending = false;
    double start_ns = now_ns();
    pthread_t neighbour = start_on(-1, compute, &is_ending);
    count = time_trips(route, times_us);
    double computed_ns = cpu_ns_of(neighbour);
    double share = computed_ns / (now_ns() - start_ns);
    is_ending = true;
    pthread_join(neighbour, NULL);
    record_for(route, "busy_core_p50_us", percentile(times_us, count, 50));
    record_for(route, "busy_core_p99_us", percentile(times_us, count, 99));
    record_for(route, "busy_core_share", share);
}

/* Every thread that this one starts inherits its core. */
static void *measure_on_this_core(void *unused)
{
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(sched_getcpu(), &core);
    if (sched_setaffinity(0, sizeof core, &core) < 0)
        die("cannot keep a thread on one core");
    struct route routes[WAYS];
    routes_open(routes);
    measure_route(&routes[OURS]);
    measure_route(&routes[PROXY]);
    routes_close(routes);
    return unused;
}

void measure_crowding(void)
{
    pthread_join(start_on(-1, measure_on_this_core, NULL), NULL);
}
