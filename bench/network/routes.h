/* Socket to socket over loopback TCP: Millrace, zmq_proxy in its place, and nothing between. */
#ifndef MILLRACE_BENCH_ROUTES_H
#define MILLRACE_BENCH_ROUTES_H

#include "common/bench.h"

enum way { OURS, PROXY, STRAIGHT, WAYS };

/* A sender or a receiver, with a context of its own as another program would have. */
struct peer {
    void *context, *socket;
    char endpoint[64];
};

struct route {
    const char *name;
    struct peer sender, receiver;
    uint64_t mask;
    size_t size;
    uint64_t count;
    const char *prepared; /* every message of a run, for a sender that copies none; or NULL */
    mr_pipeline *pipeline;
    void *proxy_context;
    pthread_t proxy;
};

void routes_open(struct route routes[WAYS]);
void routes_close(struct route routes[WAYS]);

/* Sends 1 KiB, blocks for the answer, and checks it. */
double route_trip_us(const struct route *route, uint64_t number);

#endif
