/* The durable pull consumer through which workers share a stream: its settings, and their checks.
 */
#ifndef MILLRACE_TRANSPORT_NATS_CONSUMER_H
#define MILLRACE_TRANSPORT_NATS_CONSUMER_H

#include "broker.h"

#ifdef MR_HAS_NATS

/* A message on this delivery or a later one may be what has ended the earlier ones. */
#define MR_SUSPECT_DELIVERY 3

struct mr_consumer {
    char stream[MR_NATS_NAME_BYTES], name[MR_NATS_NAME_BYTES];
    char subject[MR_NATS_NAME_BYTES]; /* or "" for any */
    bool exists;
    uint64_t ack_wait_ns;
    uint64_t max_deliver;
    uint64_t max_batch, max_expiry_ns; /* of a pull */
};

int mr_consumer_read_options(struct mr_consumer *consumer, const struct mr_spec *spec);

/* Finds the stream, and takes on the settings of the consumer if that exists. It changes nothing.
 */
int mr_consumer_find(struct mr_endpoint *endpoint, struct mr_consumer *consumer);

/* Makes the consumer, unless it exists. */
int mr_consumer_make(struct mr_endpoint *endpoint, struct mr_consumer *consumer);

/* Returns 1 if every message of the stream is acknowledged, and 0 if not or if the server does not
 * say. Fails if the consumer is gone. It blocks for a second at most. */
int mr_consumer_is_finished(struct mr_broker *broker, const struct mr_consumer *consumer);

#endif

#endif
