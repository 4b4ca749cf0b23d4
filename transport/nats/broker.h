/* A connection to NATS, for the source and the sink jetstream:.
 *
 * libnats reconnects by itself. Everything that the server sends goes to one inbox, which only the
 * endpoint's thread reads, so no callback of ours outlives an endpoint. */
#ifndef MILLRACE_TRANSPORT_NATS_BROKER_H
#define MILLRACE_TRANSPORT_NATS_BROKER_H

#include <runtime/endpoint/endpoint.h>

#define MR_NATS_ARGUMENT "nats://HOST[:PORT]"
#define MR_NATS_OPTIONS                                                                            \
    "creds", "token_file", "user", "password_file", "tls_ca", "tls_cert", "tls_key"

#ifdef MR_HAS_NATS

#include <nats/nats.h>

#define MR_NATS_NAME_BYTES 256 /* of a stream, a consumer or a subject */
#define MR_NATS_INBOX_BYTES 64
#define MR_NATS_REPLY_BYTES (MR_NATS_INBOX_BYTES + 24)

/* A NATS message is one payload. One of several parts lists their sizes in this header. */
#define MR_NATS_PARTS_HEADER "Millrace-Parts"
#define MR_NATS_MAX_PARTS 1024

/* The endpoint's `self` begins with this. */
struct mr_broker {
    natsConnection *connection;
    natsSubscription *subscription;
    natsStatistics *statistics;
    jsCtx *jetstream;
    char inbox[MR_NATS_INBOX_BYTES]; /* no other connection has the same */
    natsMsg *next;                   /* what ended the latest wait */
    bool is_connected, has_creds_copy;
    int creds_fd;
    uint64_t reconnections, looked_ns;
    bool lacks_responder; /* the server's latest word is that nothing takes a request's subject */

    /* To find a sink that feeds a source: */
    char account[1024];           /* the servers and the login, as the spec has them */
    const char *stream, *subject; /* a sink's */
};

/* Connects with the spec's servers and credentials. Close it even after a failure. */
int mr_broker_open(struct mr_endpoint *endpoint, const struct mr_spec *spec);
void mr_broker_close(struct mr_broker *broker);

/* Runs a step of the set-up on a thread that takes no signals and keeps to the run's CPUs, which
 * any threads that libnats starts then inherit. */
int mr_broker_call_on_thread(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                             int (*step)(struct mr_endpoint *, const struct mr_spec *));

/* Describes the failure of a call of libnats on this thread. */
int mr_broker_fail(const struct mr_broker *broker, natsStatus status, const char *format, ...)
    MR_PRINTF(3);

/* Copies an option that is the name of a stream or a consumer, or else a subject. */
int mr_broker_read_name(const struct mr_spec *spec, const char *option,
                        char out[MR_NATS_NAME_BYTES]);
int mr_broker_read_subject(const struct mr_spec *spec, bool takes_wildcards,
                           char out[MR_NATS_NAME_BYTES]);

/* Whether the subject matches a filter, which may have wildcards. An empty one matches all. */
bool mr_nats_matches(const char *filter, const char *subject);

/* Sees to is_connected, now and then. Returns 1 if the connection is a new one, so that what was
 * on its way is gone; or 0; or a failure if the broker has refused something. */
int mr_broker_look(struct mr_endpoint *endpoint);

/* Whether the connection of the latest look is still up at this moment. */
bool mr_broker_is_unbroken(const struct mr_broker *broker);

/* The inbox's subject for the reply to request `number`, and the number of a reply, or 0. */
void mr_broker_name_reply(const struct mr_broker *broker, uint64_t number,
                          char out[MR_NATS_REPLY_BYTES]);
uint64_t mr_broker_reply_number(const struct mr_broker *broker, const natsMsg *reply);

/* The inbox's next message, which the caller destroys, or NULL. */
natsMsg *mr_broker_receive(struct mr_broker *broker);

/* Sleeps until there is one, or the deadline. It returns often, since it cannot see a stop. */
void mr_broker_wait(struct mr_broker *broker, uint64_t deadline_ns);

/* A header's value, or "". */
const char *mr_nats_header(natsMsg *message, const char *name);

#else

static inline int mr_nats_refuse(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    (void)endpoint, (void)spec;
    return mr_fail(MR_EINVAL, "this build has no libnats; install libnats-dev and build again");
}

#endif

#endif
