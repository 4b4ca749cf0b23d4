/* Rates and lone messages from socket to socket, by each route. */
#include "routes.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#define SMALL_BYTES 64
#define SMALL_COUNT 1000000
#define TRIPS 2000             /* in each run */
#define WHOLE_CHECK_BYTES 1024 /* larger messages are checked whole only when not timed */

static void *send_all(void *argument)
{
    const struct route *route = argument;
    static uint64_t body[8192];
    message_fill(body, route->size, 0);
    for (uint64_t number = 0; number < route->count; number++) {
        message_stamp(body, route->size, number);
        if (zmq_send(route->sender.socket, body, route->size, 0) < 0)
            die("cannot send: %s", zmq_strerror(zmq_errno()));
    }
    return NULL;
}

static void *send_prepared(void *argument)
{
    const struct route *route = argument;
    const char *body = route->prepared;
    for (uint64_t left = route->count; left; left--, body += route->size)
        if (zmq_send_const(route->sender.socket, body, route->size, 0) < 0)
            die("cannot send: %s", zmq_strerror(zmq_errno()));
    return NULL;
}

static double messages_per_s(struct route *route, size_t size, uint64_t count, bool checks_whole)
{
    route->size = size;
    route->count = count;
    zmq_msg_t message;
    zmq_msg_init(&message);
    double start_ns = now_ns();
    pthread_t sender = start_on(-1, route->prepared ? send_prepared : send_all, route);
    for (uint64_t number = 0; number < count; number++) {
        if (zmq_msg_recv(&message, route->receiver.socket, 0) != (int)size)
            die("a message of %zu bytes did not come back whole", size);
        (checks_whole ? message_check : message_check_stamps)(zmq_msg_data(&message), size, number,
                                                              route->mask);
    }
    double rate = (double)count * 1e9 / (now_ns() - start_ns);
    pthread_join(sender, NULL);
    zmq_msg_close(&message);
    return rate;
}

/* The ways up to `last` take turns, so that a slow spell of the machine falls on all. Returns
 * Millrace's rate over the proxy's. */
static double compare(struct route *routes, int last, const char *label, size_t size,
                      uint64_t count)
{
    double rates[WAYS][RUNS], medians[WAYS];
    for (int i = 0; i <= last; i++)
        messages_per_s(&routes[i], size, count / 4, true);
    for (int run = 0; run < RUNS; run++)
        for (int i = 0; i <= last; i++)
            rates[i][run] = messages_per_s(&routes[i], size, count, size <= WHOLE_CHECK_BYTES);
    for (int i = 0; i <= last; i++) {
        char name[64];
        snprintf(name, sizeof name, "%s_%s_kmsg_per_s", routes[i].name, label);
        medians[i] = record(name, percentile(rates[i], RUNS, 50) / 1e3);
    }
    return medians[OURS] / medians[PROXY];
}

/* zmq_send() is itself the limit for small messages, so this shows what each way could carry. */
static void compare_prepared(struct route *routes)
{
    char *bodies = allocate_apart((size_t)SMALL_COUNT * SMALL_BYTES);
    for (uint64_t number = 0; number < SMALL_COUNT; number++)
        message_fill(bodies + number * SMALL_BYTES, SMALL_BYTES, number);
    routes[OURS].prepared = routes[PROXY].prepared = bodies;
    compare(routes, PROXY, "64B_prepared", SMALL_BYTES, SMALL_COUNT);
    routes[OURS].prepared = routes[PROXY].prepared = NULL;
    free(bodies);
}

/* One message at a time. The two ways take turns by runs, so that each keeps its threads warm. */
static void compare_trips(const struct route *routes)
{
    static double times_us[PROXY + 1][RUNS * TRIPS];
    for (size_t run = 0; run < RUNS; run++)
        for (int way = OURS; way <= PROXY; way++)
            for (size_t trip = run * TRIPS; trip < (run + 1) * TRIPS; trip++)
                times_us[way][trip] = route_trip_us(&routes[way], trip);
    double ours = record_percentiles("zmq_trip", times_us[OURS], COUNT_OF(*times_us));
    double proxy = record_percentiles("proxy_trip", times_us[PROXY], COUNT_OF(*times_us));
    headline("zmq_trip_over_proxy", ours / proxy);
}

void measure_sockets(void)
{
    struct route routes[WAYS];
    routes_open(routes);
    double worst = compare(routes, STRAIGHT, "64B", SMALL_BYTES, SMALL_COUNT);
    worst = fmin(worst, compare(routes, PROXY, "1KiB", 1024, 250000));
    worst = fmin(worst, compare(routes, PROXY, "64KiB", 65536, 10000));
    compare_prepared(routes);
    compare_trips(routes);
    routes_close(routes);
    headline("zmq_over_proxy", worst);
}
