/* Socket to socket over loopback TCP: Millrace, zmq_proxy in its place, and nothing between. */
#include "common/bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#define SMALL_BYTES 64
#define SMALL_COUNT 1000000
#define TRIP_BYTES 1024
#define TRIPS 2000             /* in each run */
#define WHOLE_CHECK_BYTES 1024 /* larger messages are checked whole only when not timed */

enum way { OURS, PROXY, STRAIGHT, WAYS };

/* A sender or a receiver, with a context of its own as another program would have. */
struct peer {
    void *context, *socket;
    char endpoint[64];
};

struct route {
    struct peer sender, receiver;
    uint64_t mask;
    size_t size;
    uint64_t count;
    const char *prepared; /* every message of a run, for a sender that copies none; or NULL */
    void *proxy_context;
};

static struct peer peer_open(int type)
{
    struct peer peer = {.context = zmq_ctx_new()};
    size_t size = sizeof peer.endpoint;
    const int timeout_ms = WAIT_MS;
    peer.socket = zmq_socket(peer.context, type);
    if (zmq_setsockopt(peer.socket, ZMQ_RCVTIMEO, &timeout_ms, sizeof timeout_ms) < 0 ||
        zmq_bind(peer.socket, "tcp://127.0.0.1:*") < 0 ||
        zmq_getsockopt(peer.socket, ZMQ_LAST_ENDPOINT, peer.endpoint, &size) < 0)
        die("cannot open a socket: %s", zmq_strerror(zmq_errno()));
    return peer;
}

static void route_close(struct route *route)
{
    zmq_close(route->sender.socket);
    zmq_close(route->receiver.socket);
    zmq_ctx_term(route->sender.context);
    zmq_ctx_term(route->receiver.context);
}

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

static void *forward(void *argument)
{
    const struct route *route = argument;
    void *in = zmq_socket(route->proxy_context, ZMQ_PULL);
    void *out = zmq_socket(route->proxy_context, ZMQ_PUSH);
    zmq_connect(in, route->sender.endpoint);
    zmq_connect(out, route->receiver.endpoint);
    zmq_proxy(in, out, NULL);
    zmq_close(in);
    zmq_close(out);
    return NULL;
}

static mr_pipeline *start_pipeline(const struct route *route)
{
    char spec[96];
    mr_pipeline *pipeline = pipeline_with("flip");
    snprintf(spec, sizeof spec, "pull:%s", route->sender.endpoint);
    must(mr_source_open(pipeline, spec));
    snprintf(spec, sizeof spec, "push:%s", route->receiver.endpoint);
    must(mr_sink_open(pipeline, spec));
    must(mr_pipeline_start(pipeline));
    return pipeline;
}

/* The ways up to `last` take turns, so that a slow spell of the machine falls on all. Returns
 * Millrace's rate over the proxy's. */
static double compare(struct route *routes, int last, const char *label, size_t size,
                      uint64_t count)
{
    static const char *const names[WAYS] = {"zmq", "proxy", "straight"};
    double rates[WAYS][RUNS], medians[WAYS];
    for (int i = 0; i <= last; i++)
        messages_per_s(&routes[i], size, count / 4, true);
    for (int run = 0; run < RUNS; run++)
        for (int i = 0; i <= last; i++)
            rates[i][run] = messages_per_s(&routes[i], size, count, size <= WHOLE_CHECK_BYTES);
    for (int i = 0; i <= last; i++) {
        char name[64];
        snprintf(name, sizeof name, "%s_%s_kmsg_per_s", names[i], label);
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

static double trip_us(const struct route *route, uint64_t number)
{
    char body[TRIP_BYTES];
    message_fill(body, sizeof body, number);
    double start_ns = now_ns();
    if (zmq_send(route->sender.socket, body, sizeof body, 0) < 0 ||
        zmq_recv(route->receiver.socket, body, sizeof body, 0) != TRIP_BYTES)
        die("a lone message did not come back whole");
    double time_us = (now_ns() - start_ns) / 1e3;
    message_check(body, sizeof body, number, route->mask);
    return time_us;
}

/* One message at a time. The two ways take turns by runs, so that each keeps its threads warm. */
static void compare_trips(const struct route *routes)
{
    static double times_us[PROXY + 1][RUNS * TRIPS];
    for (size_t run = 0; run < RUNS; run++)
        for (int way = OURS; way <= PROXY; way++)
            for (size_t trip = run * TRIPS; trip < (run + 1) * TRIPS; trip++)
                times_us[way][trip] = trip_us(&routes[way], trip);
    double ours = record_percentiles("zmq_trip", times_us[OURS], COUNT_OF(*times_us));
    double proxy = record_percentiles("proxy_trip", times_us[PROXY], COUNT_OF(*times_us));
    headline("zmq_trip_over_proxy", ours / proxy);
}

void measure_sockets(void)
{
    struct route routes[WAYS] = {
        [OURS] = {peer_open(ZMQ_PUSH), peer_open(ZMQ_PULL), .mask = FLIPPED},
        [PROXY] = {peer_open(ZMQ_PUSH), peer_open(ZMQ_PULL), .proxy_context = zmq_ctx_new()},
        [STRAIGHT] = {peer_open(ZMQ_PUSH), peer_open(ZMQ_PULL)},
    };
    mr_pipeline *pipeline = start_pipeline(&routes[OURS]);
    pthread_t forwarder = start_on(-1, forward, &routes[PROXY]);
    if (zmq_connect(routes[STRAIGHT].receiver.socket, routes[STRAIGHT].sender.endpoint) < 0)
        die("cannot connect: %s", zmq_strerror(zmq_errno()));
    double worst = compare(routes, STRAIGHT, "64B", SMALL_BYTES, SMALL_COUNT);
    worst = fmin(worst, compare(routes, PROXY, "1KiB", 1024, 250000));
    worst = fmin(worst, compare(routes, PROXY, "64KiB", 65536, 10000));
    compare_prepared(routes);
    compare_trips(routes);
    rig_end((struct rig){.pipeline = pipeline});
    zmq_ctx_term(routes[PROXY].proxy_context);
    pthread_join(forwarder, NULL);
    for (int i = 0; i < WAYS; i++)
        route_close(&routes[i]);
    headline("zmq_over_proxy", worst);
}
