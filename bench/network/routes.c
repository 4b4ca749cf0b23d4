#include "routes.h"

#include <stdio.h>
#include <zmq.h>

#define TRIP_BYTES 1024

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

void routes_open(struct route routes[WAYS])
{
    static const char *const names[WAYS] = {"zmq", "proxy", "straight"};
    for (int way = 0; way < WAYS; way++)
        routes[way] = (struct route){
            .name = names[way], .sender = peer_open(ZMQ_PUSH), .receiver = peer_open(ZMQ_PULL)};
    routes[OURS].mask = FLIPPED;
    routes[OURS].pipeline = start_pipeline(&routes[OURS]);
    routes[PROXY].proxy_context = zmq_ctx_new();
    routes[PROXY].proxy = start_on(-1, forward, &routes[PROXY]);
    if (zmq_connect(routes[STRAIGHT].receiver.socket, routes[STRAIGHT].sender.endpoint) < 0)
        die("cannot connect: %s", zmq_strerror(zmq_errno()));
}

void routes_close(struct route routes[WAYS])
{
    rig_end((struct rig){.pipeline = routes[OURS].pipeline});
    zmq_ctx_term(routes[PROXY].proxy_context);
    pthread_join(routes[PROXY].proxy, NULL);
    for (int way = 0; way < WAYS; way++)
        route_close(&routes[way]);
}

double route_trip_us(const struct route *route, uint64_t number)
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
