/* The connections of a TCP source or sink: any number that it accepts, or one that it makes, and
 * makes again whenever that has ended. */
#ifndef MILLRACE_TRANSPORT_HUB_H
#define MILLRACE_TRANSPORT_HUB_H

#include "address.h"
#include "framing.h"
#include "loop.h"

/* A source's or a sink's own record of a peer begins with this. */
struct mr_peer {
    struct mr_transfer transfer; /* first, so that a transfer leads to its peer */
    struct mr_address_text name;
    struct mr_peer *next, **link;
};

struct mr_hub {
    struct mr_endpoint *endpoint;
    struct mr_loop loop;
    enum mr_framing framing;
    bool is_bound;
    bool takes_turns; /* it accepts a client only while it has none */
    struct mr_addresses addresses;
    int fd;            /* the listener, or a connection that is being made, or negative */
    uint64_t timer_ns; /* the end of a pause or, while connecting, of the attempt */
    uint64_t attempts;
    uint64_t alone_ns; /* since when it has been trying to connect, or 0 */
    bool is_short;     /* of descriptors or memory, so that clients wait to be accepted */
    int error;         /* of the latest attempt at the first address, or 0 */
    struct mr_peer *peers;
    size_t peer_count;
    bool has_had_peer;
    char absence[192];
};

/* Reads the address, bind and frame=. Start it zeroed, and close it even if this fails. */
int mr_hub_open(struct mr_hub *hub, struct mr_endpoint *endpoint, const struct mr_spec *spec);

/* Every peer must have been removed. Ends the endpoint's problem: to lack a peer loses nothing. */
void mr_hub_close(struct mr_hub *hub);

/* Returns a newly connected peer, at the front of `bytes` zeroed bytes, or NULL for now. */
void *mr_hub_admit(struct mr_hub *hub, size_t bytes);

/* How many clients wait to be accepted, or 1 while a connection is being made. */
uint32_t mr_hub_waiting(const struct mr_hub *hub);

/* Whether its host has stopped answering for what was sent to it. TCP_USER_TIMEOUT would also drop
 * a peer that is only slow to read. */
bool mr_peer_has_vanished(const struct mr_peer *peer);

/* Has the close tell the peer that the stream is not whole, and discard what is unsent. */
void mr_peer_reset_at_close(const struct mr_peer *peer);

/* Has the kernel go on sending after the close, for as long as it usually does. */
void mr_peer_linger_at_close(const struct mr_peer *peer);

/* Cancels its transfer, closes and frees it. */
void mr_hub_remove(struct mr_hub *hub, struct mr_peer *peer);

/* Sleeps until a transfer may be done, or a peer may be admitted. */
void mr_hub_wait(struct mr_hub *hub, int stop_fd, uint64_t deadline_ns);

const char *mr_hub_absence(struct mr_hub *hub);

#endif
