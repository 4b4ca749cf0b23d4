/* Who is owed a reply, and in which order: a ROUTER's clients and the envelopes of their requests.
 * A client costs an allocation, but a request does not. */
#ifndef MILLRACE_INGRESS_ASKERS_H
#define MILLRACE_INGRESS_ASKERS_H

#include <transport/zeromq/inbox.h>
#include <transport/zeromq/outbox.h>

struct mr_router_client {
    struct mr_part id; /* first, so that it can stand for the client in a search */
    struct mr_router_client *next;
    uint64_t waiting;               /* its requests in the queue */
    uint64_t returned, returned_ns; /* the replies that had left when it was last seen to read */
    struct mr_outbox outbox;
};

/* A request without its body. */
struct mr_asker {
    struct mr_router_client *client;
    const char *outcome;            /* NULL while the pipeline has to give it */
    const struct mr_part *envelope; /* from the client's id on */
    uint32_t envelope_parts;
    uint64_t sender; /* the connection, from mr_peers_sender() */
};

/* Start it zeroed. Close the socket's context before it goes. */
struct mr_askers {
    struct mr_outbox_tally tally; /* of the replies that have left */
    void *tree;                   /* of the clients, by id */
    struct mr_router_client *clients;
    size_t client_count, sweep_count;
    uint8_t *queue;
    size_t head, tail, capacity; /* in bytes */
    struct mr_part envelope[1 + MR_MAX_ENVELOPE_PARTS];
};

/* Finds or adds a client. One that is owed nothing may be freed by the next call. */
int mr_askers_find(struct mr_askers *askers, struct mr_part id, struct mr_router_client **out);

/* Copies an asker to the end of the queue. */
int mr_askers_push(struct mr_askers *askers, const struct mr_asker *asker);

/* Whether the first asker is there and has its outcome. */
bool mr_askers_have_outcome(const struct mr_askers *askers);

/* Takes the first, whose envelope is valid until the next push or pop. */
struct mr_asker mr_askers_pop(struct mr_askers *askers);

bool mr_askers_are_full(const struct mr_askers *askers);

static inline bool mr_askers_are_empty(const struct mr_askers *askers)
{
    return askers->head == askers->tail;
}

/* Replies that libzmq holds, for all clients. */
uint64_t mr_askers_unsent(const struct mr_askers *askers);

void mr_askers_free(struct mr_askers *askers);

#endif
